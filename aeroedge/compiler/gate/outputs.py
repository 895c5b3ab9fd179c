"""A network's outputs in one form, whatever its contract; and the check of a graph's against the float model's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from aeroedge.compiler.gate.queries import nearest_queries
from aeroedge.core.contract import Contract, decoded, map_size_hw
from aeroedge.core.errors import ModelError
from aeroedge.core.prepared import Check, Precision
from aeroedge.runtime.backends.base import HostNetwork

# The median error, as a share of the float outputs' spread. docs/checks.md gives typical values.
_ERROR_LIMITS = {"fp32": 0.01, "fp16": 0.1, "bf16": 0.2, "int8": 0.3}
_MIN_RELATIVE_SPREAD = 0.05  # of the mean |value|
_MIN_SPREAD = 1e-6

# These are stored in the manifest with a refused graph, so they must suit both the command line and Python.
REMEDIES = {
    "fp32": "Try another backend.",
    "fp16": "Give calibration frames, so that layers with large values are kept in FP32, or set the precision to fp32.",
    "bf16": "Set the precision to fp32.",
    "int8": (
        "Calibrate on more frames like the drone's, get a table from aeroedge fine-tune, or set the precision to fp16."
    ),
}


@dataclass(frozen=True)
class CellOutputs:
    """One image's outputs in float32, with DFL decoded."""

    cells: np.ndarray  # (n,): indices into the dense head's cells
    logits: np.ndarray  # (classes, n)
    distances: np.ndarray  # (4, n); or (5, n), with an angle
    is_sparse: bool = False
    best_left_out: float = 0.0  # a sparse head's highest logit among the cells that it did not keep
    are_queries: bool = False

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(values).all() for values in (self.logits, self.distances, self.best_left_out))

    @property
    def sides(self) -> np.ndarray:
        """(4, n). An angle has its own unit, and its error would be lost among theirs, so it is compared apart."""
        return self.distances[:4]

    @property
    def angles(self) -> np.ndarray | None:
        """(1, n), in the head's coding; or None for plain boxes."""
        return self.distances[4:] if len(self.distances) > 4 else None

    @property
    def best_logits(self) -> np.ndarray:
        """(n,): each cell's highest."""
        return self.logits.max(axis=0)

    def take(self, positions: np.ndarray) -> "CellOutputs":
        return CellOutputs(self.cells[positions], self.logits[:, positions], self.distances[:, positions])


def run_by_cell(network: HostNetwork, contract: Contract, inputs: Sequence[np.ndarray]) -> list[CellOutputs]:
    """Each input's outputs. The inputs are repeated to fill the last batch, so that every place in it is tested."""
    outputs = []
    for start in range(0, len(inputs), contract.batch):
        batch = [inputs[index % len(inputs)] for index in range(start, start + contract.batch)]
        batch_logits, batch_distances = network(np.concatenate(batch))
        for logits, distances in zip(batch_logits, batch_distances, strict=True):
            outputs.append(_cell_outputs(logits.astype(np.float32), distances.astype(np.float32), contract))
    return outputs


def _cell_outputs(logits: np.ndarray, distances: np.ndarray, contract: Contract) -> CellOutputs:
    head = contract.head
    if not head.is_sparse:
        cells = np.arange(logits.shape[1])
        return CellOutputs(cells, logits, decoded(distances, head), are_queries=head.kind == "queries")
    # A sparse head's last column is not a cell: it holds the best logit that was left out.
    kept_distances = distances[:, :-1]
    return CellOutputs(
        cells=_dense_indices(kept_distances, contract),
        logits=logits[:, :-1],
        distances=decoded(kept_distances, head),
        is_sparse=True,
        best_left_out=float(logits[0, -1]),
    )


