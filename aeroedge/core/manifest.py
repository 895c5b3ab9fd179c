"""An engine folder and its `manifest.json`. docs/formats.md describes both."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from aeroedge.core.contract import Contract
from aeroedge.core.errors import EngineError
from aeroedge.core.files import read_versioned, sha256_of

FORMAT_VERSION = 3
MANIFEST, SOURCE, MODEL, PLAN, TABLE = "manifest.json", "source.onnx", "model.onnx", "model.engine", "calibration.json"
BLOB = "model.blob"
CHECK_FRAMES, CHECK_BOXES = "check-frames.npz", "check-boxes.npz"
FILE_NAMES = (MANIFEST, SOURCE, MODEL, PLAN, BLOB, TABLE, CHECK_FRAMES, CHECK_BOXES)

Precision = Literal["fp32", "fp16", "bf16", "int8"]
Backend = Literal["tensorrt", "onnxruntime", "onnxruntime-cuda", "openvino", "torch", "torch-cuda"]


class Gpu(msgspec.Struct, frozen=True):
    name: str
    capability: str  # "8.7"
    integrated: bool


class Plan(msgspec.Struct, frozen=True):
    """What built `model.engine`, and so what can load it."""

    library: Literal["tensorrt", "tensorrt_rtx"]
    version: str
    typing: Literal["strong", "weak"]
    workspace_mb: int


class Check(msgspec.Struct, frozen=True):
    """The finished network beside the float model. Errors are medians, over the float outputs' standard deviation."""

    ran: str  # what was run: the engine, or its graph where the engine cannot run
    frames: str
    logit_error: float
    distance_error: float


class Measure(msgspec.Struct, frozen=True):
    """A figure of the engine's as a `share` of the float model's, with the 90% interval of a paired bootstrap."""

    name: str
    limit: float
    share: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.name} {self.share:.1%} ({self.low:.1%} to {self.high:.1%}; {self.limit:.0%} is needed)"


class Gate(msgspec.Struct, frozen=True):
    verdict: Literal["pass", "fail", "inconclusive"]
    frames: str
    measures: tuple[Measure, ...]


class Attempt(msgspec.Struct, frozen=True):
    candidate: str
    latency_ms: float | None  # frame to boxes; None if it was not timed
    outcome: str


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    name: str
    model_sha256: str  # of the user's graph and weights; calibration tables are tied to it
    contract: Contract
    precision: Precision
    backend: Backend
    cpu_fallback: bool  # the CPU was chosen only because the building machine had no GPU
    platform: str
    gpu: Gpu | None
    plan: Plan | None
    versions: dict[str, str]
    sha256: dict[str, str]  # by file name
    convolutions: int
    int8_convolutions: int
    fp32_for_range: tuple[str, ...]  # layers kept out of FP16 because their values come near its limit
    calibration_frames: int | None
    check: Check | None = None  # None only while the build is under way
    reshaped_from_hw: tuple[int, int] | None = None  # the size at which the graph was exported, if another
    kept_by_reshaping: float | None = None  # the float mAP50-95 at this size, over that at that one
    busiest_cells: tuple[int, ...] = ()  # by level: the most that one frame fired, which sizes a sparse head
    gate: Gate | None = None  # None if there were no frames to try, or if the engine is the float model itself
    attempts: tuple[Attempt, ...] = ()
    int8_share: float | None = None  # of the multiply-adds
    calibration_method: str | None = None
    blob_for: str | None = None  # the OpenVINO and the CPU that can load `model.blob`
    build_s: float = 0.0

    @property
    def is_the_float_model(self) -> bool:
        """Then it is what the gate would compare it with."""
        return (self.backend, self.precision, self.contract.head.sparse) == ("onnxruntime", "fp32", ())


@dataclass(frozen=True)
class EngineFolder:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | Path) -> "EngineFolder":
        path = Path(path)
        if not (path / MANIFEST).is_file():
            found = f"it has no {MANIFEST}" if path.is_dir() else "it is a file" if path.exists() else "it is missing"
            raise EngineError(f"{path} is not an engine folder: {found}. Make one with: aeroedge build-engine MODEL")
        remedy = "Copy the folder again, or build it again from the model."
        return cls(path, read_versioned(path / MANIFEST, Manifest, FORMAT_VERSION, EngineError, remedy))

    @property
    def rebuild_hint(self) -> str:
        return f"Rebuild it on this machine with: aeroedge build-engine {self.path}"

    def is_intact(self, name: str) -> bool:
        path = self.path / name
        return path.is_file() and sha256_of(path) == self.manifest.sha256.get(name)

    def file(self, name: str) -> Path:
        """The path of one of the folder's files, once it is known to be the file that the build wrote."""
        if self.is_intact(name):
            return self.path / name
        found = "is cut off or has changed since it was built" if (self.path / name).exists() else "is missing"
        remedy = (
            self.rebuild_hint if name in (MODEL, PLAN, BLOB) else "Copy the folder again, or build it from the model."
        )
        raise EngineError(f"{self.path / name} {found}. {remedy}")


def inspect_engine(path: str | Path) -> Manifest:
    """The manifest of an engine folder, after checking every file against its hash."""
    folder = EngineFolder.open(path)
    for name in FILE_NAMES:
        if name in folder.manifest.sha256:
            folder.file(name)
    return folder.manifest
