"""Which tiles to search in this frame."""

from math import ceil

import numpy as np

from aeroedge.runtime.tiles import Tiling
from aeroedge.tracking.focus.coverage import Coverage

_ROUNDS_TO_A_SWEEP = 1.8  # so nearly half of the passes are free to go where they are worth the most
_DUE_AFTER = 0.75  # of a sweep. The rest is spare, for stale ground that slides from one tile into two.
_LEAST_OBJECTS = 4  # a tile is expected to hold this many more than have been seen, so that empty ground has a worth
_AS_GOOD_AS_NEW_FRAMES = 20  # ground that has waited this long is worth as much as new ground that has


class Planner:
    """The candidates are the tiles of a search of every tile, and the whole frame, which is the last of `regions`.

    Tiles that could go anywhere would leave slivers of unseen ground between them, each costing a pass.
    A look's worth is in frames of error that it ends: so many objects, each missed or misplaced for so long.
    """

    def __init__(self, frame_hw: tuple[int, int], tiling: Tiling) -> None:
        self.coverage = Coverage(frame_hw)
        self.tiles = self.regions = tiling.tiles(frame_hw)
        if len(self.tiles) > 1:
            self.regions = np.vstack([self.tiles, (0, 0, *frame_hw[::-1])])
        middles = (self.tiles[:, :2] + self.tiles[:, 2:]) / 2
        self._borders_x, self._borders_y = (_halfway_between(np.unique(along)) for along in middles.T)
        y, x = (np.indices(self.coverage.shape_hw) + 0.5) * self.coverage.cell_px
        self._tile_of_cell = self.tile_of((x + 1j * y).ravel())
        self._cells_by_tile = np.bincount(self._tile_of_cell, minlength=len(self.tiles)).clip(min=1)
        self._whole_frame_age = 0
        self.oldest_frames = 0  # how long the stalest spot had waited, at the last choice

    def tile_of(self, points: np.ndarray) -> np.ndarray:
        """The tile whose middle is the nearest to each complex point."""
        column, row = self._borders_x.searchsorted(points.real), self._borders_y.searchsorted(points.imag)
        return row * (len(self._borders_x) + 1) + column

    def sweep_frames(self, passes: int) -> int:
        """No spot in view waits for longer than this."""
        return ceil(_ROUNDS_TO_A_SWEEP * len(self.regions) / passes)

    def choose(self, passes: int, worth_for_tracks: np.ndarray, objects: int) -> np.ndarray:
        """Positions in `regions`, in order. `worth_for_tracks` is by region, and `objects` how many are in view."""
        ages, count = self.coverage.ages(), len(self.tiles)
        waited = ages.frames.ravel()
        worth_by_cell = np.where(ages.is_new.ravel(), waited + 1, waited**2 / _AS_GOOD_AS_NEW_FRAMES)
        worth_by_tile = np.bincount(self._tile_of_cell, worth_by_cell, count) / self._cells_by_tile
        worth = worth_for_tracks.astype(float)
        worth[:count] += worth_by_tile * (objects / count + _LEAST_OBJECTS)

        oldest = np.zeros(len(self.regions), waited.dtype)
        oldest[count:] = self._whole_frame_age
        np.maximum.at(oldest, self._tile_of_cell, waited)
        self.oldest_frames = int(oldest[:count].max())
        worth[self._due_now(oldest, passes)] = np.inf

        chosen = np.sort(np.argsort(-worth, kind="stable")[:passes])
        self.coverage.record(self.regions[chosen[chosen < count]])
        self._whole_frame_age = 1 if chosen[-1] == count else self._whole_frame_age + 1
        return chosen

    def _due_now(self, oldest: np.ndarray, passes: int) -> np.ndarray:
        """The stalest regions: as many as later frames would have no room for, before their time is up."""
        stalest_first = np.argsort(-oldest, kind="stable")
        frames_left = np.maximum(int(_DUE_AFTER * self.sweep_frames(passes)) - oldest[stalest_first], 0)
        without_room = np.arange(1, len(oldest) + 1) - passes * frames_left
        return stalest_first[: np.clip(without_room.max(), 0, passes)]


def _halfway_between(values: np.ndarray) -> np.ndarray:
    return (values[1:] + values[:-1]) / 2
