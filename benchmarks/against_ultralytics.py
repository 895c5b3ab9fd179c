"""aeroedge beside Ultralytics on the CPU, in one run: the same ONNX file and frames. We build with --val."""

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
from aeroedge.evaluation.classes import map_classes
from aeroedge.evaluation.matching import match
from aeroedge.evaluation.scores import score
from aeroedge.video.sources import Images

FRAMES, CALLS, STARTS = 20, 100, 5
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


def measure(commands, frames, dataset, class_names):
    """Each side's answers, and its mAP50-95."""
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
        classes = map_classes(class_names, dataset.class_names, None, needed=())
        samples, ap = dataset.with_classes(classes.names, classes.from_data).samples, {}
        for side, ask in asks.items():
            matches = [match(one, classes.apply(detections_of(ask(f"?{one.path}")))) for one in samples]
            ap[side] = 100 * score(matches, classes.names).map50_95
    for side in answers:
        answers[side] = {"starts": answers[side]["starts"][1:], "calls": list(by_number[side].values())}
    return answers, ap


def detections_of(answer):
    xyxy, confidence, class_id = map(np.array, answer["boxes"])
    return aeroedge.Detections(xyxy.reshape(-1, 4), confidence, class_id.astype(int))


def print_table(model, answers, ap):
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
    print(f"| mAP50-95 | {ap[OURS]:.2f} | {ap[PEER]:.2f} | {ap[OURS] / ap[PEER]:.1%} |", flush=True)


def print_rewrites(model, engine, image):
    """Each rewrite's own gain, on one backend and precision."""
    frame = aeroedge.ModelOptions(frame_hw=image.shape[:2])
    builds = {
        "As exported": partial(aeroedge.build_engine, model),
        "Shaped like the frame": partial(aeroedge.build_engine, model, options=frame),
        "And with a sparse head": partial(aeroedge.build_engine, engine, head="sparse"),
    }
    with ExitStack() as stack:
        scratch, contenders = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for name, build in builds.items():
            detector = stack.enter_context(aeroedge.Detector(build(scratch / name, backend="onnxruntime").path))
            contenders[name] = lambda _, detector=detector: detector(image)
        print(
            "\n" + "; ".join(f"{name}: {np.median(ms):.1f} ms" for name, ms in time_interleaved(contenders, 30).items())
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="ONNX files exported by Ultralytics, or starter")
    parser.add_argument("--data", required=True, help="a labelled dataset of real images")
    parser.add_argument("--peer-python", required=True, help="a Python that has Ultralytics")
    arguments = parser.parse_args()
    dataset, script = aeroedge.read_dataset(arguments.data), Path(__file__).with_name("contender.py")
    source = Images(tuple(sample.path for sample in dataset.samples))
    with tempfile.TemporaryDirectory() as scratch:
        frames = [Path(scratch, f"{frame.index}.bmp") for frame in source.sample(FRAMES)]
        for path, frame in zip(frames, source.sample(FRAMES), strict=True):
            cv2.imwrite(str(path), cv2.resize(frame.planes[0], (1920, 1080)))
        for model in arguments.models:
            if str(model) == "starter":
                aeroedge.export("starter", model := Path(scratch, "starter.onnx"))
            folder = aeroedge.build_engine(model, Path(scratch, "engine"), backend="onnxruntime", val=arguments.data)
            engine, head = folder.path, folder.manifest.contract.head
            commands = {
                OURS: [sys.executable, script, OURS, engine, frames[0]],
                PEER: [arguments.peer_python, script, PEER, model, frames[0]],
            }
            print_table(model, *measure(commands, frames, dataset, head.class_names))
            print(f"\nOurs is {folder.manifest.contract.input.size_hw[::-1]}, with sparse cells {head.sparse}.")
            print_rewrites(model, engine, cv2.imread(str(frames[0])))


if __name__ == "__main__":
    main()
