"""Measuring a model's activations in one pass. Only totals are kept, so memory does not grow with the frames."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Tensor, add_node
from aeroedge.compiler.int8.frames import CalibrationData
from aeroedge.compiler.int8.ranges import Histogram
from aeroedge.compiler.rewrites.sparse_head import active_cells, count_active_cells
from aeroedge.core.contract import Contract
from aeroedge.core.errors import ModelError
from aeroedge.core.progress import Progress

_KEPT_FRAMES = 8
_ROWS_FOR_HISTOGRAMS = 32  # frames' worth; past it, only some rows of each frame are counted
_MOST_ROW_STEP = 7


@dataclass(frozen=True)
class Activations:
    frames: int
    histograms: dict[str, np.ndarray]  # of |value|, up to the peak
    lows: dict[str, float]
    means: dict[str, np.ndarray]  # by channel
    peaks: dict[str, float]  # of every tensor
    busiest_cells: tuple[int, ...]
    busiest_frames: list[np.ndarray]
    active_cells_in_them: int


def measure_activations(
    graph: Graph, contract: Contract, tensors: list[Tensor], data: CalibrationData, progress: Progress
) -> Activations:
    """Tensors other than `tensors` get a peak alone, from the busiest frames and the one with the largest value."""
    names = list(dict.fromkeys(tensor.name for tensor in tensors))
    tapped, row_step = graph.copy(), min(data.count // _ROWS_FOR_HISTOGRAMS | 1, _MOST_ROW_STEP)
    by_name = tapped.tensors()
    taps = [tap for name in names for tap in _taps(tapped, by_name[name], row_step)]
    run = graphs.runner(tapped, [tapped.outputs[0], *taps])
    histograms, sums = [Histogram() for _ in names], [np.zeros(1)] * len(names)
    lows, highs, busiest_cells = np.zeros(len(names)), np.zeros(len(names)), np.zeros(len(contract.head.strides), int)
    busiest: list[tuple[int, float, int, np.ndarray]] = []
    largest, frames = [], 0
    for frames, images in enumerate(data.inputs(), 1):
        logits, *tapped_values = run(images)
        low, high, halves, means = (tapped_values[at::4] for at in range(4))
        if np.abs([low, high]).max(initial=0) > np.abs([lows, highs]).max(initial=0):
            largest = [images.copy()]
        lows, highs = np.minimum(lows, low), np.maximum(highs, high)
        sums = [total + one.ravel() for total, one in zip(sums, means, strict=True)]
        for histogram, values in zip(histograms, halves, strict=True):
            histogram.add(values)
        busiest_cells = np.maximum(busiest_cells, count_active_cells(logits, contract))
        fired = active_cells(logits)
        busiest = heapq.nlargest(_KEPT_FRAMES, [*busiest, (fired.sum(), logits.max(), frames, images.copy())])
        progress("Calibrating", frames, data.count)
    progress("Calibrating", data.count, data.count)
    kept = [images for *_, images in busiest]
    peaks = measure_peaks(graph, [*kept, *largest]) | dict(zip(names, np.maximum(-lows, highs).tolist(), strict=True))
    if broken := [name for name, peak in peaks.items() if not np.isfinite(peak)]:
        raise ModelError(f"The float model gives NaN or infinity at {broken[0]!r}. Check its weights and --scale.")
    return Activations(
        frames,
        {name: histogram.binned(peaks[name]) for name, histogram in zip(names, histograms, strict=True)},
        dict(zip(names, lows.tolist(), strict=True)),
        {name: total / frames for name, total in zip(names, sums, strict=True)},
        peaks,
        tuple(busiest_cells.tolist()),
        kept,
        int(sum(fired for fired, *_ in busiest)),
    )


def _taps(graph: Graph, tensor: Tensor, row_step: int) -> list[Tensor]:
    """Its least and greatest value, some of its rows in FP16, and their mean by channel."""
    name, rows, rank = f"{tensor.name}/tap", tensor, len(tensor.shape or ())
    if rank == 4 and tensor.shape[2] > 2 * row_step > 2:
        bounds = (np.array([value]) for value in (row_step // 2, tensor.shape[2], 2, row_step))
        rows = add_node(graph, "Slice", [tensor, *bounds], f"{name}/rows")
    return [
        *_extremes(graph, tensor),
        add_node(graph, "Cast", [rows], f"{name}/fp16", np.float16, to=onnx.TensorProto.FLOAT16),
        add_node(graph, "ReduceMean", [rows, np.arange(2, rank)], f"{name}/means"),
    ]


def _extremes(graph: Graph, tensor: Tensor) -> list[Tensor]:
    return [add_node(graph, op, [tensor], f"{tensor.name}/{op}", keepdims=0) for op in ("ReduceMin", "ReduceMax")]


def measure_peaks(graph: Graph, inputs: Iterable[np.ndarray]) -> dict[str, float]:
    """The largest |value| of every float tensor. It is reduced inside the graph, so no tensor is kept for it."""
    graph = graph.copy()
    tensors = graphs.activations(graph)
    run = graphs.runner(graph, [end for tensor in tensors for end in _extremes(graph, tensor)])
    peaks = np.zeros(len(tensors))
    for images in inputs:
        peaks = np.maximum(peaks, np.abs(run(images)).reshape(-1, 2).max(axis=1))
    return {tensor.name: float(peak) for tensor, peak in zip(tensors, peaks, strict=True)}
