"""aeroedge beside Ultralytics on the CPU, in one run: the same ONNX file and frames, each side's defaults."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import aeroedge
from aeroedge.benchmark.timing import time_interleaved
from aeroedge.evaluation.agreement import count_matched

FRAMES, CALLS, STARTS = 20, 200, 5
OURS, PEER = "aeroedge", "ultralytics"


@contextmanager
def started(command):
    """Yield a function from an image's path to the contender's answer, and its first answer."""
    environment = os.environ | {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false"}
    began = time.perf_counter()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:

        def ask(path):
            print(path, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        if not (line := process.stdout.readline()):
            sys.exit(f"A contender failed. To see why, run: {' '.join(map(str, command))}")
        yield ask, json.loads(line) | {"start_s": time.perf_counter() - began}


def measure(commands, frames, images):
    """Each side's answers, and how many of the peer's boxes we match, of how many."""
    answers = {side: {"starts": [], "calls": []} for side in commands}
    for _ in range(STARTS + 1):  # the first only fills the disk cache
        for side, command in commands.items():
            with started(command) as (_, first):
                answers[side]["starts"].append(first)
    with ExitStack() as stack:
        asks = {side: stack.enter_context(started(command))[0] for side, command in commands.items()}
        by_number = {side: {} for side in asks}

        def call(side, number):
            by_number[side][number] = asks[side](frames[number % len(frames)])

        time_interleaved({side: partial(call, side) for side in asks}, CALLS)
        matched = total = 0
        for path in images:
            theirs, ours = (detections_of(asks[side](path)) for side in (PEER, OURS))
            matched, total = matched + count_matched(theirs, ours, 0.95), total + len(theirs)
    for side in answers:
        answers[side] = {"starts": answers[side]["starts"][1:], "calls": list(by_number[side].values())}
    return answers, matched, total


def detections_of(answer):
    xyxy, confidence, class_id = map(np.array, answer["boxes"])
    return aeroedge.Detections(xyxy.reshape(-1, 4), confidence, class_id)


def print_table(model, answers, matched, total):
    versions = [f"{side} {answers[side]['starts'][0]['version']}" for side in (OURS, PEER)]
    print(f"\n| {model.name} | {' | '.join(versions)} | Ratio |\n|---|---|---|---|")
    for label, kind, key, digits in [
        ("Process start to first boxes, s", "starts", "start_s", 2),
        ("Peak memory by then, MB", "starts", "peak_mb", 0),
        ("1080p frame to boxes, ms", "calls", "total_ms", 1),
        ("Of which outside the network, ms", "calls", "outside_ms", 2),
    ]:
        ours, theirs = (np.median([answer[key] for answer in answers[side][kind]]) for side in (OURS, PEER))
        print(f"| {label} | {ours:.{digits}f} | {theirs:.{digits}f} | {theirs / ours:.1f}x |")
    print(
        f"| Ultralytics' boxes matched at IoU 0.95 | {matched} | {total} | {matched / max(total, 1):.1%} |", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="ONNX files exported by Ultralytics")
    parser.add_argument("--images", required=True, help="a folder of real images")
    parser.add_argument("--peer-python", required=True, help="a Python that has Ultralytics")
    arguments = parser.parse_args()
    source, script = aeroedge.open_source(arguments.images), Path(__file__).with_name("contender.py")
    with tempfile.TemporaryDirectory() as scratch:
        frames = [Path(scratch, f"{frame.index}.bmp") for frame in source.sample(FRAMES)]
        for path, frame in zip(frames, source.sample(FRAMES), strict=True):
            cv2.imwrite(str(path), cv2.resize(frame.planes[0], (1920, 1080)))
        for model in arguments.models:
            engine = aeroedge.build_engine(model, Path(scratch, "engine"), backend="onnxruntime").path
            commands = {
                OURS: [sys.executable, script, OURS, engine, frames[0]],
                PEER: [arguments.peer_python, script, PEER, model, frames[0]],
            }
            print_table(model, *measure(commands, frames, source.files))


if __name__ == "__main__":
    main()
