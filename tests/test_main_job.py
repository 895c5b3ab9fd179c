"""End to end, against what is really in the pictures."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from aeroedge import Detections, build_engine, detect
from aeroedge.benchmark.agreement import count_matched
from aeroedge.data.scenes import generate_flight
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
    clip = shared / "video" / "uav0000339_overlay.mp4"
    for precision in ("fp32", "int8"):
        calibration = images if precision == "int8" else None
        options = {"precision": precision, "calibration": calibration, "max_frames": 40}
        folder = build_engine(shared / "models" / f"{model}-coco.onnx", precision, **options)
        assert detect(folder.path, clip, jsonl=f"{precision}.jsonl").by_class["car"] > 1000
    pairs = [
        (a[a.confidence > 0.5], b) for a, b in zip(read_jsonl("fp32.jsonl"), read_jsonl("int8.jsonl"), strict=True)
    ]
    assert sum(count_matched(sure, found, 0.7) for sure, found in pairs) > 0.93 * sum(len(sure) for sure, _ in pairs)