def _dense_indices(sparse_distances: np.ndarray, contract: Contract) -> np.ndarray:
    """Where each cell that a sparse head kept lies among the dense head's, or -1 if its place is not a valid one.

    The last three rows of `sparse_distances` are each cell's column, row and stride.
    """
    head = contract.head
    column, row = sparse_distances[-3:-1] + (0.5 - head.centre)
    stride = sparse_distances[-1]
    # Each level's kept cells are shared evenly among its anchors, in order.
    anchor = np.concatenate([np.arange(kept) * head.anchors // kept for kept in head.sparse])
    indices = np.full(len(stride), -1)
    level_start = 0
    for level_stride in head.strides:
        height, width = map_size_hw(contract.input.size_hw, level_stride)
        on_level = (stride == level_stride) & np.isfinite(column + row)
        indices[on_level] = level_start + (anchor[on_level] * height + row[on_level]) * width + column[on_level]
        level_start += head.anchors * height * width
    return indices


def align(found: CellOutputs, expected: CellOutputs, query_share: float = 1.0) -> tuple[CellOutputs, CellOutputs]:
    """Both, cut down to the cells that they share, in the same order.

    Queries are matched by similarity instead, and only the `query_share` that match best are kept.
    """
    if found.are_queries:
        nearest, costs = nearest_queries(found.logits, found.distances, expected.logits, expected.distances)
        best_matched = np.argsort(costs)[: round(query_share * len(nearest))]
        expected = expected.take(best_matched)
        found = found.take(nearest[best_matched])
        return replace(found, cells=expected.cells), expected
    _, found_positions, expected_positions = np.intersect1d(found.cells, expected.cells, return_indices=True)
    return found.take(found_positions), expected.take(expected_positions)


def align_all(
    found: Sequence[CellOutputs], expected: Sequence[CellOutputs], query_share: float = 1.0
) -> tuple[CellOutputs, CellOutputs]:
    """`align` for each image, with each side's images then concatenated."""
    found_parts = []
    expected_parts = []
    for image_found, image_expected in zip(found, expected, strict=True):
        found_part, expected_part = align(image_found, image_expected, query_share)
        found_parts.append(found_part)
        expected_parts.append(expected_part)
    return _concatenate(found_parts), _concatenate(expected_parts)


def _concatenate(parts: Sequence[CellOutputs]) -> CellOutputs:
    return CellOutputs(
        cells=np.concatenate([part.cells for part in parts]),
        logits=np.concatenate([part.logits for part in parts], axis=1),
        distances=np.concatenate([part.distances for part in parts], axis=1),
    )


def all_finite(outputs: Sequence[CellOutputs]) -> bool:
    return all(image_outputs.is_finite for image_outputs in outputs)


def check_against_float(
    found: Sequence[CellOutputs], expected: Sequence[CellOutputs], precision: Precision, backend: str, frames: str
) -> Check:
    """Raises ModelError if a dense graph is broken, as by an overflow or a wrong table. The gate measures accuracy.

    `backend` and `frames` say in words where `found` came from.
    """
    logit_error = distance_error = np.inf
    if all_finite(found):
        all_found, all_expected = align_all(found, expected)
        logit_error = _median_error(all_found.logits, all_expected.logits)
        distance_error = max(_median_error(all_found.sides, all_expected.sides), _angle_error(all_found, all_expected))
    worst_error = max(logit_error, distance_error)
    limit = _ERROR_LIMITS[precision]
    if worst_error > limit:
        problem = f"is off by {worst_error:.0%}" if np.isfinite(worst_error) else "overflows"
        raise ModelError(
            f"The {precision} engine was not installed: on {frames} it {problem}, where "
            f"{limit:.0%} of the float model's spread is allowed. {REMEDIES[precision]}"
        )
    return Check(ran=backend, frames=frames, logit_error=logit_error, distance_error=distance_error)


def _median_error(found: np.ndarray, expected: np.ndarray) -> float:
    """The median, because cells in the padding all err together and say nothing about the picture."""
    spread = max(expected.std(dtype=np.float64), min_spread(expected))
    return float(np.median(np.abs(found - expected)) / spread)


def _angle_error(found: CellOutputs, expected: CellOutputs) -> float:
    """The median, over a spread of 1: a radian, or a logit, which is at most 0.8 of one.

    The angles' own spread will not do, as it is near zero on frames with no objects.
    """
    if found.angles is None or expected.angles is None:
        return 0.0
    return float(np.median(np.abs(found.angles - expected.angles)))


def min_spread(values: np.ndarray) -> float:
    """A floor for the spread that an error is divided by. It serves untrained models, whose outputs hardly vary."""
    return max(_MIN_RELATIVE_SPREAD * np.abs(values).mean(dtype=np.float64), _MIN_SPREAD)
