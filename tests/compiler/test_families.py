"""Each family is recognised with no options, gives its model's own boxes, and goes through every rewrite."""

import runpy

import cv2
import numpy as np
import onnx
import pytest

from aeroedge import Detector, ModelError, ModelOptions, Pipeline, build_engine, export
from aeroedge.compiler import graphs
from aeroedge.compiler.gate.outputs import check_against_float, run_by_cell
from aeroedge.compiler.gate.plan import GraphReference
from aeroedge.compiler.heads.levels import fold_scales
from aeroedge.compiler.importing.source import load_source
from aeroedge.compiler.int8 import sensitivity
from aeroedge.compiler.rewrites.raw_head import with_raw_head
from aeroedge.compiler.rewrites.sparse_head import to_sparse
from aeroedge.core.contract import boxes_xyxy, radians_of, scores_of, turned_corners
from aeroedge.core.progress import silent
from aeroedge.runtime.backends.onnxruntime import cpu_network, open_session
from aeroedge.runtime.preprocess import network_inputs
from tests.support import families, makers
from tests.support.families import TO_XYXY, family_onnx
from tests.support.models import SIZE_HW
from tests.support.native import ROOT
from tests.support.pictures import assert_close, scene

ON_A_GRID = ["yolov5", "yolox", "yolov6", "damo", "yolov9", "grey", "oriented"]
NAMES = ("car", "van", "bus")


def load(model, **options):
    onnx.save(model, "model.onnx")
    return load_source("model.onnx", None, ModelOptions(**options), silent)


def input_for(source):
    return network_inputs([scene(0, source.size_hw)], source.contract.input)[0]


def outputs_of(model, images):
    return [output[0] for output in open_session(model.SerializeToString()).run(None, {"input": images})]


def own_rows(family, images, **options):
    """(cells, 4 + classes): xyxy and scores, from the family's plainest export. An oriented one's stay as they are."""
    model = family_onnx(family, size_hw=images.shape[2:], **options)
    if family == "grey":
        images = np.einsum("c,bchw->bhw", np.float32([0.299, 0.587, 0.114]), images)[:, None]
    *first, last = outputs_of(model, images)
    if family == "oriented":
        return last.T
    if family == "damo":
        return np.hstack([last, first[0]])
    if family == "detr":
        return np.hstack([last @ TO_XYXY * (images.shape[:1:-1] * 2), scores_of(first[0])])
    if family in ("yolov9", "grey"):
        return np.hstack([last[:4].T @ TO_XYXY, last[4:].T])
    return np.hstack([last[:, :4] @ TO_XYXY, last[:, 4:5] * last[:, 5:]])


def our_rows(source, images):
    (logits,), (distances,) = cpu_network(source.model.SerializeToString())(images)
    cells, angle = source.contract.cells(), source.contract.head.angle
    xyxy = boxes_xyxy(distances, cells)
    if not angle:
        return np.vstack([xyxy, scores_of(logits)]).T
    centres = turned_corners(distances, cells, angle).mean(axis=1).T
    return np.vstack([centres, xyxy[2:] - xyxy[:2], scores_of(logits), radians_of(distances[4], angle)]).T


@pytest.mark.parametrize(
    ("family", "ending", "variant", "options"),
    [
        *((family, None, {}, {}) for family in [*ON_A_GRID, "detr"]),
        *((family, "deepstream", {}, {"classes": 2}) for family in ("yolov5", "yolox", "yolov6", "yolov8")),
        *((family, None, {}, {"classes": 4}) for family in ("yolox", "yolov6", "damo", "detr")),
        *((family, None, {}, {"classes": 1}) for family in ("yolox", "oriented", "detr")),
        ("yolov5", "nms", {}, {}),
        ("yolov5", "plugin", {}, {}),
        ("yolov5", None, {}, {"is_fused": False}),
        ("yolox", None, {"is_decoded": False}, {}),
        ("damo", None, {}, {"spare_classes": 0}),
        ("oriented", None, {}, {"angle_is_logit": False}),
        ("detr", None, {"has_postprocessor": True}, {}),
        ("detr", None, {"has_postprocessor": True}, {"classes": 4}),
    ],
    ids=str,
)
def test_a_family_gives_its_models_own_boxes(family, ending, variant, options):
    source = load(family_onnx(family, ending, **variant, **options))
    images = input_for(source)
    np.testing.assert_allclose(our_rows(source, images), own_rows(family, images, **options), rtol=1e-4, atol=1e-4)
    assert source.contract.head.kind == ("queries" if family == "detr" else "grid")
    assert source.contract.head.needs_nms == (family != "detr")


