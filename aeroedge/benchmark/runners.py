"""An engine as the benchmark drives it: on whole frames, in tiles, or with a budget of passes."""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from aeroedge.benchmark import loads
from aeroedge.core.detections import Detections
from aeroedge.core.frame import Frame
from aeroedge.evaluation.agreement import objects_kept
from aeroedge.runtime.detector import DEFAULT_CONFIDENCE, Detector
from aeroedge.tracking.focus.focus import Focus
from aeroedge.tracking.observations import MIN_RELATIVE_SCORE

_FRAMES_COMPARED = 4  # with all tiles, which may take seconds for each


class Runner:
    """Calling it with a number detects in one of the frames."""

    def __init__(self, owner: ExitStack, engine: Path, frames: Sequence[Frame], tile: bool | None) -> None:
        self.detector = owner.enter_context(Detector(engine, tile=tile))
        self.frames = frames

    def __call__(self, number: int) -> Detections:
        return self.detector(self.frames[number % len(self.frames)])

    def flat_out_fps(self, seconds: float) -> float:
        return loads.flat_out_fps(self.detector, self.frames, seconds)

    @property
    def passes(self) -> float | None:
        """For a frame, on average; None without tiles."""
        if not self.detector.tile:
            return None
        return float(np.mean([len(self.detector.tiling.regions(frame.size_hw)) for frame in self.frames]))

    def frames_of_one_pass(self) -> Sequence[Frame]:
        """What the network is given in one pass: each frame, or one tile of it."""
        if not self.detector.tile:
            return self.frames
        tiles = []
        for frame in self.frames:
            last_region = self.detector.tiling.regions(frame.size_hw)[-1]
            tiles.append(frame.cropped(*last_region.tolist()))
        return tiles


class FocusRunner(Runner):
    """The frames are consecutive ones. They are played forwards and backwards, so that the flight never jumps."""

    def __init__(self, owner: ExitStack, engine: Path, frames: Sequence[Frame], passes: int, camera_fps: float) -> None:
        detector = Detector(engine, tile=True, confidence=MIN_RELATIVE_SCORE * DEFAULT_CONFIDENCE)
        self.detector = owner.enter_context(detector)
        self.frames = frames
        self.focus = Focus(detector, passes)
        self._played = itertools.cycle([*frames, *frames[-2:0:-1]])
        self._times_s = itertools.count(step=1 / camera_fps)
        self._last_frame = frames[0]

    def __call__(self, number: int) -> Detections:
        self._last_frame = next(self._played)
        return self.focus(self._last_frame, next(self._times_s))

    def flat_out_fps(self, seconds: float) -> float:
        return loads.calls_a_second(self, seconds)

    @property
    def passes(self) -> float:
        return len(self.focus.regions)

    def share_of_all_tiles(self) -> float | None:
        """Of the objects that a search of all tiles finds, the share that focus shows. None if it finds none."""
        for number in range(self.focus.sweep_frames):  # until every tile has been searched once
            self(number)
        kept = total = 0.0
        for number in range(_FRAMES_COMPARED):
            with_focus = self(number)
            with_all_tiles = self.detector(self._last_frame)
            frame_kept, frame_total = objects_kept(with_all_tiles, with_focus, DEFAULT_CONFIDENCE)
            kept += frame_kept
            total += frame_total
        return round(kept / total, 4) if total else None
