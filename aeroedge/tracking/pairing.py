"""Which sighting belongs to which track."""

from typing import NamedTuple

import numpy as np

from aeroedge.core.boxes import expand_ranges
from aeroedge.tracking.tracks import Tracks, size_px

# How far from its expected place an object may be found, in its own sizes.
_REACH, _MOST_ADDED_REACH, _REACH_OUT_OF_VIEW, _REACH_OF_WEAK = 0.5, 1.5, 0.8, 0.5
_MOST_MISMATCH, _MOST_MISMATCH_ONCE_LOST = 0.7, 0.4  # the log of the ratio of the sizes


class Pairs(NamedTuple):
    track: np.ndarray
    sighting: np.ndarray
    error: np.ndarray  # how far apart they are, in object sizes


def pair(
    tracks: Tracks, seen: Tracks, is_person: np.ndarray, time_s: float, size_wh: np.ndarray, has_been_lost: np.ndarray
) -> Pairs:
    """The likeliest pairs first, each track and sighting once. `is_person` is by class, and `has_been_lost` by track.

    A track that has left the picture goes on along its way, and is found again only just where it should be. So an
    object that the camera swings back to keeps its id, and whatever else comes in at that edge gets a new one.
    """
    unseen_s, size = time_s - tracks.seen_s, size_px(tracks.sides)
    reach = _REACH + np.minimum(unseen_s * (1.5 + 8 / tracks.sightings), _MOST_ADDED_REACH)
    reach = np.where(tracks.are_in_view(size_wh) | ~has_been_lost, reach, _REACH_OUT_OF_VIEW)
    track, sighting = _nearby(tracks, seen, reach * size)

    before = tracks.sides[track]
    centre, now = seen.completed(sighting, before)
    error = np.abs(centre - tracks.centre[track]) / size[track]
    mismatch = np.abs(np.log(size_px(now) / size[track]))
    reshaping = np.abs(np.log(now.real * before.imag / (now.imag * before.real)))
    track_class, seen_class = tracks.class_id[track], seen.class_id[sighting]
    is_weak, is_lost = seen.strength[sighting] < 1, has_been_lost[track]
    doubt = np.minimum(unseen_s, 0.5) + 0.3 / tracks.sightings + 0.3 * (tracks.tracker_id == 0)
    cost = error + mismatch + 0.5 * reshaping + doubt[track] + 0.2 * (track_class != seen_class) + 0.7 * is_weak

    is_plausible = (error < reach[track]) & (is_person[track_class] == is_person[seen_class])
    is_plausible &= mismatch < np.where(is_lost, _MOST_MISMATCH_ONCE_LOST, _MOST_MISMATCH)
    is_plausible &= ~is_weak | ((error < _REACH_OF_WEAK) & ~is_lost)  # a weak box is often a false one
    order = cost.argsort()
    chosen = _greedily(order[is_plausible[order]], track, sighting, len(tracks), len(seen))
    return Pairs(track[chosen], sighting[chosen], error[chosen])


def _nearby(tracks: Tracks, seen: Tracks, reach_px: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs that may be within reach, even if the sighting is only the end of its object."""
    by_x = seen.centre.real.argsort()
    sorted_x, x, within_x = seen.centre.real[by_x], tracks.centre.real, reach_px + tracks.sides.real / 2
    track, position = expand_ranges(sorted_x.searchsorted(x - within_x), sorted_x.searchsorted(x + within_x))
    sighting = by_x[position]
    near = np.abs(seen.centre.imag[sighting] - tracks.centre.imag[track]) < (reach_px + tracks.sides.imag / 2)[track]
    return track[near], sighting[near]


def _greedily(left: np.ndarray, track: np.ndarray, sighting: np.ndarray, tracks: int, sightings: int) -> np.ndarray:
    """Of the pairs in `left`, best first. Each round takes those that are the best for both of their ends."""
    chosen = [left[:0]]
    track_free, sighting_free = np.ones(tracks, bool), np.ones(sightings, bool)
    while len(left):
        mutual = left[_is_first(track[left], tracks) & _is_first(sighting[left], sightings)]
        chosen.append(mutual)
        track_free[track[mutual]] = sighting_free[sighting[mutual]] = False
        left = left[track_free[track[left]] & sighting_free[sighting[left]]]
    return np.concatenate(chosen)


def _is_first(values: np.ndarray, limit: int) -> np.ndarray:
    positions, first = np.arange(len(values)), np.empty(limit, np.intp)
    first[values[::-1]] = positions[::-1]  # of repeated indices, the last is what NumPy leaves
    return first[values] == positions
