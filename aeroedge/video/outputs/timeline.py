"""What both video encoders need: one size for all pictures, and times that move on."""

from fractions import Fraction

import numpy as np

from aeroedge.core.errors import require
from aeroedge.core.letterbox import fit

TICKS_PER_S = 90000
_SLIDES_PER_S = Fraction(5)  # for images, which have no time of their own


class VideoTimeline:
    """Gives each picture the first one's size, and a time in ticks. Muxers refuse time that stands still."""

    def __init__(self, fps: Fraction | None) -> None:
        self.rate, self.count = fps or _SLIDES_PER_S, 0
        self._size_hw, self._ticks = (0, 0), -TICKS_PER_S

    def place(self, image: np.ndarray, time_s: float | None) -> tuple[np.ndarray, int]:
        if not self.count:
            height, width = (side + side % 2 for side in image.shape[:2])  # 4:2:0 needs even sides
            self._size_hw = height, width
        wanted = round((self.count / self.rate if time_s is None else time_s) * TICKS_PER_S)
        self._ticks, self.count = max(wanted, self._ticks + TICKS_PER_S // 1000), self.count + 1
        return _fitted(image, self._size_hw), self._ticks


def _fitted(image: np.ndarray, size_hw: tuple[int, int]) -> np.ndarray:
    if image.shape[:2] == size_hw:
        return image
    _, (height, width), top, left = fit(image.shape[:2], size_hw)
    canvas = np.zeros((*size_hw, 3), np.uint8)
    canvas[top : top + height, left : left + width] = require("cv2", "opencv").resize(image, (width, height))
    return canvas
