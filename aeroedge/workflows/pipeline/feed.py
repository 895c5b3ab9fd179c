"""One source with its engine and its options, as `Pipeline.add` was given them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from aeroedge.core.prepared import Backend
from aeroedge.flight.camera import Camera
from aeroedge.tracking.focus.focus import Passes
from aeroedge.video.sources.images import is_image
from aeroedge.video.sources.opening import FrameSource
from aeroedge.workflows.pipeline.selection import Confidence


@dataclass(frozen=True)
class DetectorOptions:
    engine: str | Path
    iou: float | None
    max_detections: int
    backend: Backend | None
    tile: bool | None


@dataclass(frozen=True, kw_only=True)
class Feed:
    name: str
    source: str | Path
    footage: FrameSource | None  # the source's opened files; None for a camera or a stream
    detector_options: DetectorOptions
    classes: str | Sequence[str] | None
    confidence: Confidence
    focus: Passes | None
    track: bool | None  # None to track video, and not images
    camera: Camera | None  # the lens, its mounting and its delay
    camera_file: str | Path | None  # where that was read from, if from a file

    @property
    def is_video(self) -> bool:
        """A camera's frames are video too."""
        return self.footage is None or not is_image(self.footage.files[0])

    @property
    def wants_track_ids(self) -> bool:
        return self.is_video if self.track is None else self.track

    @property
    def is_tracked(self) -> bool:
        """Whether a tracker runs.

        On video it always does, even if no ids are wanted, so that the objects can be counted.
        On images it does when `track` says that they are one video's frames.
        """
        has_several_images = self.footage is not None and len(self.footage) > 1
        return self.is_video or (self.wants_track_ids and has_several_images)
