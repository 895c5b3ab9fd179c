"""What both video encoders need: one size for all pictures, and time stamps that always increase."""

from fractions import Fraction

import numpy as np

from aeroedge.core.errors import require
from aeroedge.core.letterbox import fit

TICKS_PER_S = 90000  # MPEG's clock
_MIN_STEP_TICKS = TICKS_PER_S // 1000  # muxers refuse time that stands still, and Matroska counts in milliseconds
_SLIDESHOW_FPS = Fraction(5)  # for images, which have no time of their own


class VideoTimeline:
    def __init__(self, fps: Fraction | None) -> None:
        self.fps = fps or _SLIDESHOW_FPS
        self.frame_count = 0
        self._size_hw = (0, 0)
        self._last_pts = -TICKS_PER_S  # far enough back not to delay the first frame

    def add(self, image: np.ndarray, time_s: float | None) -> tuple[np.ndarray, int]:
        """The picture at the first one's size, and its time stamp in ticks. With no `time_s`, it follows at `fps`."""
        if self.frame_count == 0:
            height, width = image.shape[:2]
            self._size_hw = (height + height % 2, width + width % 2)  # 4:2:0 needs even sides
        due_s = self.frame_count / self.fps if time_s is None else time_s
        pts = max(round(due_s * TICKS_PER_S), self._last_pts + _MIN_STEP_TICKS)
        self._last_pts = pts
        self.frame_count += 1
        return _letterboxed(image, self._size_hw), pts


def _letterboxed(image: np.ndarray, size_hw: tuple[int, int]) -> np.ndarray:
    if image.shape[:2] == size_hw:
        return image
    letterbox = fit(image.shape[:2], size_hw)
    height, width = letterbox.content_hw
    resized = require("cv2", "opencv").resize(image, (width, height))
    canvas = np.zeros((*size_hw, 3), np.uint8)
    canvas[letterbox.top : letterbox.top + height, letterbox.left : letterbox.left + width] = resized
    return canvas
