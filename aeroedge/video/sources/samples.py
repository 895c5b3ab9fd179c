"""A GStreamer sample in host memory as a Frame: views of its buffer, with no copy or colour conversion."""

from typing import Any

import numpy as np

from aeroedge.core.frame import Frame, PixelFormat, plane_shapes
from aeroedge.core.stretch import Stretcher
from aeroedge.video.gstreamer import MappedBuffer, load

# GStreamer's formats that a Frame has too.
_NATIVE_FORMATS: dict[str, PixelFormat] = {"NV12": "nv12", "BGR": "bgr", "RGB": "rgb", "BGRx": "bgrx", "GRAY8": "gray"}
# These are viewed as I420, with strides that step over any chroma samples that 4:2:0 does not have.
_YUV_FORMATS = ("I420", "YV12", "Y42B", "Y444", "YUY2", "UYVY")
_RAW_THERMAL_FORMAT = "GRAY16_LE"
FORMATS = (*_NATIVE_FORMATS, *_YUV_FORMATS, _RAW_THERMAL_FORMAT)
_FULL_RANGE = 1  # GST_VIDEO_COLOR_RANGE_0_255, whose Python name differs between versions


def host_frame(sample: Any, stretch: Stretcher) -> Frame:
    """`stretch` brings a thermal camera's 16-bit levels to 8 bits, which is the one case that makes a copy."""
    gst_video = load("GstVideo")
    buffer = sample.get_buffer()
    info = gst_video.VideoInfo.new_from_caps(sample.get_caps())
    format_info = info.finfo
    size_hw = (info.height, info.width)
    layout = gst_video.buffer_get_video_meta(buffer) or info  # a buffer with padding of its own says so in a meta
    offsets = layout.offset
    pitches = layout.stride
    data = np.asarray(MappedBuffer(buffer))

    if format_info.name == _RAW_THERMAL_FORMAT:
        levels = np.ndarray(size_hw, "<u2", buffer=data, offset=offsets[0], strides=(pitches[0], 2))
        return Frame((stretch(levels),), "gray")

    pixel_format = _NATIVE_FORMATS.get(format_info.name, "i420")
    planes = []
    for index, shape in enumerate(plane_shapes(pixel_format, size_hw)):
        if pixel_format == "i420":
            offset, strides = _i420_layout(format_info, index, offsets, pitches)
        else:
            offset = offsets[index]
            strides = (pitches[index], *shape[2:], 1)
        planes.append(np.ndarray(shape, np.uint8, data, offset, strides))

    colorimetry = info.colorimetry
    is_hd = colorimetry.matrix in (gst_video.VideoColorMatrix.BT709, gst_video.VideoColorMatrix.BT2020)
    return Frame(
        tuple(planes),
        pixel_format,
        matrix="bt709" if is_hd else "bt601",
        full_range=colorimetry.range == _FULL_RANGE,
    )


def _i420_layout(
    format_info: Any, component: int, offsets: list[int], pitches: list[int]
) -> tuple[int, tuple[int, ...]]:
    """The offset and strides, in bytes, that pick I420's Y, U or V (`component` 0, 1 or 2) out of a YUV buffer."""
    plane = format_info.plane[component]
    offset = offsets[plane] + format_info.poffset[component]
    # I420 has a chroma sample for every second pixel. h_sub and w_sub are log2 of the buffer's own subsampling.
    pixels_per_sample = 1 if component == 0 else 2
    row_stride = (pitches[plane] * pixels_per_sample) >> format_info.h_sub[component]
    column_stride = (format_info.pixel_stride[component] * pixels_per_sample) >> format_info.w_sub[component]
    return offset, (row_stride, column_stride)
