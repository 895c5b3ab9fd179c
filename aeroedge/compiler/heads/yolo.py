"""The anchor-free head of YOLOv8 and its successors, found by its decoding and confirmed on a probe."""

import numpy as np

from aeroedge.compiler.graphs import Graph, Node, Tensor, add_node, is_constant
from aeroedge.compiler.heads import refusals
from aeroedge.compiler.heads.found import FoundHead, numbered_classes
from aeroedge.compiler.heads.probe import Probe
from aeroedge.core.contract import DISTANCES, Head, InputSpec, grid_cells

_OURS = "aeroedge/"


def find_yolo_head(probe: Probe) -> FoundHead | None:
    """Look for (centres - left_top, centres + right_bottom) * strides, beside one sigmoid."""
    graph, tail, spec = probe.graph, probe.tail, probe.spec
    near, far = (_beside_centres(tail, op, spec) for op in ("Sub", "Add"))
    if not near or not far or near[1] != far[1] or any(node.op == "Sin" for node in tail):
        return None
    (left_top, strides), (right_bottom, _) = near, far
    count = grid_cells(spec.size_hw, strides).shape[1]
    sigmoids = [node for node in tail if node.op == "Sigmoid"]
    refusals.refuse_extra_branches(graph, sigmoids, [left_top, right_bottom])
    if len(sigmoids) != 1 or len(shape := sigmoids[0].inputs[0].shape) != 3 or count not in shape[1:]:
        return None

    logits = _cells_last(graph, sigmoids[0].inputs[0], count, "logits")
    halves = [_cells_last(graph, left_top, count, "left_top"), _cells_last(graph, right_bottom, count, "right_bottom")]
    distances = add_node(graph, "Concat", halves, _OURS + DISTANCES, axis=1)
    head = Head(numbered_classes(shape[1] * shape[2] // count), count, strides, True, family="YOLOv8 or later")
    found = FoundHead(logits, distances, head)
    return found if probe.confirms(found) else None


def drop_auxiliary_head(graph: Graph) -> bool:
    """In place. YOLOv9 may return the head that only helps its training, and then its own. True if it does."""
    tables = [output for output in graph.outputs if len(output.shape or ()) == 3]
    shapes = [list(table.shape) for table in tables]
    is_dual = len(shapes) == 2 and shapes[0] == shapes[1] and all(isinstance(side, int) for side in shapes[0])
    is_dual = is_dual and 4 < shapes[0][1] < shapes[0][2]  # and not boxes beside the scores of four classes
    if is_dual:
        graph.outputs = tables[1:]
        graph.cleanup()
    return is_dual


def _beside_centres(tail: list[Node], op: str, spec: InputSpec) -> tuple[Tensor, tuple[int, ...]] | None:
    """The tensor that `op` combines with a constant grid of cell centres, and that grid's strides."""
    for node in tail:
        if node.op == op:
            for grid, other in (node.inputs, node.inputs[::-1])[: 1 if op == "Sub" else 2]:
                if is_constant(grid) and len(other.shape or ()) == 3 and (strides := _strides_of(grid.values, spec)):
                    return other, strides
    return None


def _strides_of(constant: np.ndarray, spec: InputSpec) -> tuple[int, ...] | None:
    centres = constant.squeeze()
    if centres.ndim != 2 or 2 not in centres.shape:
        return None
    centres = centres if len(centres) == 2 else centres.T
    starts = np.flatnonzero((centres == 0.5).all(axis=0))  # each level begins at (0.5, 0.5)
    columns = [level.max() + 0.5 for level in np.split(centres[0], starts)[1:]]
    strides = tuple(max(1, round(spec.size_hw[1] / float(count))) for count in columns)
    return strides if strides and np.array_equal(centres, grid_cells(spec.size_hw, strides)[:2]) else None


def _cells_last(graph: Graph, tensor: Tensor, cell_count: int, name: str) -> Tensor:
    if tensor.shape[2] == cell_count:
        return tensor
    return add_node(graph, "Transpose", [tensor], _OURS + name, perm=[0, 2, 1])
