"""Real plans from the real TensorRT-RTX, which builds without a GPU. It cannot run them without one."""

import os
import signal
from pathlib import Path

import onnx
import pytest

from aeroedge import Detector, DeviceError, ModelError, ModelOptions, build_engine
from tests.support import families, models
from tests.support.pictures import scene

pytest.importorskip("tensorrt_rtx")


def assert_is_a_real_plan(folder, precision):
    plan = (folder.path / "model.engine").read_bytes()
    assert plan.startswith(b"vtrt") and len(plan) > 20_000
    manifest = folder.manifest
    assert (manifest.plan.library, manifest.plan.typing, manifest.precision) == ("tensorrt_rtx", "strong", precision)
    assert manifest.plan_check is None


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize(("head", "boost"), [("dfl", 1), ("top_k", 1e5)])
def test_every_precision_builds(frames_folder, head, boost, precision):
    model = models.save("model.onnx", head, boost=boost)
    assert_is_a_real_plan(
        build_engine(model, backend="tensorrt", precision=precision, calibration=frames_folder), precision
    )


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        *((model, "fp16") for model in ("yolo26n", "yolo11n", "yolov5n", "yolox-nano", "deimv2-femto")),
        ("yolo26n", "int8"),
        ("yolo11n", "int8"),
    ],
)
def test_real_models_build(shared, model, precision):
    images = shared / "visdrone" / "VisDrone2019-DET-train" / "images"
    options = {"precision": precision, "options": ModelOptions(frame_hw=(1080, 1920))}
    options |= {"calibration": images, "max_frames": 4, "method": "mse"} if precision == "int8" else {}
    assert_is_a_real_plan(
        build_engine(shared / "models" / f"{model}-coco.onnx", backend="tensorrt", **options), precision
    )


@pytest.mark.parametrize("family", ["damo", "grey", "oriented"])
def test_the_families_with_no_real_model_build(family):
    assert_is_a_real_plan(build_engine(families.save("model.onnx", family), backend="tensorrt"), "fp16")


def test_without_a_gpu_the_plan_is_refused_and_its_graph_still_runs(onnx_file):
    folder = build_engine(onnx_file, backend="tensorrt")
    with pytest.raises(DeviceError, match='backend="onnxruntime"'):
        Detector(folder.path)
    assert len(Detector(folder.path, backend="onnxruntime")(scene()))


def test_an_operator_that_tensorrt_lacks_is_named():
    model = models.yolo_onnx()
    position, first = next((i, node) for i, node in enumerate(model.graph.node) if node.op_type == "Conv")
    model.graph.node.insert(position, onnx.helper.make_node("LpPool", ["input"], ["pooled"], kernel_shape=[1, 1], p=3))
    first.input[0] = "pooled"
    onnx.save(model, "model.onnx")
    with pytest.raises(ModelError, match=r"(?s)TensorRT-RTX .* cannot read the model: .*LpPool"):
        build_engine("model.onnx", backend="tensorrt", precision="fp32")


def test_ctrl_c_during_a_real_build_leaves_nothing(onnx_file):
    sent = []

    def progress(step, done, total):
        if step == "Building the engine" and done and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGINT))

    with pytest.raises(KeyboardInterrupt):
        build_engine(onnx_file, "engine", backend="tensorrt", progress=progress)
    assert not list(Path().iterdir())
