"""A decoded PyAV frame as a Frame: upright, with square pixels. YUV stays YUV, with no colour conversion."""

from dataclasses import replace
from typing import Any

import numpy as np

from aeroedge.core.frame import ColorMatrix, Frame
from aeroedge.core.stretch import Stretcher

# By FFmpeg's AVColorSpace. 2 is untagged, which FFmpeg too takes as BT.601.
_COLOUR_MATRICES: dict[int, ColorMatrix] = {1: "bt709", 2: "bt601", 5: "bt601", 6: "bt601"}
_FULL_RANGE = 2  # AVCOL_RANGE_JPEG
_SQUARE_TOLERANCE = 0.01  # encoders record the rounding of a resize as an aspect ratio such as 1071:1070
_MAX_PIXEL_ASPECT = 4  # a more extreme ratio is ignored


def is_raw_thermal(av_frame: Any) -> bool:
    """Grey of more than 8 bits, as thermal cameras record it."""
    format_name = av_frame.format.name
    return format_name.startswith("gray") and format_name != "gray"


def to_frame(av_frame: Any, pixel_aspect: Any, stretch: Stretcher) -> Frame:
    """`pixel_aspect` is the stream's sample aspect ratio, if it has one.

    The pixels are always a copy: the decoder predicts later frames from its own, and users draw on what they get.
    """
    format_name = av_frame.format.name
    matrix = _COLOUR_MATRICES.get(av_frame.colorspace)
    new_size = _size_for_square_pixels(av_frame, pixel_aspect)

    if is_raw_thermal(av_frame):
        levels = _resized(av_frame, new_size).to_ndarray()
        frame = Frame((stretch(levels),), "gray")
    elif format_name in ("yuv420p", "yuvj420p") and matrix:
        planes = tuple(_copy_plane(plane) for plane in _resized(av_frame, new_size).planes)
        full_range = format_name == "yuvj420p" or av_frame.color_range == _FULL_RANGE
        frame = Frame(planes, "i420", matrix=matrix, full_range=full_range)
    else:
        bgr = av_frame.to_ndarray(format="bgr24", **new_size)
        if format_name == "bgr24":  # nothing was converted, so this is the decoder's memory
            bgr = bgr.copy()
        frame = Frame((bgr,))

    quarter_turns = round(av_frame.rotation / 90) % 4  # portrait video is stored on its side
    if quarter_turns:
        upright = tuple(np.ascontiguousarray(np.rot90(plane, quarter_turns)) for plane in frame.planes)
        frame = replace(frame, planes=upright)
    return frame


def _size_for_square_pixels(av_frame: Any, pixel_aspect: Any) -> dict[str, int]:
    """The one side that must grow, as a keyword for PyAV. Empty if neither must."""
    if not pixel_aspect:
        return {}
    ratio = pixel_aspect.numerator / pixel_aspect.denominator
    is_square = abs(ratio - 1) < _SQUARE_TOLERANCE
    is_plausible = 1 / _MAX_PIXEL_ASPECT <= ratio <= _MAX_PIXEL_ASPECT
    if is_square or not is_plausible:
        return {}
    if ratio > 1:
        return {"width": round(av_frame.width * ratio)}
    return {"height": round(av_frame.height / ratio)}


def _resized(av_frame: Any, new_size: dict[str, int]) -> Any:
    return av_frame.reformat(**new_size) if new_size else av_frame


def _copy_plane(plane: Any) -> np.ndarray:
    view = np.ndarray((plane.height, plane.width), np.uint8, buffer=plane, strides=(plane.line_size, 1))
    return view.copy()
