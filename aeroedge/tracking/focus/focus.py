"""The public Focus: each frame's camera motion, choice of tiles, search and tracks, in that order."""

import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.errors import InputError
from aeroedge.core.frame import Frame, as_frame
from aeroedge.core.stretch import Stretcher
from aeroedge.runtime.detector import DEFAULT_CONFIDENCE, Detector
from aeroedge.runtime.tiles import merge
from aeroedge.tracking.doubles import people_among
from aeroedge.tracking.focus.budget import Budget
from aeroedge.tracking.focus.carrying import Carrier
from aeroedge.tracking.focus.planner import Planner
from aeroedge.tracking.picture_motion import (
    NO_MOTION,
    GroundMotion,
    Thumbnail,
    can_be_copied,
    motion_between,
    thumbnail_of,
)
from aeroedge.tracking.sightings import checked_thresholds
from aeroedge.tracking.tracker import FORGET_AFTER_S, UNTIMED_STEP_S

Passes = int | Literal["auto"]
MOST_PASSES = 1024
_MOST_GUESSED_FRAMES = 5  # in which the ground shows too little, and the camera is taken to go on as it did


def check_passes(passes: Passes, tile: bool | None = None) -> None:
    is_count = isinstance(passes, Integral) and not isinstance(passes, bool) and 1 <= int(passes) <= MOST_PASSES
    if not (is_count or passes == "auto"):
        raise InputError(f"focus is {passes!r}. Give the passes for each frame, from 1 to {MOST_PASSES}, or auto.")
    if tile is False:
        raise InputError("--focus searches tiles, and --no-tile forbids them. Leave one of the two out.")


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
        self._detector, self._ids, self._stretch = detector, ids or itertools.count(1), Stretcher()
        self._thresholds = checked_thresholds(confidence)
        self._budget = Budget()
        self._fixed_passes = None if passes == "auto" else int(passes)
        self._frame_hw: tuple[int, int] | None = None
        self.time_s = 0.0
        self.regions = np.zeros((0, 4), int)  # the corners of those that the last frame searched
        self.sweep_frames = 0  # the most that a spot in view may wait for a look, at the last frame's budget
        self.longest_unseen_s = 0.0  # the most that any has waited

    @property
    def open_ids(self) -> set[int]:
        """Of the objects that may yet be shown."""
        return set(self._carrier.tracks.tracker_id.tolist()) if self._frame_hw else set()

    def __call__(self, image: Any, time_s: float | None = None) -> Detections:
        """Every object in view. `carried` marks those not seen in this frame; `tracker_id` is 0 until confirmed.

        `time_s` defaults to the Frame's own, or else to a thirtieth of a second after the last.
        """
        started_s, frame = time.perf_counter(), as_frame(image, self._stretch)
        step_s = self._move_on(frame, frame.time_s if time_s is None else time_s)
        planner, carrier = self._planner, self._carrier
        passes = min(self._fixed_passes or self._budget.passes, len(planner.regions))
        self.sweep_frames = sweep_frames = planner.sweep_frames(passes)
        ground_motion = self._ground_motion(frame)
        planner.coverage.advance(ground_motion or NO_MOTION, kept_frames=2 * sweep_frames)
        carrier.advance(ground_motion or NO_MOTION, self.time_s)

        chosen = planner.choose(passes, self._worth_for_tracks(step_s), int(carrier.tracks.has_passed.sum()))
        self.regions = planner.regions[chosen]
        self._note_wait(planner.oldest_frames)
        search_started_s = time.perf_counter()
        boxes = self._detector.search(frame, self.regions)
        search_s = time.perf_counter() - search_started_s

        limit = self._detector.max_detections
        merged = merge(boxes, self.regions, frame.size_hw, limit)
        is_tile = chosen < len(planner.tiles)
        forget_after_s = max(FORGET_AFTER_S, 2 * sweep_frames * step_s)
        with_whole_frame = bool(chosen[-1] == len(planner.regions) - 1)
        carrier.observe(merged, self.regions[is_tile], with_whole_frame, forget_after_s)
        found = carrier.shown(merged.found.truncated, knows_camera_motion=ground_motion is not None)
        self._budget.note(step_s, frame.dropped, search_s / passes, time.perf_counter() - started_s - search_s)
        return found if len(found) <= limit else replace(found[:limit], truncated=True)

    def _move_on(self, frame: Frame, time_s: float | None) -> float:
        """Returns the time since the last frame. What is known is dropped if this frame cannot follow that one."""
        if not can_be_copied(frame):
            raise InputError(
                f"The frame is a {type(frame.planes[0]).__name__}, and Focus reads the camera's motion on the host. "
                "Pass a NumPy array, a lent frame, or a frame from aeroedge.open_source."
            )
        frame_hw = self._detector.size_hw(frame)
        step_s = UNTIMED_STEP_S if time_s is None else time_s - self.time_s
        self.time_s = self.time_s + step_s if time_s is None else time_s
        if frame_hw != self._frame_hw or not 0 <= step_s < FORGET_AFTER_S:
            self._start(frame_hw)
            return UNTIMED_STEP_S
        return step_s or UNTIMED_STEP_S

    def _start(self, frame_hw: tuple[int, int]) -> None:
        is_person = people_among(self._detector.class_names)
        self._frame_hw, self._planner = frame_hw, Planner(frame_hw, self._detector.tiling)
        self._carrier = Carrier(self._thresholds, is_person, frame_hw, self._ids)
        self._times_s: deque[float] = deque(maxlen=2 * self._planner.sweep_frames(passes=1))
        self._thumbnail: Thumbnail | None = None
        self._last_motion, self._guessed_frames = NO_MOTION, 0

    def _ground_motion(self, frame: Frame) -> GroundMotion | None:
        before, self._thumbnail = self._thumbnail, thumbnail_of(frame)
        if before and self._thumbnail and (motion := motion_between(before, self._thumbnail)):
            self._last_motion, self._guessed_frames = motion, 0
        else:
            self._guessed_frames += 1
        return self._last_motion if self._guessed_frames <= _MOST_GUESSED_FRAMES else None

    def _note_wait(self, frames: int) -> None:
        """Frames may come unevenly, so their own times count."""
        self._times_s.append(self.time_s)
        since_s = self._times_s[max(len(self._times_s) - 1 - frames, 0)]
        self.longest_unseen_s = max(self.longest_unseen_s, self.time_s - since_s)

    def _worth_for_tracks(self, step_s: float) -> np.ndarray:
        planner, carrier = self._planner, self._carrier
        doubt_frames = carrier.doubt_s() / step_s
        worth = np.zeros(len(planner.regions))
        np.add.at(worth, planner.tile_of(carrier.tracks.centre), doubt_frames)
        worth[len(planner.tiles) :] = doubt_frames[carrier.tracks.shows_in_whole_frame].sum()
        return worth
