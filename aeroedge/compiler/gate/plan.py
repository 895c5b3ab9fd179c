"""Whether a network computes its graph: a plan against the graph that it was built from, or a rewrite against its twin.

Two right ways of running one graph round differently, and INT8 turns small differences into whole steps. So the graph
is run twice here, with and without FP16's rounding. What those two differ by sets how far a plan may be off.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx

from aeroedge.compiler.gate.outputs import CellOutputs, run_by_cell, side_by_side
from aeroedge.compiler.rewrites.fp16 import with_explicit_rounding, without_rounding
from aeroedge.core.boxes import paired_ious
from aeroedge.core.contract import Contract, boxes_xyxy, scores_of
from aeroedge.core.errors import ModelError
from aeroedge.core.prepared import Precision
from aeroedge.runtime.backends.base import HostNetwork
from aeroedge.runtime.backends.onnxruntime import cpu_network
from aeroedge.runtime.detector import DEFAULT_CONFIDENCE

# Errors are root mean squares, as shares of the spread of a level's values. docs/engines.md says how these were set.
_NOISE_FACTOR = 2.0
_LEAST_TOLERANCE = {"fp32": 0.03, "fp16": 0.03, "bf16": 0.25, "int8": 0.05}
_JITTER = 5e-4  # of an input value: about what FP16 rounds it by
_FEWEST_BOXES, _MOST_BOXES = 5, 100  # of each input: its active cells, or else its best
_MOST_LOST = 0.04  # of those boxes, beyond the share that rounding alone loses
_LEAST_SCORE_KEPT, _LEAST_IOU = 0.25, 0.5
_LOGIT_ROUNDING = 0.02
_PAIRED_QUERIES = 0.8  # of the others, some were picked by one run and not by the other


class _Difference(NamedTuple):
    errors: dict[str, float]  # by tensor and level
    lost_share: float


class GraphReference:
    """What a graph gives for these inputs."""

    def __init__(
        self, graph: onnx.ModelProto, contract: Contract, precision: Precision, inputs: Sequence[np.ndarray]
    ) -> None:
        self._inputs, self._least_tolerance = inputs, _LEAST_TOLERANCE[precision]
        self._cells = contract.plain().cells()
        self._expected = self._run(cpu_network(with_explicit_rounding(graph).SerializeToString()), contract)
        rng = np.random.default_rng(0)
        jittered = [images * rng.normal(1, _JITTER, images.shape).astype(np.float32) for images in inputs]
        unrounded = run_by_cell(cpu_network(without_rounding(graph).SerializeToString()), contract, jittered)
        if not all(one.is_finite for one in self._expected):
            raise ModelError("Its graph overflows on the check patterns.")
        self._noise = self._difference(unrounded)

    def check(self, network: HostNetwork, contract: Contract) -> str:
        """Raises ModelError if `network` does not compute the graph. Otherwise says how near it is."""
        found = self._run(network, contract)
        if not all(one.is_finite for one in found):
            raise ModelError("It gives NaN or infinity where its graph does not.")
        errors, lost_share = self._difference(found)
        allowed = {name: max(_NOISE_FACTOR * self._noise.errors.get(name, 0), self._least_tolerance) for name in errors}
        worst = max(errors, key=lambda name: errors[name] / allowed[name])
        nearness = f"{worst} are {errors[worst]:.1%} off, where {allowed[worst]:.1%} is allowed"
        if errors[worst] > allowed[worst]:
            raise ModelError(f"It does not compute its graph: its {nearness}.")
        if lost_share > self._noise.lost_share + _MOST_LOST:
            raise ModelError(f"It does not compute its graph: it loses {lost_share:.0%} of the best boxes.")
        active = sum(map(_count_active, self._expected))
        return f"at worst its {nearness}; {len(self._inputs)} pictures, {active} cells with objects"

    def _run(self, network: HostNetwork, contract: Contract) -> list[CellOutputs]:
        return run_by_cell(network, contract, self._inputs)

    def _difference(self, found: list[CellOutputs]) -> _Difference:
        # A batch may hold the inputs more than once.
        expected = [self._expected[at % len(self._inputs)] for at in range(len(found))]
        pairs = list(zip(found, expected, strict=True))
        ours, theirs = side_by_side(found, expected, _PAIRED_QUERIES)
        strides, errors = self._cells[2, theirs.cells], {}
        for stride in np.unique(strides):
            level = strides == stride
            errors[f"logits at stride {stride:g}"] = _error(ours.logits[:, level], theirs.logits[:, level])
            errors[f"distances at stride {stride:g}"] = _error(ours.distances[:, level], theirs.distances[:, level])
        if not errors:
            raise ModelError("It does not compute its graph: it chooses other cells altogether.")
        # A sparse head that hid its overflow would lose boxes in silence.
        if left_out := [(a.best_left_out, b.best_left_out) for a, b in pairs if a.is_sparse and b.is_sparse]:
            error = np.abs(np.diff(left_out)).max() / _spread(theirs.logits)
            errors["logits of the cells left out"] = float(error) / 10  # one value varies far more than a mean
        return _Difference(errors, float(np.concatenate([self._lost(*pair) for pair in pairs]).mean()))

    def _lost(self, found: CellOutputs, expected: CellOutputs) -> np.ndarray:
        """For each expected box: whether it is missing, its score has collapsed, or it lies elsewhere."""
        count = np.clip(_count_active(expected), _FEWEST_BOXES, _MOST_BOXES)
        best = np.argsort(-expected.logits.max(axis=0))[:count]
        ours, theirs = found.beside(expected.taking(best))
        scores, wanted_scores = (scores_of(side.logits.max(axis=0)) for side in (ours, theirs))
        boxes, wanted_boxes = (boxes_xyxy(side.distances, self._cells[:, side.cells]).T for side in (ours, theirs))
        has_no_area = (wanted_boxes[:, 2:] <= wanted_boxes[:, :2]).any(axis=1)
        is_in_place = has_no_area | (paired_ious(boxes, wanted_boxes) >= _LEAST_IOU)
        is_kept = is_in_place & (scores >= _LEAST_SCORE_KEPT * wanted_scores)
        is_lost = ~np.isin(expected.cells[best], theirs.cells[is_kept])
        if found.is_sparse:  # it has not lost a cell that it tells of: the runtime then finishes the frame densely
            is_told_of = expected.logits.max(axis=0)[best] <= found.best_left_out + _LOGIT_ROUNDING
            is_lost &= np.isin(expected.cells[best], found.cells) | ~is_told_of
        return is_lost


def _count_active(outputs: CellOutputs) -> int:
    return int((scores_of(outputs.logits.max(axis=0)) > DEFAULT_CONFIDENCE).sum())


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.sqrt(np.mean((found - expected) ** 2, dtype=np.float64)) / _spread(expected))


def _spread(values: np.ndarray) -> float:
    """Within each row. The floor serves untrained models, whose outputs hardly vary."""
    within_rows = np.sqrt(values.var(axis=1, dtype=np.float64).mean())
    return float(max(within_rows, 0.05 * np.abs(values).mean(dtype=np.float64), 1e-6))
