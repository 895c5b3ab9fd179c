"""All that a pipeline has been told, and whether it makes sense together."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from aeroedge.core.detections import Detections
from aeroedge.core.errors import InputError
from aeroedge.core.results import FoundObject, Result
from aeroedge.flight.locator import NO_POSES
from aeroedge.flight.logs.subtitles import subtitles_beside
from aeroedge.flight.pose_address import PoseAddress
from aeroedge.video.outputs.background import Writer
from aeroedge.workflows.pipeline.destinations import MAVLINK, Destination
from aeroedge.workflows.pipeline.feed import Feed

FrameCallback = Callable[[Result], Detections | None]
ObjectCallback = Callable[[FoundObject], object]
_OF_OBJECTS = ("csv", "geojson", "review", "send")


class GroundOptions(NamedTuple):
    """As a Locator takes them."""

    ground_height_m: float | None
    ground_error_m: float | None
    terrain: str | Path | None


@dataclass
class Plan:
    destinations: list[Destination]
    replace: bool
    pose: str | Path | None
    video_start: str | float | None
    ground: GroundOptions
    feeds: list[Feed] = field(default_factory=list)
    writers: list[Writer] = field(default_factory=list)
    on_frame: list[FrameCallback] = field(default_factory=list)
    on_object: list[ObjectCallback] = field(default_factory=list)
    on_object_gone: list[ObjectCallback] = field(default_factory=list)

    @property
    def is_of_files(self) -> bool:
        return bool(self.feeds[0].files)

    @property
    def gives_objects(self) -> bool:
        return bool(self.on_object or self.on_object_gone or self.has(*_OF_OBJECTS))

    @property
    def keeps_crops(self) -> bool:
        return bool(self.on_object or self.on_object_gone or self.has("review"))

    @property
    def has_live_link(self) -> bool:
        return bool(self.pose and not PoseAddress.of(self.pose).is_file)

    def has(self, *options: str) -> bool:
        return any(one.option in options for one in self.destinations)

    def must_place(self, feed: Feed) -> bool:
        sends_only = not feed.lens and any(one.target == MAVLINK for one in self.destinations)
        return bool((self.pose and not sends_only) or self.has("geojson") or (feed.lens and feed.files))

    def check(self, duration_s: float | None) -> None:
        if not self.feeds:
            raise InputError("The pipeline has no source. Add one with pipeline.add(engine, source).")
        if any(bool(feed.files) != self.is_of_files for feed in self.feeds):
            raise InputError("The sources are files and cameras together. Give each kind a run of its own.")
        if duration_s is not None and not duration_s > 0:
            raise InputError(f"The duration is {duration_s}. Give a number of seconds above zero.")
        if self.video_start is not None and len(self.feeds) > 1:
            raise InputError(
                "--video-start is the start of one video, and there are several. Give each a run of its own."
            )
        if not any(map(self.must_place, self.feeds)) and (any(self.ground) or self.video_start is not None):
            raise InputError(
                "--ground-height, --ground-error, --terrain and --video-start are for map positions. "
                "Add --pose or --geojson."
            )
        if any(one.target == MAVLINK for one in self.destinations) and not self.has_live_link:
            raise InputError(
                "--send mavlink goes over the link of --pose. Give that an address, such as /dev/ttyTHS1:921600."
            )
        for feed in self.feeds:
            self._check_feed(feed, duration_s)

    def _check_feed(self, feed: Feed, duration_s: float | None) -> None:
        if duration_s and feed.files and not feed.files.fps:
            raise InputError(
                f"--duration counts seconds of video, and {feed.files.files[0]} has no times. Leave it out."
            )
        if feed.focus and not feed.is_followed:
            raise InputError(
                f"--focus carries objects from frame to frame, and {feed.source} is not video. Use --tile; "
                "or add --track, if its images are one video's frames."
            )
        if feed.focus == "auto" and feed.files:
            raise InputError(
                f"--focus auto keeps up with a live camera, and {feed.source} is a file. Give a number, such as 4."
            )
        has_subtitles = feed.files and subtitles_beside(feed.files.files[0])
        if self.must_place(feed) and feed.is_video and not (self.pose or has_subtitles):
            raise InputError(NO_POSES)
