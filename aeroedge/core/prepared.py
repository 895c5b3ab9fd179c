"""What a manifest records of a preparation: the request, and each graph with its decisions and its accuracy."""

from typing import Literal, NamedTuple

import msgspec

from aeroedge.core.contract import Contract

DEFAULT_MAX_FRAMES = 500
DEFAULT_WORKSPACE_MB = 1024  # TensorRT's own default is all the memory, which a Jetson shares with its system

Precision = Literal["fp32", "fp16", "bf16", "int8"]
Backend = Literal["tensorrt", "onnxruntime", "onnxruntime-cuda", "openvino", "torch", "torch-cuda"]
HeadChoice = Literal["auto", "dense", "sparse"]
# For a GPU, INT8 is signed and chosen by regions. For OpenVINO it is unsigned and chosen by layers;
# `aggressive` is the same with fewer layers left in float.
Int8Style = Literal["regions", "layers", "aggressive"]


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """What a build was asked for. A rebuild repeats it."""

    backend: Backend | Literal["auto"] = "auto"
    precision: Precision | Literal["auto"] = "auto"
    head: HeadChoice = "auto"
    batch: int = 1
    method: str = "auto"
    max_frames: int = DEFAULT_MAX_FRAMES
    workspace_mb: int = DEFAULT_WORKSPACE_MB
    check_frames: bool = False
    fps: float | None = None
    frame_hw: tuple[int, int] | None = None  # the camera's, as given or as the frames have it
    sizes_hw: tuple[tuple[int, int], ...] = ()  # to prepare. The first is built, unless `fps` chooses.
    tile: bool = False  # the engine is calibrated and gated on tiles, and detects in tiles unless it is told not to
    overlap_px: int | None = None  # of the large tiles that a full-size build chose; None if it chose no size


class Check(msgspec.Struct, frozen=True):
    """A graph beside the float model. Errors are medians, over the float outputs' standard deviation."""

    ran: str
    frames: str
    logit_error: float
    distance_error: float  # or the angles', if that is larger


class Measure(msgspec.Struct, frozen=True):
    """A figure of the graph's as a `share` of the float model's, with the 90% interval of a paired bootstrap."""

    name: str
    limit: float
    share: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.name} {self.share:.1%} ({self.low:.1%} to {self.high:.1%}; {self.limit:.0%} is needed)"


class Gate(msgspec.Struct, frozen=True):
    """The accuracy check that a graph must pass before it is built."""

    verdict: Literal["pass", "fail", "inconclusive"]
    frames: str
    measures: tuple[Measure, ...]

    @property
    def map_share(self) -> float | None:
        """Of the float model's mAP50-95. Only a gate with labels has it."""
        return next((measure.share for measure in self.measures if measure.name == "mAP50-95"), None)


class Border(msgspec.Struct, frozen=True):
    """A tensor at which an INT8 graph changes type."""

    tensor: str
    into: Literal["int8", "float"]
    shape: tuple[int, ...]


class PreparedGraph(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    file: str  # within the folder; its name holds a hash of its contents
    contract: Contract
    precision: Precision
    convolutions: int
    fp32_for_range: tuple[str, ...] = ()
    int8_style: Int8Style | None = None
    int8_layers: tuple[str, ...] = ()
    int8_share: float = 0.0
    borders: tuple[Border, ...] = ()
    table: str | None = None  # the file that its ranges came from
    check: Check | None = None
    gate: Gate | None = None
    refusal: str = ""  # why it must not be built. Its file is then not kept.


class GraphKind(NamedTuple):
    precision: Precision
    int8_style: Int8Style | None = None
    sparse: bool = False
    batch: int = 1

    @classmethod
    def of(cls, graph: PreparedGraph) -> "GraphKind":
        return cls(graph.precision, graph.int8_style, graph.contract.head.is_sparse, graph.contract.batch)

    def title(self, where: str = "") -> str:
        precision = "aggressive INT8" if self.int8_style == "aggressive" else self.precision.upper()
        return f"{precision}{where}, {'sparse' if self.sparse else 'dense'}"

    @property
    def has_fp16(self) -> bool:
        """A GPU's INT8 graph has FP16 between its INT8 layers. OpenVINO would gain nothing from that."""
        return self.precision == "fp16" or self.int8_style == "regions"


class Preparation(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The graphs of one input size and one choice of classes."""

    contract: Contract  # the plain one
    busiest_cells: tuple[int, ...] | None = None  # by level: the most in one frame. None if no frame was seen.
    float_map50_95: float | None = None
    kept_by_reshaping: float | None = None
    graphs: tuple[PreparedGraph, ...] = ()
