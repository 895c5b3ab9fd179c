"""The ground's motion between two frames: a homography, fitted to sparse optical flow on grey thumbnails."""

from typing import NamedTuple

import numpy as np

from aeroedge.core.errors import require
from aeroedge.core.frame import Frame
from aeroedge.tracking.camera_motion import Motion

_THUMBNAIL_SIDE_PX = 240  # a large frame's thumbnail has a long side of at least this, and under twice this
_MIN_FRAME_SIDE_PX = 32  # a smaller frame leaves no room for the flow's window
_GREEN = 1  # the channel that stands in for grey: it has this index in both RGB and BGR

# Where the flow is measured, as (30, 2) shares of the width and height. A fixed grid saves a search for corners.
_GRID_XY = np.stack(np.meshgrid(np.linspace(0.1, 0.9, 6), np.linspace(0.12, 0.88, 5)), axis=-1).reshape(-1, 2)
_FLOW_WINDOW_WH = (13, 13)  # in thumbnail pixels
_FLOW_PYRAMID_LEVELS = 3  # each doubles the largest motion that is found

_MIN_INLIERS = 10  # a third of the grid. Any four points fit some homography.
_INLIER_THRESHOLD_PX = 0.7  # in thumbnail pixels
_MAX_RANSAC_ITERATIONS = 50  # bounds the time that is spent on ground with no texture
_MAX_ZOOM = 2  # in or out, between two frames. More than this is a bad fit.
_MIN_DEPTH = 0.1  # the homogeneous coordinate. Points near the horizon would otherwise go to infinity, or flip.


class Thumbnail(NamedTuple):
    grey: np.ndarray
    step: int  # frame pixels for each thumbnail pixel


class GroundMotion(NamedTuple):
    """The motion of a plane that is seen in perspective. Points are complex, as in camera_motion.py."""

    homography: np.ndarray
    at_centre: Motion  # the similarity that approximates it at the frame's centre

    def __call__(self, points: np.ndarray) -> np.ndarray:
        xy = points.view(np.float64).reshape(-1, 2)
        x, y, depth = self.homography[:, :2] @ xy.T + self.homography[:, 2:]
        return (x + 1j * y) / np.maximum(depth, _MIN_DEPTH)


NO_MOTION = GroundMotion(np.eye(3), Motion())


def can_copy_to_host(frame: Frame) -> bool:
    """False for another library's GPU array, which only that library could copy."""
    pixels = frame.planes[0]
    return isinstance(pixels, np.ndarray) or hasattr(pixels, "copy_to_host")


def thumbnail_of(frame: Frame) -> Thumbnail | None:
    """None if the frame is too small, or its pixels cannot be read."""
    pixels = frame.planes[0]
    if not can_copy_to_host(frame) or min(pixels.shape[:2]) < _MIN_FRAME_SIDE_PX:
        return None
    cv2 = require("cv2", "opencv")

    # It is sampled at twice its size and then blurred and halved, so that fine texture does not alias into noise.
    step = max(1, max(pixels.shape) // (2 * _THUMBNAIL_SIDE_PX))
    rows = pixels[::step] if isinstance(pixels, np.ndarray) else pixels.copy_to_host(row_step=step)
    width = rows.shape[1] // step
    sampled = cv2.resize(rows[:, : width * step], (width, len(rows)), interpolation=cv2.INTER_NEAREST)
    grey = sampled if sampled.ndim == 2 else cv2.extractChannel(sampled, _GREEN)
    return Thumbnail(cv2.pyrDown(grey), step=2 * step)


def motion_between(before: Thumbnail, after: Thumbnail) -> GroundMotion | None:
    """In the frame's own pixels. None where the ground has too little texture, as open water does."""
    if before.grey.shape != after.grey.shape:
        return None
    cv2 = require("cv2", "opencv")
    height, width = before.grey.shape
    step = after.step

    points = (_GRID_XY * (width, height)).astype(np.float32)
    moved, status, _ = cv2.calcOpticalFlowPyrLK(
        before.grey, after.grey, points, None, winSize=_FLOW_WINDOW_WH, maxLevel=_FLOW_PYRAMID_LEVELS
    )
    is_found = status.ravel() == 1
    if is_found.sum() < _MIN_INLIERS:
        return None

    homography, is_inlier = cv2.findHomography(
        points[is_found] * step,
        moved[is_found] * step,
        method=cv2.USAC_FAST,
        ransacReprojThreshold=_INLIER_THRESHOLD_PX * step,
        maxIters=_MAX_RANSAC_ITERATIONS,
    )
    if homography is None or is_inlier.sum() < _MIN_INLIERS:
        return None

    at_centre = _similarity_at(homography, width * step / 2, height * step / 2)
    is_plausible = 1 / _MAX_ZOOM < abs(at_centre.factor) < _MAX_ZOOM
    return GroundMotion(homography, at_centre) if is_plausible else None


def _similarity_at(homography: np.ndarray, x: float, y: float) -> Motion:
    """The rotation, zoom and shift that best agree with the homography around one point."""
    x_row, y_row, depth_row = homography.tolist()
    per_x = complex(x_row[0], y_row[0])
    per_y = complex(x_row[1], y_row[1])
    shift = complex(x_row[2], y_row[2])
    depth_per_x, depth_per_y, depth_at_origin = depth_row

    depth = max(depth_per_x * x + depth_per_y * y + depth_at_origin, _MIN_DEPTH)
    moved = (per_x * x + per_y * y + shift) / depth
    # The derivatives along x and y, times the depth. A similarity's are `factor` and i times it, so take their mean.
    along_x = per_x - moved * depth_per_x
    along_y = per_y - moved * depth_per_y
    factor = (along_x + along_y / 1j) / (2 * depth)
    return Motion(factor, moved - factor * complex(x, y))
