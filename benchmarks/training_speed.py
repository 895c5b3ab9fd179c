"""Training throughput on the CPU beside Ultralytics' YOLO26n, on the same images and at no fewer FLOPs a picture."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import aeroedge
from aeroedge.data.formats.yolo import write_labels
from aeroedge.models.catalog import Architecture
from aeroedge.models.size import count_gflops

BATCH = 8
WARM_UP = 2
STEPS = 5
ROUNDS = 2

# Each trainer runs whole, with its own loading, augmentation, loss, optimiser and EMA, and is stopped from a callback.
CLOCK = f"""
import json, os, sys, time
times, told = [], {{}}
def tick(*_):
    times.append(time.perf_counter())
    if len(times) == {WARM_UP + STEPS}:
        rate = {BATCH * STEPS} / (times[-1] - times[{WARM_UP - 1}])
        print("\\n" + json.dumps(told | {{"images_per_s": rate}}), flush=True)
        os._exit(0)
"""
PEER = f"""{CLOCK}
import torch, ultralytics
data, tuned = sys.argv[1], sys.argv[2] == "tuned"
def start(trainer):
    told.update(gflops=ultralytics.utils.torch_utils.get_flops(trainer.model), version=ultralytics.__version__)
    if tuned:
        torch.set_num_threads(os.cpu_count())
        trainer.model.to(memory_format=torch.channels_last)
model = ultralytics.YOLO("yolo26n.yaml")
model.add_callback("on_train_start", start)
model.add_callback("on_train_batch_end", tick)
# AdamW is the faster of its two optimisers on a CPU.
model.train(
    data=data, batch={BATCH}, device="cpu", optimizer="AdamW", pretrained=False, plots=False, project=os.getcwd()
)
"""
OURS = f"""{CLOCK}
import aeroedge
data, name, height, width = sys.argv[1:]
settings = {{"batch": {BATCH}, "size_hw": (height, width)}}
aeroedge.train(name, data, settings=settings, device="cpu", progress=lambda _, done, __: done and tick())
"""


def run(python, script, *arguments):
    environment = os.environ | {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false"}
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(python).absolute(), "-c", script, *map(str, arguments)]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return json.loads(done.stdout.splitlines()[-1])


def as_yolo(dataset, folder):
    for sample in dataset.samples[:: max(1, len(dataset.samples) // 100)]:
        link = folder / "images" / sample.path.name
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(sample.path.resolve())
        write_labels(folder / "labels" / f"{link.stem}.txt", sample.xyxy, sample.class_id, sample.size_hw)
    (folder / "data.yaml").write_text(f"train: images\nval: images\nnames: {json.dumps(dataset.class_names)}\n")
    return folder / "data.yaml"


def size_for(name, class_count, gflops):
    """The smallest nearly square size that costs at least `gflops`, and what it costs."""
    network = Architecture(name).network(class_count)
    sizes = ((side, side + extra) for side in range(64, 1024, 32) for extra in (0, 32))
    size_hw = next(size_hw for size_hw in sizes if count_gflops(network, size_hw) >= gflops)
    return size_hw, count_gflops(network, size_hw)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a dataset with a train split")
    parser.add_argument("--peer-python", required=True, help="a Python that has Ultralytics")
    arguments = parser.parse_args()
    dataset = aeroedge.read_dataset(arguments.data, "train")
    rates = {}
    with tempfile.TemporaryDirectory() as scratch:
        data = as_yolo(dataset, Path(scratch))
        for _ in range(ROUNDS):
            for kind, label in (("default", "its defaults"), ("tuned", "all cores and channels last")):
                peer = run(arguments.peer_python, PEER, data, kind)
                row = f"Ultralytics {peer['version']}, YOLO26n, {label} | 640x640 | {peer['gflops']:.1f}"
                rates.setdefault(row, []).append(peer["images_per_s"])
            for name in ("aerolight", "aero-yolo26n"):
                (height, width), gflops = size_for(name, len(dataset.class_names), peer["gflops"])
                ours = run(sys.executable, OURS, data, name, height, width)
                rates.setdefault(f"{name} | {width}x{height} | {gflops:.1f}", []).append(ours["images_per_s"])
    means = [np.mean(values) for values in rates.values()]
    default, tuned = means[:2]
    print("| Trainer | Input | GFLOPs | Images a second | Over its defaults | Over it tuned |\n" + "|---" * 6 + "|")
    for row, rate in zip(rates, means, strict=True):
        print(f"| {row} | {rate:.2f} | {rate / default:.1f}x | {rate / tuned:.1f}x |")


if __name__ == "__main__":
    main()
