"""When each spot of ground in view was last looked at."""

from collections import deque
from typing import NamedTuple

import numpy as np

from aeroedge.core.errors import require
from aeroedge.tracking.picture_motion import GroundMotion

_CELLS_ACROSS = 96  # of the frame's long side


class Ages(NamedTuple):
    """Maps of the frame, in cells."""

    frames: np.ndarray  # since the last look; for new ground, since it came into view
    is_new: np.ndarray  # it has never been looked at


class _Past(NamedTuple):
    frame_number: int
    corners: np.ndarray  # (1 + looks, 4) complex: the frame's outline and then each look's, where that ground is now


class Coverage:
    """It keeps outlines and not a map, since a map that is warped again and again smears."""

    def __init__(self, frame_hw: tuple[int, int]) -> None:
        self._outline = np.array([[0, 0, *frame_hw[::-1]]])
        self.cell_px = max(frame_hw) / _CELLS_ACROSS
        self.shape_hw = tuple(max(1, round(side / self.cell_px)) for side in frame_hw)
        self._past: deque[_Past] = deque()
        self._frame_number = 0

    def advance(self, ground_motion: GroundMotion, kept_frames: int) -> None:
        """On to the next frame."""
        self._frame_number += 1
        while len(self._past) > kept_frames:
            self._past.popleft()
        if self._past:
            moved = ground_motion(np.concatenate([past.corners for past in self._past]).ravel()).reshape(-1, 4)
            start = 0
            for past in self._past:
                past.corners[:] = moved[start : start + len(past.corners)]
                start += len(past.corners)

    def record(self, looks_xyxy: np.ndarray) -> None:
        # A look at the frame's edge is drawn a cell past it. Otherwise, once the picture has turned, rounding would
        # leave cells that are in view and that no look ever covers.
        margins = (looks_xyxy == self._outline) * self.cell_px * np.array([-1, -1, 1, 1])
        x1, y1, x2, y2 = np.vstack([self._outline, looks_xyxy + margins]).T
        corners = np.column_stack([x1 + 1j * y1, x2 + 1j * y1, x2 + 1j * y2, x1 + 1j * y2])
        self._past.append(_Past(self._frame_number, corners))

    def ages(self) -> Ages:
        fill = require("cv2", "opencv").fillConvexPoly
        in_view, unseen = np.zeros(self.shape_hw, np.int32), np.full(self.shape_hw, -1, np.int32)
        has_stayed = np.ones(self.shape_hw, np.uint8)
        drawn = [(self._frame_number - past.frame_number, self._in_cells(past.corners)) for past in self._past]
        for _, outlines in reversed(drawn):
            has_stayed &= fill(np.zeros_like(has_stayed), outlines[0], 1)
            in_view += has_stayed
        for age, outlines in drawn:  # the latest look is painted last
            for outline in outlines[1:]:
                fill(unseen, outline, age)
        is_new = unseen < 0
        return Ages(np.where(is_new, in_view, np.minimum(unseen, in_view)), is_new)

    def _in_cells(self, corners: np.ndarray) -> np.ndarray:
        xy = corners.view(np.float64).reshape(-1, 4, 2) / self.cell_px
        return np.floor(xy.clip(-10_000, 10_000)).astype(np.int32)
