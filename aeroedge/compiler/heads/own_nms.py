"""The settings of an NMS that a file has built in. We cut it off, and keep them as the engine's defaults."""

import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Node, Tensor, is_constant
from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.compiler.importing.simplify import NMS_PLUGINS


def settings_of_plugin(model: onnx.ModelProto) -> ModelOptions:
    """Of a TensorRT plugin, which is gone once the model is simplified."""
    plugin = next((node for node in model.graph.node if node.op_type in NMS_PLUGINS), None)
    if plugin is None:
        return ModelOptions()
    attrs = {one.name.replace("_", "").lower(): onnx.helper.get_attribute_value(one) for one in plugin.attribute}
    return ModelOptions(
        iou=_share(attrs.get("iouthreshold")),
        confidence=_share(attrs.get("scorethreshold")),
        class_blind=bool(attrs.get("classagnostic")),
    )


def settings_in_graph(tail: list[Node], class_count: int) -> ModelOptions:
    nms = next((node for node in tail if node.op == "NonMaxSuppression"), None) or _spelled_out_nms(tail)
    if nms is None:
        return ModelOptions(needs_nms=False) if any(node.op == "TopK" for node in tail) else ModelOptions()
    is_operator = nms.op == "NonMaxSuppression"
    # Some exports leave the weak boxes out beforehand, by a comparison.
    before = graphs.reach([nms], graphs.producers)
    thresholds = [_scalar(node, 1) for node in tail if node.op == "Greater" and id(node) in before]
    confidence = max(filter(None, [_scalar(nms, 4), *thresholds]), default=None)
    has_rows_by_class = is_operator and (nms.inputs[1].shape or (1, 1))[1] != 1
    return ModelOptions(
        iou=_share(_scalar(nms, 3 if is_operator else 1)),
        confidence=_share(confidence),
        class_blind=class_count > 1 and not has_rows_by_class and not _is_shifted_by_class(nms.inputs[0]),
    )


def _spelled_out_nms(tail: list[Node]) -> Node | None:
    """ONNX has no NMS for oriented boxes. This is the comparison of their ProbIoU, which takes a logarithm."""
    after_logarithm = graphs.reach([node for node in tail if node.op == "Log"], graphs.consumers)
    comparisons = [node for node in tail if node.op in ("Greater", "GreaterOrEqual") and id(node) in after_logarithm]
    return comparisons[0] if comparisons and any(node.op == "Sin" for node in tail) else None


def _is_shifted_by_class(boxes: Tensor) -> bool:
    """With one score a box, exports keep classes apart by moving each box by a multiple of its best class."""

    def passes_values(node: Node) -> bool:
        is_times_zero = node.op == "Mul" and 0 in (_scalar(node, 0), _scalar(node, 1))
        return not is_times_zero and node.op not in ("Shape", "NonZero")

    feeding = graphs.reach(boxes.inputs, graphs.producers, through=passes_values)
    return any(node.op == "ArgMax" for node in feeding.values())


def _scalar(node: Node, position: int) -> float | None:
    has_it = position < len(node.inputs) and is_constant(node.inputs[position])
    return float(node.inputs[position].values.item()) if has_it and node.inputs[position].values.size == 1 else None


def _share(value: float | None) -> float | None:
    """Rounded, since a file holds 0.45 as 0.4499999881."""
    return round(value, 6) if value is not None and 0 < value <= 1 else None
