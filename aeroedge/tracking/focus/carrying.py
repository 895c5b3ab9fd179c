"""A tracker for frames that are searched only in part. Between searches, a track is carried by prediction."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from aeroedge.core.boxes import areas, intersections
from aeroedge.core.detections import Detections
from aeroedge.runtime.tiles import EDGE_PX, PIECE_SHARE, Merged
from aeroedge.tracking.association import Matches, associate
from aeroedge.tracking.observations import Observations
from aeroedge.tracking.picture_motion import GroundMotion
from aeroedge.tracking.tracks import BREAK_EVEN_SCORE, Tracks, frame_weight, size_px

# The moving average of a track's relative score.
_SCORE_SMOOTHING = 0.5  # the latest search's share. It is more than Tracker's, since searches are further apart.
_SCORE_TO_SHOW = 0.7  # so a track is still shown after two missed searches at most
_SCORE_TO_KEEP = 0.2  # so it is deleted by the fourth

_MISSES_TO_BE_LOST = 2  # searches in a row; the track is then matched more strictly
_STANDING_SIZES_PER_S = 0.3  # a lower speed is the detector's jitter, and does not move the track
_GOOD_PREDICTION_SIZES = 0.5  # a track that was found this near its prediction can be carried with no camera motion

# After a long gap, a track's residual comes mostly from its velocity, which is therefore corrected more.
_LONG_GAP_S = 0.2
_LONG_GAP_VELOCITY_GAIN = 0.6  # a shorter gap gets this times the square of its share of a long one

# How urgently a track needs a search.
_RISK_PER_SIZE_PER_S = 0.3  # a fast object is more likely to leave its prediction
_FAST_SIZES_PER_S = 2.0  # more speed adds no more risk, so that one object cannot take every pass
_CERTAIN_SCORE = 1.5  # a track with a lower relative score may be false, and counts in proportion


@dataclass
class CarriedTracks(Tracks):
    last_searched_s: np.ndarray  # when the track's place was last searched
    misses: np.ndarray  # searches since it was last seen
    last_residual_sizes: np.ndarray  # how far from its prediction it was last seen, in object sizes; 1 at most
    has_passed_threshold: np.ndarray  # once at least. Until then the track is not shown, and only attracts searches.
    seen_in_whole_frame: np.ndarray  # it was last seen by the pass over the whole frame, and by no tile

    @classmethod
    def starting(cls, observed: Tracks, seen_in_whole_frame: np.ndarray) -> "CarriedTracks":
        return cls(
            **vars(observed),
            last_searched_s=observed.last_seen_s.copy(),
            misses=np.zeros(len(observed), int),
            last_residual_sizes=np.ones(len(observed)),
            has_passed_threshold=observed.relative_score > 1,
            seen_in_whole_frame=seen_in_whole_frame,
        )


class Carrier:
    """The tracks of one video. For each frame, call `advance`, `observe` and `shown`, in that order.

    `thresholds` and `is_person` are indexed by class.
    """

    def __init__(
        self,
        thresholds: np.ndarray,
        is_person: np.ndarray,
        frame_hw: tuple[int, int],
        ids: Iterator[int],
    ) -> None:
        height, width = frame_hw
        self._thresholds = thresholds
        self._is_person = is_person
        self._frame_wh = np.array([width, height], float)
        self._ids = ids
        self.time_s = 0.0
        nothing = Detections(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int32))
        self.tracks = CarriedTracks.starting(self._observations(nothing).observed, np.zeros(0, bool))

    def advance(self, ground_motion: GroundMotion, time_s: float) -> None:
        """Predict every track, from its own velocity and the camera's motion."""
        tracks = self.tracks
        step_s = time_s - self.time_s
        self.time_s = time_s
        is_moving = np.abs(tracks.velocity) > _STANDING_SIZES_PER_S * size_px(tracks.sides)
        velocity = np.where(is_moving, tracks.velocity, 0)
        tracks.centre = ground_motion(tracks.centre + velocity * step_s)
        tracks.rotate_and_scale(ground_motion.at_centre.factor)

    def urgency_s(self) -> np.ndarray:
        """For each track, the time since its last search, weighted by the risk that its prediction is wrong."""
        tracks = self.tracks
        speed_sizes_per_s = np.abs(tracks.velocity) / size_px(tracks.sides)
        risk = tracks.last_residual_sizes + _RISK_PER_SIZE_PER_S * np.minimum(speed_sizes_per_s, _FAST_SIZES_PER_S)
        certainty = np.minimum(tracks.relative_score / _CERTAIN_SCORE, 1)
        urgency_s = risk * certainty * (self.time_s - tracks.last_searched_s)
        return np.where(tracks.are_in_view(self._frame_wh), urgency_s, 0)

    def observe(self, merged: Merged, tiles: np.ndarray, with_whole_frame: bool, forget_after_s: float) -> None:
        """Update the tracks from a search of `tiles`, (n, 4) corners. A track elsewhere is neither seen nor missed."""
        # A box that is cut on two opposite sides does not tell where its object is.
        is_cut_at_both_ends = merged.is_cut[:, :2] & merged.is_cut[:, 2:]
        is_usable = ~is_cut_at_both_ends.any(axis=1)
        observations = self._observations(merged.found[is_usable])
        observed = observations.observed
        is_cut_by_seam = merged.is_cut[is_usable][observations.rows]
        _mark_seams(observed, is_cut_by_seam)

        tracks = self.tracks
        is_searched = self._are_within_a_tile(tracks, tiles)
        if with_whole_frame:
            is_searched |= tracks.seen_in_whole_frame
            is_from_whole_frame = ~self._are_within_a_tile(observed, tiles) & ~is_cut_by_seam.any(axis=1)
        else:
            is_from_whole_frame = np.zeros(len(observed), bool)

        is_in_view = tracks.are_in_view(self._frame_wh)
        is_lost = (tracks.misses >= _MISSES_TO_BE_LOST) | ~is_in_view
        matches = associate(tracks, observed, self._is_person, is_lost, time_s=self.time_s, frame_wh=self._frame_wh)
        is_searched &= is_in_view
        is_searched[matches.track_rows] = True
        self._update_matched(matches, observed)
        self._update_scores(matches, observed, is_searched)
        tracks.seen_in_whole_frame[matches.track_rows] = is_from_whole_frame[matches.observed_rows]

        is_kept = (tracks.relative_score > _SCORE_TO_KEEP) & (self.time_s - tracks.last_seen_s < forget_after_s)
        is_new = observations.may_start_track(matches.observed_rows)
        tracks = tracks[is_kept] + CarriedTracks.starting(observed[is_new], is_from_whole_frame[is_new])
        self.tracks = tracks[~self._are_fragments(tracks)]
        # A track that has never been seen whole may be part of a large object, which only the whole frame shows.
        self.tracks.confirm(self._ids, is_eligible=with_whole_frame | ~self.tracks.is_partial)

    def detections(self, truncated: bool, knows_camera_motion: bool) -> Detections:
        """The output. Without the camera's motion, only tracks last found near their prediction are carried."""
        tracks = self.tracks
        thresholds = self._thresholds.take(tracks.class_id, mode="clip")
        passed_last_search = (tracks.misses == 0) & (tracks.confidence > thresholds)
        has_high_score = tracks.has_passed_threshold & (tracks.relative_score > _SCORE_TO_SHOW)
        is_shown = (passed_last_search | has_high_score) & tracks.are_in_view(self._frame_wh)
        if not knows_camera_motion:
            is_seen = tracks.last_seen_s == self.time_s
            is_shown &= is_seen | (tracks.last_residual_sizes < _GOOD_PREDICTION_SIZES)
        return tracks.as_detections(is_shown.nonzero()[0], self._frame_wh, truncated, self.time_s)

    def _observations(self, found: Detections) -> Observations:
        return Observations(found, self._thresholds, self._is_person, self.time_s, self._frame_wh)

    def _update_matched(self, matches: Matches, observed: Tracks) -> None:
        tracks = self.tracks
        gap_s = self.time_s - tracks.last_seen_s[matches.track_rows]
        min_velocity_gain = _LONG_GAP_VELOCITY_GAIN * np.minimum(gap_s / _LONG_GAP_S, 1) ** 2
        tracks.update(matches.track_rows, observed, matches.observed_rows, self.time_s, min_velocity_gain)
        tracks.last_residual_sizes[matches.track_rows] = np.minimum(matches.distance_sizes, 1)

    def _update_scores(self, matches: Matches, observed: Tracks, is_searched: np.ndarray) -> None:
        """As Tracks.update_scores, but only for the tracks that were searched for."""
        tracks = self.tracks
        scores = np.zeros(len(tracks))  # a track that was missed scores 0
        scores[matches.track_rows] = observed.relative_score[matches.observed_rows]
        tracks.has_passed_threshold |= scores > 1

        smoothing = np.where(is_searched, _SCORE_SMOOTHING, 0)
        tracks.relative_score += smoothing * (scores - tracks.relative_score)

        weight = np.where(is_searched, frame_weight(self.time_s - tracks.last_searched_s), 0)
        tracks.confirmation_score = np.maximum(tracks.confirmation_score + weight * (scores - BREAK_EVEN_SCORE), 0)
        tracks.confirmation_score[~tracks.has_passed_threshold] = 0

        tracks.last_searched_s[is_searched] = self.time_s
        tracks.misses[is_searched] += 1
        tracks.misses[matches.track_rows] = 0

    def _are_fragments(self, tracks: CarriedTracks) -> np.ndarray:
        """A mask of the tracks that have never been seen whole, and lie within a larger one."""
        xyxy = tracks.xyxy(np.arange(len(tracks)))
        area = areas(xyxy)
        is_person = self._is_person[tracks.class_id]
        partial_rows = tracks.is_partial.nonzero()[0]
        partial_area = area[partial_rows, None]

        # These are (partial tracks, all tracks).
        is_inside = intersections(xyxy[partial_rows], xyxy) > PIECE_SHARE * partial_area
        is_same_kind = is_person == is_person[partial_rows, None]
        is_part_of = is_inside & (area > partial_area) & is_same_kind & tracks.has_passed_threshold

        is_fragment = np.zeros(len(tracks), bool)
        is_fragment[partial_rows] = is_part_of.any(axis=1)
        return is_fragment

    def _are_within_a_tile(self, tracks: Tracks, tiles: np.ndarray) -> np.ndarray:
        """A mask of the tracks whose visible part lies in one tile, clear of its seams."""
        xyxy = tracks.xyxy(np.arange(len(tracks)))
        visible = xyxy.clip(EDGE_PX, np.tile(self._frame_wh, 2) - EDGE_PX)[:, None]  # (tracks, 1, 4)
        starts_within = visible[..., :2] >= tiles[:, :2] + EDGE_PX  # (tracks, tiles, 2)
        ends_within = visible[..., 2:] <= tiles[:, 2:] - EDGE_PX
        return (starts_within & ends_within).all(axis=2).any(axis=1)


def _mark_seams(observed: Tracks, is_cut_by_seam: np.ndarray) -> None:
    """A tile's edge cuts a box as the frame's edge does. `is_cut_by_seam` is (n, 4): left, top, right, bottom."""
    left, top, right, bottom = is_cut_by_seam.T.astype(float)
    seam_side = (right - left) + 1j * (bottom - top)
    observed.cut_side = np.where(seam_side != 0, seam_side, observed.cut_side)
    observed.is_partial = observed.cut_side != 0
