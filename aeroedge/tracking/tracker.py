"""The public Tracker: stable ids for objects that are seen from a moving camera.

For each frame it predicts the tracks, with the camera's motion; associates them with the detections; updates the
matched ones; and starts tentative tracks from the rest. A track gets its id when it is confirmed.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.frame import as_frame
from aeroedge.runtime.detector import DEFAULT_CONFIDENCE
from aeroedge.tracking.association import Matches, associate
from aeroedge.tracking.camera_motion import Motion, find_sudden_motion, fit_motion
from aeroedge.tracking.duplicates import people_among
from aeroedge.tracking.observations import Observations, checked_thresholds
from aeroedge.tracking.picture_motion import GroundMotion, Thumbnail, motion_between, thumbnail_of
from aeroedge.tracking.tracks import Tracks, size_px

DEFAULT_STEP_S = 1 / 30  # between frames that come with no time

# How long a track may go unseen.
FORGET_AFTER_S = 2.0  # it is then deleted, since its prediction is no longer of use
_FORGET_TENTATIVE_AFTER_S = 0.2  # sooner if it is not confirmed, since it was probably a false positive
_LOST_AFTER_S = 0.3  # it then counts as lost, and is matched more strictly

# The smoothed relative score that a confirmed track needs to be in the output.
_SCORE_TO_SHOW = 0.5  # if it was seen in this frame. One that lives on the very weakest boxes is hidden.
_SCORE_TO_CARRY = 1.0  # if it was missed. The highest score stays above this for three misses.

# Camera motion from the boxes, where the image gives none.
_GOOD_MATCH_SIZES = 0.4  # a match this near its prediction, in object sizes, supports the predicted motion
_MIN_GOOD_MATCH_SHARE = 0.7  # with less support than this, a sudden motion is searched for
_REMATCH_SHIFT_SIZES = 0.2  # if refining the motion moves a track further than this, the matches may change
_MIN_ESTABLISHED_ANCHORS = 4  # with fewer, tracks whose velocity is unknown are used too
_MAX_EXTRAPOLATION = 4  # times the last step: a short step says little about a far longer one
_MIN_STEP_S = 1e-3  # the last step is divided by, and may have been zero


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
        self.time_s = 0.0  # of the latest frame
        self._thresholds = checked_thresholds(confidence)
        self._is_person = people_among(class_names)
        self._ids = itertools.count(1) if ids is None else ids
        self._tracks: Tracks | None = None
        self._last_step_s = DEFAULT_STEP_S
        self._last_motion = Motion()  # of the image, over that step
        self._thumbnail: Thumbnail | None = None
        self._frame_wh = np.full(2, np.inf)  # until an image is given

    def __call__(self, found: Detections, time_s: float | None = None, image: Any = None) -> Detections:
        """The confirmed objects, each with a smoothed box, its `tracker_id` and the class that it has had most.

        Give `time_s` whenever frames come unevenly, as from a live source. Give the `image` too: it shows how the
        camera moved, and where the frame ends. Ids count from 1 and are never reused.
        """
        previous_s = self.time_s
        self.time_s = previous_s + DEFAULT_STEP_S if time_s is None else time_s
        ground_motion = self._read_image(image)
        self._add_new_classes(found)
        observations = Observations(found, self._thresholds, self._is_person, self.time_s, self._frame_wh)
        observed = observations.observed

        tracks = self._surviving_tracks(previous_s)
        if tracks:
            matches = self._predict_and_match(tracks, observed, previous_s, ground_motion)
            matched_rows = matches.observed_rows
            tracks.update(matches.track_rows, observed, matched_rows, self.time_s)
            tracks.update_scores(matches.track_rows, observed.relative_score[matched_rows], self.time_s - previous_s)
            tracks.stop_standing_tracks(self.time_s)
        else:
            matched_rows = np.empty(0, np.intp)
            tracks = observed[matched_rows]  # no rows, but columns of the right shapes
            self._last_motion = Motion()

        starts_track = observations.may_start_track(matched_rows) & (observed.relative_score >= 1)
        if starts_track.any():
            tracks = tracks + observed[starts_track]
        self._tracks = tracks
        tracks.confirm(self._ids)
        return self._output(tracks, found.truncated)

    @property
    def open_ids(self) -> set[int]:
        """The ids of the tracks that may yet be in the output."""
        return set(self._tracks.tracker_id.tolist()) if self._tracks else set()

    def _read_image(self, image: Any) -> GroundMotion | None:
        """Keep the image's size and thumbnail. Returns the motion since the last image, if it is needed and found."""
        previous = self._thumbnail
        self._thumbnail = None
        if image is None:
            return None
        frame = as_frame(image)
        self._thumbnail = thumbnail_of(frame)
        if hasattr(frame.planes[0], "shape"):  # another library's GPU array may have none
            height, width = frame.planes[0].shape[:2]
            self._frame_wh = np.array([width, height], float)
        if previous and self._thumbnail and self._tracks:
            return motion_between(previous, self._thumbnail)
        return None

    def _add_new_classes(self, found: Detections) -> None:
        """Without `class_names`, the number of classes is known only from the ids that come."""
        new_classes = int(found.class_id.max(initial=0)) + 1 - len(self._is_person)
        if new_classes <= 0:
            return
        self._is_person = np.pad(self._is_person, (0, new_classes))
        if self._tracks is not None:
            self._tracks.class_votes = np.pad(self._tracks.class_votes, ((0, 0), (0, new_classes)))

    def _surviving_tracks(self, previous_s: float) -> Tracks | None:
        tracks = self._tracks
        is_another_video = self.time_s < previous_s
        if tracks is None or is_another_video:
            return None
        is_confirmed = tracks.tracker_id > 0
        # Counted up to the previous frame, so that a tentative track gets a second chance at any frame rate.
        was_seen_lately = previous_s - tracks.last_seen_s < _FORGET_TENTATIVE_AFTER_S
        survives = (is_confirmed | was_seen_lately) & (self.time_s - tracks.last_seen_s < FORGET_AFTER_S)
        return tracks if survives.all() else tracks[survives]

    def _predict_and_match(
        self, tracks: Tracks, observed: Tracks, previous_s: float, ground_motion: GroundMotion | None
    ) -> Matches:
        """Move the tracks by their own velocity and the camera's motion, and match them with the observations."""
        step_s = self.time_s - previous_s
        own_prediction = tracks.centre + tracks.velocity * step_s
        if ground_motion:
            tracks.centre = ground_motion(own_prediction)
            matches = self._match(tracks, observed)
            motion = ground_motion.at_centre
        else:
            time_ratio = step_s / max(self._last_step_s, step_s / _MAX_EXTRAPOLATION, _MIN_STEP_S)
            matches, motion = self._match_and_estimate_motion(
                tracks,
                observed,
                own_prediction,
                motion=self._last_motion.extrapolated(time_ratio),
                is_anchor=_anchors(tracks, previous_s),
            )
        tracks.rotate_and_scale(motion.factor)
        self._last_motion = motion
        self._last_step_s = step_s
        return matches

    def _match_and_estimate_motion(
        self, tracks: Tracks, observed: Tracks, own_prediction: np.ndarray, motion: Motion, is_anchor: np.ndarray
    ) -> tuple[Matches, Motion]:
        """Match with `motion` as a guess at the camera's, and correct the guess from the matches."""
        median_size_px = float(np.sort(size_px(tracks.sides))[len(tracks) // 2])
        tracks.centre = motion(own_prediction)
        matches = self._match(tracks, observed)

        possible_matches = min(int(is_anchor.sum()), len(observed))
        is_good_match = (matches.distance_sizes < _GOOD_MATCH_SIZES) & is_anchor[matches.track_rows]
        good_share = np.count_nonzero(is_good_match) / max(possible_matches, 1)
        if possible_matches > 0 and good_share < _MIN_GOOD_MATCH_SHARE:
            sudden_motion = find_sudden_motion(tracks.centre[is_anchor], observed.centre, median_size_px, good_share)
            if sudden_motion:
                motion = motion.then(sudden_motion)
                tracks.centre = motion(own_prediction)
                matches = self._match(tracks, observed)

        predicted = tracks.centre
        is_reliable = is_anchor[matches.track_rows] & ~observed.is_partial[matches.observed_rows]
        correction = fit_motion(
            before=predicted[matches.track_rows[is_reliable]],
            after=observed.centre[matches.observed_rows[is_reliable]],
            object_size_px=median_size_px,
        )
        tracks.centre = correction(predicted)
        if np.abs(tracks.centre - predicted).max() > _REMATCH_SHIFT_SIZES * median_size_px:
            matches = self._match(tracks, observed)
        return matches, motion.then(correction)

    def _match(self, tracks: Tracks, observed: Tracks) -> Matches:
        is_lost = self.time_s - tracks.last_seen_s > _LOST_AFTER_S
        return associate(tracks, observed, self._is_person, is_lost, time_s=self.time_s, frame_wh=self._frame_wh)

    def _output(self, tracks: Tracks, truncated: bool) -> Detections:
        """A track with a high score is carried over a few missed frames, so that its box does not flicker."""
        is_seen = tracks.last_seen_s == self.time_s
        is_shown_as_seen = is_seen & (tracks.relative_score > _SCORE_TO_SHOW)
        is_wholly_in_view = (tracks.cut_side == 0) & tracks.are_in_view(self._frame_wh)
        is_carried = ~is_seen & (tracks.relative_score > _SCORE_TO_CARRY) & is_wholly_in_view
        is_shown = (tracks.tracker_id > 0) & (is_shown_as_seen | is_carried)
        return tracks.as_detections(is_shown.nonzero()[0], self._frame_wh, truncated, self.time_s)


def _anchors(tracks: Tracks, previous_s: float) -> np.ndarray:
    """A mask of the tracks to estimate the camera's motion from.

    They were seen in the previous frame and, if there are enough such, before it too, so that they have a velocity.
    """
    was_just_seen = tracks.last_seen_s == previous_s
    is_established = was_just_seen & (tracks.hits > 1)
    if np.count_nonzero(is_established) >= _MIN_ESTABLISHED_ANCHORS:
        return is_established
    return was_just_seen
