"""What a pipeline hands to callbacks and writers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from aeroedge.core.detections import Detections
from aeroedge.core.frame import Frame
from aeroedge.core.stamp import Stamp


class Crop(NamedTuple):
    """An object with its surroundings."""

    frame: Frame
    xyxy: tuple[float, ...]  # the object's box within it
    confidence: float


@dataclass(eq=False)
class FoundObject:
    """One track in a video, or one detection in a photo, with any later ones in its place.

    It is kept up to date until it has gone.
    """

    id: int  # unique within a run; in a video, its first tracker_id
    source_name: str
    class_id: int
    class_name: str
    first: Stamp
    last: Stamp
    # These three are of its most confident sighting, among those that have a position if any has.
    best: Stamp
    confidence: float = 0.0
    xyxy: tuple[float, ...] = ()
    latitude: float | None = None  # the weighted mean of its sightings; or, if it has moved, that of the best
    longitude: float | None = None
    speed_m_s: float | None = None  # its mean over the ground
    frames: int = 0
    crop: Crop | None = None
    is_tracked: bool = True
    has_gone: bool = False
    error_m: float | None = None


@dataclass(frozen=True, eq=False)
class Result:
    """What was found in one frame."""

    source_name: str
    frame: Frame | None  # None for a writer that does not need it
    stamp: Stamp
    found: Detections
    class_names: Sequence[str]
    objects: Sequence[FoundObject] = ()  # those in view
    counts: Mapping[int, int] = field(default_factory=dict)  # this source's objects so far, by class id
