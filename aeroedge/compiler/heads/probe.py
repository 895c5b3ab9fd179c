"""Running a model on one generated image, to check that our decoding of its head gives its own results."""

from typing import NamedTuple

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Tensor
from aeroedge.compiler.heads.found import FoundHead
from aeroedge.compiler.rewrites.exactness import are_close
from aeroedge.core.contract import Contract, InputSpec, boxes_xyxy, radians_of, scores_of, turned_corners

# How far float32 rounding may part two ways of computing one value
_RELATIVE_TOLERANCE = 1e-3
_BOX_TOLERANCE_PX = 1e-2
_SCORE_TOLERANCE = 2e-6

# A table's first four rows are the box. The fifth may be objectness, or the best class's score.
_SCORE_ROW = 4
_ROWS_WITH_CLASS_ID = 6  # the box, the best score and its class id


class Decoded(NamedTuple):
    """What our decoding gives on the probe. Boxes are in input pixels."""

    scores: np.ndarray  # (classes, cells)
    xywh: np.ndarray  # (4, cells); or (5, cells) for oriented boxes, with the angle in radians
    xyxy: np.ndarray | None  # (4, cells); None for oriented boxes


class Probe:
    """A model's graph, to which recognisers add nodes, and the values of its tensors for the probe image."""

    def __init__(self, graph: Graph, spec: InputSpec) -> None:
        self.graph = graph
        self.spec = spec
        self.tail = graphs.tail(graph)  # the model's own, before any recogniser adds to it
        self._images = next(graphs.probe_inputs(spec))
        self._tables_by_cell_count: dict[int, list[np.ndarray]] = {}

    def values(self, tensors: list[Tensor]) -> list[np.ndarray]:
        if not tensors:
            return []
        run = graphs.runner(self.graph, tensors)
        return run(self._images)

    def model_tables(self, cell_count: int) -> list[np.ndarray]:
        """The model's own results for every cell, each as (rows, cells).

        They are its outputs. If it goes on to choose among its cells, they are the tensors inside its tail instead.
        """
        if cell_count not in self._tables_by_cell_count:
            if graphs.selects(self.tail):
                tensors = [tensor for node in self.tail for tensor in node.outputs]
            else:
                tensors = self.graph.outputs
            tables = [tensor for tensor in tensors if is_table(tensor, cell_count)]
            self._tables_by_cell_count[cell_count] = [as_table(values, cell_count) for values in self.values(tables)]
        return self._tables_by_cell_count[cell_count]

    def decode(self, found: FoundHead) -> Decoded:
        (logits,), (distances,) = self.values([found.logits, found.distances])
        scores = scores_of(logits)
        cells = Contract(self.spec, found.head).cells()
        xyxy = boxes_xyxy(distances, cells)
        size = xyxy[2:] - xyxy[:2]
        angle_coding = found.head.angle
        if angle_coding is None:
            centre = (xyxy[:2] + xyxy[2:]) / 2
            return Decoded(scores, xywh=np.vstack([centre, size]), xyxy=xyxy)
        centre = turned_corners(distances, cells, angle_coding).mean(axis=1).T
        radians = radians_of(distances[4], angle_coding)
        return Decoded(scores, xywh=np.vstack([centre, size, radians]), xyxy=None)

    def confirms(self, found: FoundHead) -> bool:
        """Whether our boxes and scores are ones that the model itself computes."""
        ours = self.decode(found)
        tables = self.model_tables(found.head.cell_count)
        if found.head.is_oriented:
            tables = _split_oriented_tables(tables, class_count=len(ours.scores))
        has_xywh = any(starts_with_boxes(table, ours.xywh) for table in tables)
        has_xyxy = ours.xyxy is not None and any(starts_with_boxes(table, ours.xyxy) for table in tables)
        has_scores = any(holds_scores(table, ours.scores) for table in tables)
        return (has_xywh or has_xyxy) and has_scores


def _split_oriented_tables(tables: list[np.ndarray], class_count: int) -> list[np.ndarray]:
    """An oriented model's table has xywh, the scores and the angle. Make one of xywh and angle, and one of scores."""
    parts = []
    for table in tables:
        if len(table) == 4 + class_count + 1:
            parts.append(np.vstack([table[:4], table[-1]]))
            parts.append(table[4:-1])
    return parts


def is_table(tensor: Tensor, cell_count: int) -> bool:
    """Whether it is a float matrix, axes of length 1 aside, with a row or a column for each cell."""
    if not (graphs.is_float32(tensor) and graphs.has_static_shape(tensor)):
        return False
    shape = graphs.shape_of(tensor)
    long_axes = len(shape) - shape.count(1)
    return cell_count in shape and long_axes <= 2


def as_table(values: np.ndarray, cell_count: int) -> np.ndarray:
    """(rows, cells), from the values of a tensor that `is_table`."""
    matrix = np.atleast_2d(values.squeeze())
    return matrix.T if len(matrix) == cell_count else matrix


def starts_with_boxes(table: np.ndarray, boxes: np.ndarray) -> bool:
    return are_close(table[: len(boxes)], boxes, rtol=_RELATIVE_TOLERANCE, atol=_BOX_TOLERANCE_PX)


def are_same_scores(found: np.ndarray, expected: np.ndarray) -> bool:
    return are_close(found, expected, rtol=_RELATIVE_TOLERANCE, atol=_SCORE_TOLERANCE)


def holds_scores(table: np.ndarray, scores: np.ndarray) -> bool:
    """Whether the table has these (classes, cells) scores, in any of the forms that exporters give them."""
    last_rows = table[-len(scores) :]
    if are_same_scores(last_rows, scores):
        return True
    if len(table) > _SCORE_ROW + 1:
        times_objectness = table[_SCORE_ROW] * table[_SCORE_ROW + 1 :]
        if are_same_scores(times_objectness, scores):
            return True
    best_scores = scores.max(axis=0)
    if len(table) == 1:
        return are_same_scores(table[0], best_scores)
    if len(table) == _ROWS_WITH_CLASS_ID:
        return are_same_scores(table[_SCORE_ROW], best_scores)
    return False
