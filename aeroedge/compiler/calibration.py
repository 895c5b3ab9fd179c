"""Measuring a model's activations on real frames. Only running totals are kept, so memory does not grow with them."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.defaults import DEFAULT_MAX_FRAMES
from aeroedge.compiler.entropy import BINS, bins_to_keep
from aeroedge.compiler.graphs import Graph, Tensor, add_node
from aeroedge.compiler.options import ModelOptions
from aeroedge.compiler.quantize import int8_convolutions
from aeroedge.compiler.source import Source, load_source
from aeroedge.compiler.sparse import count_fired
from aeroedge.compiler.table import CACHE_SUFFIX, CalibrationTable, table_bytes, tie_of
from aeroedge.compiler.trial import shrunk
from aeroedge.core.contract import InputSpec
from aeroedge.core.errors import InputError, ModelError, require
from aeroedge.core.files import refuse_overwriting, sha256_of, whole_file
from aeroedge.core.frame import Frame
from aeroedge.core.progress import Progress, silent
from aeroedge.runtime.preprocess import Preprocessor
from aeroedge.video.sampling import spread
from aeroedge.video.sources import FrameSource, open_source

_MOST_HELD_OUT = 32
_LEAST_CONTRAST = 2.0  # grey levels of standard deviation; under this a frame is a lens cap or a fade


class CalibrationData:
    """Frames spread evenly over a folder or a video. A few among them are held out, to try the engine on."""

    def __init__(self, frames: FrameSource, path: Path, spec: InputSpec, max_frames: int) -> None:
        if max_frames < 1:
            raise InputError(f"The number of calibration frames is {max_frames}. It must be 1 or more.")
        held_count = min(_MOST_HELD_OUT, len(frames) // 5)
        self._path, self._spec = path, spec
        self._source = frames.sample(max_frames + held_count)
        self._held = set(spread(len(self._source), held_count))
        self.count = len(self._source) - held_count

    @cached_property
    def sha256(self) -> str:
        files = list(map(sha256_of, self._source.files))
        return hashlib.sha256(repr((self.count, len(self._held), files)).encode()).hexdigest()

    def held_out(self) -> list[np.ndarray]:
        return shrunk(self._frames(held=True), self._spec)

    def _frames(self, held: bool) -> Iterator[Frame]:
        return (frame for position, frame in enumerate(self._source) if (position in self._held) == held)

    def __iter__(self) -> Iterator[np.ndarray]:
        """As the runtime would hand them to the network: one buffer, filled again. Blank frames are left out."""
        preprocess, gain = Preprocessor(self._spec), self._spec.gain_bias_pad()[0]
        usable = False
        for frame in self._frames(held=False):
            (_, (height, width), top, left) = preprocess(frame)
            content = preprocess.images[0, :, top : top + height : 4, left : left + width : 4]
            if (content.std(axis=(1, 2)) / gain).max() >= _LEAST_CONTRAST:
                usable = True
                yield preprocess.images
        if not usable:
            raise InputError(
                f"All {self.count} frames taken from {self._path} are black or blank, and would give useless ranges. "
                "Calibrate on a few hundred frames like those that the drone will see."
            )


def calibrate(
    model: str | Path,
    data: str | Path,
    output: str | Path,
    *,
    weights: str | Path | None = None,
    options: ModelOptions | None = None,
    max_frames: int = DEFAULT_MAX_FRAMES,
    progress: Progress = silent,
) -> CalibrationTable:
    """Write a calibration table for `model` from an image folder or a video. `.cache` gives TensorRT's format."""
    output = Path(output)
    refuse_overwriting(output, [model, data, weights])
    as_cache = output.suffix.lower() == CACHE_SUFFIX
    with whole_file(output) as draft:
        source, footage = load_source(model, weights, options, progress), open_source(data)
        if not Path(model).is_dir():
            source = source.shaped_like([footage], options or ModelOptions())
        frames = CalibrationData(footage, Path(data), source.contract.input, max_frames)
        # TensorRT's own calibration wants a range for every tensor, outputs included.
        table = measure_table(source, frames, progress, every_tensor=as_cache)
        draft.write_bytes(table_bytes(table, as_cache))
    return table


def measure_table(
    source: Source, data: CalibrationData, progress: Progress, every_tensor: bool = False
) -> CalibrationTable:
    """Two passes: the first finds each tensor's peak, so that the second can fill exactly 2048 bins below it."""
    graph = graphs.to_graph(source.model)
    peaks = measure_peaks(graph, _counted(data, "Calibrating: peaks", progress))
    if broken := [name for name, peak in peaks.items() if not np.isfinite(peak)]:
        raise ModelError(f"The float model gives NaN or infinity at {broken[0]!r}. Check its weights and --scale.")
    wanted = _activations(graph) if every_tensor else int8_inputs(graph)
    cv2 = require("cv2", "opencv")
    histograms = np.zeros((len(wanted), BINS))
    run, frames = graphs.runner(graph, [*wanted, graph.outputs[0]]), 0
    busiest_cells = np.zeros(len(source.contract.head.strides), int)
    for images in _counted(data, "Calibrating: histograms", progress):
        frames += 1
        *activations, logits = run(images)
        busiest_cells = np.maximum(busiest_cells, count_fired(logits, source.contract))
        for histogram, tensor, values in zip(histograms, wanted, activations, strict=True):
            # Binning both signs and folding saves a pass for |x|. The top edge is exclusive, hence the margin.
            limit = (peaks[tensor.name] or 1) * 1.0001
            signed = cv2.calcHist([values.reshape(1, -1)], [0], None, [2 * BINS], [-limit, limit]).ravel()
            histogram += signed[BINS:] + signed[BINS - 1 :: -1]
    ranges = {t.name: peaks[t.name] * bins_to_keep(h) / BINS for t, h in zip(wanted, histograms, strict=True)}
    return CalibrationTable(
        method="entropy",
        model_sha256=tie_of(source),
        data_sha256=data.sha256,
        frames=frames,
        ranges=ranges,
        peaks=peaks,
        size_hw=source.contract.input.size_hw,
        busiest_cells=tuple(busiest_cells.tolist()),
    )


def measure_peaks(graph: Graph, inputs: Iterable[np.ndarray]) -> dict[str, float]:
    """The largest |value| of every float tensor. It is reduced inside the graph, so no tensor is kept for it."""
    graph = graph.copy()
    tensors = _activations(graph)
    ends = [
        add_node(graph, op, [t], f"{t.name}/{op}", keepdims=0) for t in tensors for op in ("ReduceMin", "ReduceMax")
    ]
    run = graphs.runner(graph, ends)
    peaks = np.zeros(len(tensors))
    for images in inputs:
        peaks = np.maximum(peaks, np.abs(run(images)).reshape(-1, 2).max(axis=1))
    return {tensor.name: float(peak) for tensor, peak in zip(tensors, peaks, strict=True)}


def int8_inputs(graph: Graph) -> list[Tensor]:
    return list({node.inputs[0].name: node.inputs[0] for node in int8_convolutions(graph)}.values())


def _activations(graph: Graph) -> list[Tensor]:
    return [*graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs if graphs.is_float32(tensor))]


def _counted(data: CalibrationData, step: str, progress: Progress) -> Iterator[np.ndarray]:
    for done, images in enumerate(data):
        progress(step, done, data.count)
        yield images
    progress(step, data.count, data.count)
