"""The anchor-free head of YOLOv8 and its successors, found by its decoding and confirmed on a probe."""

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, Tensor, add_node, is_constant
from aeroedge.compiler.heads import refusals
from aeroedge.compiler.heads.tensors import HeadTensors
from aeroedge.core.contract import (
    DISTANCES,
    InputSpec,
    boxes_xyxy,
    grid_cells,
    scores_of,
)

_OURS = "aeroedge/"


def find_yolo_head(graph: Graph, tail: list[Node], spec: InputSpec) -> HeadTensors | None:
    """Look for (centres - left_top, centres + right_bottom) * strides, beside one sigmoid."""
    near, far = (_beside_centres(tail, op, spec) for op in ("Sub", "Add"))
    if not near or not far or near[1] != far[1]:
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
    cut = HeadTensors(logits, distances, shape[1] * shape[2] // count, count, strides)
    return cut if _decodes_alike(graph, tail, cut, spec) else None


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


def _decodes_alike(graph: Graph, tail: list[Node], cut: HeadTensors, spec: InputSpec) -> bool:
    """Whether, on a probe, our decoder's boxes and scores are ones that the model itself computes."""
    # A model that goes on to choose among its cells has them all only on the way.
    shown = [tensor for node in tail for tensor in node.outputs] if graphs.selects(tail) else graph.outputs
    shown = [tensor for tensor in shown if len(tensor.shape or ()) == 3 and cut.cell_count in tensor.shape[1:]]
    run = graphs.runner(graph, [cut.logits, cut.distances, *shown])
    logits, distances, *theirs = (values[0] for values in run(next(graphs.probe_inputs(spec))))
    theirs = [rows if rows.shape[1] == cut.cell_count else rows.T for rows in theirs]
    xyxy = boxes_xyxy(distances, grid_cells(spec.size_hw, cut.strides))
    xywh = np.concatenate([(xyxy[:2] + xyxy[2:]) / 2, xyxy[2:] - xyxy[:2]])

    def among_theirs(ours: np.ndarray, where: slice, tolerance: float) -> bool:
        return any(len(rows) >= len(ours) and np.allclose(rows[where], ours, 1e-4, tolerance) for rows in theirs)

    boxes_agree = any(among_theirs(boxes, slice(4), 1e-2) for boxes in (xyxy, xywh))
    return boxes_agree and among_theirs(scores_of(logits), slice(-len(logits), None), 1e-5)
