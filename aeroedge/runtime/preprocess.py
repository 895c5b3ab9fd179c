"""Frame to network input on the CPU. This is the CPU path, and the reference for kernels/preprocess.cu."""

import numpy as np

from aeroedge.core.contract import InputSpec
from aeroedge.core.errors import InputError, require
from aeroedge.core.frame import CHANNELS, MATRIX_UNIT, Frame, checked_size_hw, yuv_to_rgb
from aeroedge.core.letterbox import Letterbox, fit


def host_size_hw(frame: Frame) -> tuple[int, int]:
    for plane in frame.planes:
        if not isinstance(plane, np.ndarray):
            raise InputError(
                f"The frame is a {type(plane).__name__}, but the CPU reads NumPy arrays. "
                "Pass a uint8 array, or use a GPU backend for frames in GPU memory."
            )
    return checked_size_hw(frame.pixel_format, frame.planes)


def resized_rgb(frame: Frame, size_hw: tuple[int, int]) -> list[np.ndarray]:
    """The R, G and B planes at `size_hw`. YUV is resized first, so that only the output pixels are converted."""
    cv2 = require("cv2", "opencv")
    size_wh = size_hw[::-1]
    if not frame.is_yuv:
        packed = cv2.split(_resize(frame.planes[0], size_wh))
        return [packed[position] for _, position in CHANNELS[frame.pixel_format]]
    # U and V go apart: OpenCV rounds two-channel images differently from all others.
    luma, *chroma = frame.planes
    yuv = [_resize(plane, size_wh) for plane in (luma, *(cv2.split(chroma[0]) if len(chroma) == 1 else chroma))]
    return cv2.split(cv2.transform(cv2.merge(yuv), yuv_to_rgb(frame.matrix, frame.full_range) / MATRIX_UNIT))


def _resize(plane: np.ndarray, size_wh: tuple[int, int]) -> np.ndarray:
    cv2 = require("cv2", "opencv")
    step = plane.shape[1] // size_wh[0]
    # At an odd whole ratio (1080p to 640x360) every bilinear sample falls on a pixel's centre: nothing to blend.
    on_centres = step % 2 and plane.shape[:2] == (step * size_wh[1], step * size_wh[0])
    return cv2.resize(plane, size_wh, interpolation=cv2.INTER_NEAREST_EXACT if on_centres else cv2.INTER_LINEAR)


class Preprocessor:
    """Fills one input buffer again and again. Padding is written only when the frame size changes."""

    def __init__(self, spec: InputSpec) -> None:
        self.images = np.empty(spec.shape, np.float32)
        self._cv2 = require("cv2", "opencv")
        self._spec = spec
        self._gain, self._bias, self._pad = spec.gain_bias_pad()
        self._box: Letterbox | None = None

    def __call__(self, frame: Frame) -> Letterbox:
        box = fit(host_size_hw(frame), self._spec.size_hw)
        if box != self._box:
            self.images[0] = self._pad[:, None, None]
            self._box = box
        height, width = box.content_hw
        rgb = resized_rgb(frame, box.content_hw)
        for channel, colour in enumerate(self._spec.from_rgb):
            content = self.images[0, channel, box.top : box.top + height, box.left : box.left + width]
            gain, bias = float(self._gain[channel]), float(self._bias[channel])
            # OpenCV's one call that converts, scales and shifts in a single vectorised pass.
            self._cv2.addWeighted(rgb[colour], gain, rgb[colour], 0, bias, content, self._cv2.CV_32F)
        return box
