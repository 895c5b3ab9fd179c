"""Each operator of the torch backend against ONNX Runtime."""

import numpy as np
import onnx
import pytest

from aeroedge import ModelError
from aeroedge.runtime.backends.select import host_network
from aeroedge.runtime.backends.torch_operators import OPERATORS

CONSTANTS = """float[3,1,3,3] w = {1,2,3,4,5,6,7,8,9,1,0,1,0,1,0,1,0,1,-1,2,-3,4,-5,6,-7,8,-9}, float[3] c = {0.5,1,2},
    float low = {0.2}, float high = {0.6}, float[4] twice = {1,1,2,2}, int64[4] size = {1,3,9,7}, int64[1] zero = {0},
    int64[1] one = {1}, int64[1] back = {-1}, int64[2] hw = {2,3}, int64[2] parts = {1,2}, int64[3] keep = {0,3,-1},
    int64[8] pads = {0,1,2,0,0,0,1,3}, int64[1] two = {2},
    int64[5] wide = {2,1,1,1,1}, int8[3] z = {0,0,0}, float[3] s = {0.001,0.01,0.1}"""
CASES = [
    *(f"logits = {op}(images)" for op in ("Erf", "Exp", "HardSigmoid", "HardSwish", "Identity")),
    *(f"logits = {op}(images)" for op in ("Log", "Neg", "Softplus", "Sqrt", "Tanh")),
    *(f"logits = {op}(images)" for op in ("Sigmoid", "GlobalAveragePool", "Flatten", "Softmax <axis=1>", "Transpose")),
    *(f"t = Sub(images, high) logits = {op}(t)" for op in ("Abs", "Mish", "Relu", "LeakyRelu <alpha=0.1>")),
    *(f"logits = {op}(images, low)" for op in ("Add", "Sub", "Mul", "Div", "Pow", "Clip")),
    *(f"logits = {op} <keepdims=0> (images, hw)" for op in ("ReduceMax", "ReduceMean", "ReduceSum")),
    *(f"t = {op}(images, high) logits = Where(t, images, low)" for op in ("Greater", "Less")),
    "logits = InstanceNormalization(images, c, c)",
    "t = Transpose <perm=[0,2,3,1]> (images) logits = LayerNormalization <epsilon=0.01> (t, c, c)",
    "logits = Clip(images, low, high)",
    "logits = Conv <group=3, strides=[2,1], pads=[2,1,2,1], dilations=[2,1]> (images, w, c)",
    "logits = MaxPool <kernel_shape=[3,3], pads=[1,1,1,1]> (images)",
    "logits = AveragePool <kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]> (images)",
    "logits = BatchNormalization(images, c, c, c, c)",
    'logits = Resize <coordinate_transformation_mode="asymmetric", nearest_mode="floor"> (images, , twice)',
    'logits = Resize <mode="linear"> (images, , , size)',
    "logits = Slice(images, one, back, back)",
    "t, u = Split <axis=1> (images, parts) logits = Concat <axis=1> (u, t)",
    "t, logits = Split <axis=3, num_outputs=2> (images)",
    "logits = Reshape(images, keep)",
    "t = Squeeze(images, zero) logits = Unsqueeze(t, back)",
    "logits = Pad(images, pads)",
    "t, i = TopK(images, two) j = Div(i, two) logits = Gather(c, j)",
    "t, i = TopK(images, two) logits = GatherElements <axis=3> (images, i)",
    "logits = Tile(images, size)",
    "t = Slice(images, zero, two, back) u = Sub(t, high) grid = Add(u, u) logits = GridSample(images, grid)",
    "logits = Conv <group=3, pads=[0,1,2,0]> (images, w)",
    "logits = Expand(images, wide)",
    "logits = Gather <axis=-1> (images, keep)",
    "t = Transpose <perm=[0,1,3,2]> (images) logits = MatMul(images, t)",
    "t = Flatten <axis=2> (images) logits = Gemm <transB=1, alpha=0.5> (t, t, c)",
    "t = QuantizeLinear(images, s, z) logits = DequantizeLinear(t, s, z)",
    "t = Cast <to=10> (images) logits = Cast <to=1> (t)",
]


def model_of(body):
    signature = "(float[1,3,6,5] images) => (logits, distances)"
    text = f'<ir_version: 9, opset_import: ["": 19]> g {signature} <{CONSTANTS}> {{ {body} distances = Neg(images) }}'
    return onnx.parser.parse_model(text).SerializeToString()


@pytest.mark.parametrize("body", CASES)
def test_an_operator(body):
    images = np.random.default_rng(0).uniform(0.05, 1, (1, 3, 6, 5)).astype(np.float32)
    found, expected = (host_network(backend, model_of(body))(images)[0] for backend in ("torch", "onnxruntime"))
    np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)


def test_every_operator_has_a_case():
    assert {node.op_type for body in CASES for node in onnx.load_from_string(model_of(body)).graph.node} == set(
        OPERATORS
    )


def test_an_unknown_operator_is_named():
    with pytest.raises(ModelError, match="no Acos"):
        host_network("torch", model_of("logits = Acos(images)"))
