"""Running one feed: from its frames to tracked and geolocated boxes."""

import threading
from collections.abc import Collection, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from aeroedge.core.detections import Detections
from aeroedge.core.frame import Frame
from aeroedge.flight.locator import Locator
from aeroedge.runtime.backends.select import CPU_BACKENDS
from aeroedge.runtime.detector import Detector
from aeroedge.tracking.focus.focus import Focus
from aeroedge.tracking.ledger import Ledger
from aeroedge.tracking.tracker import Tracker
from aeroedge.video.sources.live import LiveSource
from aeroedge.workflows.pipeline.feed import Feed
from aeroedge.workflows.pipeline.reading import await_first_frame, detect_skipping_failures, read_footage
from aeroedge.workflows.pipeline.selection import Selection


class FrameDetections(NamedTuple):
    frame: Frame
    found: Detections  # what the per-frame outputs and callbacks get
    hidden_tracks: Detections | None = None  # the tracks to count objects by, where `found` is not those tracks
    tracker_time_s: float = 0.0
    open_track_ids: Collection[int] = ()  # the tracks that the tracker still follows


@dataclass(kw_only=True)
class FeedRunner:
    """A feed, with all that one run has opened for it, and that run's statistics."""

    feed: Feed
    detector: Detector
    selection: Selection
    locator: Locator | None
    ledger: Ledger
    object_ids: Iterator[int]  # shared by all feeds, so that ids are unique within the run
    shows_tracks: bool  # whether the outputs get the tracker's boxes, in place of the detector's

    errors: list[str] = field(default_factory=list)  # to report at the end of the run
    failed_frames: list[int] = field(default_factory=list)  # indices
    gaps: int = 0
    # These two are counted only with `focus`.
    passes: int = 0
    longest_unseen_s: float = 0.0

    def detections(self, stop: threading.Event, duration_s: float | None) -> Generator[FrameDetections, None, None]:
        """Close the generator to close a camera."""
        detect = self._detect_with_focus if self.feed.focus else self._detect_in_whole_frames
        with self._open_frames(stop, duration_s) as frames:
            for detected in detect(frames):
                if self.shows_tracks and detected.hidden_tracks is not None:
                    detected = detected._replace(found=detected.hidden_tracks, hidden_tracks=None)
                if self.locator:
                    detected = detected._replace(found=self.locator(detected.frame, detected.found))
                yield detected

                time_s = detected.frame.time_s
                is_time_up = duration_s is not None and time_s is not None and time_s >= duration_s
                if is_time_up or stop.is_set():
                    break

    @contextmanager
    def _open_frames(self, stop: threading.Event, duration_s: float | None) -> Iterator[Iterator[Frame]]:
        if self.feed.footage is not None:
            yield read_footage(self.feed.footage, self.errors)
            return
        is_on_gpu = self.detector.backend not in CPU_BACKENDS
        live = LiveSource(str(self.feed.source), zero_copy=is_on_gpu, stop=stop)
        try:
            with closing(iter(live)) as frames:
                yield await_first_frame(live, frames, duration_s)
        finally:
            self.gaps = live.gaps

    def _detect_in_whole_frames(self, frames: Iterator[Frame]) -> Iterator[FrameDetections]:
        detector = self.detector
        selection = self.selection
        tracker = None
        if self.feed.is_tracked:
            tracker = Tracker(selection.thresholds.tolist(), detector.class_names, ids=self.object_ids)
        # Files are read ahead for throughput. A camera is not, so that each frame is its newest.
        stream = None if self.feed.footage is None else detector.stream

        for frame, boxes in detect_skipping_failures(frames, detector, self.failed_frames, stream=stream):
            found = selection.above_thresholds(boxes, detector.max_detections)
            if tracker is None:
                yield FrameDetections(frame, found)
                continue
            tracks = tracker(boxes, frame.time_s, frame)
            yield FrameDetections(
                frame,
                found,
                hidden_tracks=selection.of_wanted_classes(tracks),
                tracker_time_s=tracker.time_s,
                open_track_ids=tracker.open_ids,
            )

    def _detect_with_focus(self, frames: Iterator[Frame]) -> Iterator[FrameDetections]:
        assert self.feed.focus
        focus = Focus(self.detector, self.feed.focus, self.selection.thresholds.tolist(), ids=self.object_ids)
        for frame, boxes in detect_skipping_failures(frames, focus, self.failed_frames):
            self.passes += len(focus.regions)
            self.longest_unseen_s = focus.longest_unseen_s
            found = self.selection.of_wanted_classes(boxes)
            is_confirmed = found.tracker_id != 0
            yield FrameDetections(
                frame,
                found=replace(found, tracker_id=None),
                hidden_tracks=found[is_confirmed],
                tracker_time_s=focus.time_s,
                open_track_ids=focus.open_ids,
            )
