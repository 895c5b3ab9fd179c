"""Running a detector over a source: tracking and placing what it finds, and writing that down."""

import itertools
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.errors import EngineError, InputError
from aeroedge.core.frame import Frame
from aeroedge.core.notices import warn
from aeroedge.core.prepared import Backend
from aeroedge.core.progress import Progress, silent
from aeroedge.core.stamp import Stamp
from aeroedge.flight.camera import read_camera
from aeroedge.flight.locator import Locator
from aeroedge.flight.tracker import Tracker
from aeroedge.runtime.backends.select import CPU_BACKENDS
from aeroedge.runtime.decode import not_finite_error
from aeroedge.runtime.detector import DEFAULT_CONFIDENCE, DEFAULT_IOU, DEFAULT_MAX_DETECTIONS, Detector
from aeroedge.video.addresses import is_camera
from aeroedge.video.sources.images import is_image
from aeroedge.video.sources.live import LiveSource
from aeroedge.video.sources.opening import FrameSource, open_files
from aeroedge.workflows.destinations import Targets, parse_destinations
from aeroedge.workflows.outputs import Outputs
from aeroedge.workflows.ready_engine import ready_engine

_log = logging.getLogger("aeroedge")
Result = tuple[Frame, Detections]
_MOST_FAILURES_IN_A_ROW = 30


@dataclass
class DetectSummary:
    backend: str
    frames: int = 0
    truncated_frames: int = 0
    by_class: Counter[str] = field(default_factory=Counter)
    elapsed_s: float = 0.0  # decoding and writing included
    dropped_frames: int = 0  # passed over for newer ones
    failed_frames: int = 0  # for which the network gave NaN or infinity
    gaps: int = 0
    tracks: int = 0
    located: int = 0  # detections that have a position
    unlocated_frames: Counter[str] = field(default_factory=Counter)  # by cause
    written: list[str] = field(default_factory=list)
    left_out: dict[str, int] = field(default_factory=dict)  # frames that an output was too slow for

    def count(self, frame: Frame, found: Detections, class_names: Sequence[str]) -> None:
        self.frames += 1
        self.truncated_frames += found.truncated
        self.dropped_frames += frame.dropped
        self.by_class.update(class_names[class_id] for class_id in found.class_id.tolist())
        if found.tracker_id is not None:
            self.tracks = int(found.tracker_id.max(initial=self.tracks))
        if found.latitude is not None:
            self.located += int(np.isfinite(found.latitude).sum())


def detect(
    engine: str | Path,
    source: str | Path,
    *,
    jsonl: Targets = None,
    video: Targets = None,
    images: str | Path | None = None,
    geojson: str | Path | None = None,
    replace: bool = False,
    confidence: float = DEFAULT_CONFIDENCE,
    iou: float = DEFAULT_IOU,
    max_detections: int = DEFAULT_MAX_DETECTIONS,
    backend: Backend | None = None,
    tile: bool = False,
    track: bool = False,
    pose: str | Path | None = None,
    camera: str | Path | None = None,
    ground_height_m: float = 0.0,
    video_start: str | float | None = None,
    duration_s: float | None = None,
    stop: threading.Event | None = None,
    progress: Progress = silent,
) -> DetectSummary:
    """Detect in an image, a folder, a video or a camera, and write the results. docs/runtime.md lists the options.

    It ends with the source, after `duration_s`, or when `stop` is set. If part of the source is damaged, the network
    fails on a frame or no frame can be placed, all else is still written, and then an InputError says so.
    """
    files, stop = None if is_camera(source) else open_files(source), stop or threading.Event()
    is_video = not files or not is_image(files.files[0])
    destinations = parse_destinations(jsonl=jsonl, geojson=geojson, video=video, images=images)
    outputs = Outputs(destinations, source, files, (engine, pose, camera), replace)
    _check_duration(duration_s, files)
    if geojson and is_video and not pose:
        raise InputError("--geojson needs --pose and --camera, since only DJI photos carry their own pose.")
    if camera and files and is_video and not pose:
        raise InputError("For a video file, --camera does nothing without --pose. Add the flight's .tlog.")
    places = pose or geojson or (camera and not is_video)
    if not places and (ground_height_m or video_start is not None):
        raise InputError("--ground-height and --video-start are for map positions. Add --pose or --geojson.")
    tracker, faults = Tracker() if track or (geojson and is_video) else None, list[str]()
    with ExitStack() as owner:
        owner.enter_context(outputs)
        locator, lens = None, read_camera(camera) if camera else None
        if places:
            locator = Locator(pose, lens, ground_height_m=ground_height_m, video_start=video_start)
            owner.enter_context(locator)
        engine = ready_engine(engine, backend, progress)
        detector = owner.enter_context(
            Detector(engine, confidence=confidence, iou=iou, max_detections=max_detections, backend=backend, tile=tile)
        )
        names, summary = detector.class_names, DetectSummary(detector.backend)
        if files:
            frames, is_live = _until_damage(files, faults), False
        else:
            live = LiveSource(str(source), zero_copy=detector.backend not in CPU_BACKENDS, stop=stop)
            frames, is_live = _join(owner, live, duration_s)
        started = time.perf_counter()
        for frame, found in _past_bad_frames(detector, frames, summary, reads_ahead=bool(files)):
            found = tracker(found, frame.time_s) if tracker else found
            found = locator(frame, found) if locator else found
            if not summary.frames:
                outputs.start(names, lossless=not is_live)
            outputs.write(frame, Stamp.of(frame, lens.video_delay_s if lens else 0.0), found)
            summary.count(frame, found, names)
            progress("Detecting", summary.frames, len(files) if files else None)
            if stop.is_set() or outputs.cannot_go_on or (duration_s and (frame.time_s or 0) >= duration_s):
                break
        summary.gaps = 0 if files else live.gaps
        outputs.lacks_frames = summary.failed_frames > 0
        if faults and not summary.frames:
            raise InputError(faults[0])
    summary.elapsed_s = time.perf_counter() - started
    return _concluded(summary, outputs, locator, faults)


