"""Cutting a detector's head back to logits and distances, the outputs of core.contract.

Three kinds of model are accepted (docs/models.md): one that returns those two by name, one with YOLO's anchor-free
decoding in its graph, and one that decodes boxes in its own way and whose layout the user states.
"""

import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph
from aeroedge.compiler.heads import refusals
from aeroedge.compiler.heads.stated_layout import cut_stated_layout
from aeroedge.compiler.heads.tensors import HeadTensors
from aeroedge.compiler.heads.yolo import find_yolo_head
from aeroedge.compiler.importing.options import ModelOptions, metadata_of, write_metadata
from aeroedge.core.contract import (
    DISTANCES,
    IMAGES,
    LOGITS,
    Contract,
    Head,
    InputSpec,
    grid_cells,
)
from aeroedge.core.errors import ModelError


def cut_head(model: onnx.ModelProto, spec: InputSpec, options: ModelOptions) -> tuple[onnx.ModelProto, Contract]:
    graph = graphs.to_graph(model)
    tail = graphs.tail(graph)
    refusals.refuse_other_tasks(graph, tail, metadata_of(model).get("task"))
    if {output.name for output in graph.outputs} == {LOGITS, DISTANCES}:
        cut = _named_outputs(graph, spec, options)
    elif options.layout and not graphs.selects(tail):
        cut = HeadTensors(*cut_stated_layout(graph, spec, options.layout, options.class_names), strides=())
    elif found := find_yolo_head(graph, tail, spec):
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


def _named_outputs(graph: Graph, spec: InputSpec, options: ModelOptions) -> HeadTensors:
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
    return HeadTensors(logits, distances, logits.shape[1], cells, strides)
