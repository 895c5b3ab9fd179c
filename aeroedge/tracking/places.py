"""An object's map position, averaged over its observations; and matching new objects to earlier ones by position."""

import math
from typing import NamedTuple

import numpy as np

from aeroedge.core.boxes import expand_ranges
from aeroedge.core.earth import METRES_PER_DEGREE, metres_from

_MIN_ERROR_M = 0.01  # an error of zero would have infinite weight

# An error in the pose displaces all of a frame's objects alike. That common offset is found by consensus.
_OFFSET_INLIER_M = 1.5  # offsets this near each other agree. It is about half the spacing of parked cars.
_MIN_OFFSET_INLIERS = 3  # fewer may agree by chance
_MAX_OFFSETS_TRIED = 256  # bounds the time


class Place(NamedTuple):
    """A mean of positions, each weighted by its inverse variance. `error_m` is NaN if they came with no errors."""

    latitude: float
    longitude: float
    error_m: float
    weight: float

    @classmethod
    def of(cls, latitude: float, longitude: float, error_m: float) -> "Place":
        """A single observation."""
        weight = 1.0 if math.isnan(error_m) else max(error_m, _MIN_ERROR_M) ** -2
        return cls(latitude, longitude, error_m, weight)

    @property
    def has_error(self) -> bool:
        return not math.isnan(self.error_m)

    def distance_m(self, other: "Place") -> float:
        # This is `metres_from` in plain floats. It runs for each object in each frame, where NumPy is far slower.
        north_deg = other.latitude - self.latitude
        east_deg = self._longitude_to(other) * math.cos(math.radians(self.latitude))
        return math.hypot(north_deg, east_deg) * METRES_PER_DEGREE

    def is_within_error_of(self, other: "Place") -> bool:
        """Whether the two could be one spot. False if either has no error, since any comparison with NaN is."""
        return self.distance_m(other) <= self.error_m + other.error_m

    def averaged_with(self, other: "Place") -> "Place":
        """The errors are averaged too. More observations do not shrink them, as all share one GPS and one compass."""
        weight = self.weight + other.weight
        share = other.weight / weight
        return Place(
            latitude=self.latitude + share * (other.latitude - self.latitude),
            longitude=_wrapped_deg(self.longitude + share * self._longitude_to(other)),
            error_m=self.error_m + share * (other.error_m - self.error_m),
            weight=weight,
        )

    def _longitude_to(self, other: "Place") -> float:
        return _wrapped_deg(other.longitude - self.longitude)


def match_by_place(
    new: list[Place], new_class_ids: list[int], old: list[Place], old_class_ids: list[int]
) -> dict[int, int]:
    """From indices in `new` to those in `old` of the same objects. No two get the same. All must have errors."""
    origin = new[0].latitude, new[0].longitude
    new_m, new_error_m = _in_metres(new, origin)
    old_m, old_error_m = _in_metres(old, origin)

    # A sort from south to north avoids trying all pairs.
    by_north = old_m[:, 0].argsort()
    sorted_north_m = old_m[by_north, 0]
    widest_gate_m = np.hypot(new_error_m, old_error_m.max())
    starts = sorted_north_m.searchsorted(new_m[:, 0] - widest_gate_m)
    stops = sorted_north_m.searchsorted(new_m[:, 0] + widest_gate_m)
    new_rows, sorted_rows = expand_ranges(starts, stops)
    old_rows = by_north[sorted_rows]

    offsets_m = new_m[new_rows] - old_m[old_rows]
    is_in_gate = _lengths(offsets_m) < np.hypot(new_error_m[new_rows], old_error_m[old_rows])
    is_same_class = np.take(new_class_ids, new_rows) == np.take(old_class_ids, old_rows)
    is_candidate = is_in_gate & is_same_class
    new_rows = new_rows[is_candidate]
    old_rows = old_rows[is_candidate]
    offsets_m = offsets_m[is_candidate]

    nearest_first = _lengths(offsets_m - _common_offset_m(offsets_m)).argsort()
    matches: dict[int, int] = {}
    matched_old_rows = set()
    for new_row, old_row in zip(new_rows[nearest_first].tolist(), old_rows[nearest_first].tolist(), strict=True):
        if new_row not in matches and old_row not in matched_old_rows:
            matches[new_row] = old_row
            matched_old_rows.add(old_row)
    return matches


def _in_metres(places: list[Place], origin: tuple[float, float]) -> tuple[np.ndarray, np.ndarray]:
    """(n, 2) metres north and east of `origin`, and (n,) errors."""
    latitude, longitude, error_m, _ = np.array(places).T
    return metres_from(origin, latitude, longitude), error_m


def _common_offset_m(offsets_m: np.ndarray) -> np.ndarray:
    """The offset that most pairs agree on, or zero.

    A tie goes to the smallest, since along a row of parked cars a shift by any whole number of cars fits as well.
    """
    if len(offsets_m) < _MIN_OFFSET_INLIERS:
        return np.zeros(2)
    tried_m = offsets_m[:: math.ceil(len(offsets_m) / _MAX_OFFSETS_TRIED)]
    smallest_first_m = tried_m[_lengths(tried_m).argsort()]
    inlier_masks = (_lengths(offsets_m - offset_m) < _OFFSET_INLIER_M for offset_m in smallest_first_m)
    is_inlier = max(inlier_masks, key=np.count_nonzero)
    if is_inlier.sum() < _MIN_OFFSET_INLIERS:
        return np.zeros(2)
    return offsets_m[is_inlier].mean(axis=0)


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.hypot(vectors[:, 0], vectors[:, 1])


def _wrapped_deg(longitude: float) -> float:
    return (longitude + 180) % 360 - 180
