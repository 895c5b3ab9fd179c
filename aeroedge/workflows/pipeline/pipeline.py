"""The public pipeline: what a run is made of. run.py carries it out."""

import dataclasses
import re
import threading
from collections.abc import Collection, Sequence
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

_SOURCE_NAME = re.compile(r"\w[\w .-]*")  # it becomes part of file names
_OnFrame = TypeVar("_OnFrame", bound=FrameCallback)
_OnObject = TypeVar("_OnObject", bound=ObjectCallback)


class Pipeline:
    """Detects, tracks and geolocates objects in sources, for its outputs and your callbacks. See docs/pipeline.md.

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
        # Set it, from any thread or a signal handler, to end the run with its outputs complete.
        self.stop = threading.Event() if stop is None else stop
        self._plan = Plan(
            destinations=destinations,
            replace=replace,
            pose=pose,
            video_start=video_start,
            ground=GroundOptions(ground_height_m=ground_height_m, ground_error_m=ground_error_m, terrain=terrain),
        )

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
        footage = None if is_camera(source) else open_files(source)
        name = self._checked_name(name, source)
        if focus is not None:
            check_passes(focus, tile)
            tile = True  # Focus chooses among the detector's tiles
        camera_file = None
        if isinstance(camera, str | Path):
            camera_file = camera
            camera = read_camera(camera_file)

        options = DetectorOptions(engine=engine, iou=iou, max_detections=max_detections, backend=backend, tile=tile)
        feed = Feed(
            name=name,
            source=source,
            footage=footage,
            detector_options=options,
            classes=classes,
            confidence=confidence,
            focus=focus,
            track=track,
            camera=camera,
            camera_file=camera_file,
        )
        for destination in parse_destinations(video=video):
            self._plan.destinations.append(dataclasses.replace(destination, source_name=name))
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
        """Run until the sources end, each has given `duration_s` of video, or `stop` is set.

        If part of a source is damaged, one camera or output fails, or no frame can be placed, all else is still
        written, and then an InputError says so.
        """
        self._plan.check(duration_s)
        return Run(self._plan, stop=self.stop, duration_s=duration_s, progress=progress).execute()

    def _checked_name(self, name: str | None, source: str | Path) -> str:
        taken = {feed.name for feed in self._plan.feeds}
        if name is None:
            return default_name(source, taken)
        if name in taken or not _SOURCE_NAME.fullmatch(name):
            raise InputError(f"A source's name must be unique, and of letters, digits and dashes. {name!r} is not.")
        return name


def default_name(source: str | Path, taken: Collection[str]) -> str:
    """A file's or folder's own name, or "camera". If that is taken, it gets -2, -3 and so on."""
    stem = "camera" if is_camera(source) else Path(source).absolute().stem
    name = stem
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    return name
