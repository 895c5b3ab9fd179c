"""Cutting a detector's head back to logits and distances, the outputs of core.contract.

A model is accepted if it returns those two by name, if a family's recogniser knows its head, or if the user states
the layout of its boxes (docs/models.md).
"""

import msgspec
import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph
from aeroedge.compiler.heads import own_nms, refusals
from aeroedge.compiler.heads.anchors import find_anchor_head
from aeroedge.compiler.heads.found import FoundHead, numbered_classes
from aeroedge.compiler.heads.levels import fold_scales
from aeroedge.compiler.heads.oriented import find_oriented_head
from aeroedge.compiler.heads.probe import Probe
from aeroedge.compiler.heads.queries import find_query_head
from aeroedge.compiler.heads.split_levels import find_split_head
from aeroedge.compiler.heads.stated_layout import check_stated_layout, cut_stated_layout
from aeroedge.compiler.heads.yolo import drop_auxiliary_head, find_yolo_head
from aeroedge.compiler.heads.yolox import find_yolox_head
from aeroedge.compiler.importing.options import ModelOptions, metadata_of, write_metadata
from aeroedge.core.contract import DISTANCES, IMAGES, LOGITS, Contract, Head, InputSpec, grid_cells
from aeroedge.core.errors import ModelError

_RECOGNISERS = (find_query_head, find_oriented_head, find_anchor_head, find_yolox_head, find_yolo_head, find_split_head)
_YOLOV9 = ModelOptions(iou=0.45)


def cut_head(model: onnx.ModelProto, spec: InputSpec, options: ModelOptions) -> tuple[onnx.ModelProto, Contract]:
    """`spec` serves for the probe. In the contract, the family's preprocessing fills in what `options` leave open."""
    graph = graphs.to_graph(model)
    refusals.refuse_other_tasks(graph, metadata_of(model).get("task"))
    if {output.name for output in graph.outputs} == {LOGITS, DISTANCES}:
        found = _named_outputs(graph, spec, options)
    else:
        found = _decoded_outputs(graph, spec, options)
    options = options.over(found.usual)
    contract = Contract(options.input_spec(spec.size_hw), _described(found.head, options))

    for tensor in graph.tensors().values():
        if tensor.name in contract.shapes:
            tensor.name += "/inner"
    graph.outputs = [found.logits, found.distances]
    for tensor, name in zip([*graph.inputs, *graph.outputs], (IMAGES, LOGITS, DISTANCES), strict=True):
        tensor.name, tensor.shape = name, contract.shapes[name]
    result = graphs.to_model(graph)
    refusals.refuse_control_flow(graph)
    onnx.helper.set_model_props(result, metadata_of(model))
    write_metadata(result, contract)
    return result, contract


def _decoded_outputs(graph: Graph, spec: InputSpec, options: ModelOptions) -> FoundHead:
    is_yolov9 = drop_auxiliary_head(graph)
    fold_scales(graph)
    probe = Probe(graph, spec)
    layout = None if graphs.selects(probe.tail) else options.layout  # a layout describes every cell, in order
    try:
        found = _recognised(probe)
    except ModelError:  # a head with more branches than a detector's, of which the user may know better
        if not layout:
            raise
        found = None
    if layout and found:
        check_stated_layout(probe, layout, found)
    elif layout:
        found = cut_stated_layout(probe, layout, options.class_names)
    if not found:
        raise refusals.unrecognised(graph, probe.tail)

    usual = _YOLOV9 if is_yolov9 else found.usual
    return found._replace(usual=own_nms.settings_in_graph(probe.tail, len(found.head.class_names)).over(usual))


def _recognised(probe: Probe) -> FoundHead | None:
    for recognise in _RECOGNISERS:
        if found := recognise(probe):
            return found
        probe.graph.cleanup()  # of the nodes that it tried
    return None


def _described(head: Head, options: ModelOptions) -> Head:
    names = options.class_names or head.class_names
    if len(names) != len(head.class_names):
        raise refusals.wrong_class_count(len(head.class_names), len(names))
    return msgspec.structs.replace(
        head,
        class_names=names,
        needs_nms=head.needs_nms if options.needs_nms is None else options.needs_nms,
        confidence=options.confidence,
        iou=options.iou,
        class_blind=bool(options.class_blind),
    )


def _named_outputs(graph: Graph, spec: InputSpec, options: ModelOptions) -> FoundHead:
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
    head = Head(numbered_classes(logits.shape[1]), cells, strides, True, kind="grid" if strides else "boxes")
    return FoundHead(logits, distances, head)
