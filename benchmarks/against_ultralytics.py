"""aeroedge beside Ultralytics on the CPU, in one run: the same weights and frames, with AP beside each time."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import onnx

import aeroedge
from aeroedge.benchmark.timing import time_interleaved
from aeroedge.compiler import graphs
from aeroedge.compiler.importing.source import load_source
from aeroedge.compiler.int8.layers import between_stem_and_head
from aeroedge.compiler.rewrites.raw_head import with_raw_head
from aeroedge.compiler.rewrites.sparse_head import cells_to_keep, to_sparse
from aeroedge.compiler.rewrites.splits import without_splits
from aeroedge.core.frame import as_frame
from aeroedge.core.progress import silent
from aeroedge.evaluation.classes import map_classes
from aeroedge.evaluation.matching import match
from aeroedge.evaluation.scores import score
from aeroedge.runtime.backends.onnxruntime import cpu_network
from aeroedge.runtime.preprocess import Preprocessor
from aeroedge.video.sources.opening import Images

FRAMES = 20
CALLS = 100
STARTS = 3
PEER_CALIBRATION_FRAMES = 300
OURS = "aeroedge"
DEFAULT_BUILD = "Default build"
HERE = Path(__file__).resolve().parent
ENVIRONMENT = os.environ | {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false"}


@contextmanager
def started(command, **environment):
    """Yield a function from an image's path to the contender's answer, and its first answer."""
    began = time.perf_counter()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=ENVIRONMENT | environment, text=True, **pipes) as process:

        def ask(path):
            print(path, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        line = process.stdout.readline()
        if not line:
            sys.exit(f"A contender failed. To see why, run: {' '.join(map(str, command))}")
        yield ask, json.loads(line) | {"start_s": time.perf_counter() - began}


def measure(commands, frames, dataset, class_names):
    """For each side, the medians of its answers, and its mAP50-95."""
    starts = {side: [] for side in commands}
    for _ in range(STARTS + 1):  # the first only fills the caches
        for side, command in commands.items():
            with started(command) as (_, first):
                starts[side].append(first)
    with ExitStack() as stack:
        asks = {side: stack.enter_context(started(command))[0] for side, command in commands.items()}
        calls = {side: {} for side in asks}

        def call(side, number):
            calls[side][number] = asks[side](frames[number % len(frames)])

        time_interleaved({side: partial(call, side) for side in asks}, CALLS)
        classes = map_classes(class_names, dataset.class_names, None, needed=())
        samples = dataset.with_classes(classes.names, classes.from_data).samples
        figures = {}
        for side, ask in asks.items():
            matches = [match(sample, classes.apply(detections_of(ask(f"?{sample.path}")))) for sample in samples]
            figures[side] = {"ap": 100 * score(matches, classes.names).map50_95}
            for key in ("start_s", "peak_mb"):
                figures[side][key] = np.median([answer[key] for answer in starts[side][1:]])
            for key in ("total_ms", "outside_ms"):
                figures[side][key] = np.median([answer[key] for answer in calls[side].values()])
    return figures


def detections_of(answer):
    xyxy, confidence, class_id = map(np.array, answer["boxes"])
    return aeroedge.Detections(xyxy.reshape(-1, 4), confidence, class_id.astype(int))


def print_table(title, figures):
    """`figures` are by side and by what it runs on. Each ratio is of two rows that run on the same."""
    print(f"\n| {title} | Runs on | 1080p, ms | Ours is | mAP50-95 | Outside the network, ms | Start, s | Peak MB |")
    print("|---" * 8 + "|")
    for (side, runs_on), one in sorted(figures.items(), key=lambda item: item[0][::-1]):
        ours = figures.get((OURS, runs_on))
        ratio = f"{one['total_ms'] / ours['total_ms']:.2f}x" if ours and side != OURS else ""
        rest = f"{one['ap']:.2f} | {one['outside_ms']:.1f} | {one['start_s']:.2f} | {one['peak_mb']:.0f}"
        print(f"| {side} | {runs_on} | {one['total_ms']:.1f} | {ratio} | {rest} |", flush=True)
    print_best_against_best(figures)


def print_best_against_best(figures):
    """The headline: our default build beside the peer's fastest export."""
    ours = [row for (_, runs_on), row in figures.items() if runs_on.startswith(DEFAULT_BUILD)]
    if not ours:
        return
    peers = {runs_on: row for (side, runs_on), row in figures.items() if side != OURS}
    fastest = min(peers, key=lambda runs_on: peers[runs_on]["total_ms"])
    ratio = peers[fastest]["total_ms"] / ours[0]["total_ms"]
    print(f"\nThe default build is {ratio:.2f} times as fast as Ultralytics' fastest, {fastest}.", flush=True)


