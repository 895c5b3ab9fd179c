"""Measuring how far INT8 moves a model's scores and boxes: with all layers at once, or with each alone."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.gate.queries import nearest_queries
from aeroedge.compiler.importing.source import Source
from aeroedge.compiler.int8.qdq import Int8Layer, with_int8
from aeroedge.compiler.rewrites.splits import without_splits
from aeroedge.core.contract import boxes_xyxy, radians_of, scores_of
from aeroedge.core.progress import Progress
from aeroedge.runtime.backends.base import HostNetwork
from aeroedge.runtime.backends.onnxruntime import cpu_network

_CROP_HW = (256, 384)
_CROP_COUNT = 4
_BEST_CELLS = 300  # of each frame. Only the best are ever read.
_DRIFT_WEIGHT = 4  # this and the next are relative to the noise in the scores
_BOX_WEIGHT = 10
_MIN_BOX_SIDE_PX = 4  # a box's movement is divided by its size
_NEGLIGIBLE_ERROR = 1e-4


class _Outputs(NamedTuple):
    """Of one image."""

    logits: np.ndarray  # (classes, cells)
    distances: np.ndarray  # (4, cells); or (5, cells), with an angle


class ErrorMeter:
    """Measures the output error of a quantized graph against the float model. docs/int8.md defines that error."""

    def __init__(self, source: Source, frames: Sequence[np.ndarray]) -> None:
        """`frames` are network inputs, those with the most objects first."""
        self._source = source
        self._frames = frames
        self._cells = source.contract.cells()
        self._float_outputs = self._run(cpu_network(source.model.SerializeToString()))
        self.graph = graphs.to_graph(without_splits(source.model))

    def error(self, layers: Mapping[str, Int8Layer]) -> float:
        """With these layers in INT8. It is made of squares, so the errors of separate layers roughly add up."""
        model = graphs.to_model(with_int8(self.graph, layers))
        int8_outputs = self._run(cpu_network(model.SerializeToString()))
        sums_by_frame = [
            self._frame_sums(found, expected) for found, expected in zip(int8_outputs, self._float_outputs, strict=True)
        ]
        squared_error, squared_scores = np.sum(sums_by_frame, axis=0)
        error = np.nan_to_num(squared_error / max(squared_scores, 1e-9), nan=1)
        return float(f"{error:.3g}")  # three significant digits

    def error_by_layer(
        self, layers: Mapping[str, Int8Layer], error_of_all: float, progress: Progress
    ) -> dict[str, float]:
        """The error with each layer alone in INT8. `error_of_all` is that with all of them."""
        errors = dict.fromkeys(layers, 0.0)
        if error_of_all > _NEGLIGIBLE_ERROR:
            meter = self._on_crops()
            for done, (name, layer) in enumerate(layers.items(), 1):
                errors[name] = meter.error({name: layer})
                progress("Ranking the layers", done, len(layers))
        return errors

    def _run(self, network: HostNetwork) -> list[_Outputs]:
        outputs = []
        for images in self._frames:
            logits, distances = network(images)
            outputs.append(_Outputs(logits[0], distances[0]))
        return outputs

    def _on_crops(self) -> "ErrorMeter":
        """A meter on a crop of each of the first frames, so that ranking takes no longer for a larger input."""
        source = self._source.no_larger_than(_CROP_HW)
        crops = [
            self._crop_around_best_box(images, outputs, source.contract.input.size_hw)
            for images, outputs in zip(self._frames[:_CROP_COUNT], self._float_outputs, strict=False)
        ]
        return ErrorMeter(source, crops)

    def _crop_around_best_box(self, images: np.ndarray, outputs: _Outputs, crop_hw: tuple[int, int]) -> np.ndarray:
        best_cell = outputs.logits.max(axis=0).argmax()
        corners_xy = self._boxes_xyxy(outputs, np.array([best_cell])).reshape(2, 2)
        centre_yx = np.nan_to_num(corners_xy.mean(axis=0)[::-1])
        max_top_left = np.subtract(images.shape[2:], crop_hw)
        top, left = np.clip(centre_yx - np.divide(crop_hw, 2), 0, max_top_left).astype(int)
        height, width = crop_hw
        return np.ascontiguousarray(images[..., top : top + height, left : left + width])

    def _frame_sums(self, found: _Outputs, expected: _Outputs) -> tuple[float, float]:
        """One frame's squared error, and its squared float scores, each summed over its best cells."""
        if self._source.contract.head.kind == "queries":
            nearest, _ = nearest_queries(found.logits, found.distances, expected.logits, expected.distances)
            found = _Outputs(found.logits[:, nearest], found.distances[:, nearest])
        expected_logits = expected.logits.max(axis=0)
        found_logits = found.logits.max(axis=0)
        best_cells = np.argsort(-np.maximum(expected_logits, found_logits))[:_BEST_CELLS]

        expected_scores = scores_of(expected_logits[best_cells]).astype(np.float64)
        found_scores = scores_of(found_logits[best_cells]).astype(np.float64)
        noise = (found_scores - expected_scores) ** 2
        # Drift is what is left when both sides' scores are sorted. It costs far more AP than noise does.
        drift = (np.sort(found_scores) - np.sort(expected_scores)) ** 2

        box_error = expected_scores**2 * self._squared_movement(found, expected, best_cells)
        squared_error = noise + _DRIFT_WEIGHT * drift + _BOX_WEIGHT * box_error
        return squared_error.sum(), float(expected_scores @ expected_scores)

    def _squared_movement(self, found: _Outputs, expected: _Outputs, cells: np.ndarray) -> np.ndarray:
        """For each cell: how far its box's sides have moved, relative to the box's size, squared and summed."""
        expected_xyxy = self._boxes_xyxy(expected, cells)
        found_xyxy = self._boxes_xyxy(found, cells)
        size_wh = np.maximum(expected_xyxy[2:] - expected_xyxy[:2], _MIN_BOX_SIDE_PX)
        relative_shift = (found_xyxy - expected_xyxy) / np.tile(size_wh, (2, 1))
        movement = (relative_shift**2).sum(axis=0)

        coding = self._source.contract.head.angle
        if coding is None:
            return movement
        # A turn moves the ends of each side by half its length times the sine, so it costs a long box the most.
        turn_radians = radians_of(found.distances[4, cells], coding) - radians_of(expected.distances[4, cells], coding)
        relative_swing = np.sin(turn_radians) * (size_wh / 2) / size_wh[::-1]  # (2, cells): each for a pair of sides
        return movement + 2 * (relative_swing**2).sum(axis=0)

    def _boxes_xyxy(self, outputs: _Outputs, cells: np.ndarray) -> np.ndarray:
        """(4, len(cells)), in the input's pixels."""
        return boxes_xyxy(outputs.distances[:, cells], self._cells[:, cells])
