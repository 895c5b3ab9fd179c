"""A network's outputs in one form, whatever its contract; and a graph's beside the float model's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from aeroedge.core.contract import Contract, mean_of_bins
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
    distances: np.ndarray  # (4, n)
    is_sparse: bool = False
    best_left_out: float = 0.0

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(values).all() for values in (self.logits, self.distances, self.best_left_out))

    def taking(self, positions: np.ndarray) -> "CellOutputs":
        return CellOutputs(self.cells[positions], self.logits[:, positions], self.distances[:, positions])

    def beside(self, other: "CellOutputs") -> tuple["CellOutputs", "CellOutputs"]:
        """Both, cut down to the cells that they share, in one order."""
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
    if not contract.head.sparse:
        return CellOutputs(np.arange(logits.shape[1]), logits, mean_of_bins(distances))
    column, row, stride = distances[-3:, :-1]
    cells, start = np.full(len(stride), -1), 0
    for level_stride in contract.head.strides:
        height, width = (-(-side // level_stride) for side in contract.input.size_hw)
        on_level = (stride == level_stride) & np.isfinite(column + row)
        cells[on_level] = start + row[on_level] * width + column[on_level]
        start += height * width
    return CellOutputs(cells, logits[:, :-1], mean_of_bins(distances[:-3, :-1]), True, float(logits[0, -1]))


def check_against_float(
    found: Sequence[CellOutputs], expected: Sequence[CellOutputs], precision: Precision, ran: str, frames: str
) -> Check:
    """Of a dense graph. It shows a broken one, as from an overflow or a wrong table; the gate measures accuracy."""
    ours, theirs = CellOutputs.joined(found), CellOutputs.joined(expected)
    errors = _median_error(ours.logits, theirs.logits), _median_error(ours.distances, theirs.distances)
    if max(errors) > _ERROR_LIMITS[precision]:
        problem = f"is off by {max(errors):.0%}" if np.isfinite(errors).all() else "overflows"
        raise ModelError(
            f"The {precision} engine was not installed: on {frames} it {problem}, where "
            f"{_ERROR_LIMITS[precision]:.0%} of the float model's spread is allowed. {REMEDIES[precision]}"
        )
    return Check(ran, frames, *errors)


def _median_error(found: np.ndarray, expected: np.ndarray) -> float:
    if not np.isfinite(found).all():
        return np.inf
    # The floor serves untrained models, whose outputs hardly vary.
    usual = max(expected.std(dtype=np.float64), 0.05 * np.abs(expected).mean(dtype=np.float64), 1e-6)
    # The median, because cells in the padding all err together and say nothing about the picture.
    return float(np.median(np.abs(found - expected)) / usual)
