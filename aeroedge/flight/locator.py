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
from aeroedge.core.option_names import option
from aeroedge.flight.camera import Camera, read_camera
from aeroedge.flight.ground import FlatGround
from aeroedge.flight.logs.subtitles import SubtitlePoses, subtitles_beside
from aeroedge.flight.photos import read_photo
from aeroedge.flight.placing import on_ground
from aeroedge.flight.pose import NoPose, Pose
from aeroedge.flight.pose_address import PoseAddress
from aeroedge.flight.terrain import Terrain
from aeroedge.video.sources.images import is_photo

_log = logging.getLogger("aeroedge")


class PoseSource(Protocol):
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
        has_log = address is not None and address.is_log
        if video_start is not None and not has_log:
            raise InputError(
                f"{option('video_start')} ties a video to a log, and {option('pose')} names no such file. Leave it out."
            )
        if terrain and ground_height_m is not None:
            raise InputError(
                f"{option('terrain')} and {option('ground_height_m')} both say where the ground is. Give one of them."
            )
        if isinstance(camera, str | Path):
            camera = read_camera(camera)
        self._fix(pose=pose, camera=camera, ground_height_m=ground_height_m, video_start=video_start, terrain=terrain)

        self.failures: Counter[str] = Counter()  # frames, by cause
        self._ground = Terrain(terrain, ground_error_m) if terrain else FlatGround(ground_height_m, ground_error_m)
        self._pose_source = _open_pose_source(address, camera, video_start) if address else None
        self._subtitles_by_video: dict[str | None, PoseSource] = {}  # it holds only the latest video's

    def __call__(self, frame: Frame, found: Detections) -> Detections:
        try:
            pose, camera = self._pose_and_camera_of(frame)
            latitude, longitude, error_m = on_ground(found.xyxy, frame.size_hw, camera, pose, self._ground)
        except NoPose as error:
            cause = str(error)
            if not self.failures[cause]:
                _log.warning("No position for frame %d: %s.", frame.index, cause)
            self.failures[cause] += 1
            latitude, longitude, error_m = np.full((3, len(found)), np.nan)
        return replace(found, latitude=latitude, longitude=longitude, error_m=error_m)

    def close(self) -> None:
        if self._pose_source:
            self._pose_source.close()
        if isinstance(self._ground, Terrain):
            self._ground.close()

    def __enter__(self) -> "Locator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pose_and_camera_of(self, frame: Frame) -> tuple[Pose, Camera]:
        pose_source = self._pose_source
        if pose_source is None:
            if frame.source and is_photo(frame):
                return read_photo(Path(frame.source), self.camera)
            pose_source = self._subtitles_of(frame.source)
        assert self.camera  # no source of poses opens without one
        return pose_source.pose_of(frame), self.camera

    def _subtitles_of(self, video: str | None) -> PoseSource:
        if video not in self._subtitles_by_video:
            path = subtitles_beside(video) if video else None
            if path is None:
                raise no_poses_error()
            subtitles = _open_pose_source(PoseAddress(str(path)), self.camera, video_start=None)
            self._subtitles_by_video = {video: subtitles}
        return self._subtitles_by_video[video]


def no_poses_error() -> InputError:
    return InputError(
        "Only DJI photos, and DJI video with its .SRT beside it, carry their own poses. "
        f"Add {option('pose')} and {option('camera')}."
    )


def _open_pose_source(address: PoseAddress, camera: Camera | None, video_start: str | float | None) -> PoseSource:
    if camera is None or not camera.has_lens:
        raise InputError(
            f"Placing video needs {option('camera')}: a file with the camera's mounting, and horizontal_fov_deg or a "
            "calibration. See docs/flight.md."
        )
    if address.is_subtitles:
        return SubtitlePoses(Path(address.target), camera)

    require("pymavlink", "flight")  # the two modules below import it
    if address.is_log:
        from aeroedge.flight.logs.replay import LoggedPoses

        return LoggedPoses(Path(address.target), camera, video_start, address.system_id)

    from aeroedge.flight.mavlink import LivePoses

    return LivePoses(address, camera)