def test_with_one_class_an_anchor_heads_objectness_is_its_score():
    model = family_onnx("yolov5", classes=1)
    images = input_for(source := load(model))
    np.testing.assert_allclose(our_rows(source, images)[:, 4], outputs_of(model, images)[0][:, 4], atol=1e-5)


def test_a_scale_after_a_last_layer_is_folded_where_the_simplifier_leaves_it():
    model, images = family_onnx("yolov5", is_fused=False), np.random.default_rng(0).random((1, 3, *SIZE_HW), np.float32)
    graph = graphs.to_graph(model)
    fold_scales(graph)
    assert {reader.op for layer in graphs.last_layers(graph) for reader in graphs.consumers(layer)} == {"Reshape"}
    np.testing.assert_allclose(
        graphs.runner(graph, graph.outputs)(images)[0][0], outputs_of(model, images)[0], atol=1e-4
    )


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("yolov5", ("rgb", 1 / 255, "centre", 114, 0.45, False)),
        ("yolox", ("bgr", 1, "corner", 114, 0.45, True)),
        ("damo", ("rgb", 1, "corner", 0, None, False)),
        ("detr", ("rgb", 1 / 255, "stretch", 114, None, False)),
    ],
)
def test_a_family_brings_its_makers_settings_and_options_beat_them(family, expected):
    def settings(**options):
        contract = load(family_onnx(family), **options).contract
        spec, head = contract.input, contract.head
        return spec.channel_order, spec.scale, spec.placement, spec.pad_color[0], head.iou, head.class_blind

    assert settings() == expected
    assert settings(scale=0.5, placement="centre", class_blind=False) == (expected[0], 0.5, "centre", *expected[3:5], 0)


@pytest.mark.parametrize(
    ("family", "ending"), [("yolov5", "nms"), ("yolov5", "class_blind_nms"), ("yolov8", "class_blind_nms")]
)
def test_a_files_own_nms_gives_the_defaults(family, ending):
    model, image = family_onnx(family, ending, score_bias=-0.3), scene(0, SIZE_HW)
    images = input_for(load(model))
    (own,) = outputs_of(model, images)
    with Detector(engine := build_engine("model.onnx", backend="onnxruntime").path) as detector:
        found = detector(image)
        assert (detector.confidence, detector.iou) == (0.35, 0.3)
    assert len(own) > 5
    np.testing.assert_allclose(found.xyxy, own[:, :4].clip(0, SIZE_HW[::-1] * 2), atol=1e-2)
    assert len(Detector(engine, confidence=0.25, iou=0.7)(image)) > len(found)
    cv2.imwrite("frame.png", image)
    pipeline = Pipeline()
    pipeline.add(engine, "frame.png")
    assert pipeline.run().detections == len(found)


def test_a_plugins_settings_are_kept():
    head = load(family_onnx("yolov5", "plugin")).contract.head
    assert (head.iou, head.confidence, head.class_blind) == (0.3, 0.35, True)


@pytest.mark.parametrize("family", ON_A_GRID)
def test_a_reshaped_model_is_the_one_exported_at_that_size_and_its_sparse_head_has_its_best_cells(family):
    source = load(family_onnx(family), size_hw=(64, 160))
    images, head = input_for(source), source.contract.head
    np.testing.assert_allclose(our_rows(source, images), own_rows(family, images), rtol=1e-4, atol=1e-4)

    kept = (128 * head.anchors, 40 * head.anchors)  # the second level keeps all
    model, contract = to_sparse(
        *(with_raw_head(source.model, source.contract) or (source.model, source.contract)), kept
    )
    (sparse,) = run_by_cell(cpu_network(model.SerializeToString()), contract, [images])
    (dense,) = run_by_cell(cpu_network(source.model.SerializeToString()), source.contract, [images])
    assert len(set(sparse.cells)) == sum(kept)
    np.testing.assert_allclose(sparse.logits, dense.logits[:, sparse.cells], atol=1e-4)
    np.testing.assert_allclose(sparse.distances, dense.distances[:, sparse.cells], atol=5e-4)
    assert np.delete(dense.logits, sparse.cells, axis=1).max() <= sparse.best_left_out + 1e-4 < dense.logits.max()


