"""Writing the `Job` of kernels/job.cu."""

import struct
from functools import lru_cache

import numpy as np

from aeroedge.core.contract import InputSpec
from aeroedge.core.frame import CHANNELS, MATRIX_UNIT, MAX_SIDE, Frame, plane_shapes, yuv_to_rgb
from aeroedge.core.letterbox import Letterbox
from aeroedge.runtime.cuda.arrays import View

_CHANNELS = struct.Struct("<" + "Qii" * 3)
_SETTINGS = struct.Struct("<8i2f12i9f3i")
JOB_BYTES = _CHANNELS.size + _SETTINGS.size
_CHANNEL = np.dtype([("data", "<i8"), ("row_step", "<i4"), ("pixel_step", "<i4")])
_JOB = np.dtype([("channels", _CHANNEL, 3), ("settings", f"V{_SETTINGS.size}")])
_PAST_ANY_SIDE = MAX_SIDE + 1


def pack_job(spec: InputSpec, frame: Frame, views: list[View]) -> bytes:
    channels: list[int] = []
    for plane, position in CHANNELS[frame.pixel_format]:
        view = views[plane]
        channels += (view.address + position * view.strides[-1], view.strides[0], view.strides[1])
    colours = (frame.matrix, frame.full_range) if frame.is_yuv else None
    height, width = views[0].shape[:2]
    box = spec.letterbox((height, width))
    return _CHANNELS.pack(*channels) + _settings(spec, box, views[-1].shape[:2], colours)


def pack_region_jobs(spec: InputSpec, frame: Frame, views: list[View], regions: np.ndarray) -> bytes:
    """What `pack_job` gives for the frame cropped to each of (n, 4) corners, for all at once."""
    jobs = np.empty(len(regions), _JOB)
    left, top, right, bottom = regions.T.astype(np.int64)
    for channel, (plane, position) in enumerate(CHANNELS[frame.pixel_format]):
        view, shrinking = views[plane], 2 if plane else 1  # chroma planes have half the size
        row_step, pixel_step = view.strides[:2]
        corner = view.address + position * view.strides[-1]
        fields = jobs["channels"][:, channel]
        fields["data"] = corner + top // shrinking * row_step + left // shrinking * pixel_step
        fields["row_step"], fields["pixel_step"] = row_step, pixel_step
    colours = (frame.matrix, frame.full_range) if frame.is_yuv else None
    sizes, size_of_region = np.unique((bottom - top) * _PAST_ANY_SIDE + right - left, return_inverse=True)
    settings = []
    for size in sizes.tolist():  # there are few: the frame's, a tile's, and a pixel less at an odd edge
        size_hw = divmod(size, _PAST_ANY_SIDE)
        chroma_hw = plane_shapes(frame.pixel_format, size_hw)[-1][:2]
        settings.append(_settings(spec, spec.letterbox(size_hw), chroma_hw, colours))
    jobs["settings"] = np.frombuffer(b"".join(settings), _JOB["settings"])[size_of_region]
    return jobs.tobytes()


def pack_blank_job(spec: InputSpec) -> bytes:
    """A job with no picture in it, for warming up: the whole input is padding."""
    outside = Letterbox((1, 1), (1, 1), *spec.size_hw)
    return bytes(_CHANNELS.size) + _settings(spec, outside, (1, 1), None)


@lru_cache(maxsize=64)
def _settings(spec: InputSpec, box: Letterbox, chroma_hw: tuple[int, ...], colours: tuple[str, bool] | None) -> bytes:
    to_rgb = yuv_to_rgb(*colours) if colours else np.eye(3, 4, dtype=int) * MATRIX_UNIT
    geometry = (*box.frame_hw, *chroma_hw, *box.content_hw, box.top, box.left, *box.to_frame_xy)
    return _SETTINGS.pack(*geometry, *to_rgb[list(spec.from_rgb)].flat, *spec.gain_bias_pad().flat, 0, 0, 0)
