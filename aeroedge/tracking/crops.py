"""A small picture of an object in its surroundings."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from aeroedge.core.frame import Frame
from aeroedge.core.results import Crop

_SIDE_IN_OBJECT_SIDES = 2.5  # so that the surroundings show
_MIN_SIDE_PX = 96  # a tiny object needs more of them to be recognised
_REFERENCE_FRAME_SIDE_PX = 1920  # in a larger frame, that minimum grows in proportion
_MAX_SIDE_PX = 512  # a larger crop is subsampled, which bounds the memory for each object


def crop_around(frame: Frame, xyxy: Sequence[float], confidence: float) -> Crop:
    """The pixels are only copied here. Converting their format is left to whoever shows them."""
    x1, y1, x2, y2 = xyxy
    height, width = frame.size_hw
    min_side_px = _MIN_SIDE_PX * max(1, max(height, width) / _REFERENCE_FRAME_SIDE_PX)
    side_px = max(_SIDE_IN_OBJECT_SIDES * max(x2 - x1, y2 - y1), min_side_px)
    max_step = min(height, width) // 2  # so that two rows and two columns are left
    step = max(1, min(math.ceil(side_px / _MAX_SIDE_PX), max_step))

    left, right = _span((x1 + x2) / 2, side_px, width, step)
    top, bottom = _span((y1 + y2) / 2, side_px, height, step)
    region = frame.cropped(left, top, right, bottom)
    host_planes = region.planes if isinstance(region.planes[0], np.ndarray) else region.copied().planes
    planes = tuple(plane[::step, ::step].copy() for plane in host_planes)
    xyxy_in_crop = ((x1 - left) / step, (y1 - top) / step, (x2 - left) / step, (y2 - top) / step)
    return Crop(replace(region, planes=planes), xyxy_in_crop, confidence)


def _span(centre_px: float, side_px: float, frame_side_px: int, step: int) -> tuple[int, int]:
    """The start and stop along one axis, within the frame.

    It starts on an even pixel and holds an even number of steps, as YUV's chroma samples need.
    """
    length = int(min(side_px, frame_side_px)) // (2 * step) * (2 * step)
    if length == 0:
        length = frame_side_px
    start = int(min(max(centre_px - length / 2, 0), frame_side_px - length))
    even_start = start // 2 * 2
    return even_start, even_start + length
