"""Stable ids for objects seen from a moving camera."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.frame import as_frame
from aeroedge.runtime.detector import DEFAULT_CONFIDENCE
from aeroedge.tracking.camera_motion import Motion, find_jolt, fit_motion
from aeroedge.tracking.doubles import people_among
from aeroedge.tracking.pairing import Pairs, pair
from aeroedge.tracking.picture_motion import GroundMotion, Thumbnail, motion_between, thumbnail_of
from aeroedge.tracking.sightings import Sightings, checked_thresholds
from aeroedge.tracking.tracks import Tracks, size_px

FORGET_AFTER_S = 2.0
_FORGET_UNCONFIRMED_AFTER_S, _LOST_AFTER_S = 0.2, 0.3
UNTIMED_STEP_S = 1 / 30
_IN_PLACE = 0.4  # of an object's size
_STRENGTH_TO_SHOW, _STRENGTH_TO_CARRY = 0.5, 1.0


class Tracker:
    """Call it with each frame's detections, in order. Use one tracker for one camera, from one thread.

    A box above `confidence`, which may be one for each class, starts a track. Boxes down to 0.4 of that keep one going,
    so give the detector that lower threshold. With `class_names`, a person is never merged with what they ride.
    Trackers that are given one iterator of `ids` never use the same id.
    """

    def __init__(
        self,
        confidence: float | Sequence[float] = DEFAULT_CONFIDENCE,
        class_names: Sequence[str] = (),
        *,
        ids: Iterator[int] | None = None,
    ) -> None:
        self._thresholds = checked_thresholds(confidence)
        self._is_person, self._ids = people_among(class_names), ids or itertools.count(1)
        self._tracks: Tracks | None = None
        self.time_s, self._step_s = 0.0, UNTIMED_STEP_S
        self._motion = Motion()  # of the picture, over the last step
        self._thumbnail: Thumbnail | None = None
        self._size_wh = np.full(2, np.inf)

    def __call__(self, found: Detections, time_s: float | None = None, image: Any = None) -> Detections:
        """The confirmed objects, one steadied box each, with `tracker_id` set and the class that each has had most.

        Give `time_s` whenever frames come unevenly, as from a live source. Give the `image` too: it shows how the
        camera moved, and where the picture ends. Ids count from 1 and are never reused.
        """
        before_s, self.time_s = self.time_s, self.time_s + UNTIMED_STEP_S if time_s is None else time_s
        ground_motion = self._look_at(image)
        self._make_room_for(found)
        sightings = Sightings(found, self._thresholds, self._is_person, self.time_s, self._size_wh)
        seen, followed = sightings.seen, np.empty(0, np.intp)

        tracks = self._still_open(before_s) or seen[followed]
        if len(tracks):
            track, followed, _ = self._follow(tracks, seen, before_s, ground_motion)
            tracks.correct(track, seen, followed, self.time_s)
            tracks.weigh(track, seen.strength[followed], self.time_s, self.time_s - before_s)
        else:
            self._motion = Motion()
        is_new = sightings.unclaimed(followed) & (seen.strength >= 1)
        self._tracks = tracks = tracks + seen[is_new] if is_new.any() else tracks
        tracks.confirm(self._ids)
        return self._shown(tracks, found.truncated)

    @property
    def open_ids(self) -> set[int]:
        """Of the objects that may yet be shown."""
        return set(self._tracks.tracker_id.tolist()) if self._tracks else set()

    def _look_at(self, image: Any) -> GroundMotion | None:
        before, self._thumbnail = self._thumbnail, None
        if image is not None:
            frame = as_frame(image)
            self._thumbnail = thumbnail_of(frame)
            self._size_wh = np.array(getattr(frame.planes[0], "shape", self._size_wh[::-1])[1::-1], float)
        return motion_between(before, self._thumbnail) if before and self._thumbnail and self._tracks else None

    def _make_room_for(self, found: Detections) -> None:
        """Without their names, the number of classes shows only as they come."""
        if (more := int(found.class_id.max(initial=0)) + 1 - len(self._is_person)) > 0:
            self._is_person = np.pad(self._is_person, (0, more))
            if self._tracks is not None:
                self._tracks.votes = np.pad(self._tracks.votes, ((0, 0), (0, more)))

    def _still_open(self, before_s: float) -> Tracks | None:
        if (tracks := self._tracks) is None or self.time_s < before_s:  # then this is another video
            return None
        is_open = (tracks.tracker_id > 0) | (before_s - tracks.seen_s < _FORGET_UNCONFIRMED_AFTER_S)
        is_open &= self.time_s - tracks.seen_s < FORGET_AFTER_S
        return tracks if is_open.all() else tracks[is_open]

    def _follow(self, tracks: Tracks, seen: Tracks, before_s: float, ground_motion: GroundMotion | None) -> Pairs:
        """Move the tracks to where they should be now, and pair them with sightings."""
        step_s = self.time_s - before_s
        drifted = tracks.centre + tracks.velocity * step_s
        if ground_motion:
            tracks.centre, self._motion = ground_motion(drifted), ground_motion.at_the_middle
            pairs = self._pair(tracks, seen)
        else:
            share = step_s / max(self._step_s, step_s / 4, 1e-3)  # a short step says little about a far longer one
            pairs = self._follow_by_boxes(tracks, seen, drifted, self._motion.scaled(share), _anchors(tracks, before_s))
        self._step_s = step_s
        tracks.turn(self._motion.factor)
        return pairs

    def _follow_by_boxes(
        self, tracks: Tracks, seen: Tracks, drifted: np.ndarray, motion: Motion, anchors: np.ndarray
    ) -> Pairs:
        """The camera is expected to go on as it did, and the pairs then show how it really went."""
        usual_px = float(np.sort(size_px(tracks.sides))[len(tracks) // 2])
        tracks.centre = motion(drifted)
        pairs = self._pair(tracks, seen)
        comparable = min(int(anchors.sum()), len(seen))
        in_place = np.count_nonzero((pairs.error < _IN_PLACE) & anchors[pairs.track]) / max(comparable, 1)
        is_astray = comparable and in_place < 0.7
        if is_astray and (jolt := find_jolt(tracks.centre[anchors], seen.centre, usual_px, in_place)):
            motion = motion.then(jolt)
            tracks.centre = motion(drifted)
            pairs = self._pair(tracks, seen)
        steady, before = anchors[pairs.track] & ~seen.is_partial[pairs.sighting], tracks.centre
        rest = fit_motion(before[pairs.track[steady]], seen.centre[pairs.sighting[steady]], usual_px)
        tracks.centre, self._motion = rest(before), motion.then(rest)
        return self._pair(tracks, seen) if np.abs(tracks.centre - before).max() > _IN_PLACE / 2 * usual_px else pairs

    def _pair(self, tracks: Tracks, seen: Tracks) -> Pairs:
        is_lost = self.time_s - tracks.seen_s > _LOST_AFTER_S
        return pair(tracks, seen, self._is_person, self.time_s, self._size_wh, is_lost)

    def _shown(self, tracks: Tracks, truncated: bool) -> Detections:
        """A strong track is carried over a few frames in which it is missed, so that it does not blink."""
        is_seen = tracks.seen_s == self.time_s
        is_carried = ~is_seen & (tracks.strength > _STRENGTH_TO_CARRY) & (tracks.cut == 0)
        is_carried &= tracks.are_in_view(self._size_wh)
        rows = ((tracks.tracker_id > 0) & (is_carried | (is_seen & (tracks.strength > _STRENGTH_TO_SHOW)))).nonzero()[0]
        return tracks.as_detections(rows, self._size_wh, truncated, self.time_s)


def _anchors(tracks: Tracks, before_s: float) -> np.ndarray:
    """Those to judge the camera by: seen in the last frame and, if there are enough such, of known speed."""
    recent = tracks.seen_s == before_s
    settled = recent & (tracks.sightings > 1)
    return settled if np.count_nonzero(settled) >= 4 else recent