@pytest.mark.parametrize("family", ["yolov5", "damo", "oriented"])
def test_a_sparse_fp16_engine_gives_the_dense_ones_boxes(family, frames_folder):
    model, options = families.save("model.onnx", family, score_bias=-2.2), ModelOptions(size_hw=(256, 448))
    given = {"backend": "onnxruntime", "options": options}
    sparse = build_engine(model, precision="fp16", head="sparse", calibration=frames_folder, max_frames=2, **given)
    found = Detector(sparse.path)(scene())
    assert sparse.manifest.contract.head.kind == "sparse"
    assert_close(found, Detector(build_engine(model, "dense", **given).path)(scene()))


def test_a_query_head_keeps_its_size_for_any_frame_and_says_why_it_takes_no_other():
    assert load(family_onnx("detr"), frame_hw=(1080, 1920)).size_hw == SIZE_HW
    with pytest.raises(ModelError, match="position embeddings"):
        load(family_onnx("detr"), size_hw=(64, 160))


def test_queries_are_checked_by_matching():
    source = load(family_onnx("detr"))
    network, inputs = cpu_network(source.model.SerializeToString()), [input_for(source)]
    order = np.random.default_rng(0).permutation(families.QUERIES)
    reference = GraphReference(source.model, source.contract, "fp16", inputs)
    expected = run_by_cell(network, source.contract, inputs)

    def shuffled(images):
        return [output[..., order] for output in network(images)]

    def mixed_up(images):
        logits, distances = network(images)
        return logits[..., order], distances

    assert "0.0% off" in reference.check(shuffled, source.contract)
    assert (
        check_against_float(run_by_cell(shuffled, source.contract, inputs), expected, "fp32", "", "").logit_error == 0
    )
    with pytest.raises(ModelError, match="does not compute its graph"):
        reference.check(mixed_up, source.contract)


def turned_by(radians):
    """An oriented model, and a network that gives its boxes turned."""
    source = load(family_onnx("oriented", angle_is_logit=False))
    network = cpu_network(source.model.SerializeToString())

    def turned(images):
        logits, distances = network(images)
        distances[:, 4] += radians
        return logits, distances

    return source, turned


def test_a_plan_with_wrong_angles_is_refused():
    source, turned = turned_by(np.radians(1))  # pooled with the sides, this would be under the 3% allowed
    reference = GraphReference(source.model, source.contract, "fp16", [input_for(source)])
    with pytest.raises(ModelError, match="its angles at stride"):
        reference.check(turned, source.contract)


def check_turned_graph(degrees):
    source, turned = turned_by(np.radians(degrees))
    inputs = [input_for(source)]
    expected = run_by_cell(cpu_network(source.model.SerializeToString()), source.contract, inputs)
    return check_against_float(run_by_cell(turned, source.contract, inputs), expected, "fp16", "", "")


def test_a_graph_with_wrong_angles_alone_is_refused():
    assert check_turned_graph(degrees=1).distance_error == pytest.approx(np.radians(1), rel=1e-3)
    with pytest.raises(ModelError, match="off by 17%"):
        check_turned_graph(degrees=10)


@pytest.mark.parametrize(("degrees", "is_error"), [(0, False), (10, True), (180, False)])
def test_int8s_error_counts_a_turn_of_the_boxes(degrees, is_error, monkeypatch):
    source, turned = turned_by(np.radians(degrees))
    meter = sensitivity.ErrorMeter(source, [input_for(source)])
    monkeypatch.setattr(sensitivity, "cpu_network", lambda _: turned)
    # A turn moves a square least: by sin(10 degrees) ** 2 = 0.03, which is weighted by ten.
    assert meter.error({}) > 0.3 if is_error else meter.error({}) < 1e-6


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_a_query_head_builds_in_fp16_and_is_calibrated_in_spite_of_its_infinite_anchors(backend, frames_folder):
    model = families.save("model.onnx", "detr", has_postprocessor=True)
    half = build_engine(model, backend=backend, precision="fp16", calibration=frames_folder, max_frames=2)
    graph = graphs.to_graph(onnx.load(half.path / "model.onnx"))
    odds = [node.inputs[0] for node in graph.nodes if node.op == "Log"]
    assert [tensor.dtype for tensor in odds] == [np.float32], "a box as large as the picture would overflow"
    assert_close(Detector(half.path)(scene()), Detector(build_engine(model, "float").path)(scene()), share=0.8)


