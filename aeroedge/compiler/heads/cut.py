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
from aeroedge.compiler.importing.options import Layout, ModelOptions, copy_metadata, metadata_of, write_metadata
from aeroedge.core.contract import DISTANCES, IMAGES, LOGITS, Contract, Head, InputSpec, grid_cells
from aeroedge.core.errors import ModelError

# Tried in this order. Each adds its family's decoding to the graph, and returns None unless the probe confirms it.
_RECOGNISERS = (find_query_head, find_oriented_head, find_anchor_head, find_yolox_head, find_yolo_head, find_split_head)
_YOLOV9_DEFAULTS = ModelOptions(iou=0.45)


def cut_head(model: onnx.ModelProto, spec: InputSpec, options: ModelOptions) -> tuple[onnx.ModelProto, Contract]:
    """The model with the contract's input and outputs, and that contract.

    `spec` gives the input's size, and prepares the probe. The contract's preprocessing comes from `options`, with the
    family's defaults for what they leave open.
    """
    graph = graphs.to_graph(model)
    refusals.refuse_other_tasks(graph, metadata_of(model).get("task"))
    if {output.name for output in graph.outputs} == {LOGITS, DISTANCES}:
        found = _head_of_named_outputs(graph, spec, options.strides)
    else:
        found = _head_behind_decoding(graph, spec, options)
    options = options.over(found.defaults)
    contract = Contract(options.input_spec(spec.size_hw), _with_options(found.head, options))

    _set_contract_tensors(graph, found, contract)
    cut_model = graphs.to_model(graph)
    refusals.refuse_control_flow(graph)  # only now, when to_model has removed any NMS that was cut off
    copy_metadata(model, cut_model)
    write_metadata(cut_model, contract)
    return cut_model, contract


def _head_of_named_outputs(graph: Graph, spec: InputSpec, strides: tuple[int, ...] | None) -> FoundHead:
    """For a model that returns logits and distances itself. Empty strides mean that its cells are on no grid."""
    if strides is None or any(stride < 1 for stride in strides):
        raise ModelError(
            f"The model returns logits and distances, but its strides are {strides}. "
            "Give the module a `strides` attribute, such as (8, 16, 32)."
        )
    by_name = {output.name: output for output in graph.outputs}
    logits = by_name[LOGITS]
    distances = by_name[DISTANCES]
    cell_count = grid_cells(spec.size_hw, strides).shape[1] if strides else distances.shape[-1]

    logits_fit = len(logits.shape) == 3 and logits.shape[0] == 1 and logits.shape[2] == cell_count
    distances_fit = list(distances.shape) == [1, 4, cell_count]
    if not (logits_fit and distances_fit):
        raise ModelError(
            f"The model returns logits {list(logits.shape)} and distances {list(distances.shape)}. At strides "
            f"{strides} they must be [1, classes, {cell_count}] and [1, 4, {cell_count}]. "
            "Correct the module's output or strides."
        )
    class_names = numbered_classes(logits.shape[1])
    head = Head(class_names, cell_count, strides, needs_nms=True, kind="grid" if strides else "boxes")
    return FoundHead(logits, distances, head)


def _head_behind_decoding(graph: Graph, spec: InputSpec, options: ModelOptions) -> FoundHead:
    """For a model that decodes its boxes. The settings of any NMS in it come before its family's defaults."""
    is_yolov9 = drop_auxiliary_head(graph)
    fold_scales(graph)
    probe = Probe(graph, spec)
    # A layout describes every cell in order, so it cannot apply to a model that returns only its best cells.
    layout = None if graphs.selects(probe.tail) else options.layout
    found = _head_with_layout(probe, layout, options.class_names) if layout else _recognise(probe)
    if found is None:
        raise refusals.unrecognised(graph, probe.tail)

    family_defaults = _YOLOV9_DEFAULTS if is_yolov9 else found.defaults
    nms_settings = own_nms.settings_in_graph(probe.tail, class_count=len(found.head.class_names))
    return found._replace(defaults=nms_settings.over(family_defaults))


def _head_with_layout(probe: Probe, layout: Layout, class_names: tuple[str, ...] | None) -> FoundHead:
    """A known family is preferred to the layout, since only its head can be reshaped and made sparse."""
    try:
        found = _recognise(probe)
    except ModelError:  # the head has more branches than a detector's, but the user has said how to read it
        found = None
    if found is None:
        return cut_stated_layout(probe, layout, class_names)
    check_stated_layout(probe, layout, found)
    return found


def _recognise(probe: Probe) -> FoundHead | None:
    for recogniser in _RECOGNISERS:
        found = recogniser(probe)
        if found is not None:
            return found
        probe.graph.cleanup()  # removes the nodes that this recogniser added
    return None


def _with_options(head: Head, options: ModelOptions) -> Head:
    class_names = options.class_names or head.class_names
    if len(class_names) != len(head.class_names):
        raise refusals.wrong_class_count(scored=len(head.class_names), named=len(class_names))
    return msgspec.structs.replace(
        head,
        class_names=class_names,
        needs_nms=head.needs_nms if options.needs_nms is None else options.needs_nms,
        confidence=options.confidence,
        iou=options.iou,
        class_blind=bool(options.class_blind),
    )


def _set_contract_tensors(graph: Graph, found: FoundHead, contract: Contract) -> None:
    """Name the input and the new outputs as the contract does. Any tensor that has such a name is renamed first."""
    for tensor in graph.tensors().values():
        if tensor.name in contract.shapes:
            tensor.name += "/inner"
    (images,) = graph.inputs
    graph.outputs = [found.logits, found.distances]
    for tensor, name in ((images, IMAGES), (found.logits, LOGITS), (found.distances, DISTANCES)):
        tensor.name = name
        tensor.shape = contract.shapes[name]
