"""The papers' table for this machine: each model in PyTorch, ONNX Runtime, and TensorRT FP16 and INT8."""

import argparse
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import aeroedge
from aeroedge.benchmark.timing import time_interleaved
from aeroedge.data.formats.visdrone import CLASS_NAMES
from aeroedge.data.scenes import generate_flight, write_scenes
from aeroedge.models.catalog import CATALOG, checkpoint_path
from aeroedge.models.checkpoint import Checkpoint
from aeroedge.models.detector import checkpoint_detector, choose_device
from aeroedge.runtime.detector import DEFAULT_OPTIONS
from aeroedge.runtime.machine import has_nvidia_gpu

SIZE_HW = (1080, 1920)


def contenders_of(owner, model, size, calibration, scratch):
    """By column: a function from an image to boxes, or why there is none."""
    path, device = checkpoint_path(model), choose_device()
    checkpoint = (Checkpoint.load(path) if path else Checkpoint.untrained(model, CLASS_NAMES)).at_size((size, size))
    found = {f"PyTorch, {device.type}": checkpoint_detector(checkpoint, DEFAULT_OPTIONS, device)}
    aeroedge.export(model, exported := scratch / "model.onnx", options=aeroedge.ModelOptions(size_hw=(size, size)))
    build = partial(aeroedge.build_engine, exported, options=aeroedge.ModelOptions(size_hw=(size, size)))
    for column, given in {
        "ONNX Runtime": {"backend": "onnxruntime-cuda" if has_nvidia_gpu() else "onnxruntime", "precision": "fp32"},
        "TensorRT FP16": {"backend": "tensorrt", "precision": "fp16"},
        "TensorRT INT8": {"backend": "tensorrt", "precision": "int8", "calibration": calibration},
    }.items():
        try:
            if given["backend"] == "tensorrt" and not has_nvidia_gpu():
                raise aeroedge.DeviceError("no GPU")
            found[column] = owner.enter_context(aeroedge.Detector(build(scratch / column, **given).path))
        except aeroedge.AeroEdgeError as error:
            found[column] = f"unavailable: {str(error).splitlines()[0]}"
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*CATALOG], help="checkpoints or names; names are untrained")
    parser.add_argument("--calibration", help="a folder of images; by default generated scenes")
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--calls", type=int, default=100)
    arguments = parser.parse_args()
    image = next(generate_flight(1, SIZE_HW, seed=0)).image
    for number, model in enumerate(arguments.models):
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as owner:
            write_scenes(scenes := Path(scratch, "scenes"), 8, SIZE_HW, 0)
            found = contenders_of(owner, model, arguments.size, arguments.calibration or scenes, Path(scratch))
            calls = {name: lambda _, one=one: one(image) for name, one in found.items() if callable(one)}
            times = {name: np.median(ms) for name, ms in time_interleaved(calls, arguments.calls).items()}
        if not number:
            print(f"| 1080p to boxes at {arguments.size}x{arguments.size} | {' | '.join(found)} |\n{'|---' * 5}|")
        cells = found | {name: f"{ms:.2f} ms, {1e3 / ms:.1f} FPS" for name, ms in times.items()}
        print(f"| {model} | {' | '.join(cells.values())} |", flush=True)


if __name__ == "__main__":
    main()
