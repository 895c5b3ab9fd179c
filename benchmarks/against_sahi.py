"""Stills at full resolution beside SAHI on the CPU, in one run: the same weights and frames, with AP beside times."""

import argparse
import itertools
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import cv2
import numpy as np
import onnx
from against_ultralytics import HERE, detections_of, started, tuned_peers
from mosaics import UHD_HW, labels_of, mosaic, quarters

import aeroedge
from aeroedge.compiler.importing.options import metadata_of
from aeroedge.evaluation.classes import map_classes
from aeroedge.evaluation.matching import match
from aeroedge.evaluation.scores import score

TILE_HW = (640, 640)
LEAST_WIDTH = 1280  # of the images that are used, if the dataset has any so wide
MAX_MOSAICS = 12
CALIBRATION_MOSAICS = 5
CALIBRATION_FRAMES = 16
RUNS_ON = {
    "ONNX Runtime FP32": {"backend": "onnxruntime", "precision": "fp32"},
    "OpenVINO FP32": {"backend": "openvino", "precision": "fp32"},
    "OpenVINO INT8": {"backend": "openvino", "precision": "int8", "head": "dense", "max_frames": CALIBRATION_FRAMES},
}
OURS = [sys.executable, HERE / "contender.py", "aeroedge-large"]


def large_samples(dataset, class_names):
    """Shuffled, so that a mosaic is of several places; and with the classes that are scored."""
    classes = map_classes(class_names, dataset.class_names, None, needed=())
    scored = dataset.with_classes(classes.names, classes.from_data)
    samples = [sample for sample in scored.samples if sample.size_hw[1] >= LEAST_WIDTH] or scored.samples
    return [samples[position] for position in np.random.default_rng(0).permutation(len(samples))], classes


def mosaics_of(samples):
    """4K frames, in which no sample is shown twice."""
    unused = iter(samples)
    mosaics = []
    with suppress(StopIteration):
        while len(mosaics) < MAX_MOSAICS:
            mosaics.append(mosaic(unused, UHD_HW))
    return mosaics


def written(scenes, folder):
    """For each scene, its file and its labels."""
    folder.mkdir()
    for number, scene in enumerate(scenes):
        cv2.imwrite(str(folder / f"{number}.bmp"), scene.image)
        yield folder / f"{number}.bmp", labels_of(scene)[0]


def sahi_commands(arguments, calibration, scratch, precisions):
    """By what it runs on. Each still lacks its first image."""
    model = arguments.model.resolve()
    peer_python = Path(arguments.peer_python).absolute()
    exports = tuned_peers(peer_python, model, TILE_HW, calibration, scratch, precisions)
    exports["ONNX Runtime FP32"] = model
    return {runs_on: [peer_python, HERE / "contender.py", "sahi", path] for runs_on, path in exports.items()}


def tuned_sahi_command(arguments, engine, calibration, scratch):
    """SAHI at its best: the model exported again at the size of this engine's tiles, which are then its slices."""
    manifest = aeroedge.inspect_engine(engine)
    size_hw = manifest.contract.input.size_hw
    model = arguments.model.resolve()
    author = metadata_of(onnx.load(model)).get("author")
    if author != "Ultralytics":  # its exporter resizes only its own models
        model = scratch / "resized.onnx"
        aeroedge.export(arguments.model, model, options=aeroedge.ModelOptions(size_hw=size_hw))
    peer_python = Path(arguments.peer_python).absolute()
    (exported,) = tuned_peers(peer_python, model, size_hw, calibration, scratch, ("fp32",)).values()
    side = f"sahi:{size_hw[0]}:{size_hw[1]}:{manifest.request.overlap_px}"
    return [peer_python, HERE / "contender.py", side, exported]


