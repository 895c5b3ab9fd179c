"""Widening an FP16 graph to FP32."""

import numpy as np
import onnx

_FP16 = onnx.TensorProto.FLOAT16
_FP32 = onnx.TensorProto.FLOAT


def widened(model: bytes) -> bytes:
    """`to_float32`, for a serialised model."""
    return to_float32(onnx.load_from_string(model)).SerializeToString()


def to_float32(model: onnx.ModelProto) -> onnx.ModelProto:
    """Turn every FP16 weight, cast and tensor into FP32, in place."""
    _widen_graph(model.graph)
    return model


def _widen_graph(graph: onnx.GraphProto) -> None:
    for tensor in graph.initializer:
        _widen_tensor(tensor)
    for node in graph.node:
        for attribute in node.attribute:
            _widen_tensor(attribute.t)  # a Constant's value
            if attribute.name == "to" and attribute.i == _FP16:  # a Cast's type
                attribute.i = _FP32
            if attribute.HasField("g"):  # the body of an If or a Loop
                _widen_graph(attribute.g)
    for value in [*graph.input, *graph.output, *graph.value_info]:
        if value.type.tensor_type.elem_type == _FP16:
            value.type.tensor_type.elem_type = _FP32


def _widen_tensor(tensor: onnx.TensorProto) -> None:
    if tensor.data_type == _FP16:
        values = onnx.numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
