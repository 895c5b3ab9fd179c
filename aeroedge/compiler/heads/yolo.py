"""The anchor-free head of YOLOv8 and its successors, found by its decoding and confirmed on a probe."""

from typing import NamedTuple

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Tensor, add_node, is_constant
from aeroedge.compiler.heads import refusals
from aeroedge.compiler.heads.found import FoundHead, numbered_classes
from aeroedge.compiler.heads.levels import stride_of
from aeroedge.compiler.heads.probe import Probe
from aeroedge.core.contract import DISTANCES, Head, InputSpec, grid_cells

_PREFIX = "aeroedge/"


class _CornerDistances(NamedTuple):
    """The distances from each cell's centre to one corner of its box."""

    tensor: Tensor  # (1, 2, cells) or (1, cells, 2)
    strides: tuple[int, ...]  # of the grid of centres


def find_yolo_head(probe: Probe) -> FoundHead | None:
    """Look for (centres - left_top, centres + right_bottom) * strides, beside one sigmoid."""
    graph = probe.graph
    left_top = _find_corner_distances(probe, "Sub")
    right_bottom = _find_corner_distances(probe, "Add")
    if left_top is None or right_bottom is None or left_top.strides != right_bottom.strides:
        return None
    if graphs.with_op(probe.tail, "Sin"):  # its boxes are oriented
        return None
    strides = left_top.strides
    cell_count = grid_cells(probe.spec.size_hw, strides).shape[1]

    sigmoids = graphs.with_op(probe.tail, "Sigmoid")
    refusals.refuse_extra_branches(graph, sigmoids, distances=[left_top.tensor, right_bottom.tensor])
    if len(sigmoids) != 1:
        return None
    model_logits = sigmoids[0].inputs[0]
    logits_shape = model_logits.shape
    if len(logits_shape) != 3 or cell_count not in logits_shape[1:]:
        return None
    class_count = logits_shape[1] * logits_shape[2] // cell_count

    logits = _cells_last(graph, model_logits, cell_count, name="logits")
    corners = [
        _cells_last(graph, left_top.tensor, cell_count, name="left_top"),
        _cells_last(graph, right_bottom.tensor, cell_count, name="right_bottom"),
    ]
    distances = add_node(graph, "Concat", corners, _PREFIX + DISTANCES, axis=1)
    head = Head(numbered_classes(class_count), cell_count, strides, needs_nms=True, family="YOLOv8 or later")
    found = FoundHead(logits, distances, head)
    return found if probe.confirms(found) else None


def drop_auxiliary_head(graph: Graph) -> bool:
    """In place. YOLOv9 may return a head that only helps its training, and then its main one. True if it does."""
    outputs = [output for output in graph.outputs if len(graphs.shape_of(output)) == 3]
    if len(outputs) != 2:
        return False
    auxiliary, main = outputs
    if graphs.shape_of(auxiliary) != graphs.shape_of(main) or not graphs.has_static_shape(main):
        return False
    _, rows, cells = main.shape
    if not 4 < rows < cells:  # with four rows, these are boxes and the scores of four classes
        return False
    graph.outputs = [main]
    graph.cleanup()
    return True


def _find_corner_distances(probe: Probe, op: str) -> _CornerDistances | None:
    """The tensor that the tail subtracts from, or adds to, a constant grid of cell centres."""
    for node in graphs.with_op(probe.tail, op):
        first, second = node.inputs
        operand_orders = [(first, second)]
        if op == "Add":
            operand_orders.append((second, first))
        for centres, distances in operand_orders:
            if not is_constant(centres) or len(graphs.shape_of(distances)) != 3:
                continue
            strides = _strides_of_grid(centres.values, probe.spec)
            if strides:
                return _CornerDistances(distances, strides)
    return None


def _strides_of_grid(constant: np.ndarray, spec: InputSpec) -> tuple[int, ...] | None:
    """None unless the constant holds the centres of every cell of some levels, in the contract's order."""
    centres = constant.squeeze()
    if centres.ndim != 2 or 2 not in centres.shape:
        return None
    if len(centres) != 2:
        centres = centres.T
    level_starts = np.flatnonzero((centres == 0.5).all(axis=0))  # each level begins at (0.5, 0.5)
    x_by_level = np.split(centres[0], level_starts)[1:]
    strides = tuple(stride_of(columns=float(x.max() + 0.5), spec=spec) for x in x_by_level)
    if strides and np.array_equal(centres, grid_cells(spec.size_hw, strides)[:2]):
        return strides
    return None


def _cells_last(graph: Graph, tensor: Tensor, cell_count: int, name: str) -> Tensor:
    if tensor.shape[2] == cell_count:
        return tensor
    return add_node(graph, "Transpose", [tensor], _PREFIX + name, perm=[0, 2, 1])
