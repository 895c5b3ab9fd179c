"""Large frames made of real labelled images at their own scale: stills, and flights with moving objects."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from flights import seen_through

from aeroedge.data.dataset import Sample
from aeroedge.data.scenes import Scene

UHD_HW = (2160, 3840)
FPS = 30
IGNORED = -1  # the class id of a region in which nothing counts
MOVING_SHARE = 0.2  # of a flight's objects
SPEEDS = (0.03, 0.12)  # in an object's lengths a frame: for a car, 15 to 60 km/h


class Course(NamedTuple):
    forward_px: float  # a frame
    sway_px: float  # a frame, at most
    turn_deg: float  # likewise


COURSES = {"hovering": Course(0, 2, 0.03), "fast": Course(24, 4, 0.1)}  # the second crosses a 4K frame in 3 s


def mosaic(samples, size_hw, scale=1.0):
    """As many of the samples as it takes, side by side, from an iterator. Each row is as tall as its lowest image."""
    image = np.zeros((*size_hw, 3), np.uint8)
    boxes = []
    class_ids = []
    top = 0
    while top < size_hw[0]:
        row = []
        while sum(picture.shape[1] for picture, _ in row) < size_hw[1]:
            sample = next(samples)
            row.append((cv2.resize(sample.read(), None, fx=scale, fy=scale), sample))
        left = 0
        height = min(size_hw[0] - top, *(len(picture) for picture, _ in row))
        for picture, sample in row:
            width = min(picture.shape[1], size_hw[1] - left)
            image[top : top + height, left : left + width] = picture[:height, :width]
            xyxy = np.vstack([sample.xyxy, sample.ignored_xyxy]) * scale
            class_id = np.append(sample.class_id, [IGNORED] * len(sample.ignored_xyxy)).astype(np.int32)
            part = _cropped(Scene(picture, xyxy, class_id, np.arange(len(xyxy))), 0, 0, width, height)
            boxes.append(part.xyxy + np.tile((left, top), 2))
            class_ids.append(part.class_id)
            left += width
        top += height
    class_id = np.concatenate(class_ids)
    return Scene(image, np.vstack(boxes).astype(np.float32), class_id, np.arange(len(class_id)))


def _cropped(scene, left, top, width, height):
    """What is left of an object that is cut does not count."""
    whole = scene.xyxy - np.tile((left, top), 2)
    xyxy = whole.clip(0, (width, height) * 2).astype(np.float32)
    class_id = np.where(np.abs(whole - xyxy).max(axis=1) > 2, IGNORED, scene.class_id)
    is_left = (xyxy[:, 2:] > xyxy[:, :2]).all(axis=1)
    image = scene.image[top : top + height, left : left + width]
    return Scene(image, xyxy[is_left], class_id[is_left], scene.vehicle_id[is_left])


def quarters(scene):
    height, width = (side // 2 for side in scene.image.shape[:2])
    return [_cropped(scene, left, top, width, height) for top in (0, height) for left in (0, width)]


def labels_of(scene):
    """The scene as a Sample, for scoring; and the id of each of its objects."""
    counts = scene.class_id != IGNORED
    columns = scene.xyxy[counts], scene.class_id[counts], np.zeros(counts.sum(), bool), scene.xyxy[~counts]
    return Sample(Path(), scene.image.shape[:2], *columns), scene.vehicle_id[counts]


class Mover(NamedTuple):
    patch: np.ndarray
    class_id: int
    start_xy: np.ndarray
    step_xy: np.ndarray


def _movers(ground, rng):
    """Copies of the ground's own objects, which cross it in straight lines."""
    size_xy = np.array(ground.image.shape[1::-1])
    movers = []
    sides = ground.xyxy[:, 2:] - ground.xyxy[:, :2]
    rows = np.flatnonzero((ground.class_id != IGNORED) & (sides.min(axis=1) > 4))
    for row in rng.choice(rows, round(len(rows) * MOVING_SHARE / (1 - MOVING_SHARE)), replace=False):
        x1, y1, x2, y2 = ground.xyxy[row].round().astype(int)
        patch = ground.image[y1:y2, x1:x2].copy()
        heading = rng.uniform(0, 2 * np.pi)
        step_xy = rng.uniform(*SPEEDS) * min(max(patch.shape), 80) * np.array([np.cos(heading), np.sin(heading)])
        movers.append(Mover(patch, ground.class_id[row], rng.uniform(0, size_xy), step_xy))
    return movers


def _with_movers(ground, movers, index):
    image = ground.image.copy()
    boxes = [ground.xyxy]
    rows = []
    for row, mover in enumerate(movers):
        x, y = (mover.start_xy + index * mover.step_xy).round().astype(int)
        height, width = mover.patch.shape[:2]
        if 0 <= x <= image.shape[1] - width and 0 <= y <= image.shape[0] - height:
            image[y : y + height, x : x + width] = mover.patch
            boxes.append([[x, y, x + width, y + height]])
            rows.append(row)
    class_id = np.append(ground.class_id, [movers[row].class_id for row in rows]).astype(np.int32)
    object_id = np.append(ground.vehicle_id, len(ground.xyxy) + np.array(rows, int))
    return Scene(image, np.vstack(boxes), class_id, object_id)


def flight(samples, course, frame_count, seed, scale=1.0):
    """Yield a Scene for each 4K frame."""
    rng = np.random.default_rng(seed)
    size_wh = np.array(UHD_HW[::-1])
    travel_px = course.forward_px * frame_count
    ground = mosaic(samples, (UHD_HW[0] + round(travel_px) + 400, UHD_HW[1] + 400), scale)
    movers = _movers(ground, rng)
    for index in range(frame_count):
        middle = np.array(ground.image.shape[1::-1]) / 2 + 15 * course.sway_px * np.sin(index / np.array([15, 19]))
        middle[1] += travel_px / 2 - course.forward_px * index
        warp = cv2.getRotationMatrix2D(middle, 25 * course.turn_deg * np.sin(index / 25), 1)
        warp[:, 2] += size_wh / 2 - middle
        yield seen_through(np.vstack([warp, (0, 0, 1)]), _with_movers(ground, movers, index), size_wh)
