"""Stable ids for objects seen from a moving camera."""

from dataclasses import dataclass, replace

import numpy as np

from aeroedge.core.boxes import expand_ranges
from aeroedge.core.detections import Detections
from aeroedge.flight.camera_motion import Motion, find_jolt, fit_motion
from aeroedge.runtime.decode import nms

FORGET_AFTER_S = 2.0
_FORGET_GLIMPSE_AFTER_S = 0.2  # for an object that was seen only once
_UNTIMED_STEP_S = 1 / 30
_TWIN_IOU = 0.7
_MIN_SIZE_PX = 10.0  # below this, a detector's jitter no longer shrinks with the object
_IN_PLACE = 0.4  # of an object's size


@dataclass
class _Tracks:
    """Parallel arrays. Points are complex, as in camera_motion.py."""

    centre: np.ndarray
    size_px: np.ndarray  # the root of the box's area
    stretch: np.ndarray  # the log of its width over its height
    class_id: np.ndarray
    velocity: np.ndarray  # its own, apart from the camera's, in pixels a second
    seen_s: np.ndarray
    sightings: np.ndarray
    tracker_id: np.ndarray

    @classmethod
    def of(cls, found: Detections, time_s: float) -> "_Tracks":
        x1, y1, x2, y2 = found.xyxy.T.astype(np.float64)
        width, height, count = np.maximum(x2 - x1, 1), np.maximum(y2 - y1, 1), len(found)
        size_px = np.maximum(np.sqrt(width * height), _MIN_SIZE_PX)
        unknown = np.zeros(count, complex), np.full(count, time_s), np.ones(count), np.zeros(count, np.int64)
        return cls((x1 + x2 + 1j * (y1 + y2)) / 2, size_px, np.log(width / height), found.class_id, *unknown)

    def __getitem__(self, rows: np.ndarray) -> "_Tracks":
        return _Tracks(*(column[rows] for column in vars(self).values()))

    def __add__(self, more: "_Tracks") -> "_Tracks":
        return _Tracks(*map(np.concatenate, zip(vars(self).values(), vars(more).values(), strict=True)))


