"""Cutting a detector's head back to logits and distances, the outputs of core.contract.

Three kinds of model are accepted (docs/models.md): one that returns those two by name, one with YOLO's anchor-free
decoding in its graph, and one that decodes boxes in its own way and whose layout the user states.
"""

from typing import NamedTuple

import numpy as np
import onnx

from aeroedge.compiler import graphs, refusals
from aeroedge.compiler.graphs import Graph, Node, Tensor, add_node, is_constant
from aeroedge.compiler.options import ModelOptions, metadata_of, write_metadata
from aeroedge.compiler.stated_layout import cut_stated_layout
from aeroedge.core.contract import (
    DISTANCES,
    IMAGES,
    LOGITS,
    Contract,
    Head,
    InputSpec,
    boxes_xyxy,
    grid_cells,
    scores_of,
)
from aeroedge.core.errors import ModelError

_OURS = "aeroedge/"


class _Cut(NamedTuple):
    logits: Tensor
    distances: Tensor
    class_count: int
    cell_count: int
    strides: tuple[int, ...]


def cut_head(model: onnx.ModelProto, spec: InputSpec, options: ModelOptions) -> tuple[onnx.ModelProto, Contract]:
    graph = graphs.to_graph(model)
    tail = graphs.tail(graph)
    refusals.refuse_other_tasks(graph, tail, metadata_of(model).get("task"))
    if {output.name for output in graph.outputs} == {LOGITS, DISTANCES}:
        cut = _named_outputs(graph, spec, options)
    elif options.layout and not graphs.selects(tail):
        cut = _Cut(*cut_stated_layout(graph, spec, options.layout, options.class_names), strides=())
    elif found := _yolo_decoding(graph, tail, spec):
        cut = found
    else:
        raise refusals.unrecognised(graph, tail, options.class_names)

    names = options.class_names or tuple(f"class_{index}" for index in range(cut.class_count))
    if len(names) != cut.class_count:
        raise refusals.wrong_class_count(cut.class_count, len(names))
    ops = {node.op for node in tail}
    picks_its_own_best = "TopK" in ops and "NonMaxSuppression" not in ops
    needs_nms = not picks_its_own_best if options.needs_nms is None else options.needs_nms
    contract = Contract(spec, Head(names, cut.cell_count, cut.strides, needs_nms))

    for tensor in graph.tensors().values():
        if tensor.name in contract.shapes:
            tensor.name += "/inner"
    graph.outputs = [cut.logits, cut.distances]
    for tensor, name in zip([*graph.inputs, *graph.outputs], (IMAGES, LOGITS, DISTANCES), strict=True):
        tensor.name, tensor.shape = name, contract.shapes[name]
    result = graphs.to_model(graph)
    refusals.refuse_control_flow(graph)
    onnx.helper.set_model_props(result, metadata_of(model))
    write_metadata(result, contract)
    return result, contract


def _named_outputs(graph: Graph, spec: InputSpec, options: ModelOptions) -> _Cut:
    by_name = {output.name: output for output in graph.outputs}
    logits, distances, strides = by_name[LOGITS], by_name[DISTANCES], options.strides
    if strides is None or min(strides, default=1) < 1:
        raise ModelError(
            f"The model returns logits and distances, but its strides are {strides}. "
            "Give the module a `strides` attribute, such as (8, 16, 32)."
        )
    cells = grid_cells(spec.size_hw, strides).shape[1] if strides else distances.shape[-1]
    if list(distances.shape) != [1, 4, cells] or list(logits.shape[::2]) != [1, cells] or len(logits.shape) != 3:
        raise ModelError(
            f"The model returns logits {list(logits.shape)} and distances {list(distances.shape)}. At strides "
            f"{strides} they must be [1, classes, {cells}] and [1, 4, {cells}]. Mend the module's output or strides."
        )
    return _Cut(logits, distances, logits.shape[1], cells, strides)


def _yolo_decoding(graph: Graph, tail: list[Node], spec: InputSpec) -> _Cut | None:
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
    cut = _Cut(logits, distances, shape[1] * shape[2] // count, count, strides)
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


def _decodes_alike(graph: Graph, tail: list[Node], cut: _Cut, spec: InputSpec) -> bool:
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
