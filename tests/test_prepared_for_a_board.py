"""Real models and labels, from a laptop to a machine that has neither torch nor the images, and on to a real clip."""

import shutil
import subprocess
import sys

import cv2
import pytest

from aeroedge import Detector, ModelOptions, build_engine, inspect_engine
from aeroedge.core.manifest import EngineFolder
from aeroedge.core.prepared import GraphKind
from aeroedge.runtime import machine
from tests.support.pictures import count_matched

MOST_BORDERS = {"yolo26n": 21, "starter": 31}
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from aeroedge.cli.main import main; main()"
pytestmark = pytest.mark.slow


def prepare_and_move(shared, name, monkeypatch):
    """The images are copies, and are gone afterwards."""
    data, val = shared / "visdrone", shared / "visdrone" / "VisDrone2019-DET-val"
    shutil.copytree(val, "val", ignore=lambda _, names: sorted(names)[12:])
    shutil.copytree(
        data / "VisDrone2019-DET-train" / "images",
        "frames",
        ignore=lambda _, names: set(names) - set(sorted(names)[::25]),
    )
    model = name if name == "starter" else shared / "models" / f"{name}-coco.onnx"
    with monkeypatch.context() as laptop:
        laptop.setattr(machine, "has_nvidia_gpu", lambda: False)
        options = ModelOptions(frame_hw=(1080, 1920))
        build_engine(
            model, "laptop", recipe="orin-nano", head="dense", calibration="frames", val="val", options=options
        )
    shutil.rmtree("val"), shutil.rmtree("frames")
    folder = EngineFolder.open(shutil.move("laptop", "board"))
    (int8,) = [
        one for one in folder.manifest.preparations[0].graphs if GraphKind.of(one) == GraphKind("int8", "regions")
    ]
    assert int8.gate.map_share > 0.95 and 0 < len(int8.borders) <= MOST_BORDERS[name]
    return folder.file(int8.file).read_bytes()


def test_one_command_gives_a_real_plan_of_the_identical_int8_graph(shared, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    gated = prepare_and_move(shared, "starter", monkeypatch)
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, "build-engine", "board", "--precision", "int8"], check=True)
    board = EngineFolder.open("board")
    assert board.file("model.onnx").read_bytes() == gated and board.file("model.engine").read_bytes()[:4] == b"vtrt"
    assert inspect_engine("board").gate.frames == "12 labelled images"


@pytest.mark.gpu
def test_the_folder_finds_the_cars_in_a_real_clip(gpu, gpu_backend, shared, monkeypatch):
    if gpu and not (gpu.integrated and gpu_backend == "tensorrt"):
        pytest.skip("it is simulated once")
    gated = prepare_and_move(shared, "yolo26n", monkeypatch)
    clip = cv2.VideoCapture(str(shared / "video" / "uav0000339_overlay.mp4"))  # a GPU machine need not have PyAV
    frames = [clip.read()[1] for _ in range(275)][::35]
    with Detector("board", backend="onnxruntime") as in_float:
        expected = [in_float(frame) for frame in frames]
    assert build_engine("board", backend=gpu_backend, precision="int8").file("model.onnx").read_bytes() == gated
    with Detector("board") as detector:
        found = [boxes for _, boxes in detector.stream(frames)]
        car = detector.class_names.index("car")
    sure_cars = [one[(one.class_id == car) & (one.confidence > 0.5)] for one in expected]
    matched = sum(count_matched(*pair, 0.7) for pair in zip(sure_cars, found, strict=True))
    assert matched >= 0.95 * sum(map(len, sure_cars)) > 10