@pytest.mark.parametrize("family", ["yolov5", "yolox", "damo", "oriented", "detr"])
def test_an_export_reads_back_with_the_same_boxes_and_settings(family):
    source = load(family_onnx(family))
    export("model.onnx", "plain.onnx")
    again, images = load(onnx.load("plain.onnx")), input_for(source)
    np.testing.assert_allclose(our_rows(again, images), our_rows(source, images), atol=1e-3)
    assert again.contract.input == source.contract.input
    for field in ("needs_nms", "iou", "class_blind", "angle"):
        assert getattr(again.contract.head, field) == getattr(source.contract.head, field)


def test_a_layout_that_is_right_changes_nothing():
    for family, layout in [("yolov5", "xywh-objectness"), ("damo", "xyxy")]:
        model = family_onnx(family)
        assert load(model, layout=layout, class_names=NAMES).contract == load(model, class_names=NAMES).contract


@pytest.mark.parametrize(
    ("family", "ending", "options", "layout", "message"),
    [
        ("yolox", None, {"is_decoded": False}, "xywh-objectness", r"known \(YOLOX\): leave `layout` out"),
        ("yolov8", "deepstream", {"classes": 2}, "xyxy", "leave `layout` out"),
        ("yolov5", None, {}, "xywh", "leave `layout` out"),
        ("yolov5", None, {"is_decoded": False}, None, "anchors' sizes are not in the file.*--grid"),
        ("detr", None, {"picks_queries": False}, None, "does not pick them as RT-DETR does"),
    ],
)
def test_refusals_give_the_true_reason(family, ending, options, layout, message):
    with pytest.raises(ModelError, match=message):
        load(family_onnx(family, ending, **options), layout=layout)


@pytest.mark.parametrize("name", ["yolov5n", "yolox-nano", "deimv2-femto", "yolo11n", "yolo26n"])
@pytest.mark.slow
def test_real_models_give_their_makers_boxes_with_no_options(shared, name):
    path = shared / "models" / f"{name}-coco.onnx"
    theirs, ours = makers.AsItsMakers(path), Detector(build_engine(path).path)
    images = map(cv2.imread, sorted((shared / "visdrone/VisDrone2019-DET-val/images").iterdir())[::14])
    counts = np.zeros(3)
    for image in images:
        rows, found = theirs(image), ours(image)
        counts += len(rows), len(found), makers.count_matched(rows, found)
    assert counts[2] >= 0.98 * max(*counts[:2], 50)


def test_the_advice_for_nanodet_leads_to_an_engine(shared):
    path = shared / "models" / "nanodet-m-coco.onnx"
    with pytest.raises(ModelError, match=r"leaves decoding.*examples/add_decoding\.py"):
        build_engine(path)
    onnx.save(runpy.run_path(str(ROOT / "examples/add_decoding.py"))["with_decoding"](onnx.load(path)), "decoded.onnx")
    preprocessing = {"channel_order": "bgr", "scale": 1, "mean": (103.5, 116.3, 123.7), "std": (57.4, 57.1, 58.4)}
    options = ModelOptions(layout="xyxy", class_names=tuple(map(str, range(80))), **preprocessing)
    ours = Detector(build_engine("decoded.onnx", options=options).path, confidence=0.4)
    images = map(cv2.imread, sorted((shared / "labelimg-voc").rglob("*.jpg")))
    # Each shows a raccoon, large. COCO has none, so it takes them for cats, dogs and bears.
    assert sum(bool(np.isin(ours(image).class_id, (15, 16, 21)).any()) for image in images) >= 6
