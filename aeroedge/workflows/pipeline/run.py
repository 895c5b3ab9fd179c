"""Carrying a plan out. Files are read one after another; several cameras each get a thread."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from aeroedge.core.boxes import ious
from aeroedge.core.detections import Detections
from aeroedge.core.errors import AeroEdgeError, InputError
from aeroedge.core.manifest import EngineFolder
from aeroedge.core.notices import warn
from aeroedge.core.progress import Progress
from aeroedge.core.results import FoundObject, Result
from aeroedge.core.stamp import Stamp
from aeroedge.flight.locator import Locator
from aeroedge.flight.photos import is_dji_photo
from aeroedge.runtime.decode import not_finite_error
from aeroedge.runtime.detector import Detector
from aeroedge.tracking.ledger import Ledger
from aeroedge.tracking.observations import MIN_RELATIVE_SCORE
from aeroedge.workflows.pipeline.feed import Feed
from aeroedge.workflows.pipeline.feed_runner import FeedRunner, FrameDetections
from aeroedge.workflows.pipeline.outputs import Outputs
from aeroedge.workflows.pipeline.plan import Plan
from aeroedge.workflows.pipeline.ready_engine import ready_engine
from aeroedge.workflows.pipeline.selection import Selection
from aeroedge.workflows.pipeline.summary import Summary

_SAME_OBJECT_IOU = 0.5


class Run:
    def __init__(self, plan: Plan, *, stop: threading.Event, duration_s: float | None, progress: Progress) -> None:
        self._plan = plan
        self._stop = stop
        self._duration_s = duration_s
        self._progress = progress
        self._outputs = Outputs(plan)
        self._summary = Summary()
        self._object_ids = itertools.count(1)
        self._detectors: dict[object, Detector] = {}  # by all that two feeds must agree on to share one
        self._resources = ExitStack()
        self._publish_lock = threading.Lock()  # callbacks and outputs see one frame at a time
        frame_counts = [len(feed.footage) for feed in plan.feeds if feed.footage is not None]
        self._total_frames = sum(frame_counts) if frame_counts else None

    def execute(self) -> Summary:
        with self._resources:
            self._resources.enter_context(self._outputs)
            runners = [self._open_feed(feed) for feed in self._plan.feeds]
            started_s = time.perf_counter()
            if self._plan.reads_files or len(runners) == 1:
                self._run_in_sequence(runners)
            else:
                self._run_in_parallel(runners)
            self._outputs.has_missing_frames = any(runner.failed_frames for runner in runners)
        self._summary.elapsed_s = time.perf_counter() - started_s
        self._complete_summary(runners)
        self._raise_any_errors(runners)
        return self._summary

    # Opening

    def _open_feed(self, feed: Feed) -> FeedRunner:
        locator = self._open_locator(feed)
        options = feed.detector_options
        engine = ready_engine(options.engine, options.backend, self._progress)
        head = EngineFolder.open(engine).manifest.contract.head
        selection = Selection(head, feed.classes, feed.confidence)
        return FeedRunner(
            feed=feed,
            detector=self._open_detector(feed, engine, selection),
            selection=selection,
            locator=locator,
            ledger=Ledger(feed.name, head.class_names, self._object_ids, self._plan.needs_crops),
            object_ids=self._object_ids,
            shows_tracks=feed.wants_track_ids or self._plan.reports_objects,
        )

    def _open_locator(self, feed: Feed) -> Locator | None:
        plan = self._plan
        if plan.needs_positions(feed):
            locator = Locator(plan.pose, feed.camera, video_start=plan.video_start, **plan.ground._asdict())
            self._resources.enter_context(locator)
            return locator
        # A table or a review of DJI photos gets their positions without being asked, if pyproj is installed.
        if plan.reports_objects and _is_dji_photos(feed) and find_spec("pyproj"):
            return Locator()
        return None

    def _open_detector(self, feed: Feed, engine: str | Path, selection: Selection) -> Detector:
        options = feed.detector_options
        threshold = selection.lowest_threshold
        if feed.is_tracked:
            threshold *= MIN_RELATIVE_SCORE  # the tracker uses low-confidence boxes too
        # Files share a detector, since they run in turn. Cameras do not, so that none waits for another's frame.
        camera_name = feed.name if feed.footage is None else None
        key = (options, threshold, camera_name)
        if key not in self._detectors:
            detector = Detector(
                engine,
                confidence=threshold,
                iou=options.iou,
                max_detections=options.max_detections,
                backend=options.backend,
                tile=options.tile,
            )
            self._detectors[key] = self._resources.enter_context(detector)
        return self._detectors[key]

    # Running

    def _should_stop(self) -> bool:
        return self._stop.is_set() or self._outputs.should_stop_run

    def _run_in_sequence(self, runners: Sequence[FeedRunner]) -> None:
        for runner in runners:
            if self._should_stop():
                break
            self._run_feed(runner, may_fail_alone=False)

    def _run_in_parallel(self, runners: Sequence[FeedRunner]) -> None:
        def run_camera(runner: FeedRunner) -> None:
            with _set_on_error(self._stop):
                self._run_feed(runner, may_fail_alone=True)

        # The pool waits for its threads on exit, so Ctrl-C in this thread must stop them first.
        with ThreadPoolExecutor(len(runners), thread_name_prefix="aeroedge-source") as pool, _set_on_error(self._stop):
            futures = [pool.submit(run_camera, runner) for runner in runners]
            for future in futures:
                future.result()

    def _run_feed(self, runner: FeedRunner, *, may_fail_alone: bool) -> None:
        with closing(runner.detections(self._stop, self._duration_s)) as generator:
            detections = _until_failure(runner, generator) if may_fail_alone else generator
            for detected in detections:
                with self._publish_lock:
                    self._publish(runner, detected)
                if self._should_stop():
                    break
        with self._publish_lock:
            self._announce_gone(runner.ledger.take_gone())
        self._outputs.end_source(runner.feed.name)

    def _publish(self, runner: FeedRunner, detected: FrameDetections) -> None:
        """Pass one frame to the callbacks, the record of objects, the outputs and the summary."""
        feed = runner.feed
        ledger = runner.ledger
        frame = detected.frame
        video_delay_s = feed.camera.video_delay_s if feed.camera else 0.0
        stamp = Stamp.of(frame, video_delay_s)
        result = Result(
            source_name=feed.name,
            frame=frame,
            stamp=stamp,
            found=detected.found,
            class_names=runner.detector.class_names,
        )
        for callback in self._plan.on_frame:
            returned = callback(result)
            if isinstance(returned, Detections):
                result = replace(result, found=returned)

        objects = ledger.update(frame, stamp, _boxes_to_count(detected, result.found), detected.tracker_time_s)
        self._announce_new([obj for obj in objects if obj.frames == 1])
        self._outputs.write(replace(result, objects=objects, counts=dict(ledger.counts)))
        self._announce_gone(ledger.take_gone(detected.tracker_time_s, detected.open_track_ids))
        self._summary.count(frame, result.found)
        self._progress("Detecting", self._summary.frames, self._total_frames)

    def _announce_new(self, objects: Sequence[FoundObject]) -> None:
        for obj in objects:
            for callback in self._plan.on_object:
                callback(obj)

    def _announce_gone(self, objects: Sequence[FoundObject]) -> None:
        for obj in objects:
            for callback in self._plan.on_object_gone:
                callback(obj)

    # Ending

    def _complete_summary(self, runners: Sequence[FeedRunner]) -> None:
        summary = self._summary
        self._outputs.add_to(summary)
        distinct_backends = dict.fromkeys(runner.detector.backend for runner in runners)
        summary.backend = ", ".join(distinct_backends)
        for runner in runners:
            class_names = runner.detector.class_names
            counts = runner.ledger.counts
            by_class = Counter({class_names[class_id]: count for class_id, count in counts.items() if count > 0})
            summary.by_source[runner.feed.name] = by_class
            summary.by_class += by_class
            if runner.feed.is_tracked:
                summary.tracks += counts.total()
            summary.gaps += runner.gaps
            summary.passes += runner.passes
            summary.longest_unseen_s = max(summary.longest_unseen_s, runner.longest_unseen_s)
            summary.failed_frames += len(runner.failed_frames)
            if runner.locator:
                summary.unlocated_frames += runner.locator.failures

    def _raise_any_errors(self, runners: Sequence[FeedRunner]) -> None:
        """One error for all that the run carried on past, now that everything else has been written."""
        summary = self._summary
        if summary.failed_frames and not summary.frames:
            raise not_finite_error()

        errors = self._outputs.errors()
        for runner in runners:
            errors += runner.errors
        if summary.failed_frames:
            errors.append(
                f"The network gave NaN or infinity for {summary.failed_frames} frame(s), which have no results."
            )
        needs_positions = any(self._plan.needs_positions(feed) for feed in self._plan.feeds)
        no_frame_was_located = summary.frames > 0 and summary.unlocated_frames.total() == summary.frames
        if needs_positions and no_frame_was_located:
            commonest_cause, _ = summary.unlocated_frames.most_common(1)[0]
            errors.append(f"No frame could be placed on the map: {commonest_cause}.")
        if not errors:
            return

        if summary.frames:
            work_done = f"{summary.frames} frame(s) were searched."
            if summary.written:
                work_done += f" Their results are in {', '.join(summary.written)}."
            errors.append(work_done)
        raise InputError("\n".join(errors))


def _is_dji_photos(feed: Feed) -> bool:
    return feed.footage is not None and not feed.is_video and is_dji_photo(feed.footage.files[0])


@contextmanager
def _set_on_error(event: threading.Event) -> Iterator[None]:
    try:
        yield
    except BaseException:
        event.set()
        raise


def _until_failure(runner: FeedRunner, detections: Iterator[FrameDetections]) -> Iterator[FrameDetections]:
    """Record one camera's error and end quietly. The other cameras' frames come only once, so they must go on.

    An error in a callback is raised outside this generator, and so still ends the run.
    """
    try:
        yield from detections
    except AeroEdgeError as error:
        warn(f"{runner.feed.name} has stopped. {error}")
        runner.errors.append(str(error))


def _boxes_to_count(detected: FrameDetections, after_callbacks: Detections) -> Detections:
    """Where tracks are counted but not shown, a callback that drops a box drops its track too."""
    tracks = detected.hidden_tracks
    if tracks is None:
        return after_callbacks
    if after_callbacks is detected.found:
        return tracks
    best_ious = ious(tracks.xyxy, after_callbacks.xyxy).max(axis=1, initial=0)
    return tracks[best_ious > _SAME_OBJECT_IOU]
