"""The public Focus. For each frame it finds the camera's motion, chooses tiles, searches them and updates tracks."""

import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.errors import InputError
from aeroedge.core.frame import Frame, as_frame
from aeroedge.core.option_names import option
from aeroedge.core.stretch import Stretcher
from aeroedge.runtime.detector import DEFAULT_CONFIDENCE, Detector
from aeroedge.runtime.tiles import merge
from aeroedge.tracking.duplicates import people_among
from aeroedge.tracking.focus.budget import Budget
from aeroedge.tracking.focus.carrying import Carrier
from aeroedge.tracking.focus.planner import Planner
from aeroedge.tracking.observations import checked_thresholds
from aeroedge.tracking.picture_motion import (
    NO_MOTION,
    GroundMotion,
    Thumbnail,
    can_copy_to_host,
    motion_between,
    thumbnail_of,
)
from aeroedge.tracking.tracker import DEFAULT_STEP_S, FORGET_AFTER_S

Passes = int | Literal["auto"]
MAX_PASSES = 1024
_KEPT_SWEEPS = 2  # coverage and unseen tracks are kept this long, so that each spot is searched again in that time
_MAX_EXTRAPOLATED_FRAMES = 5  # where the ground shows no motion, the last motion is repeated for so many frames


def check_passes(passes: Passes, tile: bool | None = None) -> None:
    is_integer = isinstance(passes, Integral) and not isinstance(passes, bool)
    is_valid_count = is_integer and 1 <= int(passes) <= MAX_PASSES
    if not (is_valid_count or passes == "auto"):
        raise InputError(f"focus is {passes!r}. Give the passes for each frame, from 1 to {MAX_PASSES}, or auto.")
    if tile is False:
        raise InputError(
            f"{option('focus')} searches tiles, and {option('tile', False)} forbids them. Leave one of the two out."
        )


class _MotionEstimator:
    """The ground's motion from each frame to the next."""

    def __init__(self) -> None:
        self._thumbnail: Thumbnail | None = None
        self._last_motion = NO_MOTION
        self._extrapolated_frames = 0

    def update(self, frame: Frame) -> GroundMotion | None:
        """None once the motion has been unknown for too long."""
        previous = self._thumbnail
        self._thumbnail = thumbnail_of(frame)
        motion = motion_between(previous, self._thumbnail) if previous and self._thumbnail else None
        if motion:
            self._last_motion = motion
            self._extrapolated_frames = 0
        else:
            self._extrapolated_frames += 1
        return self._last_motion if self._extrapolated_frames <= _MAX_EXTRAPOLATED_FRAMES else None


@dataclass
class _VideoState:
    """All that is dropped when a frame does not continue the video."""

    frame_hw: tuple[int, int]
    planner: Planner
    carrier: Carrier
    motion_estimator: _MotionEstimator
    frame_times_s: deque[float]


