"""The state of each track, and the filter that updates it from an observation.

Distances and speeds are often in object sizes, so that one constant serves every altitude and resolution.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.oriented import bounds_of

_MIN_SIZE_PX = 10.0  # below this, a detector's jitter no longer shrinks with the object
_EDGE_PX = 2  # a box that ends this near the frame's edge is taken to be cut by it

# Confirmation. Each frame adds the box's relative score, less the break-even score, to the track's confirmation score.
BREAK_EVEN_SCORE = 0.9  # just under 1, so boxes that barely pass their threshold confirm slowly, and weak ones never
_SCORE_TO_CONFIRM = 4  # two frames at three times the threshold, or four at twice
_REFERENCE_FPS = 30  # at lower rates each frame counts for more, so that confirmation takes about as long
_MAX_FRAME_WEIGHT = 4  # in frames at the reference rate, so that a box after a long gap does not count without limit

_SCORE_SMOOTHING = 0.3  # the latest frame's share in the moving average of the relative score

# The alpha-beta filter.
_MIN_POSITION_GAIN = 0.5  # so that a long track does not lag when its object turns
_POSITION_GAIN_PER_S = 3  # added for the time unseen, over which the prediction gets worse
_MIN_VELOCITY_GAIN = 0.05  # so that a long track can still change its speed
_MIN_ELAPSED_S = 0.01  # residuals are divided by the time, and two frames may have the same

# A standing object's velocity is only noise, and would make its track drift while it is unseen.
_STANDING_SIZES_PER_S = 0.5  # a lower speed is set to zero,
_STANDING_AFTER_S = 0.2  # once the track has been unseen for this long

_Tracks = TypeVar("_Tracks", bound="Tracks")


@dataclass
class Tracks:
    """Parallel arrays, with a row for each track. One frame's observations have this form too.

    Points are complex, as in camera_motion.py, and in pixels.
    """

    centre: np.ndarray  # of the whole object, even where part of it has left the frame
    sides: np.ndarray  # width + i height
    corner_offsets: np.ndarray  # (n, 4): an oriented box's corners from `centre`, as last seen. (n, 0) if upright.
    cut_side: np.ndarray  # which edge cut the box: -1 left, 1 right or 0; plus i times -1 top, 1 bottom or 0
    is_partial: np.ndarray  # the object has never been seen whole
    velocity: np.ndarray  # pixels a second, without the camera's motion
    class_id: np.ndarray  # the class that leads in `class_votes`
    class_votes: np.ndarray  # (n, classes): the sum of the confidences that each class has had
    confidence: np.ndarray  # of the last observation
    relative_score: np.ndarray  # a moving average of confidence over the class's threshold
    confirmation_score: np.ndarray
    last_seen_s: np.ndarray
    hits: np.ndarray  # the number of observations, as floats
    tracker_id: np.ndarray  # 0 until the track is confirmed

    @classmethod
    def from_detections(
        cls, found: Detections, relative_score: np.ndarray, class_count: int, time_s: float, frame_wh: np.ndarray
    ) -> "Tracks":
        count = len(found)
        top_left = found.xyxy[:, :2].astype(np.float64)
        bottom_right = found.xyxy[:, 2:].astype(np.float64)
        centre = _as_points((top_left + bottom_right) / 2)

        is_cut_at_start = top_left < _EDGE_PX
        is_cut_at_end = bottom_right > frame_wh - _EDGE_PX
        cut_side = _as_points(is_cut_at_end.astype(np.float64) - is_cut_at_start)

        class_votes = np.zeros((count, class_count), np.float32)
        class_votes[np.arange(count), found.class_id] = found.confidence

        if found.xyxyxyxy is None:
            corner_offsets = np.zeros((count, 0), complex)
        else:
            corners = _as_points(found.xyxyxyxy.astype(np.float64)).reshape(count, 4)
            corner_offsets = corners - centre[:, None]

        return cls(
            centre=centre,
            sides=_as_points(np.maximum(bottom_right - top_left, 1)),
            corner_offsets=corner_offsets,
            cut_side=cut_side,
            is_partial=cut_side != 0,
            velocity=np.zeros(count, complex),
            class_id=found.class_id,
            class_votes=class_votes,
            confidence=found.confidence,
            relative_score=relative_score,
            confirmation_score=relative_score - BREAK_EVEN_SCORE,
            last_seen_s=np.full(count, float(time_s)),
            hits=np.ones(count),
            tracker_id=np.zeros(count, np.int64),
        )

    def __len__(self) -> int:
        return len(self.centre)

    def __getitem__(self: _Tracks, rows: np.ndarray) -> _Tracks:
        columns = [column[rows] for column in vars(self).values()]
        return type(self)(*columns)

    def __add__(self: _Tracks, more: _Tracks) -> _Tracks:
        if not len(self):  # with no rows, `corner_offsets` may have the wrong width
            return more
        column_pairs = zip(vars(self).values(), vars(more).values(), strict=True)
        columns = [np.concatenate(pair) for pair in column_pairs]
        return type(self)(*columns)

    @property
    def is_oriented(self) -> bool:
        return self.corner_offsets.shape[1] > 0

    def rotate_and_scale(self, factor: complex) -> None:
        """Apply the `factor` of the camera's Motion to all but the centres, which the caller moves."""
        self.velocity *= factor
        self.sides *= abs(factor)
        self.corner_offsets *= factor

    def are_in_view(self, frame_wh: np.ndarray) -> np.ndarray:
        x = self.centre.real
        y = self.centre.imag
        return (x > 0) & (y > 0) & (x < frame_wh[0]) & (y < frame_wh[1])

    def xyxy(self, rows: np.ndarray) -> np.ndarray:
        centre_xy = _as_xy(self.centre[rows])
        half_wh = _as_xy(self.sides[rows]) / 2
        return np.concatenate([centre_xy - half_wh, centre_xy + half_wh], axis=1)

    def uncut(self, rows: np.ndarray, whole_sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The centres and sides that these observations would have if no edge cut them, given their objects' sides."""
        visible_sides = self.sides[rows]
        shift, growth = _extend_past_cut(visible_sides, whole_sides, self.cut_side[rows])
        return self.centre[rows] + shift, visible_sides + growth

    def update(
        self,
        rows: np.ndarray,
        observed: "Tracks",
        observed_rows: np.ndarray,
        time_s: float,
        min_velocity_gain: float | np.ndarray = 0.0,
    ) -> None:
        """Update each of `rows` from the matching one of `observed_rows`. The centres must be predicted already."""
        is_entering = self.is_partial[rows]
        if is_entering.any():
            self._grow(rows[is_entering], observed, observed_rows[is_entering])

        centre, sides = observed.uncut(observed_rows, self.sides[rows])
        hits = self.hits[rows] + 1
        residual = centre - self.centre[rows]
        elapsed_s = time_s - self.last_seen_s[rows]
        position_gain, velocity_gain = _filter_gains(hits, elapsed_s)
        velocity_gain = np.maximum(velocity_gain, min_velocity_gain)

        self.centre[rows] += position_gain * residual
        self.velocity[rows] += velocity_gain * residual / np.maximum(elapsed_s, _MIN_ELAPSED_S)
        self.sides[rows] += position_gain**2 * (sides - self.sides[rows])  # sizes change slowly, so are smoothed more
        if self.is_oriented and observed.is_oriented:
            to_visible_centre = observed.centre[observed_rows] - centre
            self.corner_offsets[rows] = observed.corner_offsets[observed_rows] + to_visible_centre[:, None]

        class_votes = self.class_votes[rows] + observed.class_votes[observed_rows]
        self.class_votes[rows] = class_votes
        self.class_id[rows] = class_votes.argmax(axis=1)
        self.confidence[rows] = observed.confidence[observed_rows]
        self.cut_side[rows] = observed.cut_side[observed_rows]
        self.last_seen_s[rows] = time_s
        self.hits[rows] = hits

    def update_scores(self, matched_rows: np.ndarray, matched_scores: np.ndarray, step_s: float) -> None:
        """For a frame that was searched whole, so that every track but `matched_rows` was missed and scores 0."""
        scores = np.zeros(len(self))
        scores[matched_rows] = matched_scores
        self.relative_score = self.relative_score + _SCORE_SMOOTHING * (scores - self.relative_score)
        gained = frame_weight(step_s) * (scores - BREAK_EVEN_SCORE)
        self.confirmation_score = np.maximum(self.confirmation_score + gained, 0)

    def stop_standing_tracks(self, time_s: float) -> None:
        is_slow = np.abs(self.velocity) < _STANDING_SIZES_PER_S * size_px(self.sides)
        is_unseen = self.last_seen_s < time_s - _STANDING_AFTER_S
        self.velocity[is_slow & is_unseen] = 0

    def confirm(self, ids: Iterator[int], is_eligible: np.ndarray | bool = True) -> None:
        """Give the next of `ids` to each tentative track whose confirmation score is high enough."""
        is_confirmed_now = is_eligible & (self.tracker_id == 0) & (self.confirmation_score >= _SCORE_TO_CONFIRM)
        count = int(is_confirmed_now.sum())
        self.tracker_id[is_confirmed_now] = list(itertools.islice(ids, count))

    def as_detections(self, rows: np.ndarray, frame_wh: np.ndarray, truncated: bool, time_s: float) -> Detections:
        """These rows, most confident first. `xyxy` is clipped to the frame, and oriented corners are not."""
        rows = rows[np.argsort(-self.confidence[rows], kind="stable")]
        if self.is_oriented:
            corner_points = self.centre[rows, None] + self.corner_offsets[rows]
            corners = _as_xy(corner_points).reshape(-1, 4, 2).astype(np.float32)
            xyxy = bounds_of(corners)
        else:
            corners = None
            xyxy = self.xyxy(rows)
        upper_limits = np.concatenate([frame_wh, frame_wh])
        return Detections(
            xyxy=np.minimum(np.maximum(xyxy, 0), upper_limits).astype(np.float32),
            confidence=self.confidence[rows],
            class_id=self.class_id[rows],
            truncated=truncated,
            tracker_id=self.tracker_id[rows],
            carried=self.last_seen_s[rows] != time_s,
            xyxyxyxy=corners,
        )

    def _grow(self, rows: np.ndarray, observed: "Tracks", observed_rows: np.ndarray) -> None:
        """The box of an object that is entering the frame grows towards the edge, which must not count as motion."""
        is_still_partial = observed.is_partial[observed_rows]
        cut_side = np.where(is_still_partial, observed.cut_side[observed_rows], self.cut_side[rows])
        shift, growth = _extend_past_cut(self.sides[rows], observed.sides[observed_rows], cut_side)
        self.centre[rows] += shift
        self.sides[rows] += growth
        self.is_partial[rows] = is_still_partial


def frame_weight(since_last_search_s: float | np.ndarray) -> np.ndarray:
    """How many frames an observation or a miss counts for, in the confirmation score."""
    return np.minimum(np.maximum(since_last_search_s * _REFERENCE_FPS, 1), _MAX_FRAME_WEIGHT)


def size_px(sides: np.ndarray) -> np.ndarray:
    """The object size, which is the unit of most distances here: the square root of the box's area."""
    return np.maximum(np.sqrt(sides.real * sides.imag), _MIN_SIZE_PX)


def _filter_gains(hits: np.ndarray, elapsed_s: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The position gain (alpha) and the velocity gain (beta).

    They start as those of a least-squares line through all n observations, 2(2n - 1) / n(n + 1) and 6 / n(n + 1), and
    fall to a floor. Beta has 6 added to its denominator, which damps the first, noisy estimates of the velocity.
    """
    denominator = hits * (hits + 1)
    position_floor = np.minimum(_MIN_POSITION_GAIN + _POSITION_GAIN_PER_S * elapsed_s, 1)
    position_gain = np.maximum((4 * hits - 2) / denominator, position_floor)
    velocity_gain = np.maximum(6 / (denominator + 6), _MIN_VELOCITY_GAIN)
    return position_gain, velocity_gain


def _extend_past_cut(
    sides: np.ndarray, larger_sides: np.ndarray, cut_side: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The change in the centre and in the sides, if boxes grow to `larger_sides` on their cut sides alone."""
    direction_xy = _as_xy(cut_side)
    growth_wh = np.maximum(_as_xy(larger_sides - sides), 0) * np.abs(direction_xy)
    return _as_points(growth_wh * direction_xy) / 2, _as_points(growth_wh)


def _as_xy(points: np.ndarray) -> np.ndarray:
    return points.view(np.float64).reshape(-1, 2)


def _as_points(xy: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(xy).view(np.complex128).ravel()
