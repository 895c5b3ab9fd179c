"""Small datasets to train and score on."""

import itertools
from pathlib import Path

import cv2
import numpy as np

from aeroedge import Detector
from aeroedge.data.dataset import NO_BOXES, Sample
from aeroedge.data.formats.yolo import write_labels
from aeroedge.data.scenes import generate_flight, write_scenes
from tests.support import models, pictures

TINY_HW = (64, 64)
PLAIN = {"mosaic": 0, "mixup": 0, "zoom": 1, "flip": 0, "color_jitter": 0}


def write_tiny_set(folder, count=8):
    """Generated scenes that each hold two vehicles or more."""
    seeds = (seed for seed in itertools.count() if len(next(generate_flight(1, TINY_HW, seed)).xyxy) >= 2)
    for seed in itertools.islice(seeds, count):
        write_scenes(Path(folder), 1, TINY_HW, seed)
    return Path(folder)


def sample(xyxy, class_id=None, is_crowd=None, ignored=NO_BOXES, size_hw=(400, 600), path="unread.jpg"):
    xyxy = np.array(xyxy, np.float32).reshape(-1, 4)
    class_id = np.zeros(len(xyxy), np.int32) if class_id is None else np.array(class_id, np.int32)
    is_crowd = np.zeros(len(xyxy), bool) if is_crowd is None else np.array(is_crowd, bool)
    return Sample(Path(path), size_hw, xyxy, class_id, is_crowd, np.array(ignored, np.float32).reshape(-1, 4))


def random_boxes(rng, count, size_hw, sides=(3, 60)):
    low = rng.uniform(0, 1, (count, 2)) * (np.array(size_hw[::-1]) - sides[0])
    high = np.minimum(low + np.exp(rng.uniform(*np.log(sides), (count, 2))), size_hw[::-1])
    return np.hstack([low, high]).astype(np.float32)


def write_own_detections(folder, engine):
    """A random model's own detections, as labels."""
    (folder / "classes.txt").write_text("\n".join(models.CLASS_NAMES))
    with Detector(engine) as detector:
        for seed in range(50, 58):
            cv2.imwrite(str(folder / f"{seed}.png"), pictures.scene(seed))
            found = detector(pictures.scene(seed))
            write_labels(folder / f"{seed}.txt", found.xyxy, found.class_id, (180, 320))
    return folder
