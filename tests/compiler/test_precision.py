"""What the FP16 and INT8 graphs compute, and that they have the form TensorRT asks for."""

import numpy as np
import onnx
import pytest

from aeroedge import Detector, ModelError, ModelOptions, build_engine
from aeroedge.compiler import graph_maker, graphs
from aeroedge.compiler.rewrites.fp16 import to_float16, with_explicit_rounding
from aeroedge.runtime.backends.onnxruntime import cpu_network
from aeroedge.runtime.backends.select import host_network
from tests.support import models
from tests.support.pictures import assert_close, scene

IMAGES = np.random.default_rng(0).random((1, 3, *models.SIZE_HW), np.float32)


def run_rounded(model):
    return cpu_network(with_explicit_rounding(model).SerializeToString())(IMAGES)


def test_layers_near_fp16s_limit_stay_fp32_and_the_rest_do_not():
    folder = build_engine(models.save("big.onnx", boost=1e5), precision="fp16")
    model, source = (onnx.load(folder.path / name) for name in ("model.onnx", "source.onnx"))
    np.testing.assert_allclose(run_rounded(model)[0], cpu_network(source.SerializeToString())(IMAGES)[0], atol=0.05)
    convolutions = [node for node in graphs.to_graph(model).nodes if node.op == "Conv"]
    assert sum(node.outputs[0].dtype == np.float32 for node in convolutions) == 2


def test_explicit_rounding_shows_an_overflow_as_real_fp16_does():
    source = onnx.load(build_engine(models.save("big.onnx", boost=1e5)).path / "source.onnx")
    careless = to_float16(source, keep_fp32=())
    assert not np.isfinite(run_rounded(careless)[0]).all()
    assert not np.isfinite(host_network("torch", careless.SerializeToString())(IMAGES)[0]).all()


def test_an_engine_that_overflows_is_not_installed(monkeypatch):
    monkeypatch.setattr(graph_maker, "layers_out_of_range", lambda *_: [])
    with pytest.raises(ModelError, match=r"not installed: .* overflows"):
        build_engine(models.save("big.onnx", boost=1e5), precision="fp16")


@pytest.mark.parametrize("head", ["dfl", "top_k"])
def test_an_fp16_graph_has_no_fp32_tensor_and_leaves_dfl_to_the_runtime(head):
    folder = build_engine(models.save("model.onnx", head), precision="fp16")
    graph = graphs.to_graph(onnx.load(folder.path / "model.onnx"))
    tensors = [*graph.inputs, *(output for node in graph.nodes for output in node.outputs)]
    assert {tensor.dtype for tensor in tensors} == {np.dtype(np.float16)}
    assert "Softmax" not in {node.op for node in graph.nodes}
    assert_close(Detector(folder.path)(scene()), Detector(build_engine("model.onnx", "fp32").path)(scene()), share=0.95)


def test_pixel_coordinates_are_never_fp16():
    folder = build_engine(models.save("custom.onnx", "custom"), precision="fp16", options=ModelOptions(layout="xywh"))
    graph = graphs.to_graph(onnx.load(folder.path / "model.onnx"))
    assert {output.dtype for node in graphs.tail(graph) for output in node.outputs} == {np.dtype(np.float32)}


@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt"])
def test_int8_is_symmetric_per_channel_and_without_labels_spares_the_class_branches(
    onnx_file, frames_folder, cpu_engine, backend
):
    folder = build_engine(onnx_file, precision="int8", calibration=frames_folder, backend=backend)
    graph = graphs.to_graph(onnx.load(folder.path / "model.onnx"))
    convolutions = [node for node in graph.nodes if node.op == "Conv"]
    quantized = [node for node in convolutions if node.inputs[1].inputs]
    for_boxes = graphs.reach(graph.outputs[1].inputs, graphs.producers)
    assert len(quantized) == folder.manifest.int8_convolutions >= 4
    assert all(id(node) in for_boxes and node.inputs[1].shape[-1] == 3 for node in quantized)  # last layers are 1x1
    for node in quantized:
        activation, weights = (tensor.inputs[0] for tensor in node.inputs[:2])
        assert (activation.op, weights.op, weights.attrs["axis"]) == ("DequantizeLinear", "DequantizeLinear", 0)
        assert (activation.inputs[1].values.shape, weights.inputs[1].values.shape) == ((), (node.outputs[0].shape[1],))
        for _, scale, zero in (activation.inputs, weights.inputs):
            assert scale.dtype == node.outputs[0].dtype and (scale.values > 0).all()
            assert zero.dtype == np.int8 and not zero.values.any()
        assert graphs.is_constant(node.inputs[2])
    found = Detector(folder.path, backend="onnxruntime")(scene(20))
    assert_close(found, Detector(cpu_engine)(scene(20)), share=0.8, iou=0.7)


@pytest.mark.parametrize("precision_name", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("head", ["dfl", "top_k"])
def test_the_torch_backend_agrees_with_onnx_runtime(frames_folder, head, precision_name):
    model = models.save("model.onnx", head)
    folder = build_engine(model, precision=precision_name, calibration=frames_folder, backend="torch")
    assert_close(Detector(folder.path)(scene()), Detector(folder.path, backend="onnxruntime")(scene()))
