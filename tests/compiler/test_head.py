"""Every accepted head decodes to the model's own boxes; every other is refused by name."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

from aeroedge import ModelError, ModelOptions, export
from aeroedge.compiler.importing.source import load_source
from aeroedge.core.contract import boxes_xyxy
from aeroedge.core.progress import silent
from aeroedge.runtime.backends.onnxruntime import cpu_network, open_session
from tests.support import models

IMAGES = np.random.default_rng(0).random((1, 3, *models.SIZE_HW), np.float32)


def load(model, **options):
    onnx.save(model, "model.onnx")
    return load_source("model.onnx", None, ModelOptions(**options), silent)


def own_output(model):
    session = open_session(model.SerializeToString())
    return session.run(None, {session.get_inputs()[0].name: IMAGES})[0][0]


def our_rows(source):
    """(4 + classes, cells), as YOLO's own output has them."""
    logits, distances = cpu_network(source.model.SerializeToString())(IMAGES)
    low, high = np.split(boxes_xyxy(distances[0], source.contract.cells()), 2)
    return np.vstack([(low + high) / 2, high - low, 1 / (1 + np.exp(-logits[0]))])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("head", ["dfl", "nms", "plugin", "batched_plugin"])
def test_heads_that_need_nms(head, dynamic):
    source = load(models.yolo_onnx(head, dynamic=dynamic), size_hw=models.SIZE_HW)
    found = source.contract.head
    assert (found.class_names, found.strides, found.needs_nms) == (models.CLASS_NAMES, models.STRIDES, True)
    np.testing.assert_allclose(our_rows(source), own_output(models.yolo_onnx()), atol=1e-4)
    assert (source.model.opset_import[0].version, source.model.ir_version) == (19, 9)


def test_an_nms_free_head_loses_its_top_k_and_its_cap():
    model = models.yolo_onnx("top_k")
    source = load(model)
    assert not source.contract.head.needs_nms
    assert "TopK" not in {node.op_type for node in source.model.graph.node}
    rows, expected = our_rows(source), own_output(model)
    class_id, cell = np.unravel_index(np.argsort(-rows[4:], axis=None)[:30], rows[4:].shape)
    np.testing.assert_array_equal(class_id, expected[:, 5])
    np.testing.assert_allclose((rows[:2] - rows[2:4] / 2)[:, cell].T, expected[:, :2], atol=1e-3)


@pytest.mark.parametrize("keep_io_types", [False, True])
def test_an_fp16_file_becomes_fp32(keep_io_types):
    export(models.save("float.onnx"), "plain.onnx")
    source = load(convert_float_to_float16(onnx.load("plain.onnx"), keep_io_types=keep_io_types))
    assert onnx.TensorProto.FLOAT16 not in {tensor.data_type for tensor in source.model.graph.initializer}
    np.testing.assert_allclose(our_rows(source), own_output(models.yolo_onnx()), atol=0.1)


@pytest.mark.parametrize("head", ["dfl", "top_k"])
def test_a_simplification_that_changes_the_model_is_caught(monkeypatch, head):
    import onnxsim

    simplify = onnxsim.simplify

    def faulty(model):
        simple, _ = simplify(model)
        next(node for node in simple.graph.node if node.op_type == "Sigmoid").op_type = "HardSigmoid"
        return simple, True

    monkeypatch.setattr(onnxsim, "simplify", faulty)
    with pytest.raises(ModelError, match="Simplifying changed"):
        load(models.yolo_onnx(head))


def test_a_stated_layout_gives_the_models_own_boxes():
    model = models.yolo_onnx("custom")
    np.testing.assert_allclose(our_rows(load(model, layout="xywh")), own_output(model), atol=1e-3)


def test_objectness_multiplies_the_scores():
    model = models.yolo_onnx("objectness")
    rows = own_output(model).T
    expected = np.vstack([rows[:4], rows[4] * rows[5:]])
    np.testing.assert_allclose(our_rows(load(model, layout="xywh-objectness")), expected, atol=1e-3)


