"""When each spot of the ground in view was last searched."""

from collections import deque
from typing import NamedTuple

import numpy as np

from aeroedge.core.errors import require
from aeroedge.tracking.picture_motion import GroundMotion

_CELLS_ACROSS = 96  # the grid's cells along the frame's long side: several to a tile, and still quick to draw
_MAX_COORDINATE_CELLS = 10_000  # a corner that has been warped towards the horizon could overflow OpenCV's integers
_OUTWARDS = np.array([-1, -1, 1, 1])  # the direction in which each of x1, y1, x2 and y2 makes a box larger
_NEVER = -1


class Ages(NamedTuple):
    """Two maps of the frame, with a value for each cell."""

    frames: np.ndarray  # since it was last searched; for new ground, since it came into view
    is_new: np.ndarray  # it has never been searched


class _PastFrame(NamedTuple):
    number: int
    corners: np.ndarray  # (1 + tiles, 4) complex: the frame's outline, then each searched tile's, warped to the present


class Coverage:
    """It keeps the outlines of past searches and not a map, since a map that is warped again and again blurs."""

    def __init__(self, frame_hw: tuple[int, int]) -> None:
        height, width = frame_hw
        self.cell_px = max(height, width) / _CELLS_ACROSS
        self.shape_hw = (max(1, round(height / self.cell_px)), max(1, round(width / self.cell_px)))
        self._frame_xyxy = np.array([[0, 0, width, height]])
        self._history: deque[_PastFrame] = deque()
        self._frame_number = 0

    def advance(self, ground_motion: GroundMotion, kept_frames: int) -> None:
        """Go on to the next frame, and move the outlines with the ground."""
        self._frame_number += 1
        while len(self._history) > kept_frames:
            self._history.popleft()
        if not self._history:
            return
        all_corners = np.concatenate([past.corners for past in self._history])  # so that one call warps them all
        moved = ground_motion(all_corners.ravel()).reshape(-1, 4)
        start = 0
        for past in self._history:
            stop = start + len(past.corners)
            past.corners[:] = moved[start:stop]
            start = stop

    def record(self, tiles_xyxy: np.ndarray) -> None:
        """These tiles were searched in the present frame."""
        # A tile at the frame's edge is drawn a cell past it. Otherwise, once the image has rotated, rounding would
        # leave cells that are in view and that no tile ever covers.
        is_at_edge = tiles_xyxy == self._frame_xyxy
        margins_px = np.where(is_at_edge, self.cell_px * _OUTWARDS, 0)
        x1, y1, x2, y2 = np.vstack([self._frame_xyxy, tiles_xyxy + margins_px]).T
        corners = np.column_stack([x1 + 1j * y1, x2 + 1j * y1, x2 + 1j * y2, x1 + 1j * y2])
        self._history.append(_PastFrame(self._frame_number, corners))

    def ages(self) -> Ages:
        fill_polygon = require("cv2", "opencv").fillConvexPoly
        polygons_by_frame = [self._in_cells(past.corners) for past in self._history]

        frames_in_view = np.zeros(self.shape_hw, np.int32)
        has_stayed_in_view = np.ones(self.shape_hw, np.uint8)
        for polygons in reversed(polygons_by_frame):
            was_in_view = fill_polygon(np.zeros_like(has_stayed_in_view), polygons[0], 1)
            has_stayed_in_view &= was_in_view
            frames_in_view += has_stayed_in_view

        frames_since_search = np.full(self.shape_hw, _NEVER, np.int32)
        for past, polygons in zip(self._history, polygons_by_frame, strict=True):  # the latest is drawn on top
            for tile in polygons[1:]:
                fill_polygon(frames_since_search, tile, self._frame_number - past.number)

        is_new = frames_since_search == _NEVER
        frames = np.where(is_new, frames_in_view, np.minimum(frames_since_search, frames_in_view))
        return Ages(frames, is_new)

    def _in_cells(self, corners: np.ndarray) -> np.ndarray:
        """From (n, 4) complex pixels to (n, 4, 2) whole cells."""
        xy = corners.view(np.float64).reshape(-1, 4, 2) / self.cell_px
        return np.floor(xy.clip(-_MAX_COORDINATE_CELLS, _MAX_COORDINATE_CELLS)).astype(np.int32)
