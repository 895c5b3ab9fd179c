"""Where an object is, from all its sightings; and whether a new one is an old one that still stands there."""

import math
from typing import NamedTuple

import numpy as np

from aeroedge.core.boxes import expand_ranges
from aeroedge.core.earth import METRES_PER_DEGREE, metres_from

_LEAST_ERROR_M = 0.01
_AGREEING_M, _FEWEST_AGREEING = 1.5, 3  # objects that are all displaced alike show what the pose is off by
_MOST_OFFSETS_TRIED = 256


class Place(NamedTuple):
    """A mean of positions, each weighted by its inverse variance. `error_m` is NaN if they came with none."""

    latitude: float
    longitude: float
    error_m: float
    weight: float

    @classmethod
    def of(cls, latitude: float, longitude: float, error_m: float) -> "Place":
        return cls(latitude, longitude, error_m, 1.0 if math.isnan(error_m) else max(error_m, _LEAST_ERROR_M) ** -2)

    def distance_m(self, other: "Place") -> float:
        east_deg = self._east_deg(other) * math.cos(math.radians(self.latitude))
        return math.hypot(other.latitude - self.latitude, east_deg) * METRES_PER_DEGREE

    def could_be(self, other: "Place") -> bool:
        """Whether the two could be one spot. With no errors, nothing shows that they are."""
        return self.distance_m(other) <= self.error_m + other.error_m

    def plus(self, other: "Place") -> "Place":
        """The errors are averaged too. More sightings do not shrink them: they share the GPS's and the compass's."""
        share = other.weight / (self.weight + other.weight)
        return Place(
            self.latitude + share * (other.latitude - self.latitude),
            (self.longitude + share * self._east_deg(other) + 180) % 360 - 180,
            self.error_m + share * (other.error_m - self.error_m),
            self.weight + other.weight,
        )

    def _east_deg(self, other: "Place") -> float:
        return (other.longitude - self.longitude + 180) % 360 - 180


def same_objects(new: list[Place], new_class: list[int], old: list[Place], old_class: list[int]) -> dict[int, int]:
    """For each new object that is one of the old: its position in `old`. No two get the same."""
    new_table, old_table, origin = np.array(new), np.array(old), new[0][:2]
    new_m, old_m = (metres_from(origin, table[:, 0], table[:, 1]) for table in (new_table, old_table))
    by_north = old_m[:, 0].argsort()
    reach_m = np.hypot(new_table[:, 2], old_table[:, 2].max())
    one, other = expand_ranges(*old_m[by_north, 0].searchsorted([new_m[:, 0] - reach_m, new_m[:, 0] + reach_m]))
    other = by_north[other]

    offsets_m, gates_m = new_m[one] - old_m[other], np.hypot(new_table[one, 2], old_table[other, 2])
    is_near = (np.hypot(*offsets_m.T) < gates_m) & (np.take(new_class, one) == np.take(old_class, other))
    one, other, offsets_m = one[is_near], other[is_near], offsets_m[is_near]

    misses_m = np.hypot(*(offsets_m - _common_offset_m(offsets_m)).T)
    pairs: dict[int, int] = {}
    taken = set()
    for index in misses_m.argsort():
        if one[index] not in pairs and other[index] not in taken:
            pairs[int(one[index])] = int(other[index])
            taken.add(other[index])
    return pairs


def _common_offset_m(offsets_m: np.ndarray) -> np.ndarray:
    """The one that the most pairs share. Of several, the smallest: in a row of parked cars, any whole car would do."""
    if len(offsets_m) < _FEWEST_AGREEING:
        return np.zeros(2)
    tried = offsets_m[:: math.ceil(len(offsets_m) / _MOST_OFFSETS_TRIED)]
    tried = tried[np.hypot(*tried.T).argsort()]
    agreeing = max((np.hypot(*(offsets_m - offset).T) < _AGREEING_M for offset in tried), key=np.count_nonzero)
    return offsets_m[agreeing].mean(axis=0) if agreeing.sum() >= _FEWEST_AGREEING else np.zeros(2)
