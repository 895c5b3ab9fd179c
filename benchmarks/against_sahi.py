"""Tiled detection beside SAHI on the CPU, in one run: the same weights, tiles and frames, with AP beside each time."""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from against_ultralytics import HERE, detections_of, started, tuned_peers

import aeroedge
from aeroedge.benchmark.timing import time_interleaved
from aeroedge.evaluation.classes import map_classes
from aeroedge.evaluation.matching import match
from aeroedge.evaluation.scores import score
from aeroedge.runtime.tiles import tile_regions

TILE_HW, FRAME_HW, FRAMES, CALLS = (640, 640), (2160, 3840), 4, 12


def write_mosaics(samples, scratch):
    """4K frames, each of four real images at 1080p."""
    images = [cv2.resize(one.read(), (1920, 1080)) for one in samples[:: len(samples) // (4 * FRAMES)]]
    for number in range(FRAMES):
        a, b, c, d = images[number::FRAMES][:4]
        cv2.imwrite(str(scratch / f"{number}.bmp"), np.vstack([np.hstack([a, b]), np.hstack([c, d])]))
    return [scratch / f"{number}.bmp" for number in range(FRAMES)]


def commands_for(arguments, scratch, first_frame):
    model, options = arguments.model.resolve(), aeroedge.ModelOptions(size_hw=TILE_HW)
    sides = {}
    for side, choices in {
        "aeroedge, as built by default": {"calibration": arguments.calibration, "val": arguments.data},
        "aeroedge, FP32 in batches of 3": {"precision": "fp32", "batch": 3, "backend": "openvino"},
    }.items():
        engine = aeroedge.build_engine(model, scratch / str(len(sides)), options=options, **choices)
        print(f"{side}: {engine.manifest.backend}, {engine.manifest.precision}", flush=True)
        sides[side] = [sys.executable, HERE / "contender.py", "aeroedge-tiled", engine.path, first_frame]
    peer_python = Path(arguments.peer_python).absolute()
    peers = {"Ultralytics, ONNX as exported": model} | tuned_peers(
        peer_python, model, TILE_HW, arguments.calibration, scratch
    )
    for side, path in peers.items():
        sides[f"SAHI on {side}"] = [peer_python, HERE / "contender.py", "sahi", path, first_frame]
    return sides, engine.manifest.contract.head.class_names


def compare(arguments, scratch):
    dataset = aeroedge.read_dataset(arguments.data)
    frames = write_mosaics(dataset.samples, scratch)
    sizes_hw = {FRAME_HW, *(one.read().shape[:2] for one in dataset.samples)}
    regions = {f"{width}x{height}": tile_regions((height, width), TILE_HW).tolist() for height, width in sizes_hw}
    tiles = json.dumps({size: found[1:] or found for size, found in regions.items()})
    commands, class_names = commands_for(arguments, scratch, frames[0])
    classes = map_classes(class_names, dataset.class_names, None, needed=())
    samples = dataset.with_classes(classes.names, classes.from_data).samples
    with ExitStack() as stack:
        asks = {side: stack.enter_context(started(command, TILES=tiles))[0] for side, command in commands.items()}
        calls = {side: {} for side in asks}

        def call(side, number):
            calls[side][number] = asks[side](frames[number % FRAMES])

        time_interleaved({side: partial(call, side) for side in asks}, CALLS, warm_up=1, turn=FRAMES)
        print("| 4K in 32 tiles and whole | ms | Over its network | mAP50-95 | The same at confidence 0.25 |")
        print("|---" * 5 + "|")
        for side, ask in asks.items():
            total_ms, outside_ms = (
                np.median([one[key] for one in calls[side].values()]) for key in ("total_ms", "outside_ms")
            )
            scores = (
                score(
                    [match(one, classes.apply(detections_of(ask(f"{unsure}{one.path}")))) for one in samples],
                    classes.names,
                )
                for unsure in ("?", "")
            )
            aps = " | ".join(f"{100 * one.map50_95:.2f}" for one in scores)
            print(f"| {side} | {total_ms:.0f} | {total_ms / (total_ms - outside_ms):.2f}x | {aps} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an ONNX file exported by Ultralytics at 640x640")
    parser.add_argument("--data", required=True, help="a labelled dataset of real images")
    parser.add_argument("--calibration", required=True, help="a folder of other real images")
    parser.add_argument("--peer-python", required=True, help="a Python that has SAHI, Ultralytics, OpenVINO and NNCF")
    with tempfile.TemporaryDirectory() as scratch:
        compare(parser.parse_args(), Path(scratch))


if __name__ == "__main__":
    main()
