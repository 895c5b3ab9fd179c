"""Writing the `Job` of kernels/job.cu: which pixels one pass of the network reads, and how they become its input."""

import struct
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from aeroedge.core.contract import InputSpec
from aeroedge.core.frame import CHANNELS, MATRIX_UNIT, MAX_SIDE, Frame, plane_shapes, yuv_to_rgb
from aeroedge.core.letterbox import Letterbox
from aeroedge.runtime.cuda.arrays import View

# These have job.cu's fields, by the same names and in the same order. That file says what each means.
CHANNEL = np.dtype([("data", "<i8"), ("row_step", "<i4"), ("pixel_step", "<i4")])
SETTINGS = np.dtype(
    [
        ("frame_h", "<i4"),
        ("frame_w", "<i4"),
        ("chroma_h", "<i4"),
        ("chroma_w", "<i4"),
        ("content_h", "<i4"),
        ("content_w", "<i4"),
        ("pad_top", "<i4"),
        ("pad_left", "<i4"),
        ("to_frame_scale_x", "<f4"),
        ("to_frame_scale_y", "<f4"),
        ("color_matrix", "<i4", (3, 4)),
        ("gain", "<f4", (3,)),
        ("bias", "<f4", (3,)),
        ("pad_value", "<f4", (3,)),
        ("candidate_count", "<i4"),
        ("not_finite", "<i4"),
        ("overflowed", "<i4"),
    ]
)
# The channels change with every frame. The settings change only with its size or colours, so they are cached as bytes.
JOB = np.dtype([("channels", CHANNEL, (3,)), ("settings", f"V{SETTINGS.itemsize}")])
JOB_BYTES = JOB.itemsize

_pack_channel = struct.Struct("<Qii").pack  # one CHANNEL, several times as fast as through NumPy
_IDENTITY_COLOR_MATRIX = np.eye(3, 4, dtype=np.int32) * MATRIX_UNIT
_SIZE_KEY_BASE = MAX_SIDE + 1  # height * this + width is one integer for each size


class _YuvCoding(NamedTuple):
    matrix: str
    full_range: bool


def pack_job(spec: InputSpec, frame: Frame, views: list[View]) -> bytes:
    """The job for a whole frame. `views` are its planes, where the GPU can read them."""
    channels = b""
    for plane, position in CHANNELS[frame.pixel_format]:
        view = views[plane]
        row_step, pixel_step = view.strides[:2]
        channels += _pack_channel(_channel_address(view, position), row_step, pixel_step)
    height, width = views[0].shape[:2]
    chroma_hw = views[-1].shape[:2]
    return channels + _pack_settings(spec, spec.letterbox((height, width)), chroma_hw, _yuv_coding(frame))


def pack_region_jobs(spec: InputSpec, frame: Frame, views: list[View], regions: np.ndarray) -> bytes:
    """What `pack_job` would give for the frame cropped to each of (n, 4) xyxy regions, in one vectorised pass."""
    jobs = np.empty(len(regions), JOB)
    left, top, right, bottom = regions.T.astype(np.int64)
    for index, (plane, position) in enumerate(CHANNELS[frame.pixel_format]):
        view = views[plane]
        row_step, pixel_step = view.strides[:2]
        subsampling = 1 if plane == 0 else 2  # chroma planes have half the size
        offset = (top // subsampling) * row_step + (left // subsampling) * pixel_step
        channel = jobs["channels"][:, index]
        channel["data"] = _channel_address(view, position) + offset
        channel["row_step"] = row_step
        channel["pixel_step"] = pixel_step

    # Settings are made once for each size. There are few: the frame's, a tile's, and a pixel less at an odd edge.
    size_keys = (bottom - top) * _SIZE_KEY_BASE + (right - left)
    distinct_keys, size_index = np.unique(size_keys, return_inverse=True)
    settings = b""
    for key in distinct_keys.tolist():
        size_hw = divmod(key, _SIZE_KEY_BASE)
        chroma_hw = plane_shapes(frame.pixel_format, size_hw)[-1][:2]
        settings += _pack_settings(spec, spec.letterbox(size_hw), chroma_hw, _yuv_coding(frame))
    jobs["settings"] = np.frombuffer(settings, JOB["settings"])[size_index]
    return jobs.tobytes()


def pack_blank_job(spec: InputSpec) -> bytes:
    """A job that reads no frame, for warm-ups and the unused part of a batch: the whole input is padding."""
    input_h, input_w = spec.size_hw
    outside_the_input = Letterbox(frame_hw=(1, 1), content_hw=(1, 1), top=input_h, left=input_w)
    null_channels = bytes(JOB["channels"].itemsize)
    return null_channels + _pack_settings(spec, outside_the_input, chroma_hw=(1, 1), yuv=None)


def _channel_address(view: View, position: int) -> int:
    """Of the top left sample of the channel that is at `position` in the plane's last axis."""
    return view.address + position * view.strides[-1]


def _yuv_coding(frame: Frame) -> _YuvCoding | None:
    return _YuvCoding(frame.matrix, frame.full_range) if frame.is_yuv else None


@lru_cache(maxsize=64)
def _pack_settings(spec: InputSpec, letterbox: Letterbox, chroma_hw: tuple[int, ...], yuv: _YuvCoding | None) -> bytes:
    settings = np.zeros((), SETTINGS)  # the fields that the kernels write start at zero
    settings["frame_h"], settings["frame_w"] = letterbox.frame_hw
    settings["chroma_h"], settings["chroma_w"] = chroma_hw
    settings["content_h"], settings["content_w"] = letterbox.content_hw
    settings["pad_top"] = letterbox.top
    settings["pad_left"] = letterbox.left
    settings["to_frame_scale_x"], settings["to_frame_scale_y"] = letterbox.to_frame_xy
    to_rgb = yuv_to_rgb(yuv.matrix, yuv.full_range) if yuv else _IDENTITY_COLOR_MATRIX
    settings["color_matrix"] = to_rgb[list(spec.from_rgb)]  # its rows in the network's channel order
    settings["gain"], settings["bias"], settings["pad_value"] = spec.gain_bias_pad()
    return settings.tobytes()
