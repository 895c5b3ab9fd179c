"""Heads that decode boxes in a way of their own. The user states the layout, and we work back from the output."""

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Tensor, add_node
from aeroedge.compiler.importing.options import Layout
from aeroedge.core.contract import InputSpec
from aeroedge.core.errors import ModelError

_OURS = "aeroedge/stated/"
_LEAST_SCORE = 1e-7  # keeps the logit of 0 and of 1 finite


def cut_stated_layout(
    graph: Graph, spec: InputSpec, layout: Layout, class_names: tuple[str, ...] | None
) -> tuple[Tensor, Tensor, int, int]:
    """Logits, distances from the origin, and the numbers of classes and cells."""
    if not class_names:
        raise ModelError(f"With --layout {layout}, give --class-names too: they show which channels are scores.")
    first_class = 5 if layout == "xywh-objectness" else 4
    rows, cell_count = _rows(graph, first_class + len(class_names), layout)
    _check_values(graphs.runner(graph, [rows])(next(graphs.probe_inputs(spec)))[0][0], layout)

    def node(op: str, name: str, *inputs: object, **attrs: object) -> Tensor:
        arrays = [np.array(x, np.float32) if isinstance(x, float) else x for x in inputs]
        return add_node(graph, op, arrays, _OURS + name, **attrs)

    def channels(name: str, start: int, stop: int) -> Tensor:
        return node("Slice", name, rows, *(np.array([bound], np.int64) for bound in (start, stop, 1)))

    first, second = channels("first", 0, 2), channels("second", 2, 4)
    if layout == "xyxy":
        halves = node("Neg", "left_top", first), second
    else:
        half_size = node("Mul", "half_size", second, 0.5)
        halves = node("Sub", "left_top", half_size, first), node("Add", "right_bottom", first, half_size)
    scores = channels("scores", first_class, first_class + len(class_names))
    if layout == "xywh-objectness":
        scores = node("Mul", "weighted", scores, channels("objectness", 4, 5))
    scores = node("Clip", "clipped", scores, _LEAST_SCORE, 1 - _LEAST_SCORE)
    logits = node("Log", "logits", node("Div", "odds", scores, node("Sub", "against", 1.0, scores)))
    return logits, node("Concat", "distances", *halves, axis=1), len(class_names), cell_count


def _rows(graph: Graph, channel_count: int, layout: Layout) -> tuple[Tensor, int]:
    """All 3-D outputs (one tensor, or boxes and scores apart) joined as (1, channels, cells)."""
    outputs = [output for output in graph.outputs if len(output.shape or ()) == 3]
    for channel_axis, cell_axis in ((1, 2), (2, 1)):
        cells = {output.shape[cell_axis] for output in outputs}
        static = all(isinstance(side, int) for output in outputs for side in output.shape)
        if static and len(cells) == 1 and sum(output.shape[channel_axis] for output in outputs) == channel_count:
            rows = add_node(graph, "Concat", outputs, _OURS + "joined", axis=channel_axis)
            if channel_axis == 2:
                rows = add_node(graph, "Transpose", [rows], _OURS + "rows", perm=[0, 2, 1])
            return rows, cells.pop()
    raise ModelError(
        f"The model returns {[list(output.shape or ()) for output in graph.outputs]}, but layout {layout} with these "
        f"class names needs {channel_count} channels a box. Check --layout and --class-names; "
        "keypoints, angles and masks are not supported."
    )


def _check_values(rows: np.ndarray, layout: Layout) -> None:
    boxes, scores = rows[:4], rows[4:]
    if not (scores.min() >= 0 and scores.max() <= 1):
        problem = f"its scores run from {scores.min():.3g} to {scores.max():.3g}, not from 0 to 1"
    elif np.abs(boxes).max() <= 2:
        problem = "its boxes are fractions of the image, not pixels"
    elif layout == "xyxy" and (boxes[2:] < boxes[:2]).mean() > 0.5:
        problem = "most of its boxes would end before they start"
    else:
        return
    raise ModelError(f"The model does not fit layout {layout}: {problem}. Check --layout, or mend the model's output.")
