"""Running a model on one generated picture, to see whether we have read its head rightly."""

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Tensor
from aeroedge.compiler.heads.found import FoundHead
from aeroedge.core.contract import Contract, InputSpec, boxes_xyxy, radians_of, scores_of, turned_corners

_SHARE_OFF, _PIXELS_OFF, _SCORE_OFF = 1e-3, 1e-2, 2e-6  # what float32 may do to two ways of computing one value


class Probe:
    def __init__(self, graph: Graph, spec: InputSpec) -> None:
        self.graph, self.spec, self.tail = graph, spec, graphs.tail(graph)
        self._images = next(graphs.probe_inputs(spec))
        self._rows: dict[int, list[np.ndarray]] = {}

    def values(self, tensors: list[Tensor]) -> list[np.ndarray]:
        return graphs.runner(self.graph, tensors)(self._images) if tensors else []

    def own_rows(self, cell_count: int) -> list[np.ndarray]:
        """What the model returns for every cell, each as (rows, cells).

        A model that goes on to choose among its cells has them all only on the way.
        """
        if cell_count not in self._rows:
            on_the_way = [tensor for node in self.tail for tensor in node.outputs]
            tensors = on_the_way if graphs.selects(self.tail) else self.graph.outputs
            tensors = [x for x in tensors if graphs.is_float32(x) and has_cells(x, cell_count)]
            self._rows[cell_count] = [as_rows(values, cell_count) for values in self.values(tensors)]
        return self._rows[cell_count]

    def scores_and_boxes(self, found: FoundHead) -> tuple[np.ndarray, list[np.ndarray]]:
        """(classes, cells), and the (4, cells) boxes in each form that a model may have them in."""
        logits, distances = (values[0] for values in self.values([found.logits, found.distances]))
        cells = Contract(self.spec, found.head).cells()
        xyxy = boxes_xyxy(distances, cells)
        centre, size = (xyxy[:2] + xyxy[2:]) / 2, xyxy[2:] - xyxy[:2]
        if not found.head.angle:
            return scores_of(logits), [xyxy, np.vstack([centre, size])]
        centre = turned_corners(distances, cells, found.head.angle).mean(axis=1).T
        return scores_of(logits), [np.vstack([centre, size, radians_of(distances[4], found.head.angle)])]

    def confirms(self, found: FoundHead) -> bool:
        """Whether our boxes and scores are ones that the model itself computes."""
        scores, box_forms = self.scores_and_boxes(found)
        theirs = self.own_rows(found.head.cell_count)
        if found.head.is_oriented:  # the angle follows the scores
            theirs = [rows for rows in theirs if len(rows) == 5 + len(scores)]
            theirs = [part for rows in theirs for part in (rows[[0, 1, 2, 3, -1]], rows[4:-1])]
        return any(starts_with(rows, boxes) for rows in theirs for boxes in box_forms) and holds_scores(theirs, scores)


def has_cells(tensor: Tensor, cell_count: int) -> bool:
    """Whether it is a table with a row or a column for each cell."""
    shape = list(tensor.shape or ())
    return all(isinstance(side, int) for side in shape) and cell_count in shape and len(shape) - shape.count(1) <= 2


def as_rows(values: np.ndarray, cell_count: int) -> np.ndarray:
    table = np.atleast_2d(values.squeeze())
    return table.T if len(table) == cell_count else table


def starts_with(rows: np.ndarray, boxes: np.ndarray) -> bool:
    return len(rows) >= len(boxes) and np.allclose(rows[: len(boxes)], boxes, _SHARE_OFF, _PIXELS_OFF)


def are_same_scores(one: np.ndarray, other: np.ndarray) -> bool:
    return one.shape == other.shape and np.allclose(one, other, _SHARE_OFF, _SCORE_OFF)


def holds_scores(theirs: list[np.ndarray], scores: np.ndarray) -> bool:
    """As the last rows of a table, perhaps still to be multiplied by objectness; or each cell's best alone."""
    for rows in theirs:
        if are_same_scores(rows[-len(scores) :], scores):
            return True
        if len(rows) > 5 and are_same_scores(rows[4] * rows[5:], scores):
            return True
        if len(rows) in (1, 6) and are_same_scores(rows[0 if len(rows) == 1 else 4], scores.max(axis=0)):
            return True
    return False
