"""Measuring a model's activations in one pass. Only totals are kept, so memory does not grow with the frames."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Tensor, add_node
from aeroedge.compiler.int8.frames import CalibrationData
from aeroedge.compiler.int8.ranges import Histogram
from aeroedge.compiler.rewrites.sparse_head import active_cells, count_active_cells
from aeroedge.core.contract import Contract
from aeroedge.core.errors import ModelError
from aeroedge.core.option_names import option
from aeroedge.core.progress import Progress

_BUSIEST_FRAMES = 8  # how many are kept, to measure quantization error on
_FRAMES_PER_HISTOGRAM = 32  # with many more frames than this, only every few rows of each are counted
_MAX_ROW_STEP = 7
_ROW_AXIS = 2  # of NCHW
_TAPS_PER_TENSOR = 4  # see `_add_taps`


@dataclass(frozen=True)
class Activations:
    """The dicts are by tensor name. A frame is busier the more active cells (those with an object) it has."""

    frame_count: int
    histograms: dict[str, np.ndarray]  # of |value|, from 0 to the peak
    lows: dict[str, float]  # the least value
    means: dict[str, np.ndarray]  # (channels,)
    peaks: dict[str, float]  # the largest |value|, of every tensor in the graph
    busiest_cells: tuple[int, ...]  # by level: the most active cells in any one frame
    busiest_inputs: list[np.ndarray]  # the busiest frames as network inputs, the busiest first
    active_cells_in_busiest: int


class _RankedFrame(NamedTuple):
    """Sorts by how busy it is. `number` breaks ties, so that `images` are never compared."""

    active_cells: int
    best_logit: float
    number: int
    images: np.ndarray


class _TensorStats:
    """Running totals of one tensor."""

    def __init__(self) -> None:
        self.low = 0.0
        self.high = 0.0
        self.histogram = Histogram()
        self.summed_means = np.zeros(1)

    @property
    def peak(self) -> float:
        return float(np.maximum(-self.low, self.high))

    def add(self, low: np.ndarray, high: np.ndarray, fp16_rows: np.ndarray, means: np.ndarray) -> None:
        """Takes the values of `_add_taps`. NumPy's minimum and maximum keep a NaN, which Python's may drop."""
        self.low = float(np.minimum(self.low, float(low)))
        self.high = float(np.maximum(self.high, float(high)))
        self.histogram.add(fp16_rows)
        self.summed_means = self.summed_means + means.ravel()


def measure_activations(
    graph: Graph, contract: Contract, tensors: list[Tensor], data: CalibrationData, progress: Progress
) -> Activations:
    """Tensors other than `tensors` get only a peak, from the busiest frames and the one with the largest value."""
    stats = {tensor.name: _TensorStats() for tensor in tensors}
    busiest_cells = np.zeros(len(contract.head.strides), int)
    busiest: list[_RankedFrame] = []
    peak_inputs: list[np.ndarray] = []  # none, or the one that gave the largest value
    overall_peak = 0.0
    frame_count = 0
    for images, logits in _run_and_record(graph, stats, data):
        frame_count += 1
        peak_so_far = max((tensor_stats.peak for tensor_stats in stats.values()), default=0.0)
        if peak_so_far > overall_peak:
            overall_peak = peak_so_far
            peak_inputs = [images]
        busiest_cells = np.maximum(busiest_cells, count_active_cells(logits, contract))
        frame = _RankedFrame(int(active_cells(logits).sum()), logits.max(), frame_count, images)
        busiest = heapq.nlargest(_BUSIEST_FRAMES, [*busiest, frame])
        progress("Calibrating", frame_count, data.count)
    progress("Calibrating", data.count, data.count)

    busiest_inputs = [frame.images for frame in busiest]
    peaks = measure_peaks(graph, busiest_inputs + peak_inputs)
    peaks |= {name: stats[name].peak for name in stats}
    _check_finite(peaks)
    return Activations(
        frame_count=frame_count,
        histograms={name: stats[name].histogram.binned(peaks[name]) for name in stats},
        lows={name: stats[name].low for name in stats},
        means={name: stats[name].summed_means / frame_count for name in stats},
        peaks=peaks,
        busiest_cells=tuple(busiest_cells.tolist()),
        busiest_inputs=busiest_inputs,
        active_cells_in_busiest=sum(frame.active_cells for frame in busiest),
    )


def _run_and_record(
    graph: Graph, stats: dict[str, _TensorStats], data: CalibrationData
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Run each frame and add its activations to `stats`. Yields a copy of its network input, and its logits."""
    # The step is odd, so that it does not fall in step with the network's strides.
    row_step = min((data.count // _FRAMES_PER_HISTOGRAM) | 1, _MAX_ROW_STEP)
    graph = graph.copy()
    tensors = graph.tensors()
    taps = []
    for name in stats:
        taps += _add_taps(graph, tensors[name], row_step)
    run = graphs.runner(graph, [graph.outputs[0], *taps])

    for images in data.inputs():
        logits, *tap_values = run(images)
        for index, tensor_stats in enumerate(stats.values()):
            start = index * _TAPS_PER_TENSOR
            tensor_stats.add(*tap_values[start : start + _TAPS_PER_TENSOR])
        yield images.copy(), logits


def _add_taps(graph: Graph, tensor: Tensor, row_step: int) -> list[Tensor]:
    """Add nodes for a tensor's minimum, its maximum, every `row_step`th row in FP16, and those rows' channel means."""
    prefix = f"{tensor.name}/tap"
    rank = len(tensor.shape or ())
    rows = tensor
    skips_rows = row_step > 1 and rank == 4 and tensor.shape[_ROW_AXIS] > 2 * row_step
    if skips_rows:
        start = graphs.ints(row_step // 2)
        end = graphs.ints(tensor.shape[_ROW_AXIS])
        slice_inputs = [tensor, start, end, graphs.ints(_ROW_AXIS), graphs.ints(row_step)]
        rows = add_node(graph, "Slice", slice_inputs, f"{prefix}/rows")
    low, high = _add_min_max(graph, tensor)
    fp16_rows = add_node(graph, "Cast", [rows], f"{prefix}/fp16", np.float16, to=onnx.TensorProto.FLOAT16)
    spatial_axes = np.arange(_ROW_AXIS, rank)
    means = add_node(graph, "ReduceMean", [rows, spatial_axes], f"{prefix}/means")
    return [low, high, fp16_rows, means]


def _add_min_max(graph: Graph, tensor: Tensor) -> list[Tensor]:
    return [add_node(graph, op, [tensor], f"{tensor.name}/{op}", keepdims=0) for op in ("ReduceMin", "ReduceMax")]


def _check_finite(peaks: dict[str, float]) -> None:
    for name, peak in peaks.items():
        if not np.isfinite(peak):
            raise ModelError(
                f"The float model gives NaN or infinity at {name!r}. Check its weights and {option('scale')}."
            )


def measure_peaks(graph: Graph, inputs: Iterable[np.ndarray]) -> dict[str, float]:
    """The largest |value| of every float tensor. It is reduced inside the graph, so no tensor is kept for it."""
    graph = graph.copy()
    tensors = graphs.activations(graph)
    taps = []
    for tensor in tensors:
        taps += _add_min_max(graph, tensor)
    run = graphs.runner(graph, taps)

    peaks = np.zeros(len(tensors))
    for images in inputs:
        min_max = np.reshape(run(images), (len(tensors), 2))
        peaks = np.maximum(peaks, np.abs(min_max).max(axis=1))
    return {tensor.name: float(peak) for tensor, peak in zip(tensors, peaks, strict=True)}
