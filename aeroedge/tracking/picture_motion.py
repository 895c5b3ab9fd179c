"""How the ground moved between two frames, judged from small grey copies of them."""

from typing import NamedTuple

import numpy as np

from aeroedge.core.errors import require
from aeroedge.core.frame import Frame
from aeroedge.tracking.camera_motion import Motion

_LONG_SIDE_PX = 240  # of a copy: at least this, and under twice this
_GRID = np.stack(np.meshgrid(np.linspace(0.1, 0.9, 6), np.linspace(0.12, 0.88, 5)), axis=-1).reshape(-1, 2)
_LEAST_AGREEING, _AGREE_WITHIN_PX = 10, 0.7


class Thumbnail(NamedTuple):
    grey: np.ndarray
    step: int  # the frame's pixels for each of its own


def can_be_copied(frame: Frame) -> bool:
    """Another library's GPU array cannot: only that library could copy it."""
    return isinstance(frame.planes[0], np.ndarray) or hasattr(frame.planes[0], "copy_to_host")


def thumbnail_of(frame: Frame) -> Thumbnail | None:
    pixels = frame.planes[0]
    if not can_be_copied(frame) or min(pixels.shape[:2]) < 32:
        return None
    # Sampled at twice the size and then averaged, so that fine texture does not turn into noise.
    step = max(1, max(pixels.shape) // (2 * _LONG_SIDE_PX))
    rows = pixels[::step] if isinstance(pixels, np.ndarray) else pixels.copy_to_host(row_step=step)
    rows = rows[:, : rows.shape[1] // step * step]
    cv2 = require("cv2", "opencv")
    sampled = cv2.resize(rows, (rows.shape[1] // step, len(rows)), interpolation=cv2.INTER_NEAREST)
    grey = sampled if sampled.ndim == 2 else cv2.extractChannel(sampled, 1)  # green, in any order of the colours
    return Thumbnail(cv2.pyrDown(grey), 2 * step)


class GroundMotion(NamedTuple):
    """Of a plane seen in perspective. Points are complex, as in camera_motion.py."""

    homography: np.ndarray
    at_the_middle: Motion

    def __call__(self, points: np.ndarray) -> np.ndarray:
        x, y, depth = self.homography[:, :2] @ points.view(np.float64).reshape(-1, 2).T + self.homography[:, 2:]
        return (x + 1j * y) / np.maximum(depth, 0.1)


NO_MOTION = GroundMotion(np.eye(3), Motion())


def motion_between(before: Thumbnail, after: Thumbnail) -> GroundMotion | None:
    """None where the ground shows too little, as open water does."""
    if before.grey.shape != after.grey.shape:
        return None
    cv2, (height, width) = require("cv2", "opencv"), before.grey.shape
    points = (_GRID * (width, height)).astype(np.float32)
    moved, is_found, _ = cv2.calcOpticalFlowPyrLK(before.grey, after.grey, points, None, winSize=(13, 13), maxLevel=3)
    is_found = is_found.ravel() == 1
    if is_found.sum() < _LEAST_AGREEING:
        return None
    places = points[is_found] * after.step, moved[is_found] * after.step
    homography, agrees = cv2.findHomography(*places, cv2.USAC_FAST, _AGREE_WITHIN_PX * after.step, maxIters=50)
    if homography is None or agrees.sum() < _LEAST_AGREEING:
        return None
    middle = _near(homography, width * after.step / 2, height * after.step / 2)
    return GroundMotion(homography, middle) if 0.5 < abs(middle.factor) < 2 else None


def _near(homography: np.ndarray, x: float, y: float) -> Motion:
    """The turn, zoom and shift that agree with the homography around one point."""
    across, down, (tilt_x, tilt_y, depth) = homography.tolist()
    by_x, by_y, shift = map(complex, across, down)
    depth = max(tilt_x * x + tilt_y * y + depth, 0.1)
    moved = (by_x * x + by_y * y + shift) / depth
    factor = (by_x - moved * tilt_x + (by_y - moved * tilt_y) / 1j) / (2 * depth)
    return Motion(factor, moved - factor * complex(x, y))
