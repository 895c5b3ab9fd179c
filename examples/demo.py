"""What `make demo` runs: train a tiny detector on generated scenes, build an INT8 engine, and detect in a flight.

python examples/demo.py [FOLDER]
"""

import shlex
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from tiny_detector import TinyDetector
from torch.nn import functional as F

from aeroedge.core.contract import grid_cells
from aeroedge.data.scenes import Scene, generate_flight
from aeroedge.video.sinks import video_sink

TRAIN_HW, FLIGHT_HW, STEPS = (128, 128), (360, 640), 500


def targets(scene: Scene) -> tuple[np.ndarray, np.ndarray]:
    """(classes, cells) scores and (4, cells) distances: the cells around a box's centre answer for it."""
    x, y, stride = grid_cells(TRAIN_HW, TinyDetector.strides)
    scores, distances = np.zeros((2, len(x)), np.float32), np.zeros((4, len(x)), np.float32)
    for (x1, y1, x2, y2), class_id in zip(scene.xyxy / stride[0], scene.class_id, strict=True):
        near = (abs(x - (x1 + x2) / 2) <= 0.6) & (abs(y - (y1 + y2) / 2) <= 0.6)
        scores[class_id, near] = 1
        distances[:, near] = np.array([x - x1, y - y1, x2 - x, y2 - y])[:, near]
    return scores, distances


def train(weights: Path) -> None:
    torch.manual_seed(0)
    scenes = [next(generate_flight(1, TRAIN_HW, seed)) for seed in range(1, 801)]
    images = torch.tensor(np.stack([scene.image[..., ::-1] for scene in scenes])).permute(0, 3, 1, 2) / 255
    scores, distances = (torch.tensor(np.stack(parts)) for parts in zip(*map(targets, scenes), strict=True))
    model = TinyDetector()
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, total_steps=STEPS)
    for batch in torch.randint(len(scenes), (STEPS, 16)):
        output, answers = model(images[batch]), scores[batch].amax(1, keepdim=True)
        class_loss = F.binary_cross_entropy_with_logits(output["logits"], scores[batch], reduction="sum")
        box_loss = ((output["distances"] - distances[batch]).abs() * answers).sum()
        optimiser.zero_grad()
        ((class_loss + box_loss) / answers.sum().clamp(min=1)).backward()
        optimiser.step()
        schedule.step()
    save_file(model.state_dict(), weights)


def aeroedge(*arguments: object) -> None:
    print("\n$ aeroedge", shlex.join(map(str, arguments)), flush=True)
    if status := subprocess.run([sys.executable, "-m", "aeroedge", *map(str, arguments)], check=False).returncode:
        sys.exit(status)


def main(folder: Path) -> None:
    weights, flight, engine = folder / "tiny.safetensors", folder / "flight.mp4", folder / "engine"
    folder.mkdir(parents=True, exist_ok=True)
    print("Training a tiny detector on generated scenes...", flush=True)
    train(weights)
    with video_sink(flight, Fraction(30)) as write:
        for scene in generate_flight(120, FLIGHT_HW, seed=0):
            write(scene.image, None)
    model = f"{Path(sys.argv[0]).with_name('tiny_detector.py')}:TinyDetector"
    build = "--size", "640x384", "--precision", "int8", "--calibration", flight
    aeroedge("build-engine", model, "--weights", weights, *build, "-o", engine)
    aeroedge("detect", engine, flight, "--video", folder / "detected.mp4", "--jsonl", folder / "detected.jsonl")
    print(f"\nOpen {folder / 'detected.mp4'}. The scenes are generated, and this detector knows nothing else.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "out/demo"))