def our_commands(model, frame_hw, calibration, folder, all_runs_on):
    commands = {}
    full = aeroedge.ModelOptions(full_size=True, frame_hw=frame_hw)
    for runs_on in all_runs_on:
        choices = RUNS_ON[runs_on]
        frames = calibration if choices["precision"] == "int8" else None
        engine = aeroedge.build_engine(model, folder / runs_on, options=full, calibration=frames, **choices)
        print(f"{runs_on}: {engine.manifest.contract.input.size_hw}, built in {engine.manifest.build_s} s", flush=True)
        commands["aeroedge --size full", runs_on] = [*OURS, engine.path]
    return commands


def compare(title, commands, frames, classes):
    """`commands` are by side and by what it runs on. The sides take turns, frame by frame."""
    with ExitStack() as stack:
        asks = {key: stack.enter_context(started([*command, frames[0][0]]))[0] for key, command in commands.items()}
        at_default = [{key: ask(path) for key, ask in asks.items()} for path, _ in frames]
        latency_ms = {key: np.median([answers[key]["total_ms"] for answers in at_default]) for key in asks}
        print(f"\n| {title} | Runs on | ms | Outside the network | SAHI's time over it | mAP50-95 | At 0.25 |")
        print("|---" * 7 + "|")
        for key in sorted(asks, key=lambda key: key[::-1]):
            aps = []
            for answers in ([asks[key](f"?{path}") for path, _ in frames], [answers[key] for answers in at_default]):
                found = [classes.apply(detections_of(answer)) for answer in answers]
                matches = [match(labels, boxes) for (_, labels), boxes in zip(frames, found, strict=True)]
                aps.append(f"{100 * score(matches, classes.names).map50_95:.2f}")
            outside_ms = np.median([answers[key]["outside_ms"] for answers in at_default])
            times = f"{latency_ms[key]:.0f} | {outside_ms:.0f} | {latency_ms['SAHI', key[1]] / latency_ms[key]:.2f}x"
            print(f"| {' | '.join(key)} | {times} | {' | '.join(aps)} |", flush=True)


def run(arguments, scratch):
    usual = aeroedge.build_engine(arguments.model, scratch / "tiles", tile=True, **RUNS_ON["OpenVINO FP32"])
    samples, classes = large_samples(aeroedge.read_dataset(arguments.data), usual.manifest.contract.head.class_names)
    mosaics = mosaics_of(samples)
    runs_on = ["OpenVINO FP32"] if arguments.float_only else list(RUNS_ON)
    others = aeroedge.read_dataset(arguments.calibration).samples
    for_calibration = [mosaic(itertools.cycle(others[first::37]), UHD_HW) for first in range(CALIBRATION_MOSAICS)]

    precisions = ("fp32",) if arguments.float_only else ("fp32", "int8")
    peers = sahi_commands(arguments, others[0].path.parent, scratch, precisions)
    shared = {("SAHI", name): peers[name] for name in runs_on}
    shared["aeroedge --tile", "OpenVINO FP32"] = [*OURS, usual.path]
    for title, cut in {"1080p": quarters, "4K": lambda scene: [scene]}.items():
        folder = scratch / title
        folder.mkdir()
        frames = list(written(itertools.chain(*map(cut, mosaics)), folder / "frames"))
        list(written(itertools.chain(*map(cut, for_calibration)), folder / "calibration"))
        ours = our_commands(arguments.model, frames[0][1].size_hw, folder / "calibration", folder, runs_on)
        tuned = tuned_sahi_command(arguments, folder / "OpenVINO FP32", folder / "calibration", folder)
        commands = shared | ours | {("SAHI, tuned", "OpenVINO FP32"): tuned}
        compare(f"{len(frames)} frames of {title}", commands, frames, classes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an ONNX file exported by Ultralytics at 640x640")
    parser.add_argument("--data", required=True, help="a labelled dataset of real images")
    parser.add_argument("--calibration", required=True, help="another such dataset, of any size")
    parser.add_argument("--peer-python", required=True, help="a Python that has SAHI, Ultralytics, OpenVINO and NNCF")
    parser.add_argument("--float-only", action="store_true", help="run OpenVINO FP32 alone")
    with tempfile.TemporaryDirectory() as scratch:
        run(parser.parse_args(), Path(scratch))


if __name__ == "__main__":
    main()
