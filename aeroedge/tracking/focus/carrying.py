"""Tracks that are looked at only now and then, and carried in between."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from aeroedge.core.boxes import areas, intersections
from aeroedge.core.detections import Detections
from aeroedge.runtime.tiles import EDGE_PX, PIECE_SHARE, Merged
from aeroedge.tracking.pairing import Pairs, pair
from aeroedge.tracking.picture_motion import GroundMotion
from aeroedge.tracking.sightings import Sightings
from aeroedge.tracking.tracks import TOLL, Tracks, evidence_weight, size_px

_LATEST_SHARE = 0.5  # of the latest look in a track's strength
_STRENGTH_TO_SHOW, _STRENGTH_TO_KEEP = 0.7, 0.2
_MISSES_TO_BE_LOST = 2
_STANDING_SIZES_PER_S = 0.3  # a lower speed is the detector's jitter
_SPEED_GAIN, _LONG_GAP_S = 0.6, 0.2  # after a long gap, a track's error is mostly that of its speed
_IN_PLACE = 0.5  # of an object's size
_DOUBT_BY_SPEED, _FAST_SIZES_PER_S = 0.3, 2.0


@dataclass
class CarriedTracks(Tracks):
    looked_s: np.ndarray  # when its place was last searched
    misses: np.ndarray  # looks since it was last seen
    surprise: np.ndarray  # how far it was last seen from where it had been carried, in its own sizes; 1 at most
    has_passed: np.ndarray  # its class's threshold, once at least. Until then it is only a hint.
    shows_in_whole_frame: np.ndarray  # it was last seen by the pass over the whole frame, and by no tile

    @classmethod
    def starting(cls, seen: Tracks, shows_in_whole_frame: np.ndarray) -> "CarriedTracks":
        return cls(
            **vars(seen),
            looked_s=seen.seen_s.copy(),
            misses=np.zeros(len(seen), int),
            surprise=np.ones(len(seen)),
            has_passed=seen.strength > 1,
            shows_in_whole_frame=shows_in_whole_frame,
        )


class Carrier:
    """For frames of one size."""

    def __init__(
        self,
        thresholds: np.ndarray,
        is_person: np.ndarray,
        frame_hw: tuple[int, int],
        ids: Iterator[int],
    ) -> None:
        self._thresholds, self._is_person, self._ids = thresholds, is_person, ids
        self._size_wh = np.array(frame_hw[::-1], float)
        nothing = Detections(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int32))
        self.tracks = CarriedTracks.starting(
            Sightings(nothing, thresholds, is_person, 0, self._size_wh).seen, np.zeros(0, bool)
        )
        self.time_s = 0.0

    def advance(self, ground_motion: GroundMotion, time_s: float) -> None:
        """Move every track by its own speed and the camera's."""
        tracks, step_s, self.time_s = self.tracks, time_s - self.time_s, time_s
        is_moving = np.abs(tracks.velocity) > _STANDING_SIZES_PER_S * size_px(tracks.sides)
        tracks.centre = ground_motion(tracks.centre + np.where(is_moving, tracks.velocity, 0) * step_s)
        tracks.turn(ground_motion.at_the_middle.factor)

    def doubt_s(self) -> np.ndarray:
        """For each track, the time since its last look, weighted by how likely it is to have gone astray."""
        tracks = self.tracks
        sizes_per_s = np.abs(tracks.velocity) / size_px(tracks.sides)
        risk = tracks.surprise + _DOUBT_BY_SPEED * np.minimum(sizes_per_s, _FAST_SIZES_PER_S)
        is_real = np.minimum(tracks.strength / 1.5, 1) * tracks.are_in_view(self._size_wh)
        return risk * is_real * (self.time_s - tracks.looked_s)

    def observe(self, merged: Merged, tiles: np.ndarray, with_whole_frame: bool, forget_after_s: float) -> None:
        """Take in what these tiles showed. A track elsewhere is neither seen nor missed."""
        # A box that is cut on opposite sides says nothing of where its object is.
        is_usable = ~(merged.is_cut[:, :2] & merged.is_cut[:, 2:]).any(axis=1)
        sightings = Sightings(merged.found[is_usable], self._thresholds, self._is_person, self.time_s, self._size_wh)
        tracks, seen, is_side_cut = self.tracks, sightings.seen, merged.is_cut[is_usable][sightings.rows]
        _mark_seams(seen, is_side_cut)
        is_from_whole_frame = with_whole_frame & ~self._are_within(seen, tiles) & ~is_side_cut.any(axis=1)

        is_in_view = tracks.are_in_view(self._size_wh)
        is_looked_at = self._are_within(tracks, tiles) | (with_whole_frame & tracks.shows_in_whole_frame)
        is_lost = (tracks.misses >= _MISSES_TO_BE_LOST) | ~is_in_view
        pairs = pair(tracks, seen, self._is_person, self.time_s, self._size_wh, is_lost)
        self._correct(pairs, seen, is_looked_at & is_in_view)
        tracks.shows_in_whole_frame[pairs.track] = is_from_whole_frame[pairs.sighting]

        is_kept = (tracks.strength > _STRENGTH_TO_KEEP) & (self.time_s - tracks.seen_s < forget_after_s)
        is_new = sightings.unclaimed(pairs.sighting)
        tracks = tracks[is_kept] + CarriedTracks.starting(seen[is_new], is_from_whole_frame[is_new])
        self.tracks = tracks[~self._are_pieces(tracks)]
        # One that has never been seen whole may be a piece of a large object, which only the whole frame shows.
        self.tracks.confirm(self._ids, among=with_whole_frame | ~self.tracks.is_partial)

    def _are_pieces(self, tracks: CarriedTracks) -> np.ndarray:
        """Tracks that have never been seen whole, and lie within a larger one."""
        xyxy, partial = tracks.xyxy(np.arange(len(tracks))), tracks.is_partial.nonzero()[0]
        area, is_person = areas(xyxy), self._is_person[tracks.class_id]
        holds_it = intersections(xyxy[partial], xyxy) > PIECE_SHARE * area[partial, None]  # (partial, tracks)
        holds_it &= (area > area[partial, None]) & (is_person == is_person[partial, None]) & tracks.has_passed
        is_piece = np.zeros(len(tracks), bool)
        is_piece[partial] = holds_it.any(axis=1)
        return is_piece

    def _are_within(self, tracks: Tracks, tiles: np.ndarray) -> np.ndarray:
        """Whether any tile holds all that the picture shows of each track, clear of its seams."""
        xyxy = tracks.xyxy(np.arange(len(tracks)))
        visible = xyxy.clip(EDGE_PX, np.tile(self._size_wh, 2) - EDGE_PX)[:, None]  # (tracks, 1, 4)
        is_within = (visible[..., :2] >= tiles[:, :2] + EDGE_PX) & (visible[..., 2:] <= tiles[:, 2:] - EDGE_PX)
        return is_within.all(axis=2).any(axis=1)

    def _correct(self, pairs: Pairs, seen: Tracks, is_looked_at: np.ndarray) -> None:
        tracks, time_s = self.tracks, self.time_s
        gap = np.minimum((time_s - tracks.seen_s[pairs.track]) / _LONG_GAP_S, 1)
        tracks.correct(pairs.track, seen, pairs.sighting, time_s, _SPEED_GAIN * gap**2)
        tracks.surprise[pairs.track] = np.minimum(pairs.error, 1)
        is_looked_at[pairs.track] = True

        strength = np.zeros(len(tracks))  # a track that was missed had none
        strength[pairs.track] = seen.strength[pairs.sighting]
        tracks.has_passed |= strength > 1
        tracks.strength += is_looked_at * _LATEST_SHARE * (strength - tracks.strength)
        weight = is_looked_at * evidence_weight(time_s - tracks.looked_s)
        tracks.evidence = np.maximum(tracks.evidence + weight * (strength - TOLL), 0) * tracks.has_passed
        tracks.looked_s[is_looked_at] = time_s
        tracks.misses += is_looked_at
        tracks.misses[pairs.track] = 0

    def shown(self, truncated: bool, knows_camera_motion: bool) -> Detections:
        """Without the camera's motion, only an object that was last found where it was expected can be carried."""
        tracks = self.tracks
        thresholds = self._thresholds.take(tracks.class_id, mode="clip")
        passed_last_look = (tracks.misses == 0) & (tracks.confidence > thresholds)
        is_shown = passed_last_look | (tracks.has_passed & (tracks.strength > _STRENGTH_TO_SHOW))
        is_shown &= tracks.are_in_view(self._size_wh)
        if not knows_camera_motion:
            is_shown &= (tracks.seen_s == self.time_s) | (tracks.surprise < _IN_PLACE)
        return tracks.as_detections(is_shown.nonzero()[0], self._size_wh, truncated, self.time_s)


def _mark_seams(seen: Tracks, is_side_cut: np.ndarray) -> None:
    """A tile's edge cuts a box as the picture's edge does. `is_side_cut` is (n, 4): left, top, right, bottom."""
    left, top, right, bottom = is_side_cut.T.astype(float)
    by_seams = (right - left) + 1j * (bottom - top)
    seen.cut = np.where(by_seams != 0, by_seams, seen.cut)
    seen.is_partial = seen.cut != 0
