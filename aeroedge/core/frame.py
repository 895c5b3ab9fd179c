"""A picture in the form that its camera or decoder made it, on the host or on the GPU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from aeroedge.core.errors import InputError
from aeroedge.core.stretch import Stretcher

PixelFormat = Literal["bgr", "rgb", "bgrx", "gray", "nv12", "i420"]
ColorMatrix = Literal["bt601", "bt709"]

MAX_SIDE = 32768
MATRIX_UNIT = 1024  # colour coefficients are whole multiples of 1/1024, so that CPU and GPU round alike

# Where R, G and B (or Y, U and V) are: the plane, and the position in its last axis (0 if it has two axes).
CHANNELS: dict[str, tuple[tuple[int, int], ...]] = {
    "bgr": ((0, 2), (0, 1), (0, 0)),
    "rgb": ((0, 0), (0, 1), (0, 2)),
    "bgrx": ((0, 2), (0, 1), (0, 0)),
    "gray": ((0, 0), (0, 0), (0, 0)),
    "nv12": ((0, 0), (1, 0), (1, 1)),
    "i420": ((0, 0), (1, 0), (2, 0)),
}
_STACKED_YUV_SHAPES = {(720, 640), (1080, 1280), (1620, 1920), (3240, 3840)}  # VGA, 720p, 1080p and 4K
_RED_BLUE_WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}


@dataclass(frozen=True, eq=False)
class Frame:
    """Planes of uint8 pixels, each a NumPy array or a CUDA array with any strides, and where they came from."""

    planes: tuple[Any, ...]
    pixel_format: PixelFormat = "bgr"
    matrix: ColorMatrix = "bt601"  # YUV formats only
    full_range: bool = False  # YUV formats only
    index: int = 0
    source: str | None = None
    time_s: float | None = None  # since the source's first frame
    clock_s: float | None = None  # live sources: time.monotonic() when it reached this computer
    dropped: int = 0  # live sources: frames passed over since the one before
    gap_s: float = 0.0  # live sources: how long the stream was lost since the one before

    def __post_init__(self) -> None:
        needed = len(plane_shapes(self.pixel_format, (2, 2)))
        if not isinstance(self.planes, tuple | list) or len(self.planes) != needed:
            raise InputError(f"A {self.pixel_format} Frame takes a tuple of {needed} plane(s), as in Frame((image,)).")
        if self.matrix not in _RED_BLUE_WEIGHTS:
            raise InputError(f"Unknown colour matrix {self.matrix!r}. Use 'bt601' or 'bt709'.")

    @property
    def is_yuv(self) -> bool:
        return len(self.planes) > 1

    @property
    def size_hw(self) -> tuple[int, int]:
        height, width = self.planes[0].shape[:2]
        return height, width

    def copied(self) -> "Frame":
        """With NumPy planes of its own, so that a camera can have its buffer back."""
        return replace(self, planes=tuple(map(_copy_to_host, self.planes)))

    def cropped(self, left: int, top: int, right: int, bottom: int) -> "Frame":
        """A view. For YUV, `left` and `top` must be even."""
        planes = [self.planes[0][top:bottom, left:right]]
        for chroma in self.planes[1:]:  # at half the size
            planes.append(chroma[top // 2 : (bottom + 1) // 2, left // 2 : (right + 1) // 2])
        return replace(self, planes=tuple(planes))


def _copy_to_host(plane: Any) -> np.ndarray:
    return plane.copy_to_host() if hasattr(plane, "copy_to_host") else np.array(plane)


def as_frame(image: Any, stretch: Stretcher | None = None) -> Frame:
    """A Frame, or a BGR or grey array as one. Raw grey goes through `stretch`, or else is stretched by itself."""
    if isinstance(image, np.ndarray) and image.shape[2:] == (3,):
        if image.strides[2] == -1:  # it is `rgb[..., ::-1]`. Turn it back, since copying such a view is slow.
            return Frame((image[..., ::-1],), "rgb")
        return Frame((image,))
    if isinstance(image, Frame):
        return image
    if image is None or isinstance(image, str | Path):
        raise InputError(f"The image is {image!r}, and pixels are needed. aeroedge.open_source(path) reads files.")
    shape = tuple(getattr(image, "shape", ()))
    if len(shape) == 2:
        return _grey_frame(image, stretch)
    if shape[2:] == (1,):
        return _grey_frame(image[:, :, 0], stretch)
    return Frame((image,))


def _grey_frame(image: Any, stretch: Stretcher | None) -> Frame:
    has_over_8_bits = isinstance(image, np.ndarray) and image.dtype.kind in "iuf" and image.itemsize > 1
    if has_over_8_bits and image.size:
        to_8_bits = stretch or Stretcher()
        return Frame((to_8_bits(image),), "gray")
    if tuple(image.shape) in _STACKED_YUV_SHAPES:
        raise InputError(
            f"The frame has shape {tuple(image.shape)}, which is that of NV12 or I420 in one array. Pass its planes, "
            "as in Frame((luma, chroma), 'nv12'); or, if it is grey, Frame((image,), 'gray')."
        )
    return Frame((image,), "gray")


@lru_cache(maxsize=64)
def plane_shapes(pixel_format: str, size_hw: tuple[int, int]) -> tuple[tuple[int, ...], ...]:
    height, width = size_hw
    if not (0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE):
        raise InputError(f"The frame is {width}x{height}. Each side must be from 1 to {MAX_SIDE} pixels.")
    half = ((height + 1) // 2, (width + 1) // 2)
    match pixel_format:
        case "bgr" | "rgb":
            return ((height, width, 3),)
        case "bgrx":
            return ((height, width, 4),)
        case "gray":
            return (size_hw,)
        case "nv12":
            return (size_hw, (*half, 2))
        case "i420":
            return (size_hw, half, half)
    raise InputError(f"Unknown pixel format {pixel_format!r}. Use one of {', '.join(CHANNELS)}.")


def checked_size_hw(pixel_format: str, planes: Sequence[Any]) -> tuple[int, int]:
    """The frame's size, once its planes (anything with `shape` and `dtype`) are known to fit the format."""
    shapes = tuple(plane.shape for plane in planes)
    if len(shapes[0]) not in (2, 3):
        raise InputError(f"The frame has shape {shapes[0]}. Pass one image at a time, as (height, width, 3).")
    size_hw = shapes[0][:2]
    needed = plane_shapes(pixel_format, size_hw)
    if shapes != needed or any(plane.dtype != np.uint8 for plane in planes):
        found = ", ".join(f"{plane.dtype} {plane.shape}" for plane in planes)
        raise InputError(
            f"The frame is {found}, but {pixel_format} needs uint8 {', '.join(map(str, needed))}, channels last. "
            "Convert it, or name its format with Frame(planes, pixel_format)."
        )
    return size_hw


@cache
def yuv_to_rgb(matrix: str, full_range: bool) -> np.ndarray:
    """(3, 4) integers M, where RGB = M @ (Y, U, V, 1) / MATRIX_UNIT."""
    red, blue = _RED_BLUE_WEIGHTS[matrix]
    green = 1 - red - blue
    from_v = 2 * (1 - red)
    from_u = 2 * (1 - blue)
    gains = np.array([[1, 0, from_v], [1, -from_u * blue / green, -from_v * red / green], [1, from_u, 0]])
    if not full_range:
        gains *= (255 / 219, 255 / 224, 255 / 224)  # Y runs from 16 to 235, and U and V from 16 to 240
    whole = np.rint(gains * MATRIX_UNIT).astype(np.int32)
    black_yuv = (0 if full_range else 16, 128, 128)
    return np.column_stack([whole, -whole @ black_yuv])
