"""One side of a comparison, in its own process and environment: contender.py SIDE MODEL FIRST_IMAGE.

It detects in the first image, then in each image whose path arrives on standard input, and answers with a JSON line.
A path that starts with "?" asks for the low-confidence detections too, for scoring.
"""

import json
import re
import sys
import threading
import time
from functools import lru_cache, partial
from pathlib import Path

side, model_path, first_image = sys.argv[1:]
answers = sys.stdout
sys.stdout = sys.stderr  # Ultralytics logs to standard output
sys.modules["openvino_telemetry"] = None  # or OpenVINO reports to Intel

if side.startswith("aeroedge"):
    import aeroedge as library

    opened = lru_cache(partial(library.Detector, model_path))
    most = 4096 if side.endswith("large") else 1000  # boxes to score

    def detect(image, for_scoring):
        return (opened(confidence=0.001, max_detections=most) if for_scoring else opened())(image)

    def columns(found):
        return found.xyxy, found.confidence, found.class_id

elif side.startswith("sahi"):
    import numpy as np
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    model = AutoDetectionModel.from_pretrained("ultralytics", model_path=model_path, device="cpu")
    slicing = {"slice_height": 640, "slice_width": 640}
    if side != "sahi":  # sahi:HEIGHT:WIDTH:OVERLAP has slices of our tiles' size, and no pass over the whole frame
        height, width, overlap_px = map(int, side.split(":")[1:])
        slicing = {
            "slice_height": height,
            "slice_width": width,
            "overlap_height_ratio": overlap_px / height,
            "overlap_width_ratio": overlap_px / width,
            "perform_standard_pred": False,
        }
        model.model.overrides["max_det"] = 1000  # a slice this large may hold more than Ultralytics' 300

    def detect(image, for_scoring):
        confidence = 0.001 if for_scoring else 0.25
        return get_sliced_prediction(image[..., ::-1], model, **slicing, verbose=0, confidence_threshold=confidence)

    def columns(found):
        rows = [(one.bbox.to_xyxy(), one.score.value, one.category.id) for one in found.object_prediction_list]
        return [np.array([row[at] for row in rows]) for at in range(3)]

elif side == "trtutils":
    import numpy as np
    from trtutils.impls.yolo import YOLO

    model = YOLO(model_path)

    def detect(image, for_scoring):
        return model.end2end(image, conf_thres=0.001 if for_scoring else 0.25)

    def columns(found):
        return [np.array([one[at] for one in found]) for at in range(3)]

else:
    import ultralytics as library

    model = library.YOLO(model_path, task="detect")

    def detect(image, for_scoring):
        limits = {"conf": 0.001, "max_det": 1000} if for_scoring else {}
        device = 0 if model_path.endswith(".engine") else "cpu"
        (result,) = model.predict(image, verbose=False, device=device, **limits)
        return result.boxes.cpu()

    def columns(found):
        return found.xyxy, found.conf, found.cls


import cv2  # noqa: E402

spans_s = []


def timed(run):
    """Both sides' networks are timed alike: around their runtime's own call."""

    def wrapper(*args, **kwargs):
        started = time.perf_counter()
        result = run(*args, **kwargs)
        spans_s.append((threading.get_ident(), started, time.perf_counter()))
        return result

    return wrapper


def network_ms():
    """Per thread, where tiles run side by side."""
    return sum(end - start for _, start, end in spans_s) / len({thread for thread, *_ in spans_s}) * 1e3


runs_on = library.inspect_engine(model_path).backend if side.startswith("aeroedge") else model_path
if runs_on.endswith(("openvino", "_model")):
    from openvino import InferRequest

    InferRequest.infer = timed(InferRequest.infer)
elif runs_on.endswith(("onnxruntime", ".onnx")):
    from onnxruntime import InferenceSession

    for name in ("run", "run_with_iobinding"):
        setattr(InferenceSession, name, timed(getattr(InferenceSession, name)))

read = lru_cache(maxsize=20)(cv2.imread)
path = first_image
while path:
    image = read(path.removeprefix("?"))
    spans_s.clear()
    started = time.perf_counter()
    found = detect(image, path.startswith("?"))
    total_ms = (time.perf_counter() - started) * 1e3
    answer = {
        "total_ms": total_ms,
        "outside_ms": total_ms - network_ms() if spans_s else None,
        "peak_mb": int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024,
        "boxes": [column.tolist() for column in columns(found)],
    }
    print(json.dumps(answer), file=answers, flush=True)
    path = sys.stdin.readline().rstrip("\n")
