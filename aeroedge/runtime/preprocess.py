"""Frame to network input on the CPU. This is the CPU path, and the reference for kernels/preprocess.cu."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from aeroedge.core.contract import InputSpec
from aeroedge.core.errors import InputError, require
from aeroedge.core.frame import CHANNELS, MATRIX_UNIT, Frame, as_frame, checked_size_hw, yuv_to_rgb
from aeroedge.core.letterbox import Letterbox


def host_size_hw(frame: Frame) -> tuple[int, int]:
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
        cv2 = self._cv2
        if frame.is_yuv:
            # Resized first, so that only output pixels are converted; and U apart from V, since OpenCV rounds
            # two-channel images differently from all others.
            luma, *chroma = frame.planes
            planes = luma, *(cv2.split(chroma[0]) if len(chroma) == 1 else chroma)
            yuv = cv2.merge([self._resize(plane, size_hw) for plane in planes])
            self._packed = cv2.transform(yuv, yuv_to_rgb(frame.matrix, frame.full_range) / MATRIX_UNIT, self._packed)
        else:
            self._packed = self._resize(frame.planes[0], size_hw, self._packed)
        self._planes = planes = cv2.split(self._packed, self._planes)
        return [planes[position] for _, position in CHANNELS["rgb" if frame.is_yuv else frame.pixel_format]]

    def _resize(self, plane: np.ndarray, size_hw: tuple[int, int], target: np.ndarray | None = None) -> np.ndarray:
        cv2, (height, width) = self._cv2, size_hw
        step = plane.shape[1] // width
        # At an odd whole ratio (1080p to 640x360) every bilinear sample falls on a pixel's centre: nothing to blend.
        on_centres = step % 2 and plane.shape[:2] == (step * height, step * width)
        interpolation = cv2.INTER_NEAREST_EXACT if on_centres else cv2.INTER_LINEAR
        return cv2.resize(plane, (width, height), target, interpolation=interpolation)


class Preprocessor:
    """Fills one input buffer again and again. Padding is written only when the frame size changes."""

    def __init__(self, spec: InputSpec, images: np.ndarray | None = None) -> None:
        self.images = np.empty(spec.shape, np.float32) if images is None else images
        self._cv2 = require("cv2", "opencv")
        self._spec = spec
        self._resize = RgbResizer()
        self._gain, self._bias, self._pad = spec.gain_bias_pad().tolist()
        self._box: Letterbox | None = None

    def __call__(self, frame: Frame) -> Letterbox:
        box = self._spec.letterbox(host_size_hw(frame))
        if box != self._box:
            self.images[0] = np.reshape(self._pad, (3, 1, 1))
            self._box = box
        height, width = box.content_hw
        rgb = self._resize(frame, box.content_hw)
        for channel, colour in enumerate(self._spec.from_rgb):
            content = self.images[0, channel, box.top : box.top + height, box.left : box.left + width]
            gain, bias = self._gain[channel], self._bias[channel]
            # OpenCV's one call that converts, scales and shifts in a single vectorised pass.
            self._cv2.addWeighted(rgb[colour], gain, rgb[colour], 0, bias, content, self._cv2.CV_32F)
        return box


def network_inputs(images: Iterable[np.ndarray], spec: InputSpec) -> list[np.ndarray]:
    """An input of its own for each BGR image."""
    preprocess, inputs = Preprocessor(spec), []
    for image in images:
        preprocess(as_frame(image))
        inputs.append(preprocess.images.copy())
    return inputs
