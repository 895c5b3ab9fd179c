"""Frame to network input on the CPU. This is the CPU path, and the reference for kernels/preprocess.cu."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from aeroedge.core.contract import InputSpec
from aeroedge.core.errors import InputError, require
from aeroedge.core.frame import CHANNELS, MATRIX_UNIT, Frame, as_frame, checked_size_hw, yuv_to_rgb
from aeroedge.core.letterbox import Letterbox


def host_size_hw(frame: Frame) -> tuple[int, int]:
    """The frame's size. Raises InputError unless its planes are NumPy arrays that fit its format."""
    for plane in frame.planes:
        if not isinstance(plane, np.ndarray):
            raise InputError(
                f"The frame is a {type(plane).__name__}, but the CPU reads NumPy arrays. "
                "Pass a uint8 array, or use a GPU backend for frames in GPU memory."
            )
    return checked_size_hw(frame.pixel_format, frame.planes)


class RgbResizer:
    """Turns frames into R, G and B planes of a given size. Each call overwrites the planes that the last returned."""

    def __init__(self) -> None:
        self._cv2 = require("cv2", "opencv")
        # OpenCV writes into these again while their sizes still fit.
        self._packed: Any = None
        self._planes: Any = None

    def __call__(self, frame: Frame, size_hw: tuple[int, int]) -> list[np.ndarray]:
        if frame.is_yuv:
            # Resized first, so that only output pixels are converted.
            yuv = self._resized_yuv(frame, size_hw)
            to_rgb = yuv_to_rgb(frame.matrix, frame.full_range) / MATRIX_UNIT
            self._packed = self._cv2.transform(yuv, to_rgb, dst=self._packed)
            packed_format = "rgb"
        else:
            self._packed = self._resize(frame.planes[0], size_hw, target=self._packed)
            packed_format = frame.pixel_format
        self._planes = self._cv2.split(self._packed, self._planes)
        return [self._planes[position] for _, position in CHANNELS[packed_format]]

    def _resized_yuv(self, frame: Frame, size_hw: tuple[int, int]) -> np.ndarray:
        """(height, width, 3)."""
        if frame.pixel_format == "nv12":
            # U is resized apart from V, since OpenCV rounds two-channel images differently from all others.
            luma, chroma = frame.planes
            u, v = self._cv2.split(chroma)
        else:
            luma, u, v = frame.planes
        return self._cv2.merge([self._resize(plane, size_hw) for plane in (luma, u, v)])

    def _resize(self, plane: np.ndarray, size_hw: tuple[int, int], target: np.ndarray | None = None) -> np.ndarray:
        cv2 = self._cv2
        height, width = size_hw
        ratio = plane.shape[1] // width
        # At an odd whole ratio (1080p to 640x360) every bilinear sample falls on a pixel's centre: nothing to blend.
        is_odd_whole_ratio = ratio % 2 == 1 and plane.shape[:2] == (ratio * height, ratio * width)
        interpolation = cv2.INTER_NEAREST_EXACT if is_odd_whole_ratio else cv2.INTER_LINEAR
        return cv2.resize(plane, (width, height), target, interpolation=interpolation)


class Preprocessor:
    """Letterboxes and normalises each frame into the same buffer: `images`, which is (1, 3, height, width) float32."""

    def __init__(self, spec: InputSpec, images: np.ndarray | None = None) -> None:
        self.images = np.empty(spec.shape, np.float32) if images is None else images
        self._cv2 = require("cv2", "opencv")
        self._spec = spec
        self._resize = RgbResizer()
        self._gain, self._bias, self._pad = spec.gain_bias_pad().tolist()
        self._last_letterbox: Letterbox | None = None

    def __call__(self, frame: Frame) -> Letterbox:
        letterbox = self._spec.letterbox(host_size_hw(frame))
        if letterbox != self._last_letterbox:  # otherwise the padding is still in place
            self.images[0] = np.reshape(self._pad, (3, 1, 1))
            self._last_letterbox = letterbox
        height, width = letterbox.content_hw
        rows = slice(letterbox.top, letterbox.top + height)
        columns = slice(letterbox.left, letterbox.left + width)
        rgb = self._resize(frame, letterbox.content_hw)
        for channel, colour in enumerate(self._spec.from_rgb):
            plane = rgb[colour]
            content = self.images[0, channel, rows, columns]
            gain = self._gain[channel]
            bias = self._bias[channel]
            # content = plane * gain + bias. No other call of OpenCV's converts, scales and shifts in one SIMD pass.
            self._cv2.addWeighted(plane, gain, plane, 0, bias, dst=content, dtype=self._cv2.CV_32F)
        return letterbox


def network_inputs(images: Iterable[np.ndarray], spec: InputSpec) -> list[np.ndarray]:
    """A new (1, 3, height, width) network input for each BGR image."""
    preprocess = Preprocessor(spec)
    inputs = []
    for image in images:
        preprocess(as_frame(image))
        inputs.append(preprocess.images.copy())
    return inputs
