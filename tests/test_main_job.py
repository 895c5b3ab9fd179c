"""End to end, against what is really in the pictures."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from aeroedge import Detections, Detector, build_engine, open_source
from aeroedge.data.scenes import generate_flight
from aeroedge.evaluation.agreement import count_matched
from tests.support.native import ROOT


def read_jsonl(path):
    for line in Path(path).read_text().splitlines():
        found = json.loads(line)["detections"]
        xyxy, *rest = (np.array([one[key] for one in found]) for key in ("xyxy", "confidence", "class_id"))
        yield Detections(xyxy.reshape(-1, 4), *rest)


def test_the_demo_finds_the_generated_vehicles():
    subprocess.run([sys.executable, ROOT / "examples" / "demo.py", "demo"], check=True)
    pairs = list(zip(generate_flight(120, (360, 640), seed=0), read_jsonl("demo/detected.jsonl"), strict=True))
    matched = sum(count_matched(truth, found, 0.5) for truth, found in pairs)
    assert matched > 0.8 * sum(len(truth.xyxy) for truth, _ in pairs)
    assert matched > 0.7 * sum(len(found) for _, found in pairs)


@pytest.mark.parametrize("model", ["yolo26n", "yolo11n"])
def test_int8_finds_the_float_models_objects_in_real_video(shared, model):
    images = shared / "visdrone" / "VisDrone2019-DET-train" / "images"
    frames = list(open_source(shared / "video" / "uav0000339_overlay.mp4").sample(50))
    found = {}
    for precision, calibration in [("fp32", None), ("int8", images)]:
        options = {"precision": precision, "calibration": calibration, "max_frames": 40}
        with Detector(build_engine(shared / "models" / f"{model}-coco.onnx", **options).path) as detector:
            found[precision] = [detector(frame) for frame in frames]
        assert sum((one.class_id == detector.class_names.index("car")).sum() for one in found[precision]) > 200
    sure = [one[one.confidence > 0.5] for one in found["fp32"]]
    assert sum(count_matched(*pair, 0.7) for pair in zip(sure, found["int8"], strict=True)) > 0.93 * sum(map(len, sure))
