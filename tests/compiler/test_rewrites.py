"""Another input size, fewer classes, and the sparse head."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest

from aeroedge import Detector, InputError, ModelError, ModelOptions, build_engine, calibrate
from aeroedge.compiler.graph_maker import GraphMaker
from aeroedge.compiler.graphs import add_node, probe_inputs, to_graph, to_model
from aeroedge.compiler.importing.source import load_source
from aeroedge.compiler.rewrites.reshape import reshape_input
from aeroedge.compiler.rewrites.sparse_head import cells_to_keep
from aeroedge.core.contract import Contract, Head, InputSpec
from aeroedge.core.prepared import GraphKind
from aeroedge.core.progress import silent
from aeroedge.runtime.backends.onnxruntime import cpu_network
from tests.support import models
from tests.support.pictures import assert_close, assert_same, scene
from tests.support.rewrites import assert_sparse_is_dense

WIDE = ModelOptions(size_hw=(384, 640))


def source_of(path, **options):
    return load_source(path, None, ModelOptions(**options), silent)


def outputs(source):
    return cpu_network(source.model.SerializeToString())(next(probe_inputs(source.contract.input)))


def write_frames(*sizes_hw):
    Path("frames").mkdir()
    for seed, size_hw in enumerate(sizes_hw):
        cv2.imwrite(f"frames/{seed}.png", scene(seed, size_hw))
    return "frames"


@pytest.mark.parametrize(
    ("own_hw", "options", "size_hw"),
    [
        ((640, 640), {"frame_hw": (1080, 1920)}, (384, 640)),
        ((640, 640), {"frame_hw": (3840, 2160), "long_side": 1280}, (1280, 736)),
        ((640, 640), {"long_side": 100}, (100, 100)),
        ((576, 1024), {"long_side": 640}, (384, 640)),
        ((576, 1024), {"frame_hw": (1, 9999)}, (32, 1024)),
    ],
)
def test_the_size_that_is_asked_for(own_hw, options, size_hw):
    assert ModelOptions(**options).size_for(own_hw) == size_hw


@pytest.mark.parametrize("head", ["dfl", "top_k", "nms"])
@pytest.mark.parametrize("size_hw", [(64, 160), (224, 96)])
def test_a_static_graph_reshaped_is_the_dynamic_one_at_that_size(head, size_hw):
    static, dynamic = (
        source_of(models.save(f"{one}.onnx", head, dynamic=one), size_hw=size_hw) for one in (False, True)
    )
    assert (static.contract, static.reshaped_from_hw, dynamic.reshaped_from_hw) == (dynamic.contract, (96, 128), None)
    for found, expected in zip(outputs(static), outputs(dynamic), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("p = AveragePool <kernel_shape=[2,2]> (images) x = Mul(images, p)", "AveragePool"),
        ("a, b = Split <axis=3> (images, halves) x = Concat <axis=3> (b, a)", "(?i)split"),
        ("x = Add(images, positions)", "cannot be made 4x2"),
    ],
)
def test_a_graph_that_is_tied_to_its_size_is_refused(body, reason):
    constants = "int64[2] halves = {1,1}, int64[3] flat = {1,3,4}, float[2] positions = {1,2}"
    text = f"g (float[1,3,2,2] images) => (logits) <{constants}> {{ {body} logits = Reshape(x, flat) }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> {text}')
    with pytest.raises(ModelError, match=reason):
        reshape_input(model, Contract(InputSpec((2, 2)), Head(tuple("abc"), 4, (1,), True)), (2, 4))


@pytest.mark.parametrize(
    ("frames_hw", "options", "size_hw"),
    [
        ([(100, 400), (50, 200)], None, (32, 128)),
        ([(400, 200)], ModelOptions(long_side=256), (256, 128)),
        ([(100, 400), (400, 100)], None, (96, 128)),
        ([(100, 400)], ModelOptions(size_hw=(96, 128)), (96, 128)),
    ],
)
def test_the_input_takes_the_frames_shape_if_they_agree_and_none_is_given(onnx_file, frames_hw, options, size_hw):
    built = build_engine(onnx_file, calibration=write_frames(*frames_hw), options=options)
    assert built.manifest.contract.input.size_hw == size_hw


@pytest.mark.parametrize("table", ["table.json", "table.cache"])
def test_a_table_brings_its_shape_and_a_folder_takes_another(onnx_file, table):
    calibrate(onnx_file, write_frames((100, 400)), table)
    assert build_engine(onnx_file, "e", precision="int8", calibration=table).manifest.contract.input.size_hw == (
        32,
        128,
    )
    portrait = ModelOptions(frame_hw=(1920, 1080))
    with pytest.raises(InputError, match="needs calibration at this input size"):
        build_engine("e", precision="int8", options=portrait)
    assert build_engine("e", precision="auto", options=portrait).manifest.contract.input.size_hw == (128, 96)


def test_a_model_that_cannot_be_reshaped_keeps_its_shape_unless_another_is_demanded():
    model, stated = models.save("m.onnx", "custom"), {"layout": "xywh", "class_names": models.CLASS_NAMES}
    built = build_engine(model, calibration=write_frames((100, 400)), options=ModelOptions(**stated))
    assert built.manifest.contract.input.size_hw == (96, 128)
    with pytest.raises(ModelError, match="decodes its own boxes"):
        source_of(model, frame_hw=(100, 400), **stated)


@pytest.mark.parametrize(("head", "narrowed"), [("dfl", True), ("objectness", False)])
def test_keeping_some_classes(head, narrowed):
    stated = {} if narrowed else {"layout": "xywh-objectness", "class_names": models.CLASS_NAMES}
    model = models.save("m.onnx", head)
    whole, pruned = source_of(model, **stated), source_of(model, classes=("Bus", "car"), **stated)
    assert pruned.contract.head.class_names == ("bus", "car")
    np.testing.assert_allclose(outputs(pruned)[0], outputs(whole)[0][:, [2, 0]], atol=1e-5)
    assert narrowed == all(list(tensor.dims) != [3, 16, 1, 1] for tensor in pruned.model.graph.initializer)
    with pytest.raises(InputError, match="'lorry', which the model lacks"):
        source_of(model, classes=("car", "lorry"), **stated)


@pytest.mark.parametrize("head", ["dfl", "top_k"])
@pytest.mark.parametrize("kept", [(180, 47), (150, 48)])
def test_a_sparse_head_has_the_dense_heads_best_cells(head, kept):
    assert_sparse_is_dense(source_of(models.save("m.onnx", head)), kept)


def test_a_sparse_head_is_sized_by_the_frames_and_loses_no_box_when_one_overflows_it(frames_folder):
    model = models.save("quiet.onnx", score_bias=-3)
    sparse = build_engine(model, "sparse", head="sparse", calibration=frames_folder, options=WIDE).manifest
    assert 2 * sparse.busiest_cells[0] <= sparse.contract.head.sparse[0] < 48 * 80
    found = Detector("sparse")(scene())
    assert_close(found, Detector(build_engine("sparse", "dense", head="dense").path)(scene()), share=1, iou=0.999)
    crowded = {"confidence": 0.02, "max_detections": 3000}
    expected = Detector("dense", **crowded)(scene())
    assert len(expected) > sum(sparse.contract.head.sparse)
    assert_same(Detector("sparse", **crowded)(scene()), expected)


@pytest.mark.parametrize("op", ["Relu", "Mul"])
def test_a_head_that_decodes_its_distances_in_another_way_is_not_made_sparse(op):
    source = source_of(models.save("m.onnx", "top_k"), size_hw=(384, 640))
    assert cells_to_keep(source.model, source.contract, (0, 0)) == (256, 256)
    graph = to_graph(source.model)
    plain = graph.outputs[1]
    plain.name = "plain"
    graph.outputs[1] = add_node(graph, op, [plain, *([np.array(2, np.float32)] if op == "Mul" else [])], "distances")
    maker = GraphMaker(replace(source, model=to_model(graph)), None, busiest_cells=(0, 0))
    with pytest.raises(ModelError, match="in a way of its own"):
        maker.make(GraphKind("fp32", sparse=True), ())


def test_a_busy_model_stays_dense_and_a_sparse_head_needs_frames(onnx_file, frames_folder):
    manifest = build_engine(onnx_file, calibration=frames_folder).manifest
    assert not manifest.contract.head.sparse and "No level has" in manifest.attempts[1].outcome
    with pytest.raises(InputError, match="sized from real frames"):
        build_engine(onnx_file, "fresh", head="sparse")


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_tensorrt_rtx_builds_a_sparse_head(frames_folder, precision):
    pytest.importorskip("tensorrt_rtx")
    given = {"head": "sparse", "precision": precision, "calibration": frames_folder, "options": WIDE}
    folder = build_engine(models.save("quiet.onnx", score_bias=-3), backend="tensorrt", **given)
    assert folder.manifest.contract.head.sparse and (folder.path / "model.engine").read_bytes().startswith(b"vtrt")
