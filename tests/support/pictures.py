"""Frames to test with, and ways to compare what is found in them."""

import numpy as np

from aeroedge import Frame
from aeroedge.core.boxes import ious
from aeroedge.core.frame import plane_shapes
from aeroedge.data.scenes import generate_flight


def scene(seed=0, size_hw=(180, 320)):
    return next(generate_flight(1, size_hw, seed)).image


def noise_frame(rng, pixel_format, size_hw, **colours):
    planes = tuple(rng.integers(0, 256, shape, np.uint8) for shape in plane_shapes(pixel_format, size_hw))
    return Frame(planes, pixel_format, **colours)


def turned_box(x, y, length, width, degrees):
    """(4, 2) corners, in the order of an oriented model's."""
    along, across = np.exp(1j * np.radians(degrees)) * np.array([length, 1j * width]) / 2
    corners = complex(x, y) + np.array([along + across, along - across, -along - across, across - along])
    return np.column_stack([corners.real, corners.imag]).astype(np.float32)


def assert_same(found, expected):
    """Equal bit for bit, and in the same order."""
    for field in ("xyxy", "confidence", "class_id", "truncated"):
        np.testing.assert_array_equal(getattr(found, field), getattr(expected, field), field)


def count_matched(reference, found, min_iou):
    """How many reference boxes get a box of their class, each used once, that overlaps them by `min_iou` or more."""
    iou = ious(reference.xyxy, found.xyxy) * (reference.class_id[:, None] == found.class_id)
    matched = 0
    for row in iou:
        if row.max(initial=0) >= min_iou:
            iou[:, row.argmax()] = 0
            matched += 1
    return matched


def assert_close(found, expected, share=0.9, iou=0.9):
    """For two runs of a network whose arithmetic differs, so that scores near the threshold may cross it."""
    assert len(expected) >= 5, "too few boxes to tell"
    assert count_matched(expected, found, iou) >= share * max(len(expected), len(found))