@pytest.mark.parametrize("names", [True, False])
@pytest.mark.parametrize(
    ("head", "message"),
    [
        ("pose", "pose model"),
        ("pose_with_visibility", "pose model"),
        ("weighted", "what its channels mean is unknown"),
        ("obb", "oriented boxes, but not as"),
        ("segment", "segmentation"),
        ("objectness", "xywh-objectness if an objectness score"),
        ("custom", "what its channels mean is unknown"),
    ],
)
def test_other_heads_are_refused_by_structure(head, message, names):
    with pytest.raises(ModelError, match=message):
        load(models.yolo_onnx(head, names=names))


def test_a_head_that_only_resembles_yolos_is_not_taken_for_it():
    model = models.yolo_onnx()
    strides = next(tensor for tensor in model.graph.initializer if onnx.numpy_helper.to_array(tensor).tolist() == 16)
    strides.CopyFrom(onnx.numpy_helper.from_array(np.array(20, np.float32), strides.name))
    with pytest.raises(ModelError, match="no family that aeroedge knows"):
        load(model)


def test_scores_that_change_after_the_sigmoid_are_not_taken_from_before_it():
    graph = gs.import_onnx(models.yolo_onnx())
    joining = graph.outputs[0].inputs[0]
    joining.inputs[1] = graph.layer(op="Sqrt", inputs=[joining.inputs[1]], outputs=["rooted"])[0]
    with pytest.raises(ModelError, match="what its channels mean is unknown"):
        load(gs.export_onnx(graph.toposort()))


def test_a_stated_layout_does_not_make_scores_of_a_top_k_heads_class_ids():
    assert load(models.yolo_onnx("top_k"), layout="xyxy").contract.head.strides == models.STRIDES


@pytest.mark.parametrize(
    ("head", "options", "message"),
    [
        ("dfl", {"class_names": ("a",)}, "scores 3 classes, and 1 are named"),
        ("dfl", {"size_hw": (100, 100)}, "multiples of its largest stride, 16"),
        ("custom", {"layout": "xywh", "class_names": ("a",)}, "needs 5 channels"),
        ("custom", {"layout": "xyxy"}, "end before they start"),
        ("pose", {"layout": "xywh", "class_names": tuple("abcdefghi")}, "not from 0 to 1"),
    ],
)
def test_options_that_contradict_the_model(head, options, message):
    with pytest.raises(ModelError, match=message):
        load(models.yolo_onnx(head), **options)


def test_metadata_names_the_task_and_options_beat_metadata():
    model = models.yolo_onnx(dynamic=True)
    ours = '{"channel_order": "bgr", "scale": 1.0, "pad_color": [0, 0, 0]}'
    onnx.helper.set_model_props(model, {"imgsz": "[64, 160]", "names": "['a', 'b', 'c']", "aeroedge": ours})
    contract = load(model, scale=0.5).contract
    spec = contract.input
    assert (spec.size_hw, spec.channel_order, spec.scale, spec.pad_color) == ((64, 160), "bgr", 0.5, (0, 0, 0))
    assert contract.head.class_names == ("a", "b", "c")
    onnx.helper.set_model_props(model, {"task": "pose"})
    with pytest.raises(ModelError, match="pose"):
        load(model)


@pytest.mark.parametrize(("head", "layout"), [("dfl", None), ("top_k", None), ("objectness", "xywh-objectness")])
def test_an_export_is_plain_yolo_and_reads_back_the_same(head, layout):
    source = load(models.yolo_onnx(head), layout=layout, mean=(0.1, 0.2, 0.3))
    export("model.onnx", "plain.onnx", options=ModelOptions(layout=layout, mean=(0.1, 0.2, 0.3)))
    plain = onnx.load("plain.onnx")
    onnx.checker.check_model(plain, full_check=True)
    np.testing.assert_allclose(own_output(plain), our_rows(source), atol=1e-3)
    again = load(plain).contract
    assert (again.input, again.head.strides) == (source.contract.input, source.contract.head.strides)
    assert (again.head.class_names, again.head.needs_nms) == (models.CLASS_NAMES, head != "top_k")