class Focus:
    """Finds objects in large video frames with a few passes each. Call it with one camera's frames, in order.

    `passes` is the budget for a frame, or "auto" to fit it to a live camera's rate. `confidence` and `ids` are as for
    Tracker, so give the detector 0.4 of that threshold; and open it with tile=True.
    """

    def __init__(
        self,
        detector: Detector,
        passes: Passes = 4,
        confidence: float | Sequence[float] = DEFAULT_CONFIDENCE,
        *,
        ids: Iterator[int] | None = None,
    ) -> None:
        check_passes(passes)
        self._detector = detector
        self._ids = itertools.count(1) if ids is None else ids
        self._stretch = Stretcher()
        self._thresholds = checked_thresholds(confidence)
        self._budget = Budget()
        self._fixed_passes = None if passes == "auto" else int(passes)
        self._video: _VideoState | None = None
        self.time_s = 0.0  # of the latest frame
        self.regions = np.zeros((0, 4), int)  # the corners of the regions that were searched in it
        self.sweep_frames = 0  # the longest that a spot in view may wait for a search, at its budget
        self.longest_unseen_s = 0.0  # the longest that any spot has waited

    @property
    def open_ids(self) -> set[int]:
        """The ids of the tracks that may yet be in the output."""
        return set(self._video.carrier.tracks.tracker_id.tolist()) if self._video else set()

    def __call__(self, image: Any, time_s: float | None = None) -> Detections:
        """Every object in view. `carried` marks those not seen in this frame; `tracker_id` is 0 until confirmed.

        `time_s` defaults to the Frame's own, or else to a thirtieth of a second after the last.
        """
        started_s = time.perf_counter()
        frame = as_frame(image, self._stretch)
        video, step_s = self._begin_frame(frame, frame.time_s if time_s is None else time_s)
        planner = video.planner
        carrier = video.carrier
        budgeted_passes = self._budget.passes if self._fixed_passes is None else self._fixed_passes
        passes = min(budgeted_passes, len(planner.regions))
        self.sweep_frames = planner.sweep_frames(passes)
        kept_frames = _KEPT_SWEEPS * self.sweep_frames

        measured_motion = video.motion_estimator.update(frame)
        ground_motion = NO_MOTION if measured_motion is None else measured_motion
        planner.coverage.advance(ground_motion, kept_frames)
        carrier.advance(ground_motion, self.time_s)

        object_count = int(carrier.tracks.has_passed_threshold.sum())
        chosen = planner.choose(passes, _track_priority(planner, carrier, step_s), object_count)
        self.regions = planner.regions[chosen]
        self._update_longest_unseen(video)

        search_started_s = time.perf_counter()
        boxes = self._detector.search(frame, self.regions)
        search_s = time.perf_counter() - search_started_s

        max_detections = self._detector.max_detections
        merged = merge(boxes, self.regions, frame.size_hw, max_detections)
        carrier.observe(
            merged,
            tiles=self.regions[chosen < len(planner.tiles)],
            with_whole_frame=bool(chosen[-1] == len(planner.regions) - 1),
            forget_after_s=max(FORGET_AFTER_S, kept_frames * step_s),
        )
        found = carrier.detections(merged.found.truncated, knows_camera_motion=measured_motion is not None)

        other_s = time.perf_counter() - started_s - search_s
        self._budget.update(step_s, frame.dropped, pass_s=search_s / passes, other_s=other_s)
        if len(found) > max_detections:
            return replace(found[:max_detections], truncated=True)
        return found

    def _begin_frame(self, frame: Frame, time_s: float | None) -> tuple[_VideoState, float]:
        """Set the time. Returns the state, which is new if this frame cannot follow the last, and a step above zero."""
        if not can_copy_to_host(frame):
            raise InputError(
                f"The frame is a {type(frame.planes[0]).__name__}, and Focus reads the camera's motion on the host. "
                "Pass a NumPy array, a lent frame, or a frame from aeroedge.open_source."
            )
        frame_hw = self._detector.size_hw(frame)
        if time_s is None:
            step_s = DEFAULT_STEP_S
            self.time_s += step_s
        else:
            step_s = time_s - self.time_s
            self.time_s = time_s

        follows_in_time = 0 <= step_s < FORGET_AFTER_S
        if self._video is None or self._video.frame_hw != frame_hw or not follows_in_time:
            self._video = self._new_video(frame_hw)
            return self._video, DEFAULT_STEP_S
        return self._video, step_s if step_s > 0 else DEFAULT_STEP_S

    def _new_video(self, frame_hw: tuple[int, int]) -> _VideoState:
        planner = Planner(frame_hw, self._detector.tiling)
        is_person = people_among(self._detector.class_names)
        longest_sweep_frames = planner.sweep_frames(passes=1)
        return _VideoState(
            frame_hw=frame_hw,
            planner=planner,
            carrier=Carrier(self._thresholds, is_person, frame_hw, self._ids),
            motion_estimator=_MotionEstimator(),
            frame_times_s=deque(maxlen=_KEPT_SWEEPS * longest_sweep_frames),
        )

    def _update_longest_unseen(self, video: _VideoState) -> None:
        """The planner counts in frames. Those may come unevenly, so their own times are looked up."""
        times_s = video.frame_times_s
        times_s.append(self.time_s)
        wait_start = max(len(times_s) - 1 - video.planner.longest_wait_frames, 0)
        self.longest_unseen_s = max(self.longest_unseen_s, self.time_s - times_s[wait_start])


def _track_priority(planner: Planner, carrier: Carrier, step_s: float) -> np.ndarray:
    """For each of the planner's regions, the summed urgency of the tracks that it would show, in frames."""
    urgency_frames = carrier.urgency_s() / step_s
    priority = np.zeros(len(planner.regions))
    np.add.at(priority, planner.tile_of(carrier.tracks.centre), urgency_frames)
    priority[len(planner.tiles) :] = urgency_frames[carrier.tracks.seen_in_whole_frame].sum()
    return priority
