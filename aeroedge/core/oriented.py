"""How oriented boxes overlap. All are (n, 4, 2) corners, in order around a convex outline, either way round."""

import numpy as np

from aeroedge.core.boxes import intersections

_NUDGE = 1e-9  # a share of a box's size


def bounds_of(corners: np.ndarray) -> np.ndarray:
    """(n, 4): the upright boxes that enclose them."""
    return np.hstack([corners.min(axis=1), corners.max(axis=1)])


def corners_of(xyxy: np.ndarray) -> np.ndarray:
    return xyxy[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)


def in_order(corners: np.ndarray) -> np.ndarray:
    """Four points in any order, as an outline that does not cross itself."""
    offsets = corners - corners.mean(axis=1, keepdims=True)
    by_angle = np.arctan2(offsets[..., 1], offsets[..., 0]).argsort(axis=1)
    return np.take_along_axis(corners, by_angle[..., None], axis=1)


def areas(corners: np.ndarray) -> np.ndarray:
    return np.abs(_signed_areas(corners))


def paired_intersections(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The area that each box in `a` shares with the one in the same row of `b`.

    The outline of that area is made of the parts of each box's sides that lie in the other box. The shoelace formula
    takes those parts in any order.
    """
    origin = b.mean(axis=1, keepdims=True, dtype=np.float64)
    a = _clockwise(a - origin)
    b = _clockwise(b - origin)
    b *= 1 - _NUDGE  # or else a side that the two share would count twice
    shared = _area_swept_inside(a, b) + _area_swept_inside(b, a)
    return shared.clip(0, np.minimum(areas(a), areas(b)))


def paired_ious(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    shared = paired_intersections(a, b)
    return shared / np.maximum(areas(a) + areas(b) - shared, 1e-9)


def ious(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """(len(a), len(b))"""
    result = np.zeros((len(a), len(b)))
    rows, columns = intersections(bounds_of(a), bounds_of(b)).nonzero()
    result[rows, columns] = paired_ious(a[rows], b[columns])
    return result


def paired_probious(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """ProbIoU, which oriented YOLO models are trained and suppressed by. kernels/oriented.cu has its twin.

    Each box stands for the Gaussian with its mean and covariance. This is one less their Hellinger distance.
    """
    a_x, a_y, a_xx, a_yy, a_xy = _gaussians(a)
    b_x, b_y, b_xx, b_yy, b_xy = _gaussians(b)
    x, y = a_x - b_x, a_y - b_y
    xx, yy, xy = a_xx + b_xx, a_yy + b_yy, a_xy + b_xy
    determinant = np.maximum(xx * yy - xy * xy, 1e-7)
    own_determinants = np.maximum(a_xx * a_yy - a_xy * a_xy, 0) * np.maximum(b_xx * b_yy - b_xy * b_xy, 0)
    by_shape = np.sqrt(4 * np.sqrt(own_determinants) / determinant)
    by_place = np.exp(-0.25 * (yy * x * x + xx * y * y - 2 * xy * x * y).clip(0) / determinant)
    bhattacharyya = by_shape * by_place
    return 1 - np.sqrt(np.maximum(1 - bhattacharyya, 0))


def holding(box: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(4, 2): the smallest box that is turned as `box` is, and holds all of (n, 2) points."""
    along = box[0] - box[3]
    along = along / max(np.hypot(*along), 1e-9)
    axes = np.array([along, [-along[1], along[0]]])
    on_axes = points @ axes.T
    left, top = on_axes.min(axis=0)
    right, bottom = on_axes.max(axis=0)
    return np.array([[right, bottom], [right, top], [left, top], [left, bottom]]) @ axes


def _gaussians(corners: np.ndarray) -> tuple[np.ndarray, ...]:
    """Centre x and y, then the covariance's xx, yy and xy. A side of length L has a variance of L * L / 12."""
    x, y = ((corners[:, 0] + corners[:, 2]) / 2).T
    along_x, along_y = (corners[:, 0] - corners[:, 3]).T
    across_x, across_y = (corners[:, 0] - corners[:, 1]).T
    xx = (along_x * along_x + across_x * across_x) / 12
    yy = (along_y * along_y + across_y * across_y) / 12
    xy = (along_x * along_y + across_x * across_y) / 12
    return x, y, xx, yy, xy


def _cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def _signed_areas(corners: np.ndarray) -> np.ndarray:
    corners = corners.astype(np.float64)
    return _cross(corners[:, 2] - corners[:, 0], corners[:, 3] - corners[:, 1]) / 2


def _clockwise(corners: np.ndarray) -> np.ndarray:
    """As seen in a picture, where y points down."""
    return np.where(_signed_areas(corners)[:, None, None] < 0, corners[:, ::-1], corners)


def _area_swept_inside(box: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The shoelace formula's terms for the parts of `box`'s sides that lie in `other`."""
    sides = np.roll(box, -1, axis=1) - box
    walls = np.roll(other, -1, axis=1) - other  # the other box's sides
    # (n, sides, walls): a side's point at t, from 0 to 1, is inside a wall where depth + t * slope is above 0.
    depth = _cross(walls[:, None], box[:, :, None] - other[:, None])
    slope = _cross(walls[:, None], sides[:, :, None])
    crossing = -depth / np.where(slope == 0, 1, slope)
    enters = np.where(slope > 0, crossing, 0).max(axis=2).clip(min=0)
    leaves = np.where(slope < 0, crossing, 1).min(axis=2).clip(max=1)
    runs_outside = ((slope == 0) & (depth < 0)).any(axis=2)
    share_inside = np.where(runs_outside, 0, (leaves - enters).clip(min=0))
    return (share_inside * _cross(box, sides)).sum(axis=1) / 2
