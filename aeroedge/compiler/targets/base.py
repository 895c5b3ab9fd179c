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
    """What goes beside a graph in its folder, and what the manifest says of that."""

    files: dict[str, bytes]
    plan: Plan | None = None
    blob_for: str | None = None


class Target:
    """As it stands, a CPU backend that runs the graph itself."""

    usual_precision: Precision = "fp32"
    faster_precisions: tuple[Precision, ...] = ()  # ONNX Runtime and torch only simulate the lossy ones
    int8_styles: tuple[Int8Style, ...] = ("regions",)
    typings: tuple[Typing, ...] = ("strong",)  # the ways to compile one graph, best first
    gpu: Gpu | None = None
    can_run = True
    compares_engines = True

    def __init__(self, backend: Backend, cpu_fallback: bool = False) -> None:
        self.backend, self.cpu_fallback = backend, cpu_fallback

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

    def finishing_files(self, folder: EngineFolder) -> dict[str, bytes]:
        """What is worth making only for the engine that is kept."""
        return {}
