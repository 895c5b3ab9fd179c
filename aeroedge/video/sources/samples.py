"""A GStreamer sample in host memory as a Frame: views of its buffer, with no copy or colour conversion."""

from typing import Any

import numpy as np

from aeroedge.core.frame import ColorMatrix, Frame, PixelFormat, plane_shapes
from aeroedge.core.stretch import Stretcher
from aeroedge.video.gstreamer import MappedBuffer, load

_AS_THEY_ARE: dict[str, PixelFormat] = {"NV12": "nv12", "BGR": "bgr", "RGB": "rgb", "BGRx": "bgrx", "GRAY8": "gray"}
# These are read as I420, by stepping over any chroma samples that 4:2:0 does not have.
_AS_I420 = ("I420", "YV12", "Y42B", "Y444", "YUY2", "UYVY")
_FULL_RANGE = 1  # GST_VIDEO_COLOR_RANGE_0_255, whose Python name differs between versions
_RAW = "GRAY16_LE"  # a thermal camera's own levels
FORMATS = (*_AS_THEY_ARE, *_AS_I420, _RAW)


def host_frame(sample: Any, stretch: Stretcher) -> Frame:
    video, buffer = load("GstVideo"), sample.get_buffer()
    info = video.VideoInfo.new_from_caps(sample.get_caps())
    layout, kind = video.buffer_get_video_meta(buffer) or info, info.finfo
    offsets, pitches = layout.offset, layout.stride
    data = np.asarray(MappedBuffer(buffer))
    if kind.name == _RAW:
        return Frame(
            (stretch(np.ndarray((info.height, info.width), "<u2", data, offsets[0], (pitches[0], 2))),), "gray"
        )
    pixel_format = _AS_THEY_ARE.get(kind.name, "i420")
    planes = []
    for at, shape in enumerate(plane_shapes(pixel_format, (info.height, info.width))):
        if pixel_format == "i420":
            plane, step = kind.plane[at], 2 if at else 1
            offset = offsets[plane] + kind.poffset[at]
            strides = [pitches[plane] * step >> kind.h_sub[at], kind.pixel_stride[at] * step >> kind.w_sub[at]]
        else:
            offset, strides = offsets[at], [pitches[at], *shape[2:], 1]
        planes.append(np.ndarray(shape, np.uint8, data, offset, strides))
    colours = info.colorimetry
    is_hd = colours.matrix in (video.VideoColorMatrix.BT709, video.VideoColorMatrix.BT2020)
    matrix: ColorMatrix = "bt709" if is_hd else "bt601"
    return Frame(tuple(planes), pixel_format, matrix, colours.range == _FULL_RANGE)
