"""The settings of an NMS that a file has built in. We cut it off, and keep them as the engine's defaults."""

import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Node, Tensor, is_constant
from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.compiler.importing.simplify import NMS_PLUGINS

# The inputs of ONNX's NonMaxSuppression
_NMS_BOXES = 0
_NMS_SCORES = 1  # (batch, classes, boxes)
_NMS_IOU = 3
_NMS_CONFIDENCE = 4


def settings_of_plugin(model: onnx.ModelProto) -> ModelOptions:
    """Those of a TensorRT NMS plugin. Read them before simplifying, which removes the plugin."""
    plugin = next((node for node in model.graph.node if node.op_type in NMS_PLUGINS), None)
    if plugin is None:
        return ModelOptions()
    attrs = {}
    for attribute in plugin.attribute:
        name = attribute.name.replace("_", "").lower()  # one plugin has iou_threshold, another iouThreshold
        attrs[name] = onnx.helper.get_attribute_value(attribute)
    return ModelOptions(
        iou=_as_threshold(attrs.get("iouthreshold")),
        confidence=_as_threshold(attrs.get("scorethreshold")),
        class_blind=bool(attrs.get("classagnostic")),
    )


def settings_in_graph(tail: list[Node], class_count: int) -> ModelOptions:
    """Those of an NMS made of ONNX operators. A tail with a top-k and no NMS belongs to a head that needs none."""
    if operators := graphs.with_op(tail, "NonMaxSuppression"):
        nms = operators[0]
        iou = _scalar_input(nms, _NMS_IOU)
        scores_shape = graphs.shape_of(nms.inputs[_NMS_SCORES])
        has_scores_by_class = bool(scores_shape) and scores_shape[1] != 1
    elif comparisons := _probiou_comparisons(tail):
        nms = comparisons[0]
        iou = _scalar_input(nms, 1)
        has_scores_by_class = False
    elif graphs.with_op(tail, "TopK"):
        return ModelOptions(needs_nms=False)
    else:
        return ModelOptions()

    keeps_classes_apart = has_scores_by_class or _is_shifted_by_class(nms.inputs[_NMS_BOXES])
    return ModelOptions(
        iou=_as_threshold(iou),
        confidence=_as_threshold(_confidence_threshold(nms, tail)),
        class_blind=class_count > 1 and not keeps_classes_apart,
    )


def _probiou_comparisons(tail: list[Node]) -> list[Node]:
    """ONNX has no NMS for oriented boxes, so exports spell it out and compare a ProbIoU, which takes a logarithm."""
    is_oriented = bool(graphs.with_op(tail, "Sin"))
    if not is_oriented:
        return []
    after_logarithm = graphs.reach(graphs.with_op(tail, "Log"), graphs.consumers)
    comparisons = graphs.with_op(tail, "Greater", "GreaterOrEqual")
    return [node for node in comparisons if id(node) in after_logarithm]


def _confidence_threshold(nms: Node, tail: list[Node]) -> float | None:
    """The NMS's own, or that of a comparison by which some exports drop weak boxes first: whichever is higher."""
    thresholds = [_scalar_input(nms, _NMS_CONFIDENCE)]
    before_nms = graphs.reach([nms], graphs.producers)
    for comparison in graphs.with_op(tail, "Greater"):
        if id(comparison) in before_nms:
            thresholds.append(_scalar_input(comparison, 1))
    return max((threshold for threshold in thresholds if threshold), default=None)


def _is_shifted_by_class(boxes: Tensor) -> bool:
    """With one score a box, exports keep classes apart by moving each box by a multiple of its best class's id."""

    def passes_values_on(node: Node) -> bool:
        # A class-blind export has the same nodes, and multiplies by zero.
        multiplies_by_zero = node.op == "Mul" and 0 in (_scalar_input(node, 0), _scalar_input(node, 1))
        return not multiplies_by_zero and node.op not in ("Shape", "NonZero")

    feeding = graphs.reach(boxes.inputs, graphs.producers, through=passes_values_on)
    return any(node.op == "ArgMax" for node in feeding.values())


def _scalar_input(node: Node, position: int) -> float | None:
    """None unless the node has that input, and it is one constant number."""
    if position >= len(node.inputs):
        return None
    tensor = node.inputs[position]
    if not is_constant(tensor) or tensor.values.size != 1:
        return None
    return float(tensor.values.item())


def _as_threshold(value: float | None) -> float | None:
    """None unless it is over 0 and at most 1. It is rounded, since a file holds 0.45 as 0.4499999881."""
    if value is None or not 0 < value <= 1:
        return None
    return round(value, 6)
