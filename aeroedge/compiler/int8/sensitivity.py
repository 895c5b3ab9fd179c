"""Measuring how far INT8 moves a model's scores and boxes: with all layers at once, or with each alone."""

from collections.abc import Mapping, Sequence

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.gate.queries import nearest_queries
from aeroedge.compiler.importing.source import Source
from aeroedge.compiler.int8.qdq import Int8Layer, with_int8
from aeroedge.compiler.rewrites.splits import without_splits
from aeroedge.core.contract import boxes_xyxy, scores_of
from aeroedge.core.progress import Progress
from aeroedge.runtime.backends.onnxruntime import cpu_network

_CROP_HW, _CROPS = (256, 384), 4
_CELLS = 300  # of each frame: the best, which are the only ones ever read
_DRIFT_WEIGHT, _BOX_WEIGHT = 4, 10  # beside the noise in the scores
_NEGLIGIBLE = 1e-4

Outputs = Sequence[np.ndarray]


class ErrorMeter:
    def __init__(self, source: Source, frames: Sequence[np.ndarray]) -> None:
        """`frames` are network inputs, the busiest first."""
        self._source, self._frames, self._cells = source, frames, source.contract.cells()
        self._expected = list(map(cpu_network(source.model.SerializeToString()), frames))
        self.graph = graphs.to_graph(without_splits(source.model))

    def error(self, layers: Mapping[str, Int8Layer]) -> float:
        """Made of squares, so that the errors of separate layers roughly add up."""
        network = cpu_network(graphs.to_model(with_int8(self.graph, layers)).SerializeToString())
        squares, weight = np.sum(list(map(self._sums, map(network, self._frames), self._expected)), axis=0)
        return float(f"{np.nan_to_num(squares / max(weight, 1e-9), nan=1):.3g}")

    def rank(self, layers: Mapping[str, Int8Layer], error_of_all: float, progress: Progress) -> dict[str, float]:
        """By layer: the error with that one alone in INT8."""
        errors = dict.fromkeys(layers, 0.0)
        if error_of_all > _NEGLIGIBLE:
            meter = self._on_crops()
            for done, (name, layer) in enumerate(layers.items(), 1):
                errors[name] = meter.error({name: layer})
                progress("Ranking the layers", done, len(layers))
        return errors

    def _on_crops(self) -> "ErrorMeter":
        """Around each frame's best cell, so that ranking takes no longer for a larger input."""
        source = self._source.no_larger_than(_CROP_HW)
        pairs = zip(self._frames[:_CROPS], self._expected, strict=False)
        return ErrorMeter(source, [_crop(*pair, self._cells, source.contract.input.size_hw) for pair in pairs])

    def _sums(self, found: Outputs, expected: Outputs) -> tuple[float, float]:
        """Drift is what is left when both sides' scores are sorted. It costs far more AP than noise does."""
        if self._source.contract.head.kind == "queries":
            nearest, _ = nearest_queries(found[0][0], found[1][0], expected[0][0], expected[1][0])
            found = [output[..., nearest] for output in found]
        logits, moved_logits = (side[0][0].max(axis=0) for side in (expected, found))
        cells = np.argsort(-np.maximum(logits, moved_logits))[:_CELLS]
        scores, moved_scores = (scores_of(side[cells]).astype(np.float64) for side in (logits, moved_logits))
        xyxy, moved = (boxes_xyxy(side[1][0][:, cells], self._cells[:, cells]) for side in (expected, found))
        sides = np.tile(np.maximum(xyxy[2:] - xyxy[:2], 4), (2, 1))
        noise, drift = (moved_scores - scores) ** 2, (np.sort(moved_scores) - np.sort(scores)) ** 2
        boxes = scores**2 * (((moved - xyxy) / sides) ** 2).sum(axis=0)
        return (noise + _DRIFT_WEIGHT * drift + _BOX_WEIGHT * boxes).sum(), float(scores @ scores)


def _crop(images: np.ndarray, outputs: Outputs, cells: np.ndarray, size_hw: tuple[int, int]) -> np.ndarray:
    best = [outputs[0][0].max(axis=0).argmax()]
    xyxy = boxes_xyxy(outputs[1][0][:, best], cells[:, best])
    centre_yx = np.nan_to_num(xyxy.reshape(2, 2).mean(axis=0)[::-1])
    top, left = np.clip(centre_yx - np.divide(size_hw, 2), 0, np.subtract(images.shape[2:], size_hw)).astype(int)
    return np.ascontiguousarray(images[..., top : top + size_hw[0], left : left + size_hw[1]])