def print_rewrites(model, engine, image):
    """Each rewrite's own gain: the network alone, on ONNX Runtime in FP32."""
    manifest = aeroedge.inspect_engine(engine)
    exported = load_source(model, None, None, silent)
    shaped = exported.at_size(manifest.contract.input.size_hw)
    unsplit = without_splits(shaped.model)
    raw = with_raw_head(unsplit, shaped.contract)
    steps = {
        "Cut to logits and distances": (exported.model, exported.contract),
        "Shaped like the frame": (shaped.model, shaped.contract),
        "Splits removed": (unsplit, shaped.contract),
        "Sparse head": to_sparse(*raw, cells_to_keep(*raw, manifest.busiest_cells)),
    }
    contenders = {}
    for name, (graph, contract) in steps.items():
        preprocess = Preprocessor(contract.input)
        preprocess(as_frame(image))
        network = cpu_network(graph.SerializeToString())
        contenders[name] = lambda _, network=network, images=preprocess.images: network(images)
    print("; ".join(f"{name}: {np.median(ms):.1f} ms" for name, ms in time_interleaved(contenders, 40).items()))


def tuned_peers(peer_python, model, size_hw, calibration, scratch, precisions):
    """Its exports for OpenVINO, by what they run on."""
    images = scratch / "images"
    images.mkdir()
    for position, file in enumerate(aeroedge.open_source(calibration).sample(PEER_CALIBRATION_FRAMES).files):
        shutil.copy(file, images / f"{position}{file.suffix}")
    graph = graphs.to_graph(onnx.load(model))
    body = between_stem_and_head(graph)
    feeding = graphs.ids_up_to(body)
    head = [node.name for node in graph.nodes if id(node) not in feeding and not graphs.is_activation(node)]
    command = [
        peer_python,
        HERE / "tune_peer.py",
        model,
        *map(str, size_hw),
        images,
        scratch,
        ",".join(precisions),
        *head,
    ]
    subprocess.run(command, env=ENVIRONMENT, cwd=scratch, check=True, stdout=sys.stderr)
    return {f"OpenVINO {name.upper()}": scratch / f"{name}_openvino_model" for name in precisions}


def compare(model, arguments, scratch):
    dataset = aeroedge.read_dataset(arguments.data)
    engine = scratch / "engine"
    frames = []
    for frame in Images(tuple(sample.path for sample in dataset.samples)).sample(FRAMES):
        frames.append(scratch / f"{frame.index}.bmp")
        cv2.imwrite(str(frames[-1]), cv2.resize(frame.planes[0], (1920, 1080)))
    if str(model) == "starter":
        model = scratch / "starter.onnx"
        aeroedge.export("starter", model)
    model = model.resolve()
    engines = {}
    for runs_on, backend in {"ONNX Runtime FP32": "onnxruntime", "OpenVINO FP32": "openvino"}.items():
        choices = {"backend": backend, "precision": "fp32", "options": aeroedge.ModelOptions(frame_hw=(1080, 1920))}
        engines[runs_on] = aeroedge.build_engine(model, scratch / backend, val=arguments.gate, **choices).path
    if not arguments.float_only:
        choices = {"backend": "openvino", "precision": "int8", "options": aeroedge.ModelOptions(frame_hw=(1080, 1920))}
        in_int8 = aeroedge.build_engine(model, scratch / "int8", calibration=arguments.calibration, **choices)
        engines["OpenVINO INT8"] = in_int8.path
        manifest = build_by_default(model, engine, arguments)
        backend = "OpenVINO" if manifest.backend == "openvino" else "ONNX Runtime"
        engines[f"{DEFAULT_BUILD}: {backend} {manifest.precision.upper()}"] = engine
    contract = aeroedge.inspect_engine(scratch / "openvino").contract
    peer_python = Path(arguments.peer_python).absolute()
    precisions = ("fp32",) if arguments.float_only else ("fp32", "int8")
    peers = tuned_peers(peer_python, model, contract.input.size_hw, arguments.calibration, scratch, precisions)
    peers["ONNX Runtime FP32"] = model
    contender = HERE / "contender.py"
    commands = {}
    for runs_on, path in engines.items():
        commands[OURS, runs_on] = [sys.executable, contender, OURS, path, frames[0]]
    for runs_on, path in peers.items():
        commands["Ultralytics", runs_on] = [peer_python, contender, "ultralytics", path, frames[0]]
    print_table(model.name, measure(commands, frames, dataset, contract.head.class_names))
    if not arguments.float_only:
        print_rewrites(model, engine, cv2.imread(str(frames[0])))


def build_by_default(model, engine, arguments):
    build = ["build-engine", model, "-o", engine, "--frame", "1920x1080"]
    build += ["--calibration", arguments.calibration, "--val", arguments.gate]
    with subprocess.Popen([sys.executable, "-m", "aeroedge", *build]) as process:
        peak_gb = os.wait4(process.pid, 0)[2].ru_maxrss / 2**20
    print(f"The build's peak memory was {peak_gb:.1f} GB.", flush=True)
    return aeroedge.inspect_engine(engine)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="ONNX files exported by Ultralytics, or starter")
    parser.add_argument("--data", required=True, help="a labelled dataset of real images, which no build sees")
    parser.add_argument("--gate", required=True, help="other labelled images, on which our builds make their choices")
    parser.add_argument("--calibration", required=True, help="a folder of other real images")
    parser.add_argument("--peer-python", required=True, help="a Python that has Ultralytics, OpenVINO and NNCF")
    parser.add_argument("--float-only", action="store_true", help="leave out INT8, which takes most of the time")
    arguments = parser.parse_args()
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            compare(model, arguments, Path(scratch))


if __name__ == "__main__":
    main()
