"""A network's outputs in one form, whatever its contract; and a graph's beside the float model's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from aeroedge.compiler.gate.queries import nearest_queries
from aeroedge.core.contract import Contract, decoded, map_size_hw
from aeroedge.core.errors import ModelError
from aeroedge.core.prepared import Check, Precision
from aeroedge.runtime.backends.base import HostNetwork

# docs/engines.md gives typical values.
_ERROR_LIMITS = {"fp32": 0.01, "fp16": 0.1, "bf16": 0.2, "int8": 0.3}
REMEDIES = {
    "fp32": "Try another --backend.",
    "fp16": "Give --calibration frames so that large layers are found and kept in FP32, or use --precision fp32.",
    "bf16": "Use --precision fp32.",
    "int8": "Calibrate on more frames like the drone's, get a table from aeroedge fine-tune, or use --precision fp16.",
}


@dataclass(frozen=True)
class CellOutputs:
    """One image's outputs in float32, with DFL decoded."""

    cells: np.ndarray  # (n,): positions among the dense head's cells
    logits: np.ndarray  # (classes, n)
    distances: np.ndarray  # (4, n); or (5, n), with an angle
    is_sparse: bool = False
    best_left_out: float = 0.0
    are_queries: bool = False

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(values).all() for values in (self.logits, self.distances, self.best_left_out))

    def taking(self, positions: np.ndarray) -> "CellOutputs":
        return CellOutputs(self.cells[positions], self.logits[:, positions], self.distances[:, positions])

    def beside(self, other: "CellOutputs", share: float = 1.0) -> tuple["CellOutputs", "CellOutputs"]:
        """Both, cut down to the cells that they share, in one order. Of queries, the `share` that pair best."""
        if self.are_queries:
            nearest, unlikeness = nearest_queries(self.logits, self.distances, other.logits, other.distances)
            paired = np.argsort(unlikeness)[: round(share * len(nearest))]
            return replace(self.taking(nearest[paired]), cells=other.cells[paired]), other.taking(paired)
        _, ours, theirs = np.intersect1d(self.cells, other.cells, return_indices=True)
        return self.taking(ours), other.taking(theirs)

    @staticmethod
    def joined(parts: Sequence["CellOutputs"]) -> "CellOutputs":
        return CellOutputs(
            np.concatenate([one.cells for one in parts]),
            np.concatenate([one.logits for one in parts], axis=1),
            np.concatenate([one.distances for one in parts], axis=1),
        )


def run_by_cell(network: HostNetwork, contract: Contract, inputs: Sequence[np.ndarray]) -> list[CellOutputs]:
    """Each input's outputs. The inputs are repeated to fill the last batch, so that every place in it is tried."""
    found = []
    for start in range(0, len(inputs), contract.batch):
        batch = [inputs[at % len(inputs)] for at in range(start, start + contract.batch)]
        for logits, distances in zip(*network(np.concatenate(batch)), strict=True):
            found.append(_by_cell(logits.astype(np.float32), distances.astype(np.float32), contract))
    return found


def _by_cell(logits: np.ndarray, distances: np.ndarray, contract: Contract) -> CellOutputs:
    head = contract.head
    if not head.is_sparse:
        cells = np.arange(logits.shape[1])
        return CellOutputs(cells, logits, decoded(distances, head), are_queries=head.kind == "queries")
    column, row = distances[-3:-1, :-1] + (0.5 - head.centre)
    stride = distances[-1, :-1]
    anchor = np.concatenate([np.arange(count) * head.anchors // count for count in head.sparse])
    cells, start = np.full(len(stride), -1), 0
    for level_stride in head.strides:
        height, width = map_size_hw(contract.input.size_hw, level_stride)
        on_level = (stride == level_stride) & np.isfinite(column + row)
        cells[on_level] = start + (anchor[on_level] * height + row[on_level]) * width + column[on_level]
        start += head.anchors * height * width
    return CellOutputs(cells, logits[:, :-1], decoded(distances[:, :-1], head), True, float(logits[0, -1]))


def side_by_side(
    found: Sequence[CellOutputs], expected: Sequence[CellOutputs], share: float = 1.0
) -> tuple[CellOutputs, CellOutputs]:
    """All images' outputs joined, with the same cells on both sides."""
    pairs = [ours.beside(theirs, share) for ours, theirs in zip(found, expected, strict=True)]
    return CellOutputs.joined([ours for ours, _ in pairs]), CellOutputs.joined([theirs for _, theirs in pairs])


def check_against_float(
    found: Sequence[CellOutputs], expected: Sequence[CellOutputs], precision: Precision, ran: str, frames: str
) -> Check:
    """Of a dense graph. It shows a broken one, as from an overflow or a wrong table; the gate measures accuracy."""
    ours, theirs = side_by_side(found, expected)
    errors = np.inf, np.inf
    if all(one.is_finite for one in found):
        errors = _median_error(ours.logits, theirs.logits), _median_error(ours.distances, theirs.distances)
    if max(errors) > _ERROR_LIMITS[precision]:
        problem = f"is off by {max(errors):.0%}" if np.isfinite(errors).all() else "overflows"
        raise ModelError(
            f"The {precision} engine was not installed: on {frames} it {problem}, where "
            f"{_ERROR_LIMITS[precision]:.0%} of the float model's spread is allowed. {REMEDIES[precision]}"
        )
    return Check(ran, frames, *errors)


def _median_error(found: np.ndarray, expected: np.ndarray) -> float:
    # The floor serves untrained models, whose outputs hardly vary.
    usual = max(expected.std(dtype=np.float64), 0.05 * np.abs(expected).mean(dtype=np.float64), 1e-6)
    # The median, because cells in the padding all err together and say nothing about the picture.
    return float(np.median(np.abs(found - expected)) / usual)
