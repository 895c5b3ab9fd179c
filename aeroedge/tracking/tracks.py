"""What is known of each object that is being followed, and how a sighting corrects it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.oriented import bounds_of

MIN_SIZE_PX = 10.0  # below this, a detector's jitter no longer shrinks with the object
_EDGE_PX = 2  # a box that ends this near the picture's edge is cut by it
_EVIDENCE_TO_CONFIRM = 4
# Of evidence, a frame: boxes that are barely over the threshold confirm a track slowly, and weak ones never.
TOLL = 0.9
_USUAL_FPS, _MOST_WEIGHT = 30, 4
_RECENT_SHARE = 0.3  # of the latest frame in a track's strength
_STANDING_SIZES_PER_S, _STANDING_AFTER_S = 0.5, 0.2

_Tracks = TypeVar("_Tracks", bound="Tracks")


@dataclass
class Tracks:
    """Parallel arrays. One frame's sightings have this form too. Points are complex, as in camera_motion.py."""

    centre: np.ndarray  # of the whole object, even where part of it has left the picture
    sides: np.ndarray  # its width + i height
    outline: np.ndarray  # (n, 4): an oriented box's corners from `centre`, as last seen. (n, 0) for plain boxes.
    cut: np.ndarray  # -1 or 1 if the picture's edge cut its left or its right; plus i times that for top or bottom
    is_partial: np.ndarray  # it has never been seen whole
    velocity: np.ndarray  # its own, apart from the camera's, in pixels a second
    class_id: np.ndarray  # the one that leads in `votes`
    votes: np.ndarray  # (n, classes): the confidence that each class has had, summed
    confidence: np.ndarray  # at its last sighting
    strength: np.ndarray  # its confidence over its class's threshold, of late
    evidence: np.ndarray  # that it is real
    seen_s: np.ndarray
    sightings: np.ndarray
    tracker_id: np.ndarray  # 0 until it is confirmed

    @classmethod
    def of(cls, found: Detections, strength: np.ndarray, classes: int, time_s: float, size_wh: np.ndarray) -> "Tracks":
        low, high, count = found.xyxy[:, :2].astype(np.float64), found.xyxy[:, 2:].astype(np.float64), len(found)
        cut = _as_points(1.0 * (high > size_wh - _EDGE_PX) - (low < _EDGE_PX))
        votes = np.zeros((count, classes), np.float32)
        votes[np.arange(count), found.class_id] = found.confidence
        centre, outline = _as_points((low + high) / 2), np.zeros((count, 0), complex)
        if found.xyxyxyxy is not None:
            outline = _as_points(found.xyxyxyxy.astype(np.float64)).reshape(count, 4) - centre[:, None]
        return cls(
            centre=centre,
            outline=outline,
            sides=_as_points(np.maximum(high - low, 1)),
            cut=cut,
            is_partial=cut != 0,
            velocity=np.zeros(count, complex),
            class_id=found.class_id,
            votes=votes,
            confidence=found.confidence,
            strength=strength,
            evidence=strength - TOLL,
            seen_s=np.full(count, float(time_s)),
            sightings=np.ones(count),
            tracker_id=np.zeros(count, np.int64),
        )

    def __len__(self) -> int:
        return len(self.centre)

    def __getitem__(self: _Tracks, rows: np.ndarray) -> _Tracks:
        return type(self)(*(column[rows] for column in vars(self).values()))

    def __add__(self: _Tracks, more: _Tracks) -> _Tracks:
        if not len(self):  # no track yet tells whether boxes are oriented
            return more
        return type(self)(*map(np.concatenate, zip(vars(self).values(), vars(more).values(), strict=True)))

    @property
    def is_oriented(self) -> bool:
        return bool(self.outline.shape[1])

    def turn(self, factor: complex) -> None:
        """With the picture, which the camera has turned and scaled by this."""
        self.velocity *= factor
        self.sides *= abs(factor)
        self.outline *= factor

    def are_in_view(self, size_wh: np.ndarray) -> np.ndarray:
        x, y = self.centre.real, self.centre.imag
        return (x > 0) & (y > 0) & (x < size_wh[0]) & (y < size_wh[1])

    def xyxy(self, rows: np.ndarray) -> np.ndarray:
        centre, half = _as_xy(self.centre[rows]), _as_xy(self.sides[rows]) / 2
        return np.concatenate([centre - half, centre + half], axis=1)

    def completed(self, rows: np.ndarray, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The centres and sides that these sightings would have uncut, if they are of objects with such sides."""
        cut, own = _as_xy(self.cut[rows]), self.sides[rows]
        hidden = np.maximum(_as_xy(sides - own), 0) * np.abs(cut)
        return self.centre[rows] + _as_points(hidden * cut) / 2, own + _as_points(hidden)

    def correct(
        self,
        rows: np.ndarray,
        seen: "Tracks",
        sighting: np.ndarray,
        time_s: float,
        least_speed_gain: float | np.ndarray = 0.0,
    ) -> None:
        """An alpha-beta filter. Its gains start at those of a straight-line fit, and fall to a floor."""
        if (is_entering := self.is_partial[rows]).any():
            self._grow(rows[is_entering], seen, sighting[is_entering])
        centre, sides = seen.completed(sighting, self.sides[rows])
        count, miss, elapsed_s = self.sightings[rows] + 1, centre - self.centre[rows], time_s - self.seen_s[rows]
        pairs = count * (count + 1)
        trust = np.maximum((4 * count - 2) / pairs, np.minimum(0.5 + 3 * elapsed_s, 1))  # more, after a long absence
        self.centre[rows] += trust * miss
        speed_gain = np.maximum(np.maximum(6 / (pairs + 6), 0.05), least_speed_gain)
        self.velocity[rows] += speed_gain * miss / np.maximum(elapsed_s, 0.01)
        self.sides[rows] += trust**2 * (sides - self.sides[rows])
        if self.is_oriented and seen.is_oriented:
            self.outline[rows] = seen.outline[sighting] + (seen.centre[sighting] - centre)[:, None]
        self.votes[rows] = votes = self.votes[rows] + seen.votes[sighting]
        self.class_id[rows], self.confidence[rows] = votes.argmax(axis=1), seen.confidence[sighting]
        self.cut[rows], self.seen_s[rows], self.sightings[rows] = seen.cut[sighting], time_s, count

    def weigh(self, rows: np.ndarray, seen_strength: np.ndarray, time_s: float, step_s: float) -> None:
        """After a frame that was searched whole, in which these rows were seen."""
        strength = np.zeros(len(self))  # a track that was missed had none
        strength[rows] = seen_strength
        self.strength = self.strength + _RECENT_SHARE * (strength - self.strength)
        self.evidence = np.maximum(self.evidence + evidence_weight(step_s) * (strength - TOLL), 0)
        # What speed a standing object seems to have is noise, and would carry it off while it is unseen.
        is_slow = np.abs(self.velocity) < _STANDING_SIZES_PER_S * size_px(self.sides)
        self.velocity[is_slow & (self.seen_s < time_s - _STANDING_AFTER_S)] = 0

    def confirm(self, ids: Iterator[int], among: np.ndarray | bool = True) -> None:
        """Those with enough evidence get their ids."""
        is_ripe = among & (self.tracker_id == 0) & (self.evidence >= _EVIDENCE_TO_CONFIRM)
        self.tracker_id[is_ripe] = list(itertools.islice(ids, int(is_ripe.sum())))

    def as_detections(self, rows: np.ndarray, size_wh: np.ndarray, truncated: bool, time_s: float) -> Detections:
        rows = rows[np.argsort(-self.confidence[rows], kind="stable")]
        corners = None
        if self.is_oriented:
            corners = _as_xy(self.centre[rows, None] + self.outline[rows]).reshape(-1, 4, 2).astype(np.float32)
        xyxy = self.xyxy(rows) if corners is None else bounds_of(corners)
        xyxy = np.minimum(np.maximum(xyxy, 0), np.concatenate([size_wh] * 2)).astype(np.float32)
        columns = self.confidence[rows], self.class_id[rows], truncated, self.tracker_id[rows]
        return Detections(xyxy, *columns, carried=self.seen_s[rows] != time_s, xyxyxyxy=corners)

    def _grow(self, rows: np.ndarray, seen: "Tracks", sighting: np.ndarray) -> None:
        """An object that comes into view grows outwards, which is no movement."""
        cut = _as_xy(np.where(seen.is_partial[sighting], seen.cut[sighting], self.cut[rows]))
        growth = np.maximum(_as_xy(seen.sides[sighting] - self.sides[rows]), 0) * np.abs(cut)
        self.centre[rows] += _as_points(growth * cut) / 2
        self.sides[rows] += _as_points(growth)
        self.is_partial[rows] = seen.is_partial[sighting]


def evidence_weight(since_last_look_s: float | np.ndarray) -> np.ndarray:
    """An object that is looked at seldom shows in fewer frames, and each of them tells more."""
    return np.minimum(np.maximum(since_last_look_s * _USUAL_FPS, 1), _MOST_WEIGHT)


def size_px(sides: np.ndarray) -> np.ndarray:
    """The root of each box's area."""
    return np.maximum(np.sqrt(sides.real * sides.imag), MIN_SIZE_PX)


def _as_xy(points: np.ndarray) -> np.ndarray:
    return points.view(np.float64).reshape(-1, 2)


def _as_points(xy: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(xy).view(np.complex128).ravel()