def _check_duration(duration_s: float | None, files: FrameSource | None) -> None:
    if duration_s is not None and not duration_s > 0:
        raise InputError(f"The duration is {duration_s}. Give a number of seconds above zero.")
    if duration_s and files and not files.fps:
        raise InputError(f"--duration counts seconds of video, and {files.files[0]} has no times. Leave it out.")


def _join(owner: ExitStack, source: LiveSource, duration_s: float | None) -> tuple[Iterator[Frame], bool]:
    """The frames, and whether they are live. It waits for the first, so that a wrong address leaves no outputs."""
    frames = owner.enter_context(closing(iter(source)))
    if not (first := next(frames, None)):
        return frames, True
    if duration_s and first.clock_s:  # so that it ends during an outage too
        source.until_s = first.clock_s + duration_s
    decoder = f", decoded by {source.decoder}" if source.decoder else ""
    height, width = first.size_hw
    _log.info("%s: %dx%d %s%s; %s.", source.name, width, height, first.pixel_format.upper(), decoder, source.memory)
    return itertools.chain(iter([first]), frames), first.clock_s is not None


def _until_damage(frames: Iterable[Frame], faults: list[str]) -> Iterator[Frame]:
    try:
        yield from frames
    except InputError as error:
        faults.append(str(error))


def _past_bad_frames(
    detector: Detector, frames: Iterator[Frame], summary: DetectSummary, reads_ahead: bool
) -> Iterator[Result]:
    """An engine that overflows on one frame, as FP16 can on a glare, costs that frame and no more."""
    waiting: deque[Frame] = deque()  # taken from the source, and not yet answered
    failures_in_a_row = 0

    def taken() -> Iterator[Frame]:
        for frame in frames:
            waiting.append(frame)
            yield frame

    while True:
        with suppress(EngineError):
            for result in detector.stream(taken()) if reads_ahead else ((one, detector(one)) for one in taken()):
                waiting.popleft()
                failures_in_a_row = 0
                yield result
            break
        while waiting:  # one at a time, to find which of them it was
            frame = waiting.popleft()
            try:
                found = detector(frame)
            except EngineError as error:
                failures_in_a_row += 1
                if failures_in_a_row == _MOST_FAILURES_IN_A_ROW:
                    raise
                if not summary.failed_frames:
                    warn(f"Frame {frame.index} of {frame.source} has no results. {error}")
                summary.failed_frames += 1
            else:
                yield frame, found


def _concluded(summary: DetectSummary, outputs: Outputs, locator: Locator | None, faults: list[str]) -> DetectSummary:
    summary.written = outputs.written
    summary.left_out = {one.name: one.left_out for one in outputs.backgrounds if one.left_out}
    if summary.failed_frames:
        if not summary.frames:
            raise not_finite_error()
        faults.append(f"The network gave NaN or infinity for {summary.failed_frames} frame(s), which have no results.")
    faults += [
        f"Cannot write {one.name}: {one.failure}. It lacks {one.left_out} frame(s) or its end. Check where it goes."
        for one in outputs.backgrounds
        if one.failure
    ]
    if locator:
        summary.unlocated_frames = locator.failures
        if 0 < summary.frames == locator.failures.total():
            faults.append(f"No frame could be placed on the map: {locator.failures.most_common(1)[0][0]}.")
    if faults:
        kept = f" Their results are in {', '.join(summary.written)}." if summary.written else ""
        raise InputError("\n".join([*faults, f"{summary.frames} frame(s) were searched.{kept}"]))
    return summary
