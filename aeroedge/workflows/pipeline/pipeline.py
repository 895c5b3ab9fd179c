"""The public pipeline: what a run is made of. run.py carries it out."""

import itertools
import re
import threading
from collections.abc import Collection, Sequence
from dataclasses import replace as changed
from pathlib import Path
from typing import TypeVar

from aeroedge.core.errors import InputError
from aeroedge.core.prepared import Backend
from aeroedge.core.progress import Progress, silent
from aeroedge.flight.camera import Camera, read_camera
from aeroedge.runtime.detector import DEFAULT_MAX_DETECTIONS
from aeroedge.tracking.focus.focus import Passes, check_passes
from aeroedge.video.addresses import is_camera
from aeroedge.video.outputs.background import Writer
from aeroedge.video.sources.opening import open_files
from aeroedge.workflows.pipeline.destinations import Targets, parse_destinations
from aeroedge.workflows.pipeline.feed import DetectorOptions, Feed
from aeroedge.workflows.pipeline.plan import FrameCallback, GroundOptions, ObjectCallback, Plan
from aeroedge.workflows.pipeline.run import Run
from aeroedge.workflows.pipeline.selection import Confidence
from aeroedge.workflows.pipeline.summary import Summary

_OnFrame = TypeVar("_OnFrame", bound=FrameCallback)
_OnObject = TypeVar("_OnObject", bound=ObjectCallback)


class Pipeline:
    """Sources in; tracked and placed objects out, to safe outputs and to your callbacks. See docs/pipeline.md.

    The outputs named here serve all sources, and `pose` is one MAVLink link for all cameras.
    """

    def __init__(
        self,
        *,
        jsonl: Targets = None,
        csv: str | Path | None = None,
        geojson: str | Path | None = None,
        review: str | Path | None = None,
        images: str | Path | None = None,
        send: str | Sequence[str] | None = None,
        replace: bool = False,
        pose: str | Path | None = None,
        ground_height_m: float | None = None,
        ground_error_m: float | None = None,
        terrain: str | Path | None = None,
        video_start: str | float | None = None,
        stop: threading.Event | None = None,
    ) -> None:
        destinations = parse_destinations(
            jsonl=jsonl, csv=csv, geojson=geojson, review=review, images=images, send=send
        )
        self.stop = stop or threading.Event()  # set it, from any thread or a signal handler, to end the run well
        ground = GroundOptions(ground_height_m, ground_error_m, terrain)
        self._plan = Plan(destinations, replace, pose, video_start, ground)

    def add(
        self,
        engine: str | Path,
        source: str | Path,
        *,
        name: str | None = None,
        classes: str | Sequence[str] | None = None,
        confidence: Confidence = None,
        iou: float | None = None,
        max_detections: int = DEFAULT_MAX_DETECTIONS,
        backend: Backend | None = None,
        tile: bool | None = None,
        focus: Passes | None = None,
        track: bool | None = None,
        camera: str | Path | Camera | None = None,
        video: Targets = None,
    ) -> str:
        """Search `source` with `engine`. Returns the source's name. By default video is tracked, and images are not."""
        files, taken = None if is_camera(source) else open_files(source), {feed.name for feed in self._plan.feeds}
        if name is None:
            name = default_name(source, taken)
        elif name in taken or not re.fullmatch(r"\w[\w .-]*", name):
            raise InputError(f"A source's name must be its own, and of letters, digits and dashes. {name!r} is not.")
        if focus is not None:
            check_passes(focus, tile)
        options = DetectorOptions(engine, iou, max_detections, backend, True if focus else tile)
        lens_file = camera if isinstance(camera, str | Path) else None
        lens = read_camera(camera) if isinstance(camera, str | Path) else camera
        feed = Feed(name, source, files, options, classes, confidence, bool(track), lens, lens_file, focus)
        feed.track = feed.is_video if track is None else track
        self._plan.destinations += [changed(one, source_name=name) for one in parse_destinations(video=video)]
        self._plan.feeds.append(feed)
        return name

    def on_frame(self, callback: _OnFrame) -> _OnFrame:
        """It gets each frame's Result, before the outputs do. Detections that it returns take the place of `found`."""
        self._plan.on_frame.append(callback)
        return callback

    def on_object(self, callback: _OnObject) -> _OnObject:
        """It gets each FoundObject once, when it is confirmed."""
        self._plan.on_object.append(callback)
        return callback

    def on_object_gone(self, callback: _OnObject) -> _OnObject:
        """It gets each FoundObject once more, complete, when it cannot come back."""
        self._plan.on_object_gone.append(callback)
        return callback

    def add_writer(self, writer: Writer) -> None:
        """An output of your own. Like ours, it has its own thread and never holds up a live camera."""
        self._plan.writers.append(writer)

    def run(self, *, duration_s: float | None = None, progress: Progress = silent) -> Summary:
        """Until the sources end, each has given `duration_s` of video, or `stop` is set.

        If part of a source is damaged, one camera or output fails, or no frame can be placed, all else is still
        written, and then an InputError says so.
        """
        self._plan.check(duration_s)
        return Run(self._plan, self.stop, duration_s, progress).carry_out()


def default_name(source: str | Path, taken: Collection[str]) -> str:
    """A file's own name, or camera, camera-2 and so on."""
    stem = "camera" if is_camera(source) else Path(source).absolute().stem
    return next(
        name for name in itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2))) if name not in taken
    )
