"""The public Locator: it finds each frame's pose and lens, and puts its boxes on the ground."""

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.errors import InputError, require
from aeroedge.core.fixed_options import FixedOptions
from aeroedge.core.frame import Frame
from aeroedge.flight.camera import Camera, read_camera
from aeroedge.flight.ground import FlatGround
from aeroedge.flight.logs.subtitles import SubtitlePoses, subtitles_beside
from aeroedge.flight.photos import read_photo
from aeroedge.flight.placing import on_ground
from aeroedge.flight.pose import NoPose, Pose
from aeroedge.flight.pose_address import PoseAddress
from aeroedge.flight.terrain import Terrain
from aeroedge.video.sources.images import is_photo

NO_POSES = "Only DJI photos, and DJI video with its .SRT beside it, carry their own poses. Add --pose and --camera."
_log = logging.getLogger("aeroedge")


class Poses(Protocol):
    def pose_of(self, frame: Frame) -> Pose: ...

    def close(self) -> None: ...


class Locator(FixedOptions):
    """Sets `latitude`, `longitude` and `error_m`. They are NaN where there is no position, and `failures` counts why.

    `pose` is a MAVLink address; or a .tlog, .bin or .ulg, which needs `video_start`; or DJI's .srt. Without it, frames
    must be DJI photos, or from a video with its .srt beside it.
    The ground is a GeoTIFF, `terrain`, or else level and `ground_height_m` above the home point. `ground_error_m` is
    how far off its height may be.
    """

    camera: Camera | None
    ground_height_m: float | None

    def __init__(
        self,
        pose: str | Path | None = None,
        camera: str | Path | Camera | None = None,
        *,
        ground_height_m: float | None = None,
        ground_error_m: float | None = None,
        terrain: str | Path | None = None,
        video_start: str | float | None = None,
    ) -> None:
        require("pyproj", "flight")
        address = PoseAddress.of(pose) if pose else None
        if video_start is not None and not (address and address.is_file and not address.is_subtitles):
            raise InputError("--video-start ties a video to a log, and --pose names no such file. Leave it out.")
        if terrain and ground_height_m is not None:
            raise InputError("--terrain and --ground-height both say where the ground is. Give one of them.")
        lens = read_camera(camera) if isinstance(camera, str | Path) else camera
        self._fix(pose=pose, camera=lens, ground_height_m=ground_height_m, video_start=video_start, terrain=terrain)
        self.failures: Counter[str] = Counter()  # frames, by cause
        self._ground = Terrain(terrain, ground_error_m) if terrain else FlatGround(ground_height_m, ground_error_m)
        self._poses = _open_poses(address, self.camera, video_start) if address else None
        self._subtitled: tuple[str, Poses] | None = None  # the last video that had its own

    def __call__(self, frame: Frame, found: Detections) -> Detections:
        try:
            pose, camera = self._view_of(frame)
            latitude, longitude, error_m = on_ground(found.xyxy, frame.size_hw, camera, pose, self._ground)
        except NoPose as cause:
            if not self.failures[str(cause)]:
                _log.warning("No position for frame %d: %s.", frame.index, cause)
            self.failures[str(cause)] += 1
            latitude, longitude, error_m = np.full((3, len(found)), np.nan)
        return replace(found, latitude=latitude, longitude=longitude, error_m=error_m)

    def close(self) -> None:
        if self._poses:
            self._poses.close()
        if isinstance(self._ground, Terrain):
            self._ground.close()

    def __enter__(self) -> "Locator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _view_of(self, frame: Frame) -> tuple[Pose, Camera]:
        if not self._poses and frame.source and is_photo(frame):
            return read_photo(Path(frame.source), self.camera)
        poses = self._poses or self._subtitles_of(frame.source or "")
        assert self.camera
        return poses.pose_of(frame), self.camera

    def _subtitles_of(self, video: str) -> Poses:
        if not self._subtitled or self._subtitled[0] != video:
            if not (path := subtitles_beside(video)):
                raise InputError(NO_POSES)
            self._subtitled = video, _open_poses(PoseAddress(str(path)), self.camera, None)
        return self._subtitled[1]


def _open_poses(address: PoseAddress, camera: Camera | None, video_start: str | float | None) -> Poses:
    if not (camera and camera.has_lens):
        raise InputError(
            "Placing video needs --camera: a file with its mounting, and horizontal_fov_deg or a calibration. "
            "See docs/flight.md."
        )
    if address.is_subtitles:
        return SubtitlePoses(Path(address.place), camera)
    require("pymavlink", "flight")
    if address.is_file:
        from aeroedge.flight.logs.replay import LoggedPoses

        return LoggedPoses(Path(address.place), camera, video_start, address.system)
    from aeroedge.flight.mavlink import LivePoses

    return LivePoses(address, camera)
