"""The camera file, and the direction in which each pixel looks."""

from math import isfinite, radians, tan
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from aeroedge.core.errors import InputError, require
from aeroedge.core.files import in_any_case, read_toml
from aeroedge.flight import calibrations
from aeroedge.flight.pose import from_angles
from aeroedge.flight.readings import GimbalFrame

Mount = Literal["fixed", "stabilized", "gimbal"]
ERROR_IN_DEVIATIONS = 1.96  # the errors that users give and get hold 95% of the time
_ERROR_FIELDS = ("tilt_error_deg", "heading_error_deg", "time_error_s", "focal_error")


class Camera(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """docs/flight.md describes each field. Intrinsics and distortion are OpenCV's."""

    mount: Mount
    mount_roll_deg: float = 0.0
    mount_pitch_deg: float | None = None
    mount_yaw_deg: float = 0.0
    gimbal_angles_from: GimbalFrame | None = None  # None believes the gimbal

    horizontal_fov_deg: float | None = None
    calibration: str | None = None  # a file, which `read_camera` puts into the next five
    size_wh: tuple[int, int] | None = None
    focal_xy_px: tuple[float, float] | None = None
    center_xy_px: tuple[float, float] | None = None
    distortion: tuple[float, ...] = ()
    fisheye: bool = False
    video_delay_s: float = 0.0

    tilt_error_deg: float = 2.0
    heading_error_deg: float = 6.0
    time_error_s: float | None = None  # None leaves it to the source of the poses
    focal_error: float | None = None  # a share of the focal length

    # What DJI's files may leave open.
    subtitle_order: Literal["latitude first", "longitude first"] | None = None
    heading_deg: float | Literal["course"] | None = None
    height_m: float | None = None
    home_altitude_m: float | None = None
    edited_photos_are_upright: bool = False

    def __post_init__(self) -> None:
        fov_deg, calibration = self.horizontal_fov_deg, (self.size_wh, self.focal_xy_px)
        values = [value for value in msgspec.structs.astuple(self) if not isinstance(value, str | None)]
        numbers = list(map(np.ravel, values))
        has_parts = any((*calibration, self.center_xy_px, self.distortion, self.fisheye))
        ways = (fov_deg is not None) + bool(self.calibration) + has_parts
        for is_wrong, message in (
            (not all(map(isfinite, np.concatenate(numbers))), "Every number must be finite."),
            (
                ways > 1 or (has_parts and not all(calibration)),
                "Give one of three: horizontal_fov_deg; a calibration file; or size_wh and focal_xy_px, "
                "with center_xy_px and distortion if they are known.",
            ),
            (fov_deg is not None and not 0 < fov_deg < 180, f"horizontal_fov_deg is {fov_deg}, not from 0 to 180."),
            (any(min(pair) < 1 for pair in calibration if pair), "size_wh and focal_xy_px must be in pixels."),
            (
                len(self.distortion) not in ((4,) if self.fisheye else (0, 4, 5, 8, 12, 14)),
                "distortion takes OpenCV's 4, 5, 8, 12 or 14 coefficients, or a fisheye's 4.",
            ),
            (any((getattr(self, name) or 0) < 0 for name in _ERROR_FIELDS), "An error cannot be below zero."),
            (
                self.mount != "gimbal" and self.mount_pitch_deg is None,
                "A camera that is on no gimbal needs mount_pitch_deg: 0 looks ahead, and -90 straight down.",
            ),
            (not 0 <= self.video_delay_s <= 5, f"video_delay_s is {self.video_delay_s}, not from 0 to 5 seconds."),
        ):
            if is_wrong:
                raise InputError(message)

    @property
    def has_lens(self) -> bool:
        return self.horizontal_fov_deg is not None or self.focal_xy_px is not None

    @property
    def mounting(self) -> np.ndarray:
        """The rotation from the camera's axes to the mount's."""
        return from_angles(*np.radians([self.mount_roll_deg, self.mount_pitch_deg or 0, self.mount_yaw_deg]))

    @property
    def tilt_deviation_rad(self) -> float:
        return radians(self.tilt_error_deg) / ERROR_IN_DEVIATIONS

    @property
    def heading_deviation_rad(self) -> float:
        return radians(self.heading_error_deg) / ERROR_IN_DEVIATIONS

    @property
    def focal_deviation(self) -> float:
        """A data sheet's field of view is less sure than a calibration."""
        usual = 0.01 if self.focal_xy_px else 0.04
        return (usual if self.focal_error is None else self.focal_error) / ERROR_IN_DEVIATIONS

    def with_lens(self, lens: dict[str, Any]) -> "Camera":
        fields: dict[str, Any] = msgspec.structs.asdict(self) | lens | {"calibration": None}
        return Camera(**fields)  # made anew, so that it is checked

    def time_deviation_s(self, usual_s: float) -> float:
        return usual_s if self.time_error_s is None else self.time_error_s / ERROR_IN_DEVIATIONS

    def rays(self, points_xy: np.ndarray, frame_hw: tuple[int, int]) -> np.ndarray:
        """(n, 3) directions in the mount's forward-right-down axes; NaN where the distortion cannot be undone."""
        height, width = frame_hw
        if self.size_wh and self.focal_xy_px:
            scale = np.divide(self.size_wh, (width, height))
            if abs(scale[0] / scale[1] - 1) > 0.01:
                raise InputError(
                    f"The frame is {width}x{height}, and the camera was calibrated at {self.size_wh[0]}x"
                    f"{self.size_wh[1]}, which is another shape. Calibrate it in the mode that it films in."
                )
            # OpenCV puts a pixel's centre at a whole number, and boxes put its corner there.
            centre = np.add(self.center_xy_px, 0.5) if self.center_xy_px else np.divide(self.size_wh, 2)
            slopes = (points_xy * scale - centre) / self.focal_xy_px
        else:
            slopes = (points_xy - (width / 2, height / 2)) * 2 * tan(radians(self.horizontal_fov_deg or 0) / 2) / width
        if (self.fisheye or any(self.distortion)) and len(slopes):
            slopes = _undistorted(slopes, np.array(self.distortion), self.fisheye)
        return np.column_stack([np.ones(len(slopes)), slopes]) @ self.mounting.T


def read_camera(path: str | Path) -> Camera:
    """A camera file; or a calibration by itself, for a camera on a gimbal."""
    path = Path(path)
    if path.suffix.lower() in calibrations.SUFFIXES and path.is_file():
        return Camera(mount="gimbal", **calibrations.read_calibration(path))
    camera = read_toml(path, Camera, "camera file")
    if not camera.calibration:
        return camera
    file, _, name = camera.calibration.partition("#")
    lens = calibrations.read_calibration(in_any_case(path.parent / file), name or None)  # its case was not kept
    return camera.with_lens(lens)


def _undistorted(slopes: np.ndarray, distortion: np.ndarray, is_fisheye: bool) -> np.ndarray:
    cv2, lens, still = require("cv2", "opencv"), (np.eye(3), distortion), np.zeros(3)
    criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-7
    if is_fisheye:
        straight = cv2.fisheye.undistortPoints(slopes[:, None], *lens, criteria=criteria).reshape(-1, 2)
        again = cv2.fisheye.distortPoints(straight[:, None], *lens)
    else:
        undistort = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)  # OpenCV 5 merged the two
        straight = undistort(slopes[:, None], *lens, R=None, P=None, criteria=criteria).reshape(-1, 2)
        again = cv2.projectPoints(np.column_stack([straight, np.ones(len(slopes))]), still, still, *lens)[0]
    straight[np.abs(again.reshape(-1, 2) - slopes).max(axis=1) > 1e-3] = np.nan  # OpenCV does not say when it fails
    return straight
