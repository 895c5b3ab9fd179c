"""Which tiles to search in each frame."""

from math import ceil

import numpy as np

from aeroedge.runtime.tiles import Tiling
from aeroedge.tracking.focus.coverage import Coverage

# A sweep is the time within which all ground in view is searched.
_PASSES_PER_REGION_IN_A_SWEEP = 1.8  # one is needed, so nearly half of the passes are free to go by priority
_DEADLINE_SHARE = 0.75  # of a sweep. The rest is slack, for stale ground that slides from one tile into two.
_PRIOR_OBJECTS_PER_TILE = 4  # expected beyond those that have been seen, so that empty ground has some priority
_AS_GOOD_AS_NEW_FRAMES = 20  # after this wait, ground that was searched before is as urgent as new ground


class Planner:
    """It chooses among `regions`: the fixed `tiles` and then, if those are several, the whole frame.

    Tiles that could go anywhere would leave slivers of unsearched ground between them, each costing a pass.
    A region's priority is in object-frames: the objects that it may have missed or misplaced, times for how long.
    """

    def __init__(self, frame_hw: tuple[int, int], tiling: Tiling) -> None:
        height, width = frame_hw
        self.coverage = Coverage(frame_hw)
        self.tiles = tiling.tiles(frame_hw)
        self.regions = self.tiles
        if len(self.tiles) > 1:
            self.regions = np.vstack([self.tiles, (0, 0, width, height)])
        self.longest_wait_frames = 0  # of any spot in view, at the last choice

        tile_centres_xy = (self.tiles[:, :2] + self.tiles[:, 2:]) / 2
        self._borders_x = _midpoints(np.unique(tile_centres_xy[:, 0]))
        self._borders_y = _midpoints(np.unique(tile_centres_xy[:, 1]))
        cell_y, cell_x = (np.indices(self.coverage.shape_hw) + 0.5) * self.coverage.cell_px
        self._tile_of_cell = self.tile_of((cell_x + 1j * cell_y).ravel())
        self._cells_per_tile = np.bincount(self._tile_of_cell, minlength=len(self.tiles)).clip(min=1)
        self._whole_frame_wait_frames = 0

    def tile_of(self, points: np.ndarray) -> np.ndarray:
        """For each complex point, the index of the tile whose centre is nearest."""
        column = self._borders_x.searchsorted(points.real)
        row = self._borders_y.searchsorted(points.imag)
        column_count = len(self._borders_x) + 1
        return row * column_count + column

    def sweep_frames(self, passes: int) -> int:
        """With so many passes a frame, no spot in view waits for longer than this."""
        return ceil(_PASSES_PER_REGION_IN_A_SWEEP * len(self.regions) / passes)

    def choose(self, passes: int, track_priority: np.ndarray, object_count: int) -> np.ndarray:
        """Sorted indices into `regions`, which are recorded as searched. `track_priority` is by region."""
        tile_count = len(self.tiles)
        ages = self.coverage.ages()
        wait_by_cell = ages.frames.ravel()

        priority = track_priority.astype(float)
        objects_per_tile = object_count / tile_count + _PRIOR_OBJECTS_PER_TILE
        priority[:tile_count] += self._staleness_frames(wait_by_cell, ages.is_new.ravel()) * objects_per_tile

        wait_by_region = np.zeros(len(self.regions), wait_by_cell.dtype)
        wait_by_region[tile_count:] = self._whole_frame_wait_frames
        np.maximum.at(wait_by_region, self._tile_of_cell, wait_by_cell)
        self.longest_wait_frames = int(wait_by_region[:tile_count].max())
        priority[self._due_now(wait_by_region, passes)] = np.inf

        chosen = np.sort(np.argsort(-priority, kind="stable")[:passes])
        self.coverage.record(self.tiles[chosen[chosen < tile_count]])
        if chosen[-1] == tile_count:
            self._whole_frame_wait_frames = 0
        self._whole_frame_wait_frames += 1
        return chosen

    def _staleness_frames(self, wait_by_cell: np.ndarray, is_new: np.ndarray) -> np.ndarray:
        """For each tile, the mean time for which an object in it may have been missed.

        On new ground that is the whole wait. Ground that was searched before gains unknown objects only gradually.
        """
        by_cell = np.where(is_new, wait_by_cell + 1, wait_by_cell**2 / _AS_GOOD_AS_NEW_FRAMES)
        sum_by_tile = np.bincount(self._tile_of_cell, weights=by_cell, minlength=len(self.tiles))
        return sum_by_tile / self._cells_per_tile

    def _due_now(self, wait_by_region: np.ndarray, passes: int) -> np.ndarray:
        """The regions that have waited longest: as many as later frames could not fit in before their deadlines."""
        longest_wait_first = np.argsort(-wait_by_region, kind="stable")
        deadline_frames = int(_DEADLINE_SHARE * self.sweep_frames(passes))
        frames_left = np.maximum(deadline_frames - wait_by_region[longest_wait_first], 0)
        passes_needed = np.arange(1, len(wait_by_region) + 1)  # for each region and all before it
        shortfall = passes_needed - passes * frames_left
        return longest_wait_first[: np.clip(shortfall.max(), 0, passes)]


def _midpoints(values: np.ndarray) -> np.ndarray:
    return (values[1:] + values[:-1]) / 2
