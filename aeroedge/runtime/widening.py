"""Widening an FP16 graph to FP32."""

import numpy as np
import onnx

_HALF, _FLOAT = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT


def widened(model: bytes) -> bytes:
    return to_float32(onnx.load_from_string(model)).SerializeToString()


def to_float32(model: onnx.ModelProto) -> onnx.ModelProto:
    """Turn every FP16 weight, cast and tensor into FP32, in place."""
    pending = [model.graph]
    for graph in pending:
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        pending += [attribute.g for attribute in attributes if attribute.HasField("g")]
        for tensor in [*graph.initializer, *(attribute.t for attribute in attributes)]:
            if tensor.data_type == _HALF:
                values = onnx.numpy_helper.to_array(tensor).astype(np.float32)
                tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        for attribute in attributes:
            if attribute.name == "to" and attribute.i == _HALF:
                attribute.i = _FLOAT
        for value in [*graph.input, *graph.output, *graph.value_info]:
            if value.type.tensor_type.elem_type == _HALF:
                value.type.tensor_type.elem_type = _FLOAT
    return model