class Tracker:
    """Call it with each frame's detections, in order. Use one tracker for one camera, from one thread."""

    def __init__(self) -> None:
        self._tracks: _Tracks | None = None
        self._time_s, self._step_s = 0.0, _UNTIMED_STEP_S
        self._motion = Motion()  # of the picture, over the last step
        self._last_id = 0

    def __call__(self, found: Detections, time_s: float | None = None) -> Detections:
        """The detections with `tracker_id` set. Where one object was found as two classes, the less sure is left out.

        Give `time_s` whenever frames come unevenly, as from a live source. Ids count from 1 and are never reused.
        """
        before_s, self._time_s = self._time_s, self._time_s + _UNTIMED_STEP_S if time_s is None else time_s
        step_s = self._time_s - before_s
        found = found[nms(found.xyxy.T, np.zeros(len(found), np.int32), _TWIN_IOU, len(found))]
        seen, is_new = _Tracks.of(found, self._time_s), np.ones(len(found), bool)
        tracks = self._tracks if self._tracks is not None and step_s >= 0 else seen[~is_new]
        patience_s = np.where(tracks.sightings > 1, FORGET_AFTER_S, _FORGET_GLIMPSE_AFTER_S)
        tracks = tracks[(before_s - tracks.seen_s < patience_s) & (self._time_s - tracks.seen_s < FORGET_AFTER_S)]
        if len(tracks.centre):
            track, sighting = self._follow(tracks, seen, step_s, _anchors(tracks, before_s))
            _correct(tracks, track, seen[sighting])
            seen.tracker_id[sighting], is_new[sighting] = tracks.tracker_id[track], False
        else:
            self._motion = Motion()
        new_count = int(is_new.sum())
        seen.tracker_id[is_new] = np.arange(new_count) + self._last_id + 1
        self._last_id += new_count
        self._tracks = tracks + seen[is_new]
        return replace(found, tracker_id=seen.tracker_id)

    def _follow(self, tracks: _Tracks, seen: _Tracks, step_s: float, anchors: np.ndarray) -> tuple[np.ndarray, ...]:
        """Move the tracks to where they should be now, and pair them with sightings."""
        share = step_s / max(self._step_s, step_s / 4, 1e-3)  # a short step says little about a far longer one
        drifted, motion = tracks.centre + tracks.velocity * step_s, self._motion.scaled(share)
        size_px = float(np.sort(tracks.size_px)[len(tracks.size_px) // 2])
        tracks.centre = motion(drifted)
        track, sighting, error = _pair(tracks, seen, self._time_s)
        comparable = min(int(anchors.sum()), len(seen.centre))
        in_place = np.count_nonzero((error < _IN_PLACE) & anchors[track]) / max(comparable, 1)
        if (
            comparable
            and in_place < 0.7
            and (jolt := find_jolt(tracks.centre[anchors], seen.centre, size_px, in_place))
        ):
            motion = motion.then(jolt)
            tracks.centre = motion(drifted)
            track, sighting, error = _pair(tracks, seen, self._time_s)
        steady = anchors[track]
        before, rest = tracks.centre, fit_motion(tracks.centre[track[steady]], seen.centre[sighting[steady]], size_px)
        tracks.centre = rest(before)
        if np.abs(tracks.centre - before).max() > _IN_PLACE / 2 * size_px:
            track, sighting, _ = _pair(tracks, seen, self._time_s)
        self._motion, self._step_s = motion.then(rest), step_s
        tracks.velocity *= self._motion.factor
        return track, sighting


def _anchors(tracks: _Tracks, before_s: float) -> np.ndarray:
    """Those to judge the camera by: seen in the last frame and, if there are enough such, of known speed."""
    recent = tracks.seen_s == before_s
    settled = recent & (tracks.sightings > 1)
    return settled if np.count_nonzero(settled) >= 4 else recent


def _pair(tracks: _Tracks, seen: _Tracks, time_s: float) -> tuple[np.ndarray, ...]:
    """The likeliest pairs first, each track and sighting once; and how far apart they are, in object sizes."""
    unseen_s = time_s - tracks.seen_s
    reach_px = tracks.size_px * (0.8 + np.minimum(unseen_s * (1.5 + 8 / tracks.sightings), 3))
    by_x = seen.centre.real.argsort()
    sorted_x = seen.centre.real[by_x]
    track, sighting = expand_ranges(*(sorted_x.searchsorted(tracks.centre.real + side * reach_px) for side in (-1, 1)))
    sighting = by_x[sighting]
    distance_px = np.abs(seen.centre[sighting] - tracks.centre[track])
    near = (distance_px < reach_px[track]).nonzero()[0]
    track, sighting = track[near], sighting[near]
    error = distance_px[near] / tracks.size_px[track]
    mismatch = np.abs(np.log(seen.size_px[sighting] / tracks.size_px[track]))
    reshaping = np.abs(seen.stretch[sighting] - tracks.stretch[track])
    doubt = np.minimum(unseen_s, 0.5) + 0.3 / tracks.sightings
    cost = error + mismatch + 0.5 * reshaping + doubt[track] + 0.2 * (seen.class_id[sighting] != tracks.class_id[track])
    left, chosen = cost.argsort(), [near[:0]]
    left = left[mismatch[left] < 0.7]
    track_free, sighting_free = np.ones(len(tracks.centre), bool), np.ones(len(seen.centre), bool)
    while len(left):  # each round takes the pairs that are the best for both of their ends
        mutual = left[_is_first(track[left], len(track_free)) & _is_first(sighting[left], len(sighting_free))]
        chosen.append(mutual)
        track_free[track[mutual]] = sighting_free[sighting[mutual]] = False
        left = left[track_free[track[left]] & sighting_free[sighting[left]]]
    pairs = np.concatenate(chosen)
    return track[pairs], sighting[pairs], error[pairs]


def _is_first(values: np.ndarray, limit: int) -> np.ndarray:
    positions, first = np.arange(len(values)), np.empty(limit, np.intp)
    first[values[::-1]] = positions[::-1]  # of repeated indices, the last is what NumPy leaves
    return first[values] == positions


def _correct(tracks: _Tracks, track: np.ndarray, seen: _Tracks) -> None:
    """An alpha-beta filter. Its gains start at those of a straight-line fit, and fall to a floor."""
    count, miss = tracks.sightings[track] + 1, seen.centre - tracks.centre[track]
    elapsed_s, pairs = seen.seen_s - tracks.seen_s[track], count * (count + 1)
    trust = np.maximum((4 * count - 2) / pairs, np.minimum(0.5 + 3 * elapsed_s, 1))  # more, after a long absence
    tracks.centre[track] += trust * miss
    tracks.velocity[track] += np.maximum(6 / (pairs + 6), 0.1) * miss / np.maximum(elapsed_s, 0.01)
    tracks.size_px[track] += trust**2 * (seen.size_px - tracks.size_px[track])
    tracks.stretch[track] += trust**2 * (seen.stretch - tracks.stretch[track])
    tracks.class_id[track], tracks.seen_s[track], tracks.sightings[track] = seen.class_id, seen.seen_s, count
