"""Carrying a plan out. Files take turns; each camera has a thread, and gives its newest frame whenever it is ready."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from importlib.util import find_spec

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
from aeroedge.workflows.pipeline.feed import Feed, Step
from aeroedge.workflows.pipeline.outputs import Outputs
from aeroedge.workflows.pipeline.plan import Plan
from aeroedge.workflows.pipeline.ready_engine import ready_engine
from aeroedge.workflows.pipeline.selection import Selection
from aeroedge.workflows.pipeline.summary import Summary

_SAME_OBJECT_IOU = 0.5


@dataclass
class _Lane:
    """A feed, with all that has been opened for it."""

    feed: Feed
    detector: Detector
    selection: Selection
    locator: Locator | None
    ledger: Ledger


class Run:
    def __init__(self, plan: Plan, stop: threading.Event, duration_s: float | None, progress: Progress) -> None:
        self._plan, self._stop, self._duration_s, self._progress = plan, stop, duration_s, progress
        self._outputs, self._summary, self._ids = Outputs(plan), Summary(), itertools.count(1)
        self._total_frames = sum(len(feed.files or ()) for feed in plan.feeds) or None
        self._detectors: dict[object, Detector] = {}
        self._turn = threading.Lock()  # callbacks and outputs see one frame at a time

    def carry_out(self) -> Summary:
        with ExitStack() as owner:
            owner.enter_context(self._outputs)
            lanes = [self._open(owner, feed) for feed in self._plan.feeds]
            started = time.perf_counter()
            if self._plan.is_of_files or len(lanes) == 1:
                for lane in itertools.takewhile(lambda _: not self._must_end(), lanes):
                    self._follow(lane)
            else:
                self._follow_side_by_side(lanes)
            self._outputs.lacks_frames = any(lane.feed.failed_frames for lane in lanes)
        self._summary.elapsed_s = time.perf_counter() - started
        return self._concluded(lanes)

    def _open(self, owner: ExitStack, feed: Feed) -> _Lane:
        feed, plan, options = replace(feed, faults=[], failed_frames=[]), self._plan, feed.options
        locator = None
        if plan.must_place(feed):
            locator = Locator(plan.pose, feed.lens, video_start=plan.video_start, **plan.ground._asdict())
            owner.enter_context(locator)
        elif plan.gives_objects and not feed.is_video:
            locator = _locator_of_photos(feed)
        engine = ready_engine(options.engine, options.backend, self._progress)
        head = EngineFolder.open(engine).manifest.contract.head
        selection = Selection(head, feed.classes, feed.confidence)
        # Files that take turns share a detector. Cameras do not, so that neither waits for the other's frame.
        key = options, (threshold := feed.detector_threshold(selection)), None if feed.files else feed.name
        if key not in self._detectors:
            chosen = {name: value for name, value in vars(options).items() if name != "engine"}
            self._detectors[key] = owner.enter_context(Detector(engine, confidence=threshold, **chosen))
        ledger = Ledger(feed.name, head.class_names, self._ids, plan.keeps_crops)
        return _Lane(feed, self._detectors[key], selection, locator, ledger)

    def _must_end(self) -> bool:
        return self._stop.is_set() or self._outputs.cannot_go_on

    def _follow(self, lane: _Lane, has_others_beside: bool = False) -> None:
        shows_tracks = lane.feed.track or self._plan.gives_objects
        parts = lane.detector, lane.selection, lane.locator, self._ids
        with closing(lane.feed.steps(*parts, shows_tracks, self._stop, self._duration_s)) as steps:
            for step in self._until_it_fails(lane, steps) if has_others_beside else steps:
                with self._turn:
                    self._hand_on(lane, step)
                if self._must_end():
                    break
        with self._turn:
            self._say_gone(lane.ledger.take_gone())
        self._outputs.end_source(lane.feed.name)

    def _until_it_fails(self, lane: _Lane, steps: Iterator[Step]) -> Iterator[Step]:
        """The other cameras' frames come only once, so they go on. An error in a callback is not caught here."""
        try:
            yield from steps
        except AeroEdgeError as error:
            warn(f"{lane.feed.name} has stopped. {error}")
            lane.feed.faults.append(str(error))

    def _follow_side_by_side(self, lanes: Sequence[_Lane]) -> None:
        def follow(lane: _Lane) -> None:
            try:
                self._follow(lane, has_others_beside=True)
            except BaseException:
                self._stop.set()
                raise

        with ThreadPoolExecutor(len(lanes), "aeroedge-source") as threads:
            try:
                for done in [threads.submit(follow, lane) for lane in lanes]:
                    done.result()
            except BaseException:
                self._stop.set()
                raise

    def _hand_on(self, lane: _Lane, step: Step) -> None:
        feed, ledger = lane.feed, lane.ledger
        stamp = Stamp.of(step.frame, feed.lens.video_delay_s if feed.lens else 0.0)
        result = Result(feed.name, step.frame, stamp, step.found, lane.detector.class_names)
        for callback in self._plan.on_frame:
            if isinstance(found := callback(result), Detections):
                result = replace(result, found=found)
        objects = ledger.see(step.frame, stamp, _to_count(step, result.found), step.time_s)
        for one, on_object in itertools.product([one for one in objects if one.frames == 1], self._plan.on_object):
            on_object(one)
        self._outputs.write(replace(result, objects=objects, counts=dict(ledger.counts)))
        self._say_gone(ledger.take_gone(step.time_s, step.open_ids))
        self._summary.count(step.frame, result.found)
        self._progress("Detecting", self._summary.frames, self._total_frames)

    def _say_gone(self, objects: Sequence[FoundObject]) -> None:
        for one, callback in itertools.product(objects, self._plan.on_object_gone):
            callback(one)

    def _concluded(self, lanes: Sequence[_Lane]) -> Summary:
        summary, faults = self._summary, self._outputs.conclude(self._summary)
        summary.backend = ", ".join(dict.fromkeys(lane.detector.backend for lane in lanes))
        for lane in lanes:
            feed, names = lane.feed, lane.detector.class_names
            summary.by_source[feed.name] = +Counter({names[one]: count for one, count in lane.ledger.counts.items()})
            summary.by_class += summary.by_source[feed.name]
            summary.tracks += lane.ledger.counts.total() if feed.is_followed else 0
            summary.gaps += feed.gaps
            summary.passes += feed.passes
            summary.longest_unseen_s = max(summary.longest_unseen_s, feed.longest_unseen_s)
            summary.failed_frames += len(feed.failed_frames)
            faults += feed.faults
            if lane.locator:
                summary.unlocated_frames += lane.locator.failures
        if summary.failed_frames and not summary.frames:
            raise not_finite_error()
        if summary.failed_frames:
            faults.append(
                f"The network gave NaN or infinity for {summary.failed_frames} frame(s), which have no results."
            )
        if 0 < summary.frames == summary.unlocated_frames.total() and any(map(self._plan.must_place, self._plan.feeds)):
            faults.append(f"No frame could be placed on the map: {summary.unlocated_frames.most_common(1)[0][0]}.")
        if faults and summary.frames:
            kept = f" Their results are in {', '.join(summary.written)}." if summary.written else ""
            faults.append(f"{summary.frames} frame(s) were searched.{kept}")
        if faults:
            raise InputError("\n".join(faults))
        return summary


def _to_count(step: Step, found: Detections) -> Detections:
    """Where tracks are counted but not shown, a callback that drops a box drops its track too."""
    if step.counted is None:
        return found
    if found is step.found:
        return step.counted
    return step.counted[ious(step.counted.xyxy, found.xyxy).max(axis=1, initial=0) > _SAME_OBJECT_IOU]


def _locator_of_photos(feed: Feed) -> Locator | None:
    """A table or a review of DJI photos has their places without being asked to."""
    assert feed.files
    return Locator() if is_dji_photo(feed.files.files[0]) and find_spec("pyproj") else None
