"""aeroedge beside Ultralytics, trtutils and trtexec on this GPU, in FP16. A peer that does not run here is named.

Each peer builds its own engine from the same ONNX file. trtexec runs our plan, and gives the floor.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np
from against_ultralytics import ENVIRONMENT, HERE, OURS, started

import aeroedge
from aeroedge.benchmark.timing import time_interleaved

CALLS = 500
BUILDERS = {
    "ultralytics": "import onnx; from ultralytics.utils.export.engine import onnx2engine;"
    "onnx2engine(model, plan, quantize=16, metadata={x.key: x.value for x in onnx.load(model).metadata_props})",
    "trtutils": "from trtutils.builder import build_engine; build_engine(model, plan, fp16=True)",
}


def peer_commands(peer_python, model, frame, scratch):
    for peer, program in BUILDERS.items():
        plan = scratch / f"{peer}.engine"
        command = [peer_python, "-c", f"import sys; model, plan = sys.argv[1:]; {program}", model, plan]
        built = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=False)
        if built.returncode:
            print(f"{peer} is unavailable: {built.stderr.strip().splitlines()[-1:]}")
        else:
            yield peer, [peer_python, HERE / "contender.py", peer, plan, frame]


def trtexec_ms(plan):
    if not (program := shutil.which("trtexec", path=f"{os.environ['PATH']}:/usr/src/tensorrt/bin")):
        return None
    command = [program, f"--loadEngine={plan}", "--useCudaGraph", "--noDataTransfers"]
    printed = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return float(found[1]) if (found := re.search(r"GPU Compute Time:.*?median = ([\d.]+) ms", printed)) else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a static 640x640 export; trtutils needs an NMS-free one, as YOLO26's")
    parser.add_argument("--image", required=True)
    parser.add_argument("--peer-python", required=True, help="a Python that has TensorRT and the peers")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        scratch, image = Path(name), next(iter(aeroedge.open_source(arguments.image))).planes[0]
        cv2.imwrite(str(frame := scratch / "frame.bmp"), cv2.resize(image, (1920, 1080)))
        shaped = aeroedge.ModelOptions(frame_hw=(1080, 1920))
        folder = aeroedge.build_engine(arguments.model, scratch / "ours", precision="fp16", options=shaped)
        if not folder.manifest.gpu:
            sys.exit("This needs an NVIDIA GPU. On a CPU, run against_ultralytics.py.")
        commands = {OURS: [sys.executable, HERE / "contender.py", OURS, folder.path, frame]}
        commands |= peer_commands(arguments.peer_python, shutil.copy(arguments.model, scratch), frame, scratch)
        floor_ms = trtexec_ms(folder.path / "model.engine")
        asks = {side: stack.enter_context(started(command))[0] for side, command in commands.items()}
        answers = {side: {} for side in asks}
        time_interleaved({x: lambda at, x=x: answers[x].update({at: asks[x](frame)}) for x in asks}, CALLS)
    print(f"\n| On {folder.manifest.gpu.name} | 1080p to boxes, p50 ms | p99 ms | Boxes |\n|---|---|---|---|")
    for side, by_call in answers.items():
        p50, p99 = np.percentile([one["total_ms"] for one in by_call.values()], [50, 99])
        print(f"| {side} | {p50:.2f} | {p99:.2f} | {len(by_call[0]['boxes'][1])} |")
    print(f"| trtexec, our network alone | {floor_ms or 'unavailable'} | | |")


if __name__ == "__main__":
    main()
