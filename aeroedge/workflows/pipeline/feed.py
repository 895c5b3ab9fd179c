"""One source with its engine: from its frames to tracked and placed boxes."""

import threading
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from aeroedge.core.detections import Detections
from aeroedge.core.frame import Frame
from aeroedge.core.prepared import Backend
from aeroedge.flight.camera import Camera
from aeroedge.flight.locator import Locator
from aeroedge.runtime.backends.select import CPU_BACKENDS
from aeroedge.runtime.detector import Detector
from aeroedge.tracking.focus.focus import Focus, Passes
from aeroedge.tracking.sightings import WEAKEST_SHARE
from aeroedge.tracking.tracker import Tracker
from aeroedge.video.sources.images import is_image
from aeroedge.video.sources.live import LiveSource
from aeroedge.video.sources.opening import FrameSource
from aeroedge.workflows.pipeline.reading import joined, past_bad_frames, until_damage
from aeroedge.workflows.pipeline.selection import Confidence, Selection


@dataclass(frozen=True)
class DetectorOptions:
    engine: str | Path
    iou: float | None
    max_detections: int
    backend: Backend | None
    tile: bool | None


class Step(NamedTuple):
    frame: Frame
    found: Detections  # as the outputs for each frame show it
    counted: Detections | None  # what makes the objects, where that is not `found`
    time_s: float = 0.0  # the tracker's
    open_ids: Collection[int] = ()


@dataclass
class Feed:
    name: str
    source: str | Path
    files: FrameSource | None  # None for a camera
    options: DetectorOptions
    classes: str | Sequence[str] | None
    confidence: Confidence
    track: bool
    lens: Camera | None
    lens_file: str | Path | None
    focus: Passes | None = None
    faults: list[str] = field(default_factory=list)
    failed_frames: list[int] = field(default_factory=list)
    gaps: int = 0
    passes: int = 0  # with `focus`: over all frames
    longest_unseen_s: float = 0.0

    @property
    def is_video(self) -> bool:
        return not self.files or not is_image(self.files.files[0])

    @property
    def is_followed(self) -> bool:
        """Video always is, so that its objects can be counted. Images are when they are said to be its frames."""
        return self.is_video or bool(self.track and self.files and len(self.files) > 1)

    def detector_threshold(self, selection: Selection) -> float:
        return selection.lowest * (WEAKEST_SHARE if self.is_followed else 1)

    def steps(
        self,
        detector: Detector,
        selection: Selection,
        locator: Locator | None,
        ids: Iterator[int],
        shows_tracks: bool,
        stop: threading.Event,
        duration_s: float | None,
    ) -> Generator[Step, None, None]:
        with ExitStack() as owner:
            if self.files:
                frames = until_damage(self.files, self.faults)
            else:
                live = LiveSource(str(self.source), zero_copy=detector.backend not in CPU_BACKENDS, stop=stop)
                owner.callback(lambda: setattr(self, "gaps", live.gaps))
                frames = joined(owner, live, duration_s)
            search = self._focused if self.focus else self._searched_whole
            for step in search(detector, frames, selection, ids):
                if step.counted is not None and shows_tracks:
                    step = step._replace(found=step.counted, counted=None)
                yield step._replace(found=locator(step.frame, step.found)) if locator else step
                if stop.is_set() or (duration_s and (step.frame.time_s or 0) >= duration_s):
                    break

    def _searched_whole(
        self, detector: Detector, frames: Iterator[Frame], selection: Selection, ids: Iterator[int]
    ) -> Iterator[Step]:
        tracker = Tracker(selection.thresholds.tolist(), detector.class_names, ids=ids) if self.is_followed else None
        stream = detector.stream if self.files else None
        for frame, boxes in past_bad_frames(detector, stream, frames, self.failed_frames):
            found = selection.sure_ones(boxes, detector.max_detections)
            if tracker:
                tracked = selection.of_wanted_classes(tracker(boxes, frame.time_s, frame))
                yield Step(frame, found, tracked, tracker.time_s, tracker.open_ids)
            else:
                yield Step(frame, found, None)

    def _focused(
        self, detector: Detector, frames: Iterator[Frame], selection: Selection, ids: Iterator[int]
    ) -> Iterator[Step]:
        assert self.focus
        focus = Focus(detector, self.focus, selection.thresholds.tolist(), ids=ids)
        for frame, boxes in past_bad_frames(focus, None, frames, self.failed_frames):
            self.passes += len(focus.regions)
            self.longest_unseen_s = focus.longest_unseen_s
            found = selection.of_wanted_classes(boxes)
            confirmed = found[found.tracker_id != 0]
            yield Step(frame, replace(found, tracker_id=None), confirmed, focus.time_s, focus.open_ids)
