"""Heads that decode boxes in a way of their own. The user states the layout, and we work back from the output."""

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, NodeMaker, Tensor
from aeroedge.compiler.heads.found import FoundHead
from aeroedge.compiler.heads.probe import Probe, are_same_scores, starts_with
from aeroedge.compiler.importing.options import Layout
from aeroedge.core.contract import Head
from aeroedge.core.errors import ModelError

_OURS = "aeroedge/stated/"
_LEAST_SCORE = 1e-7  # keeps the logit of 0 and of 1 finite
_LEAST_SPAN = 0.25  # of the input's sides: how far apart the boxes of all cells must lie


def cut_stated_layout(probe: Probe, layout: Layout, class_names: tuple[str, ...] | None) -> FoundHead:
    if not class_names:
        raise ModelError(f"With --layout {layout}, give --class-names too: they show which channels are scores.")
    node, first_class = NodeMaker(probe.graph, _OURS), _first_class(layout)
    rows, cell_count = _rows(probe.graph, node, first_class + len(class_names), layout)
    _check_values(probe, probe.values([rows])[0][0], layout)

    scores = node.slice(rows, first_class, first_class + len(class_names), axis=1)
    if layout == "xywh-objectness":
        scores = node("Mul", scores, node.slice(rows, 4, 5, axis=1))
    scores = node("Clip", scores, _LEAST_SCORE, 1 - _LEAST_SCORE)
    logits = node("Log", node("Div", scores, node("Sub", 1.0, scores)))
    head = Head(class_names, cell_count, (), True, kind="boxes", family=f"stated as {layout}")
    return FoundHead(logits, distances_from_origin(node, rows, is_xyxy=layout == "xyxy"), head)


def check_stated_layout(probe: Probe, layout: Layout, found: FoundHead) -> None:
    """Against a head that was recognised. The layout is then not needed, but one that is wrong shows a mistake."""
    scores, box_forms = probe.scores_and_boxes(found)
    boxes = box_forms[0 if layout == "xyxy" else -1]
    tables = sorted(probe.own_rows(found.head.cell_count), key=lambda table: len(table) != 4)
    rows = np.vstack(tables) if tables else np.zeros((0, 0))
    stated_scores = rows[_first_class(layout) :]
    if layout == "xywh-objectness" and len(rows) > 5:
        stated_scores = rows[4:5] if are_same_scores(rows[4:5], scores) else stated_scores * rows[4]
    if not (starts_with(rows, boxes) and are_same_scores(stated_scores, scores)):
        raise ModelError(
            f"The model does not return layout {layout}. Its head is known ({found.head.family}): leave --layout out."
        )


def distances_from_origin(node: NodeMaker, rows: Tensor, is_xyxy: bool) -> Tensor:
    """From (1, 4 or more, cells) that start with boxes in pixels."""
    first, second = node.slice(rows, 0, 2, axis=1), node.slice(rows, 2, 4, axis=1)
    if is_xyxy:
        return node("Concat", node("Neg", first), second, axis=1)
    half_size = node("Mul", second, 0.5)
    return node("Concat", node("Sub", half_size, first), node("Add", first, half_size), axis=1)


def _first_class(layout: Layout) -> int:
    return 5 if layout == "xywh-objectness" else 4


def _rows(graph: Graph, node: NodeMaker, channel_count: int, layout: Layout) -> tuple[Tensor, int]:
    """All 3-D outputs (one tensor, or boxes and scores apart) joined as (1, channels, cells)."""
    outputs = [output for output in graph.outputs if len(output.shape or ()) == 3]
    for channel_axis, cell_axis in ((1, 2), (2, 1)):
        cells = {output.shape[cell_axis] for output in outputs}
        static = all(isinstance(side, int) for output in outputs for side in output.shape)
        if static and len(cells) == 1 and sum(output.shape[channel_axis] for output in outputs) == channel_count:
            boxes_first = sorted(outputs, key=lambda output: output.shape[channel_axis] != 4)
            rows = node("Concat", *boxes_first, axis=channel_axis)
            if channel_axis == 2:
                rows = node("Transpose", rows, perm=[0, 2, 1])
            return rows, cells.pop()
    raise ModelError(
        f"The model returns {[list(output.shape or ()) for output in graph.outputs]}, but layout {layout} with these "
        f"class names needs {channel_count} channels a box. Check --layout and --class-names; "
        "keypoints, angles and masks are not supported."
    )


def _check_values(probe: Probe, rows: np.ndarray, layout: Layout) -> None:
    boxes, scores = rows[:4], rows[4:]
    sizes = boxes[2:] - boxes[:2] if layout == "xyxy" else boxes[2:]
    span_xy = np.ptp(boxes[:2], axis=1) / probe.spec.size_hw[::-1]
    returned = [node for output in probe.graph.outputs for node in graphs.decoding_of(probe.graph, output)]
    if any(node.op == "ArgMax" for node in returned):
        problem = "it returns a class id for each box, where the layout has a score for each class"
    elif not (scores.min() >= 0 and scores.max() <= 1):
        problem = f"its scores run from {scores.min():.3g} to {scores.max():.3g}, not from 0 to 1"
    elif np.abs(boxes).max() <= 2:
        problem = "its boxes are fractions of the image, not pixels"
    elif (sizes < 0).mean() > 0.25:
        problem = "many of its boxes would end before they start"
    elif span_xy.max() < _LEAST_SPAN:
        problem = "all its boxes would lie in one spot, so they are not decoded to pixels"
    elif layout != "xyxy" and (boxes[2:] > boxes[:2]).mean() > 0.95:
        problem = "nearly every box would be larger than its distance from the corner, so they are xyxy"
    else:
        return
    raise ModelError(f"The model does not fit layout {layout}: {problem}. Check --layout, or mend the model's output.")
