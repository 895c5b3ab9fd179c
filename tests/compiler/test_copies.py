import numpy as np
import onnx
import pytest

from aeroedge.compiler.rewrites.splits import without_splits
from aeroedge.runtime.backends.onnxruntime import cpu_network

SILU = "gate = Sigmoid(c) [product] x = Mul(c, gate)"


@pytest.mark.parametrize(
    ("body", "unchanged", "splits_left"),
    [
        (f"c = Conv(images, w, b) {SILU}", (), 0),
        ("x = Conv(images, w)", (), 0),
        (f"c = Conv(images, w, b) {SILU}", ["product"], 1),
        ("c = Conv(images, w, b) gate = Conv(images, w) x = Mul(c, gate)", (), 1),
        (f"c = Conv <group = 2> (doubled, w, b) {SILU}", (), 1),
    ],
)
def test_splits_go_where_a_plain_convolution_makes_them_and_nothing_changes(body, unchanged, splits_left):
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 19]>
        g (float[1,3,5,5] images) => (float[1,2,3,3] logits, float[1,4,3,3] distances) <int64[2] sizes = {{2, 4}}>
        {{ doubled = Concat <axis = 1> (images, images) {body} logits, distances = Split <axis = 1> (x, sizes) }}"""
    )
    rng = np.random.default_rng(0)
    for name, shape in (("w", (6, 3, 3, 3)), ("b", 6)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(size=shape).astype("f4"), name))
    rewritten, images = without_splits(model, unchanged), rng.random((1, 3, 5, 5), np.float32)
    assert sum(node.op_type == "Split" for node in rewritten.graph.node) == splits_left
    for found, expected in zip(*(cpu_network(x.SerializeToString())(images) for x in (rewritten, model)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
