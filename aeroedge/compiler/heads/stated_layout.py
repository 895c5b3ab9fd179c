"""Heads that decode boxes in a way of their own. The user states the layout, and we work back from the output."""

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, NodeMaker, Tensor
from aeroedge.compiler.heads.found import FoundHead
from aeroedge.compiler.heads.probe import Probe, are_same_scores, starts_with_boxes
from aeroedge.compiler.importing.options import Layout
from aeroedge.core.contract import Head
from aeroedge.core.errors import ModelError
from aeroedge.core.option_names import option

_PREFIX = "aeroedge/stated/"
_SMALLEST_SCORE = 1e-7  # keeps the logits of 0 and of 1 finite
_OBJECTNESS_ROW = slice(4, 5)

# What the boxes of all cells look like on the probe: mostly small, and spread over the image.
LARGEST_NORMALISED_COORDINATE = 2  # up to this, coordinates are fractions of the image, not pixels
XYXY_SHARE = 0.95  # rows 2 and 3 exceed rows 0 and 1 more often than this in xyxy, and seldom in xywh
_MOST_NEGATIVE_SIZES = 0.25  # as a share of all widths and heights
_LEAST_SPREAD = 0.25  # of the input's width or height


def cut_stated_layout(probe: Probe, layout: Layout, class_names: tuple[str, ...] | None) -> FoundHead:
    """Turn the model's scores back into logits, and its boxes into distances from the origin."""
    if not class_names:
        raise ModelError(
            f"With {option('layout', layout)}, give {option('class_names')} too: they show which channels are scores."
        )
    first_class = _first_class_row(layout)
    row_count = first_class + len(class_names)
    make = NodeMaker(probe.graph, _PREFIX)
    table, cell_count = _concat_outputs(probe.graph, make, row_count, layout)
    (values,) = probe.values([table])
    problem = _layout_problem(probe, values[0], layout)
    if problem:
        raise ModelError(
            f"The model does not fit layout {layout}: {problem}. "
            f"Check {option('layout')}, or correct the model's output."
        )

    scores = make.slice(table, first_class, row_count, axis=1)
    if layout == "xywh-objectness":
        objectness = make.slice(table, 4, 5, axis=1)
        scores = make("Mul", scores, objectness)
    scores = make("Clip", scores, _SMALLEST_SCORE, 1 - _SMALLEST_SCORE)
    odds = make("Div", scores, make("Sub", 1.0, scores))
    logits = make("Log", odds)
    distances = distances_from_origin(make, table, is_xyxy=layout == "xyxy")
    head = Head(class_names, cell_count, strides=(), needs_nms=True, kind="boxes", family=f"stated as {layout}")
    return FoundHead(logits, distances, head)


def check_stated_layout(probe: Probe, layout: Layout, found: FoundHead) -> None:
    """For a head that was recognised. It needs no layout, but a wrong one shows that the user has made a mistake."""
    if not _returns_layout(probe, layout, found):
        raise ModelError(
            f"The model does not return layout {layout}. "
            f"Its head is known ({found.head.family}): leave {option('layout')} out."
        )


def _returns_layout(probe: Probe, layout: Layout, found: FoundHead) -> bool:
    tables = probe.model_tables(found.head.cell_count)
    if not tables:
        return False
    boxes_first = sorted(tables, key=lambda table: len(table) != 4)
    table = np.vstack(boxes_first)
    ours = probe.decode(found)
    our_boxes = ours.xyxy if layout == "xyxy" and ours.xyxy is not None else ours.xywh

    stated_scores = table[_first_class_row(layout) :]
    if layout == "xywh-objectness" and len(stated_scores) > 0:
        objectness = table[_OBJECTNESS_ROW]
        is_whole_score = are_same_scores(objectness, ours.scores)  # as in a YOLOv5 with one class
        stated_scores = objectness if is_whole_score else stated_scores * objectness
    return starts_with_boxes(table, our_boxes) and are_same_scores(stated_scores, ours.scores)


def distances_from_origin(make: NodeMaker, table: Tensor, is_xyxy: bool) -> Tensor:
    """(1, 4, cells) of -x1, -y1, x2 and y2, from a (1, rows, cells) table that starts with boxes in pixels."""
    if is_xyxy:
        min_xy = make.slice(table, 0, 2, axis=1)
        max_xy = make.slice(table, 2, 4, axis=1)
        return make("Concat", make("Neg", min_xy), max_xy, axis=1)
    centre = make.slice(table, 0, 2, axis=1)
    size = make.slice(table, 2, 4, axis=1)
    half_size = make("Mul", size, 0.5)
    negated_min_xy = make("Sub", half_size, centre)
    max_xy = make("Add", centre, half_size)
    return make("Concat", negated_min_xy, max_xy, axis=1)


def _first_class_row(layout: Layout) -> int:
    return 5 if layout == "xywh-objectness" else 4


def _concat_outputs(graph: Graph, make: NodeMaker, row_count: int, layout: Layout) -> tuple[Tensor, int]:
    """All 3-D outputs (one tensor, or boxes and scores apart) as one (1, rows, cells), and the number of cells."""
    outputs = [output for output in graph.outputs if len(graphs.shape_of(output)) == 3]
    if all(graphs.has_static_shape(output) for output in outputs):
        for row_axis, cell_axis in ((1, 2), (2, 1)):
            cell_counts = {output.shape[cell_axis] for output in outputs}
            total_rows = sum(output.shape[row_axis] for output in outputs)
            if len(cell_counts) != 1 or total_rows != row_count:
                continue
            boxes_first = sorted(outputs, key=lambda output: output.shape[row_axis] != 4)
            table = make("Concat", *boxes_first, axis=row_axis)
            if row_axis == 2:
                table = make("Transpose", table, perm=[0, 2, 1])
            return table, cell_counts.pop()
    shapes = [list(graphs.shape_of(output)) for output in graph.outputs]
    raise ModelError(
        f"The model returns {shapes}, but layout {layout} with these class names needs {row_count} channels a box. "
        f"Check {option('layout')} and {option('class_names')}; keypoints, angles and masks are not supported."
    )


def _layout_problem(probe: Probe, table: np.ndarray, layout: Layout) -> str | None:
    """Why the model's (rows, cells) output on the probe cannot be in this layout, or None if it can."""
    for output in probe.graph.outputs:
        if graphs.with_op(graphs.decoding_of(probe.graph, output), "ArgMax"):
            return "it returns a class id for each box, where the layout has a score for each class"

    scores = table[4:]
    if not (scores.min() >= 0 and scores.max() <= 1):  # written so that NaN fails too
        return f"its scores run from {scores.min():.3g} to {scores.max():.3g}, not from 0 to 1"

    boxes = table[:4]
    if np.abs(boxes).max() <= LARGEST_NORMALISED_COORDINATE:
        return "its boxes are fractions of the image, not pixels"
    sizes = boxes[2:] - boxes[:2] if layout == "xyxy" else boxes[2:]
    if (sizes < 0).mean() > _MOST_NEGATIVE_SIZES:
        return "many of its boxes would end before they start"
    height, width = probe.spec.size_hw
    spread_xy = np.ptp(boxes[:2], axis=1) / (width, height)
    if spread_xy.max() < _LEAST_SPREAD:
        return "all its boxes would lie in one spot, so they are not decoded to pixels"
    if layout != "xyxy" and (boxes[2:] > boxes[:2]).mean() > XYXY_SHARE:
        return "nearly every box would be larger than its distance from the corner, so they are xyxy"
    return None
