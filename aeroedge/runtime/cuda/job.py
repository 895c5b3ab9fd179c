"""Writing the `Job` of kernels/job.cu."""

import struct
from functools import lru_cache

import numpy as np

from aeroedge.core.contract import InputSpec
from aeroedge.core.frame import CHANNELS, MATRIX_UNIT, Frame, yuv_to_rgb
from aeroedge.core.letterbox import Letterbox, fit
from aeroedge.runtime.cuda.arrays import View

_CHANNELS = struct.Struct("<" + "Qii" * 3)
_SETTINGS = struct.Struct("<8i2f12i9f3i")
JOB_BYTES = _CHANNELS.size + _SETTINGS.size


def pack_job(spec: InputSpec, frame: Frame, views: list[View]) -> bytes:
    channels: list[int] = []
    for plane, position in CHANNELS[frame.pixel_format]:
        view = views[plane]
        channels += (view.address + position * view.strides[-1], view.strides[0], view.strides[1])
    colours = (frame.matrix, frame.full_range) if frame.is_yuv else None
    box = fit(views[0].shape[:2], spec.size_hw)
    return _CHANNELS.pack(*channels) + _settings(spec, box, views[-1].shape[:2], colours)


def pack_blank_job(spec: InputSpec) -> bytes:
    """A job with no picture in it, for warming up: the whole input is padding."""
    outside = Letterbox((1, 1), (1, 1), *spec.size_hw)
    return bytes(_CHANNELS.size) + _settings(spec, outside, (1, 1), None)


@lru_cache(maxsize=64)
def _settings(spec: InputSpec, box: Letterbox, chroma_hw: tuple[int, ...], colours: tuple[str, bool] | None) -> bytes:
    to_rgb = yuv_to_rgb(*colours) if colours else np.eye(3, 4, dtype=int) * MATRIX_UNIT
    geometry = (*box.frame_hw, *chroma_hw, *box.content_hw, box.top, box.left, *box.to_frame_xy)
    return _SETTINGS.pack(*geometry, *to_rgb[list(spec.from_rgb)].flat, *spec.gain_bias_pad().flat, 0, 0, 0)
