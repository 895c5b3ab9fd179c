"""All that a pipeline has been told, and whether it makes sense together."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from aeroedge.core.detections import Detections
from aeroedge.core.errors import InputError
from aeroedge.core.option_names import option
from aeroedge.core.results import FoundObject, Result
from aeroedge.flight.locator import no_poses_error
from aeroedge.flight.logs.subtitles import subtitles_beside
from aeroedge.flight.pose_address import PoseAddress
from aeroedge.video.outputs.background import Writer
from aeroedge.workflows.pipeline.destinations import MAVLINK, Destination
from aeroedge.workflows.pipeline.feed import Feed

FrameCallback = Callable[[Result], Detections | None]
ObjectCallback = Callable[[FoundObject], object]
_PER_OBJECT_KINDS = ("csv", "geojson", "review", "send")  # the other outputs have an entry for each frame


class GroundOptions(NamedTuple):
    """Named as a Locator's keywords are."""

    ground_height_m: float | None
    ground_error_m: float | None
    terrain: str | Path | None


@dataclass(kw_only=True)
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
    def reads_files(self) -> bool:
        """Or else cameras. `check` refuses a mix of the two."""
        return self.feeds[0].footage is not None

    @property
    def reports_objects(self) -> bool:
        return self._has_object_callbacks or self._has_output(*_PER_OBJECT_KINDS)

    @property
    def needs_crops(self) -> bool:
        return self._has_object_callbacks or self._has_output("review")

    def needs_positions(self, feed: Feed) -> bool:
        """Whether the options ask for this feed's objects to be placed on a map."""
        has_camera_model = feed.camera is not None
        # With no camera model, a MAVLink address may have been given only as the link to send over.
        is_link_only = self._sends_mavlink and not has_camera_model
        has_poses = bool(self.pose) and not is_link_only
        # Files may carry their own poses.
        is_footage_with_camera_model = has_camera_model and feed.footage is not None
        return has_poses or is_footage_with_camera_model or self._has_output("geojson")

    def check(self, duration_s: float | None) -> None:
        if not self.feeds:
            raise InputError("The pipeline has no source. Add one with pipeline.add(engine, source).")
        camera_count = sum(feed.footage is None for feed in self.feeds)
        if 0 < camera_count < len(self.feeds):
            raise InputError("The sources are files and cameras together. Give each kind a run of its own.")
        if duration_s is not None and not duration_s > 0:  # written so that NaN is refused too
            raise InputError(f"The duration is {duration_s}. Give a number of seconds above zero.")
        self._check_flight_options()
        for feed in self.feeds:
            self._check_feed(feed, duration_s)

    @property
    def _has_object_callbacks(self) -> bool:
        return bool(self.on_object or self.on_object_gone)

    @property
    def _sends_mavlink(self) -> bool:
        return any(destination.target == MAVLINK for destination in self.destinations)

    @property
    def _has_live_link(self) -> bool:
        if not self.pose:
            return False
        return not PoseAddress.of(self.pose).is_file

    def _has_output(self, *kinds: str) -> bool:
        return any(destination.kind in kinds for destination in self.destinations)

    def _check_flight_options(self) -> None:
        if self.video_start is not None and len(self.feeds) > 1:
            raise InputError(
                f"{option('video_start')} is the start of one video, and there are several. Give each a run of its own."
            )
        has_position_options = any(self.ground) or self.video_start is not None
        if has_position_options and not any(self.needs_positions(feed) for feed in self.feeds):
            raise InputError(
                f"{option('ground_height_m')}, {option('ground_error_m')}, {option('terrain')} and "
                f"{option('video_start')} are for map positions. Add {option('pose')} or {option('geojson')}."
            )
        if self._sends_mavlink and not self._has_live_link:
            raise InputError(
                f"{option('send', MAVLINK)} goes over the link of {option('pose')}. "
                "Give that an address, such as /dev/ttyTHS1:921600."
            )

    def _check_feed(self, feed: Feed, duration_s: float | None) -> None:
        footage = feed.footage
        if duration_s and footage is not None and not footage.fps:
            raise InputError(
                f"{option('duration_s')} counts seconds of video, and {footage.files[0]} has no times. Leave it out."
            )
        if feed.focus and not feed.is_tracked:
            raise InputError(
                f"{option('focus')} carries objects from frame to frame, and {feed.source} is not video. "
                f"Use {option('tile', True)}; or add {option('track', True)}, if its images are one video's frames."
            )
        if feed.focus == "auto" and footage is not None:
            raise InputError(
                f"{option('focus', 'auto')} keeps up with a live camera, and {feed.source} is a file. "
                "Give a number, such as 4."
            )
        has_subtitles = footage is not None and subtitles_beside(footage.files[0]) is not None
        has_poses = bool(self.pose) or has_subtitles
        if self.needs_positions(feed) and feed.is_video and not has_poses:
            raise no_poses_error()
