"""Whether a network computes its graph: a plan against the graph it was built from, or a rewrite against its original.

Two right ways of running one graph round differently, and INT8 turns small differences into whole steps. So the graph
is run twice here, with and without FP16's rounding. What those two differ by sets how far a plan may be off.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx

from aeroedge.compiler.gate.outputs import CellOutputs, align, align_all, all_finite, min_spread, run_by_cell
from aeroedge.compiler.rewrites.fp16 import with_explicit_rounding, without_rounding
from aeroedge.core.boxes import paired_ious
from aeroedge.core.contract import Contract, boxes_xyxy, scores_of
from aeroedge.core.errors import ModelError
from aeroedge.core.prepared import Precision
from aeroedge.runtime.backends.base import HostNetwork
from aeroedge.runtime.backends.onnxruntime import cpu_network
from aeroedge.runtime.detector import DEFAULT_CONFIDENCE

# Errors are root mean squares, as shares of the spread of a level's values. docs/checks.md says what these catch.
_NOISE_FACTOR = 2.0  # the tolerance is this many times the error that rounding alone makes
_MIN_TOLERANCE = {"fp32": 0.03, "fp16": 0.03, "bf16": 0.25, "int8": 0.05}
_INPUT_JITTER = 5e-4  # of an input value: about what FP16 rounds it by
_MATCHED_QUERY_SHARE = 0.8  # of the others, some were picked by one run and not by the other
_LEFT_OUT_SLACK = 10  # the best logit left out is one value, which varies far more than a mean

# The boxes of each input that must not be lost: those of its active cells, or else its best.
_MIN_BOXES = 5
_MAX_BOXES = 100
_MAX_LOST_SHARE = 0.04  # of those boxes, beyond the share that rounding alone loses
_MIN_SCORE_RATIO = 0.25  # a box is lost if it has less of its score than this, or a lower IoU than the next
_MIN_IOU = 0.5
_LOGIT_ROUNDING = 0.02


class _Difference(NamedTuple):
    errors: dict[str, float]  # by tensor and level, such as "logits at stride 8"
    lost_share: float


class GraphReference:
    """What a graph gives for these inputs on the CPU, and how much rounding alone changes that."""

    def __init__(
        self, graph: onnx.ModelProto, contract: Contract, precision: Precision, inputs: Sequence[np.ndarray]
    ) -> None:
        self._inputs = inputs
        self._min_tolerance = _MIN_TOLERANCE[precision]
        self._cells = contract.plain().cells()  # (3, cells): x, y and stride
        self._expected = _run_on_cpu(with_explicit_rounding(graph), contract, inputs)
        if not all_finite(self._expected):
            raise ModelError("Its graph overflows on the check patterns.")
        rng = np.random.default_rng(0)
        jittered = [images * rng.normal(1, _INPUT_JITTER, images.shape).astype(np.float32) for images in inputs]
        self._noise = self._difference(_run_on_cpu(without_rounding(graph), contract, jittered))

    def check(self, network: HostNetwork, contract: Contract) -> str:
        """Raises ModelError if `network` does not compute the graph. Otherwise says how near it is."""
        found = run_by_cell(network, contract, self._inputs)
        if not all_finite(found):
            raise ModelError("It gives NaN or infinity where its graph does not.")
        errors, lost_share = self._difference(found)
        worst = max(errors, key=lambda name: errors[name] / self._tolerance(name))
        tolerance = self._tolerance(worst)
        summary = f"{worst} are {errors[worst]:.1%} off, where {tolerance:.1%} is allowed"
        if errors[worst] > tolerance:
            raise ModelError(f"It does not compute its graph: its {summary}.")
        if lost_share > self._noise.lost_share + _MAX_LOST_SHARE:
            raise ModelError(f"It does not compute its graph: it loses {lost_share:.0%} of the best boxes.")
        active_cells = sum(map(_count_active, self._expected))
        return f"at worst its {summary}; {len(self._inputs)} pictures, {active_cells} cells with objects"

    def _tolerance(self, error_name: str) -> float:
        return max(_NOISE_FACTOR * self._noise.errors.get(error_name, 0), self._min_tolerance)

    def _difference(self, found: list[CellOutputs]) -> _Difference:
        # A batch may hold the inputs more than once.
        expected = [self._expected[index % len(self._inputs)] for index in range(len(found))]
        all_found, all_expected = align_all(found, expected, _MATCHED_QUERY_SHARE)
        errors = self._errors_by_level(all_found, all_expected)
        if not errors:
            raise ModelError("It does not compute its graph: it chooses other cells altogether.")

        left_out_gaps = []
        is_lost = []
        for image_found, image_expected in zip(found, expected, strict=True):
            if image_found.is_sparse and image_expected.is_sparse:
                left_out_gaps.append(image_found.best_left_out - image_expected.best_left_out)
            is_lost.append(self._lost_boxes(image_found, image_expected))
        if left_out_gaps:  # a sparse head that understated what it left out would lose boxes in silence
            left_out_error = np.abs(left_out_gaps).max() / _spread(all_expected.logits)
            errors["logits of the cells left out"] = float(left_out_error) / _LEFT_OUT_SLACK
        return _Difference(errors, lost_share=float(np.concatenate(is_lost).mean()))

    def _errors_by_level(self, found: CellOutputs, expected: CellOutputs) -> dict[str, float]:
        """Of outputs that have been aligned."""
        errors = {}
        strides = self._cells[2, expected.cells]
        for stride in np.unique(strides):
            level = strides == stride
            level_name = f"at stride {stride:g}"
            errors[f"logits {level_name}"] = _rms_error(found.logits[:, level], expected.logits[:, level])
            errors[f"distances {level_name}"] = _rms_error(found.sides[:, level], expected.sides[:, level])
            if found.angles is not None and expected.angles is not None:
                errors[f"angles {level_name}"] = _rms_error(found.angles[:, level], expected.angles[:, level])
        return errors

    def _lost_boxes(self, found: CellOutputs, expected: CellOutputs) -> np.ndarray:
        """For each of the best expected boxes: whether it is missing, its score has collapsed, or it lies elsewhere."""
        box_count = np.clip(_count_active(expected), _MIN_BOXES, _MAX_BOXES)
        best = expected.take(np.argsort(-expected.best_logits)[:box_count])
        is_lost = ~np.isin(best.cells, self._reproduced_cells(found, best))
        if found.is_sparse:
            # A cell that was left out is not lost if `best_left_out` covers it: the runtime then runs the dense head.
            was_left_out = ~np.isin(best.cells, found.cells)
            is_covered = best.best_logits <= found.best_left_out + _LOGIT_ROUNDING
            is_lost &= ~(was_left_out & is_covered)
        return is_lost

    def _reproduced_cells(self, found: CellOutputs, expected: CellOutputs) -> np.ndarray:
        """The expected cells for which `found` has much the same box and score."""
        found, expected = align(found, expected)
        found_xyxy = self._boxes_xyxy(found)
        expected_xyxy = self._boxes_xyxy(expected)
        has_no_area = (expected_xyxy[:, 2:] <= expected_xyxy[:, :2]).any(axis=1)
        is_in_place = has_no_area | (paired_ious(found_xyxy, expected_xyxy) >= _MIN_IOU)
        keeps_score = scores_of(found.best_logits) >= _MIN_SCORE_RATIO * scores_of(expected.best_logits)
        return expected.cells[is_in_place & keeps_score]

    def _boxes_xyxy(self, outputs: CellOutputs) -> np.ndarray:
        """(n, 4), in the input's pixels."""
        return boxes_xyxy(outputs.distances, self._cells[:, outputs.cells]).T


def _run_on_cpu(graph: onnx.ModelProto, contract: Contract, inputs: Sequence[np.ndarray]) -> list[CellOutputs]:
    return run_by_cell(cpu_network(graph.SerializeToString()), contract, inputs)


def _count_active(outputs: CellOutputs) -> int:
    return int((scores_of(outputs.best_logits) > DEFAULT_CONFIDENCE).sum())


def _rms_error(found: np.ndarray, expected: np.ndarray) -> float:
    """As a share of the spread of `expected`."""
    mean_square = np.mean((found - expected) ** 2, dtype=np.float64)
    return float(np.sqrt(mean_square) / _spread(expected))


def _spread(values: np.ndarray) -> float:
    """The standard deviation within rows. A row is one class, or one side of the boxes."""
    within_rows = np.sqrt(values.var(axis=1, dtype=np.float64).mean())
    return float(max(within_rows, min_spread(values)))
