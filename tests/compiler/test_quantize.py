"""Where Q/DQ goes, how weights are rounded, and which layers return to float."""

import msgspec
import numpy as np
import onnx
import pytest

from aeroedge import InputError, calibrate
from aeroedge.compiler import graphs
from aeroedge.compiler.importing.source import load_source
from aeroedge.compiler.int8.layers import choose_layers, int8_share, layer_quantization, quantizable
from aeroedge.compiler.int8.qdq import Int8Layer, balanced_rounding, with_int8
from aeroedge.core.progress import silent
from aeroedge.runtime.backends.select import host_network
from tests.support import models


@pytest.fixture(scope="module")
def graph(onnx_file):
    return graphs.to_graph(load_source(onnx_file, None, None, silent).model)


@pytest.fixture(scope="module")
def table(onnx_file, frames_folder):
    return calibrate(onnx_file, frames_folder, onnx_file.with_name("table.json"))


def only(graph, op):
    return next(node for node in graph.nodes if node.op == op)


def scales_into(node):
    return [float(x.inputs[1].values) for x in graphs.producers(node) if x.op == "DequantizeLinear"]


@pytest.mark.parametrize("unsigned", [False, True])
def test_a_join_shares_one_scale_and_a_residual_takes_its_skip_in_int8(graph, table, unsigned):
    quantized = graphs.to_graph(
        graphs.to_model(with_int8(graph, layer_quantization(quantizable(graph), table), unsigned))
    )
    resize, join = only(quantized, "Resize"), only(quantized, "Concat")
    assert len(scales_into(only(quantized, "Add"))) == 1
    assert len(scales_into(join)) == 2 - unsigned and len({*scales_into(join), *scales_into(resize)}) == 1
    assert [node.op for node in graphs.consumers(join)] == ["Conv" if unsigned else "QuantizeLinear"]
    for node in quantized.nodes:
        assert node.op != "Conv" or "QuantizeLinear" not in [one.op for one in graphs.consumers(node)]


def test_a_float_layer_reads_no_rounded_value_through_a_join(graph, table):
    after_join = graphs.consumers(only(graph, "Concat"))[0]
    layers = layer_quantization([node for node in quantizable(graph) if node is not after_join], table)
    quantized = with_int8(graph, layers)
    assert not scales_into(only(quantized, "Concat")) and not scales_into(only(quantized, "Resize"))


@pytest.mark.parametrize("seed", range(4))
def test_rounding_errors_cancel_within_each_kernel(seed):
    values = np.random.default_rng(seed).uniform(-127, 127, (6, 5, *[1 + 2 * seed] * 2))
    errors = (rounded := balanced_rounding(values)) - values
    assert (rounded % 1 == 0).all() and np.abs(errors).max() < 1 and np.abs(errors.sum(axis=(2, 3))).max() <= 0.5
    np.testing.assert_array_equal(balanced_rounding(rounded), rounded)


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_biases_make_up_for_the_weights_rounding_at_the_mean_input(groups):
    rng = np.random.default_rng(groups)
    weights, means = rng.normal(size=(8, 8 // groups, 1, 1)).astype("f4"), rng.integers(1, 99, 8).astype("f4")
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 19]> g (float[1,8,1,1] images) => (float[1,8,1,1] logits)
        {{ [layer] logits = Conv <group = {groups}> (images, w) }}"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    plain = graphs.to_graph(model)
    exact, corrected = (
        graphs.runner(one, one.outputs)(means.reshape(1, 8, 1, 1))[0]
        for one in (plain, with_int8(plain, {"layer": Int8Layer(127, (0, 127), means)}))
    )
    np.testing.assert_allclose(corrected, exact, atol=2e-4)


def test_a_layer_that_rounding_ruins_ranks_first_and_returns_to_float(frames_folder):
    model = models.yolo_onnx()
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    second = [node for node in model.graph.node if node.op_type == "Conv"][1]
    first = model.graph.node[0 if model.graph.node[0].op_type == "Conv" else 1]
    for name, index, value in ((first.input[2], 0, 40), (second.input[1], (slice(None), 0), 0)):
        values = onnx.numpy_helper.to_array(weights[name]).copy()  # a loud channel that nothing reads takes the range
        values[index] = value
        weights[name].CopyFrom(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, "loud.onnx")
    table = calibrate("loud.onnx", frames_folder, "table.json")
    graph = graphs.to_graph(load_source("loud.onnx", None, None, silent).model)
    assert max(table.sensitivity, key=table.sensitivity.get) == second.name
    assert second.name not in choose_layers(graph, table, (), "layers", labelled=True)


def test_no_more_layers_return_than_leave_three_quarters_in_int8(graph, table):
    names = [node.name for node in quantizable(graph)]
    even = msgspec.structs.replace(table, sensitivity=dict.fromkeys(names, 0.0))
    assert list(choose_layers(graph, even, (), "layers", labelled=True)) == names
    for seed in range(20):
        errors = dict(zip(names, np.random.default_rng(seed).lognormal(0, 3, len(names)), strict=True))
        ranked = msgspec.structs.replace(table, sensitivity=errors)
        assert int8_share(graph, choose_layers(graph, ranked, (), "layers", labelled=True)) >= 0.75


def test_a_table_with_a_cut_off_array_is_refused(graph, table):
    with pytest.raises(InputError, match="table is damaged"):
        layer_quantization(
            quantizable(graph), msgspec.structs.replace(table, means={k: v[:-4] for k, v in table.means.items()})
        )


def test_the_torch_backend_reads_zero_points(graph, table):
    model = graphs.to_model(
        with_int8(graph, layer_quantization(quantizable(graph), table), unsigned=True)
    ).SerializeToString()
    images = np.random.default_rng(0).random((1, 3, *models.SIZE_HW), np.float32)
    found, expected = (host_network(backend, model)(images)[0] for backend in ("torch", "onnxruntime"))
    assert np.median(np.abs(found - expected)) < 0.02 * expected.std()
