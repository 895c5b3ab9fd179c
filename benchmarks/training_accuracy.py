"""The accuracy that our trainer and Ultralytics' reach in equal time. Both are scored by us, through a built engine."""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

import aeroedge
from aeroedge.data.formats.yolo import write_labels

PEER = """
import json, os, shutil, sys, torch, ultralytics
model, minutes, settings = ultralytics.YOLO(sys.argv[1]), float(sys.argv[2]), json.loads(sys.argv[3])
threads = torch.get_num_threads()
def start(trainer):
    torch.set_num_threads(threads)  # it would leave a core idle
    trainer.model.to(memory_format=torch.channels_last)
    trainer.validate = lambda: ({}, 0.0)  # all of its time goes to learning, as ours does
    trainer.final_eval = lambda: None
model.add_callback("on_train_start", start)
model.train(data="data.yaml", time=minutes / 60, val=False, plots=False, project=os.getcwd(), name="run", **settings)
shutil.move(ultralytics.YOLO("run/weights/last.pt").export(format="onnx", simplify=False, dynamic=True), "peer.onnx")
"""


def pairs(texts):
    return dict(text.split("=", 1) for text in texts)


def as_yolo(dataset, folder):
    """Its images as links, with YOLO labels."""
    (folder / "images").mkdir()
    for sample in dataset.samples:
        (folder / "images" / sample.path.name).symlink_to(sample.path.resolve())
        write_labels(folder / "labels" / f"{sample.path.stem}.txt", sample.xyxy, sample.class_id, sample.size_hw)
    (folder / "data.yaml").write_text(f"train: images\nval: images\nnames: {json.dumps(dataset.class_names)}\n")


def train_peer(arguments, model, folder):
    as_yolo(aeroedge.read_dataset(arguments.data, "train"), folder)
    settings = {name: json.loads(value) for name, value in pairs(arguments.peer_set).items()}
    model = Path(model).resolve() if Path(model).exists() else model
    command = [Path(arguments.peer_python).absolute(), "-c", PEER, model, str(arguments.minutes), json.dumps(settings)]
    environment = os.environ | {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr[-2000:])
    return folder / "peer.onnx"


def train_ours(arguments, model, folder):
    settings = pairs(arguments.set) | {"minutes": arguments.minutes, "size_hw": arguments.size_hw, "validations": 1}
    return aeroedge.train(model, arguments.data, folder / "run", settings=settings).last


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a dataset with train and val splits")
    parser.add_argument("--peer-python", required=True, help="a Python that has Ultralytics")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--size-hw", type=int, nargs=2, default=(512, 640), help="at which all are scored")
    parser.add_argument("--ours", nargs="*", default=["aero-yolo26n"], help="architectures or checkpoints")
    parser.add_argument("--peers", nargs="*", default=["yolo26n.yaml"], help="Ultralytics' .yaml or .pt files")
    parser.add_argument("--set", nargs="*", default=[], metavar="NAME=VALUE", help="our settings")
    parser.add_argument("--peer-set", nargs="*", default=[], metavar="NAME=JSON", help="Ultralytics' settings")
    arguments = parser.parse_args()
    runs = [(train_ours, model) for model in arguments.ours] + [(train_peer, model) for model in arguments.peers]
    print("| Model | mAP50 | mAP50-95 | AP50 by class |\n" + "|---" * 4 + "|")
    for train, model in runs:
        with tempfile.TemporaryDirectory() as scratch:
            trained = train(arguments, model, Path(scratch))
            options = aeroedge.ModelOptions(size_hw=tuple(arguments.size_hw))
            engine = aeroedge.build_engine(trained, Path(scratch, "engine"), options=options)
            scores = aeroedge.evaluate(engine.path, arguments.data)
        by_class = ", ".join(f"{one.name} {100 * one.ap50:.0f}" for one in scores.by_class)
        print(
            f"| {Path(model).name} | {100 * scores.map50:.1f} | {100 * scores.map50_95:.1f} | {by_class} |", flush=True
        )


if __name__ == "__main__":
    main()
