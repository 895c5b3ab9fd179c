"""What a build needs to know of the backend that it builds for."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from aeroedge.core.manifest import EngineFolder, Gpu, Plan
from aeroedge.core.prepared import Backend, Int8Style, Precision, PreparedGraph
from aeroedge.runtime.backends.base import HostNetwork
from aeroedge.runtime.backends.select import host_loader

Typing = Literal["strong", "weak"]


class Compiled(NamedTuple):
    """The files that a backend compiled from a graph, and what the manifest records of them."""

    files: dict[str, bytes]  # by name
    plan: Plan | None = None  # for TensorRT
    blob_for: str | None = None  # for OpenVINO: the version and the CPU that can load its blob


class Target:
    """A backend to build for. This base class is a CPU backend that runs the ONNX graph, with nothing to compile."""

    usual_precision: Precision = "fp32"
    # Those that `auto` may also try. ONNX Runtime and torch have none: they only simulate the lossy ones.
    faster_precisions: tuple[Precision, ...] = ()
    int8_styles: tuple[Int8Style, ...] = ("regions",)  # the usual one first
    typings: tuple[Typing, ...] = ("strong",)  # the ways to compile one graph, best first
    gpu: Gpu | None = None
    can_run = True  # whether its engines run on this machine
    compares_engines = True  # whether several candidates are built and timed

    def __init__(self, backend: Backend, cpu_fallback: bool = False) -> None:
        self.backend = backend
        self.cpu_fallback = cpu_fallback  # a CPU backend was chosen only because this machine builds for no GPU

    @property
    def needs_plan_check(self) -> bool:
        """ONNX Runtime on the CPU is what the others are checked against."""
        return self.can_run and self.backend != "onnxruntime"

    def compile(self, path: Path, graph: PreparedGraph, typing: Typing) -> Compiled:
        return Compiled({})

    @contextmanager
    def network(self, folder: EngineFolder) -> Iterator[HostNetwork]:
        """The folder's network, loaded as the runtime loads it."""
        yield host_loader(self.backend, folder, folder.network)()

    def final_files(self, folder: EngineFolder) -> dict[str, bytes]:
        """Files, by name, that are worth making only for the engine that is kept."""
        return {}
