"""An engine folder and its `manifest.json`. docs/formats.md describes both."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from aeroedge.core.contract import Contract
from aeroedge.core.errors import EngineError
from aeroedge.core.files import read_versioned, recover_folder, sha256_of
from aeroedge.core.prepared import Backend, Border, Check, Gate, Precision, Preparation, Request

FORMAT_VERSION = 5

MANIFEST = "manifest.json"
SOURCE = "source.onnx"  # the model as it was imported
TABLE = "calibration.json"
PREPARED = "prepared"  # a folder of the graphs that a target could run
MODEL = "model.onnx"  # the graph that was compiled
PLAN = "model.engine"  # for TensorRT
BLOB = "model.blob"  # for OpenVINO
# The same three for the dense head, beside a sparse one:
DENSE_MODEL = "dense.onnx"
DENSE_PLAN = "dense.engine"
DENSE_BLOB = "dense.blob"
KERNEL_CACHE = "kernels.cache"
LAYERS = "layers.json"
LOG = "build.log"
CHECK_FRAMES = "check-frames.npz"
CHECK_BOXES = "check-boxes.npz"  # only version 3 has it

_COMPILED = (MODEL, PLAN, BLOB, DENSE_MODEL, DENSE_PLAN, DENSE_BLOB, KERNEL_CACHE, LAYERS)  # a rebuild makes them again
FILE_NAMES = (MANIFEST, SOURCE, TABLE, *_COMPILED, LOG, CHECK_FRAMES, CHECK_BOXES)
_PREPARED_FILE = re.compile(rf"{PREPARED}/\w[\w.-]*")


class Gpu(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    capability: str  # "8.7"
    integrated: bool
    multiprocessors: int | None = None  # all that tells an Orin Nano from an AGX Orin; missing before version 4


class Plan(msgspec.Struct, frozen=True):
    """What built `model.engine`, and so what can load it."""

    library: Literal["tensorrt", "tensorrt_rtx"]
    version: str
    typing: Literal["strong", "weak"]
    workspace_mb: int


class Attempt(msgspec.Struct, frozen=True):
    candidate: str
    latency_ms: float | None  # frame to boxes; None if it was not timed
    outcome: str


class SizeResult(msgspec.Struct, frozen=True):
    """The best engine of one input size, among which a frame rate chooses."""

    size_hw: tuple[int, int]
    candidate: str
    latency_ms: float | None
    map50_95: float | None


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
    check: Check | None = None
    reshaped_from_hw: tuple[int, int] | None = None  # the size at which the graph was exported, if another
    kept_by_reshaping: float | None = None  # the float mAP50-95 at this size, as a share of that at the exported size
    busiest_cells: tuple[int, ...] = ()  # by level: the most active cells in one frame, which sizes a sparse head
    gate: Gate | None = None  # None if there were no frames to try, or if the engine is the float model itself
    attempts: tuple[Attempt, ...] = ()
    int8_share: float | None = None  # of the multiply-adds
    calibration_method: str | None = None
    blob_for: str | None = None  # the OpenVINO and the CPU that can load `model.blob`
    build_s: float = 0.0
    request: Request | None = None  # missing before version 4, like all that follows
    source_contract: Contract | None = None  # of `source.onnx`
    dense_contract: Contract | None = None  # of `dense.onnx`, which finishes the frames that overflow a sparse head
    preparations: tuple[Preparation, ...] = ()
    tables: tuple[str, ...] = ()  # every calibration table that the folder has had, the latest last
    borders: tuple[Border, ...] = ()
    plan_check: str | None = None  # how the plan compared with its graph; None if there is none, or it could not run
    sizes: tuple[SizeResult, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def tiles_by_default(self) -> bool:
        return bool(self.request and self.request.tile)


class StoredNetwork(NamedTuple):
    """A network's contract, and the names of its files."""

    contract: Contract
    graph: str
    plan: str | None
    blob: str | None


@dataclass(frozen=True)
class EngineFolder:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | Path) -> "EngineFolder":
        path = Path(path)
        recover_folder(path)
        if not (path / MANIFEST).is_file():
            found = "it is a file" if path.exists() else "it is missing"
            if path.is_dir():
                found = f"it has no {MANIFEST}"
            raise EngineError(f"{path} is not an engine folder: {found}. Make one with: aeroedge build-engine MODEL")
        remedy = "Copy the folder again, or build it again from the model."
        return cls(path, read_versioned(path / MANIFEST, Manifest, FORMAT_VERSION, EngineError, remedy))

    @property
    def rebuild_hint(self) -> str:
        return f"Rebuild it on this machine with: aeroedge build-engine {self.path}"

    @property
    def network(self) -> StoredNetwork:
        return StoredNetwork(self.manifest.contract, MODEL, PLAN, BLOB)

    @property
    def dense_network(self) -> StoredNetwork | None:
        """The network that redoes a frame when a sparse head overflows. Before version 4 it is the float model."""
        manifest = self.manifest
        if manifest.dense_contract:
            return StoredNetwork(manifest.dense_contract, DENSE_MODEL, DENSE_PLAN, DENSE_BLOB)
        if manifest.contract.head.is_sparse:
            return StoredNetwork(manifest.contract.plain(), SOURCE, None, None)
        return None

    @property
    def file_names(self) -> list[str]:
        """Those that the manifest lists and a build could have written. An edited manifest may list anything."""
        return [name for name in self.manifest.sha256 if name in FILE_NAMES or _PREPARED_FILE.fullmatch(name)]

    def is_intact(self, name: str) -> bool:
        path = self.path / name
        return name in self.file_names and path.is_file() and sha256_of(path) == self.manifest.sha256.get(name)

    def file(self, name: str) -> Path:
        """The path of one of the folder's files, once it is known to be the file that the build wrote."""
        if self.is_intact(name):
            return self.path / name
        found = "is cut off or has changed since it was built" if (self.path / name).exists() else "is missing"
        remedy = self.rebuild_hint if name in _COMPILED else "Copy the folder again, or build it from the model."
        raise EngineError(f"{self.path / name} {found}. {remedy}")


def inspect_engine(path: str | Path) -> Manifest:
    """The manifest of an engine folder, after checking every file against its hash."""
    folder = EngineFolder.open(path)
    for name in folder.file_names:
        folder.file(name)
    return folder.manifest
