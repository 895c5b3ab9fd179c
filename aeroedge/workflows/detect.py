"""Running a detector over a source: tracking and placing what it finds, and writing that down."""

import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.errors import InputError
from aeroedge.core.frame import Frame
from aeroedge.core.manifest import FILE_NAMES, PREPARED
from aeroedge.core.prepared import Backend
from aeroedge.core.progress import Progress, silent
from aeroedge.core.stamp import Stamp
from aeroedge.flight.camera import read_camera
from aeroedge.flight.locator import Locator
from aeroedge.flight.tracker import Tracker
from aeroedge.runtime.backends.select import CPU_BACKENDS
from aeroedge.runtime.detector import DEFAULT_CONFIDENCE, DEFAULT_IOU, DEFAULT_MAX_DETECTIONS, Detector
from aeroedge.video.addresses import is_camera
from aeroedge.video.sources.images import is_image
from aeroedge.video.sources.live import LiveSource
from aeroedge.video.sources.opening import FrameSource, open_files
from aeroedge.workflows.outputs import Outputs, image_place

_log = logging.getLogger("aeroedge")
Result = tuple[Frame, Detections]


@dataclass
class DetectSummary:
    backend: str
    frames: int = 0
    truncated_frames: int = 0
    by_class: Counter[str] = field(default_factory=Counter)
    elapsed_s: float = 0.0  # decoding and writing included
    dropped_frames: int = 0  # passed over for newer ones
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
    jsonl: str | Path | None = None,
    video: str | Path | None = None,
    images: str | Path | None = None,
    geojson: str | Path | None = None,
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

    It ends with the source, after `duration_s`, or when `stop` is set. If part of the source is damaged, an output
    fails or no frame can be placed, all else is still written, and then an InputError says so.
    """
    if duration_s is not None and not duration_s > 0:
        raise InputError(f"The duration is {duration_s}. Give a number of seconds above zero.")
    files, stop = None if is_camera(source) else open_files(source), stop or threading.Event()
    engine_files = [*(Path(engine, name) for name in FILE_NAMES), *Path(engine, PREPARED).glob("*")]
    inputs = [*(files.files if files else ()), *engine_files, pose, camera]
    outputs = Outputs.of(inputs, jsonl=jsonl, geojson=geojson, video=video, images=images)
    if files and images:
        _refuse_drawing_over(files, Path(source), Path(images))
    is_video = not files or not is_image(files.files[0])
    if geojson and is_video and not pose:
        raise InputError("--geojson needs --pose and --camera, since only DJI photos carry their own pose.")
    tracker, faults = Tracker() if track or (geojson and is_video) else None, list[str]()
    with ExitStack() as owner:
        locator, lens = None, read_camera(camera) if camera else None
        if pose or geojson or (camera and not is_video):
            locator = Locator(pose, lens, ground_height_m=ground_height_m, video_start=video_start)
            owner.enter_context(locator)
        detector = owner.enter_context(
            Detector(engine, confidence=confidence, iou=iou, max_detections=max_detections, backend=backend, tile=tile)
        )
        names, summary = detector.class_names, DetectSummary(detector.backend)
        if files:
            sinks = owner.enter_context(outputs.whole(names, Path(source), files.fps))
            results = _until_damage(detector.stream(files), faults)
        else:
            live = LiveSource(str(source), zero_copy=detector.backend not in CPU_BACKENDS, stop=stop)
            frames, is_live = _join(owner, live, duration_s)
            sinks = owner.enter_context(outputs.growing(names, lossless=not is_live))
            results = ((frame, detector(frame)) for frame in frames)
        started = time.perf_counter()
        for frame, found in results:
            found = tracker(found, frame.time_s) if tracker else found
            found = locator(frame, found) if locator else found
            stamp = Stamp.of(frame, lens.video_delay_s if lens else 0.0)
            for sink in sinks:
                sink(frame, stamp, found)
            summary.count(frame, found, names)
            progress("Detecting", summary.frames, len(files) if files else None)
            if stop.is_set() or (duration_s and (frame.time_s or 0) >= duration_s):
                break
        summary.gaps = 0 if files else live.gaps
        if faults and not summary.frames:
            raise InputError(faults[0])
    summary.elapsed_s = time.perf_counter() - started
    return _concluded(summary, outputs, locator, faults)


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


def _until_damage(results: Iterable[Result], faults: list[str]) -> Iterator[Result]:
    try:
        yield from results
    except InputError as error:
        faults.append(str(error))


def _concluded(summary: DetectSummary, outputs: Outputs, locator: Locator | None, faults: list[str]) -> DetectSummary:
    summary.written = list(map(str, outputs.paths.values()))
    summary.left_out = {one.name: one.left_out for one in outputs.backgrounds if one.left_out}
    faults += [
        f"{one.name} lacks {one.left_out} frame(s) or its end: {one.failure}. Check the disk."
        for one in outputs.backgrounds
        if one.failure
    ]
    if locator:
        summary.unlocated_frames = locator.failures
        if 0 < summary.frames == locator.failures.total():
            faults.append(f"No frame could be placed on the map: {locator.failures.most_common(1)[0][0]}.")
    if faults:
        raise InputError("\n".join([*faults, f"The other results, for {summary.frames} frame(s), were written."]))
    return summary


def _refuse_drawing_over(files: FrameSource, source: Path, images: Path) -> None:
    originals = {path.resolve() for path in files.files}
    if any(images.resolve() / image_place(path, source) in originals for path in filter(is_image, files.files)):
        raise InputError(f"Annotated images in {images} would overwrite the originals. Choose another folder.")
