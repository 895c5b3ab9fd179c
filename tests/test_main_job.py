"""End to end, against what is really in the pictures."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from aeroedge import Detections, Detector, build_engine, evaluate, open_source
from aeroedge.data.formats.visdrone import CLASS_NAMES
from aeroedge.data.scenes import generate_flight
from aeroedge.workflows.demo import FLIGHT_FRAMES, FLIGHT_HW, FLIGHT_SEED
from tests.support.pictures import count_matched


def read_jsonl(path):
    for line in Path(path).read_text().splitlines():
        found = json.loads(line)["detections"]
        xyxy, *rest = (np.array([one[key] for one in found]) for key in ("xyxy", "confidence", "class_id"))
        yield Detections(xyxy.reshape(-1, 4), *rest)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    command = [sys.executable, "-m", "aeroedge", "demo", "-o", folder]
    without_a_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return folder, subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=without_a_gpu).stdout


@pytest.mark.slow
def test_the_demo_finds_the_generated_vehicles_and_says_that_they_are_generated(demo):
    folder, printed = demo
    flight = generate_flight(FLIGHT_FRAMES, FLIGHT_HW, FLIGHT_SEED)
    pairs = list(zip(flight, read_jsonl(folder / "detected.jsonl"), strict=True))
    ids = np.array([CLASS_NAMES.index("car"), CLASS_NAMES.index("truck")])
    matched = sum(count_matched(replace(truth, class_id=ids[truth.class_id]), found, 0.5) for truth, found in pairs)
    assert matched > 0.9 * max(sum(len(one.xyxy) for one in side) for side in zip(*pairs, strict=True))
    assert len(open_source(folder / "detected.mp4")) == FLIGHT_FRAMES
    page = (folder / "report.html").read_text()
    assert "Accuracy against latency" in page and "on generated scenes" in page
    assert 'class="card False"' not in page and 'class="card None"' in page
    vehicles = np.unique(np.concatenate([truth.vehicle_id for truth, _ in pairs]))
    counted = int(re.search(r"Tracked and counted (\d+)", printed)[1])
    assert counted == pytest.approx(len(vehicles), rel=0.1)
    assert counted == len(list((folder / "review" / "crops").iterdir()))
    for table in (printed, (folder / "results.md").read_text()):
        assert "on generated scenes" in table
        assert [float(map50) > 90 for map50 in re.findall(r"(?:FP32|INT8)\D+([\d.]+)%", table)] == [True, True]


@pytest.mark.slow
def test_the_starters_engine_meets_its_target_on_real_images(demo, shared):
    assert evaluate(demo[0] / "float", shared / "visdrone").map50 == pytest.approx(0.302, abs=0.002)


@pytest.mark.parametrize("model", ["yolo26n", "yolo11n"])
@pytest.mark.slow
def test_int8_finds_the_float_models_objects_in_real_video(shared, model):
    images = shared / "visdrone" / "VisDrone2019-DET-train" / "images"
    frames = list(open_source(shared / "video" / "uav0000339_overlay.mp4").sample(50))
    found = {}
    for precision, calibration in [("fp32", None), ("int8", images)]:
        options = {"precision": precision, "calibration": calibration, "max_frames": 40}
        options |= {"backend": "onnxruntime", "head": "dense"}
        with Detector(build_engine(shared / "models" / f"{model}-coco.onnx", **options).path) as detector:
            found[precision] = [detector(frame) for frame in frames]
        assert sum((one.class_id == detector.class_names.index("car")).sum() for one in found[precision]) > 200
    sure = [one[one.confidence > 0.5] for one in found["fp32"]]
    assert sum(count_matched(*pair, 0.7) for pair in zip(sure, found["int8"], strict=True)) > 0.93 * sum(map(len, sure))
