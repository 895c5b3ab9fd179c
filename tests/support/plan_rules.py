"""For the TensorRT double: its documented rules for Q/DQ, and the faults that a test can plant in a plan."""

from typing import NamedTuple

import numpy as np
import onnx


class Build(NamedTuple):
    precision: str
    sparse: bool
    typing: str

    @classmethod
    def of(cls, model, is_strong):
        operators = {node.op_type for node in model.graph.node}
        has_fp16 = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer)
        precision = "int8" if "QuantizeLinear" in operators else "fp16" if has_fp16 else "fp32"
        return cls(precision, "TopK" in operators, "strong" if is_strong else "weak")


def broken_rule(graph):
    """The first that a Q or DQ node breaks, in the manner of the parser's errors."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    writers = {name: node for node in graph.node for name in node.output}
    readers = {name: node for node in graph.node for name in node.input}
    for node in graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear") and (
            rule := _broken_by(node, constants, writers.get(node.input[0]), readers.get(node.output[0]))
        ):
            return f"{node.name}: {rule}"
    return None


def _broken_by(node, constants, writer, reader):
    if len(node.input) < 3 or not set(node.input[1:]) <= constants.keys():
        return "the scale and zero point must be constants"
    scale, zero_point = (onnx.numpy_helper.to_array(constants[name]) for name in node.input[1:])
    is_of_weights = node.input[0] in constants or (writer and writer.input[0] in constants)
    axis = next((one.i for one in node.attribute if one.name == "axis"), 1)
    is_quantize = node.op_type == "QuantizeLinear"
    rules = {
        "only symmetric INT8 is supported": zero_point.dtype == np.int8 and not zero_point.any(),
        "every scale must be positive and finite": (scale > 0).all() and np.isfinite(scale).all(),
        "an activation takes one scale": is_of_weights or scale.size == 1,
        "weights take their scales along the output channels": scale.size == 1 or axis == 0,
        "DequantizeLinear must follow QuantizeLinear": is_quantize
        or node.input[0] in constants
        or (writer and writer.op_type == "QuantizeLinear"),
        "QuantizeLinear must feed DequantizeLinear": not is_quantize
        or (reader and reader.op_type == "DequantizeLinear"),
    }
    return next((rule for rule, is_kept in rules.items() if not is_kept), None)


def with_fault(network, fault):
    def run(images):
        logits, distances = (np.array(output) for output in network(images))
        if fault == "NaN":
            logits[..., ::50] = np.nan
        elif fault == "wrong scores":
            logits = np.roll(logits, 1, axis=2)
        elif fault == "wrong boxes":
            distances *= 0.5
        elif fault == "a tenth of the boxes lost":
            best = np.argsort(-logits.max(axis=1), axis=1)[:, :200:10]
            np.put_along_axis(logits, np.broadcast_to(best[:, None], (*logits.shape[:2], best.shape[1])), -9, axis=2)
        return logits, distances

    return run
