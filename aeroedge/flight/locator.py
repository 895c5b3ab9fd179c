"""From a box to a latitude and longitude: its centre's ray, met with flat ground."""

import logging
from collections import Counter
from dataclasses import replace
from math import isfinite, radians, sin
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.errors import InputError, require
from aeroedge.core.fixed_options import FixedOptions
from aeroedge.core.frame import Frame
from aeroedge.flight.camera import Camera, read_camera
from aeroedge.flight.photos import read_photo
from aeroedge.flight.pose import NoPose, Pose
from aeroedge.video.sources.images import is_photo

if TYPE_CHECKING:
    from aeroedge.flight.mavlink import LivePoses
    from aeroedge.flight.tlog import LoggedPoses

MIN_DEPRESSION_DEG = 10  # here one degree of error already moves a point by a tenth of its distance
_MIN_HEIGHT_M = 1.0
_log = logging.getLogger("aeroedge")


class Locator(FixedOptions):
    """Sets `latitude` and `longitude`. They are NaN where no position can be trusted, and `failures` counts why.

    `pose` is a MAVLink address or a .tlog, which needs `video_start`; without it, frames must be DJI photos.
    `ground_height_m` is the height of the ground in view above the home point.
    """

    camera: Camera | None
    ground_height_m: float

    def __init__(
        self,
        pose: str | Path | None = None,
        camera: str | Path | Camera | None = None,
        *,
        ground_height_m: float = 0.0,
        video_start: str | float | None = None,
    ) -> None:
        if not isfinite(ground_height_m):
            raise InputError(f"The ground's height is {ground_height_m}. Give it in metres above home.")
        require("pyproj", "flight")
        if video_start is not None and not (pose and Path(pose).is_file()):
            raise InputError("--video-start ties a video to a .tlog, and --pose names no such file. Leave it out.")
        lens = read_camera(camera) if isinstance(camera, str | Path) else camera
        self._fix(pose=pose, camera=lens, ground_height_m=ground_height_m, video_start=video_start)
        self.failures: Counter[str] = Counter()  # frames, by cause
        self._poses = _open_poses(str(pose), self.camera, video_start) if pose else None

    def __call__(self, frame: Frame, found: Detections) -> Detections:
        try:
            pose, camera = self._view_of(frame)
            latitude, longitude = on_ground(found.xyxy, frame.size_hw, camera, pose, self.ground_height_m)
        except NoPose as cause:
            if not self.failures[str(cause)]:
                _log.warning("No position for frame %d: %s.", frame.index, cause)
            self.failures[str(cause)] += 1
            latitude, longitude = np.full((2, len(found)), np.nan)
        return replace(found, latitude=latitude, longitude=longitude)

    def close(self) -> None:
        if self._poses:
            self._poses.close()

    def __enter__(self) -> "Locator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _view_of(self, frame: Frame) -> tuple[Pose, Camera]:
        if self._poses and self.camera:
            return self._poses.pose_of(frame), self.camera
        if not (frame.source and is_photo(frame)):
            raise InputError("Only DJI photos carry their own pose. For video, add --pose and --camera.")
        return read_photo(Path(frame.source), self.camera)


def on_ground(
    xyxy: np.ndarray, frame_hw: tuple[int, int], camera: Camera, pose: Pose, ground_height_m: float
) -> tuple[np.ndarray, np.ndarray]:
    """WGS 84 latitudes and longitudes."""
    from pyproj import Geod

    centres = (xyxy[:, :2].astype(np.float64) + xyxy[:, 2:]) / 2
    rays = camera.rays(centres, frame_hw) @ pose.rotation.T
    if (height_m := pose.height_m - ground_height_m) < _MIN_HEIGHT_M:
        raise NoPose("the aircraft is not above the ground; if the ground lies below home, give its height")
    steep = rays[:, 2] > sin(radians(MIN_DEPRESSION_DEG)) * np.linalg.norm(rays, axis=1)
    north, east, down = rays[steep].T
    x, y = ([degrees] * len(down) for degrees in (pose.longitude, pose.latitude))
    bearing_deg, range_m = np.degrees(np.arctan2(east, north)), np.hypot(north, east) * height_m / down
    latitude, longitude = np.full((2, len(xyxy)), np.nan)
    longitude[steep], latitude[steep], _ = Geod(ellps="WGS84").fwd(x, y, bearing_deg.tolist(), range_m.tolist())
    return latitude, longitude


def _open_poses(pose: str, camera: Camera | None, video_start: str | float | None) -> "LivePoses | LoggedPoses":
    if not camera:
        raise InputError("--pose needs --camera: a file with the field of view and mounting. See docs/flight.md.")
    require("pymavlink", "flight")
    if Path(pose).is_file():
        from aeroedge.flight.tlog import LoggedPoses

        return LoggedPoses(Path(pose), camera, video_start)
    from aeroedge.flight.mavlink import LivePoses

    return LivePoses(pose, camera)
