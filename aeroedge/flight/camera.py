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

# The default errors of the focal length, as shares of it.
_CALIBRATED_FOCAL_ERROR = 0.01
_DATA_SHEET_FOCAL_ERROR = 0.04  # where only a field of view is given

_MAX_VIDEO_DELAY_S = 5  # more than this was probably meant as milliseconds
_MAX_ASPECT_MISMATCH = 0.01  # between a frame and its calibration, as a share; it allows for rounded sizes
_PLAIN_COEFFICIENT_COUNTS = (0, 4, 5, 8, 12, 14)
_FISHEYE_COEFFICIENT_COUNTS = (4,)

# Undistortion is iterative. Its tolerances are in normalised image coordinates.
_UNDISTORT_MAX_ITERATIONS = 100
_UNDISTORT_TOLERANCE = 1e-7
_MAX_REPROJECTION_ERROR = 1e-3  # a pixel, at a focal length of 1000 pixels


class Camera(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """docs/flight.md describes each field. Intrinsics and distortion are OpenCV's."""

    mount: Mount
    mount_roll_deg: float = 0.0
    mount_pitch_deg: float | None = None
    mount_yaw_deg: float = 0.0
    gimbal_angles_from: GimbalFrame | None = None  # None takes what the gimbal reports

    horizontal_fov_deg: float | None = None
    calibration: str | None = None  # a file, from which `read_camera` fills the next five fields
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
        for value in msgspec.structs.astuple(self):
            is_numeric = not isinstance(value, str | None)
            if is_numeric and not all(map(isfinite, np.ravel(value))):
                raise InputError("Every number must be finite.")
        self._check_lens()
        errors = (self.tilt_error_deg, self.heading_error_deg, self.time_error_s, self.focal_error)
        if any(error is not None and error < 0 for error in errors):
            raise InputError("An error cannot be below zero.")
        if self.mount != "gimbal" and self.mount_pitch_deg is None:
            raise InputError(
                "A camera that is on no gimbal needs mount_pitch_deg: 0 looks ahead, and -90 straight down."
            )
        if not 0 <= self.video_delay_s <= _MAX_VIDEO_DELAY_S:
            raise InputError(f"video_delay_s is {self.video_delay_s}, not from 0 to {_MAX_VIDEO_DELAY_S} seconds.")

    def _check_lens(self) -> None:
        fov_deg = self.horizontal_fov_deg
        has_intrinsics = any((self.size_wh, self.focal_xy_px, self.center_xy_px, self.distortion, self.fisheye))
        are_intrinsics_incomplete = has_intrinsics and not (self.size_wh and self.focal_xy_px)
        descriptions_given = [fov_deg is not None, bool(self.calibration), has_intrinsics].count(True)
        if descriptions_given > 1 or are_intrinsics_incomplete:
            raise InputError(
                "Give one of three: horizontal_fov_deg; a calibration file; or size_wh and focal_xy_px, "
                "with center_xy_px and distortion if they are known."
            )
        if fov_deg is not None and not 0 < fov_deg < 180:
            raise InputError(f"horizontal_fov_deg is {fov_deg}, not from 0 to 180.")
        if any(min(pair) < 1 for pair in (self.size_wh, self.focal_xy_px) if pair):
            raise InputError("size_wh and focal_xy_px must be in pixels.")
        coefficient_counts = _FISHEYE_COEFFICIENT_COUNTS if self.fisheye else _PLAIN_COEFFICIENT_COUNTS
        if len(self.distortion) not in coefficient_counts:
            raise InputError("distortion takes OpenCV's 4, 5, 8, 12 or 14 coefficients, or a fisheye's 4.")

    @property
    def has_lens(self) -> bool:
        return self.horizontal_fov_deg is not None or self.focal_xy_px is not None

    @property
    def mounting(self) -> np.ndarray:
        """The rotation from the camera's axes to the mount's."""
        pitch_deg = 0.0 if self.mount_pitch_deg is None else self.mount_pitch_deg
        return from_angles(radians(self.mount_roll_deg), radians(pitch_deg), radians(self.mount_yaw_deg))

    @property
    def tilt_deviation_rad(self) -> float:
        return radians(self.tilt_error_deg) / ERROR_IN_DEVIATIONS

    @property
    def heading_deviation_rad(self) -> float:
        return radians(self.heading_error_deg) / ERROR_IN_DEVIATIONS

    @property
    def focal_deviation(self) -> float:
        """As a share of the focal length."""
        error = self.focal_error
        if error is None:
            error = _CALIBRATED_FOCAL_ERROR if self.focal_xy_px else _DATA_SHEET_FOCAL_ERROR
        return error / ERROR_IN_DEVIATIONS

    def time_deviation_s(self, default_s: float) -> float:
        return default_s if self.time_error_s is None else self.time_error_s / ERROR_IN_DEVIATIONS

    def with_lens(self, lens_fields: dict[str, Any]) -> "Camera":
        fields: dict[str, Any] = msgspec.structs.asdict(self) | lens_fields | {"calibration": None}
        return Camera(**fields)  # through the constructor, so that it is checked

    def rays(self, points_xy: np.ndarray, frame_hw: tuple[int, int]) -> np.ndarray:
        """(n, 3) directions in the mount's forward-right-down axes; NaN where the distortion cannot be undone."""
        normalised_xy = self._normalised(points_xy, frame_hw)
        is_distorted = self.fisheye or any(self.distortion)
        if is_distorted and len(normalised_xy):
            normalised_xy = _undistorted(normalised_xy, np.array(self.distortion), self.fisheye)
        forward = np.ones(len(normalised_xy))
        return np.column_stack([forward, normalised_xy]) @ self.mounting.T

    def _normalised(self, points_xy: np.ndarray, frame_hw: tuple[int, int]) -> np.ndarray:
        """Normalised image coordinates: from the principal point, in focal lengths."""
        height, width = frame_hw
        if not (self.size_wh and self.focal_xy_px):
            fov_deg = 0.0 if self.horizontal_fov_deg is None else self.horizontal_fov_deg
            from_centre_px = points_xy - (width / 2, height / 2)
            return from_centre_px * 2 * tan(radians(fov_deg) / 2) / width

        calibrated_width, calibrated_height = self.size_wh
        scale_xy = np.divide(self.size_wh, (width, height))
        if abs(scale_xy[0] / scale_xy[1] - 1) > _MAX_ASPECT_MISMATCH:
            raise InputError(
                f"The frame is {width}x{height}, and the camera was calibrated at {calibrated_width}x"
                f"{calibrated_height}, which is another shape. Calibrate it in the mode that it films in."
            )
        # OpenCV puts a pixel's centre at a whole number, and boxes put its corner there.
        centre_xy = np.add(self.center_xy_px, 0.5) if self.center_xy_px else np.divide(self.size_wh, 2)
        return (points_xy * scale_xy - centre_xy) / self.focal_xy_px


def read_camera(path: str | Path) -> Camera:
    """A camera file; or a calibration by itself, for a camera on a gimbal."""
    path = Path(path)
    if path.suffix.lower() in calibrations.SUFFIXES and path.is_file():
        return Camera(mount="gimbal", **calibrations.read_calibration(path))
    camera = read_toml(path, Camera, "camera file")
    if not camera.calibration:
        return camera
    file_name, _, camera_name = camera.calibration.partition("#")
    calibration_path = in_any_case(path.parent / file_name)  # read_toml does not keep the case of a value
    return camera.with_lens(calibrations.read_calibration(calibration_path, camera_name))


def _undistorted(distorted_xy: np.ndarray, distortion: np.ndarray, is_fisheye: bool) -> np.ndarray:
    """In normalised image coordinates. OpenCV does not say when it fails, so each result is projected back."""
    cv2 = require("cv2", "opencv")
    matrix = np.eye(3)
    points = distorted_xy[:, None]
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, _UNDISTORT_MAX_ITERATIONS, _UNDISTORT_TOLERANCE)
    if is_fisheye:
        undistorted_xy = cv2.fisheye.undistortPoints(points, matrix, distortion, criteria=criteria).reshape(-1, 2)
        reprojected = cv2.fisheye.distortPoints(undistorted_xy[:, None], matrix, distortion)
    else:
        undistort = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)  # OpenCV 5 merged the two
        undistorted_xy = undistort(points, matrix, distortion, R=None, P=None, criteria=criteria).reshape(-1, 2)
        points_xyz = np.column_stack([undistorted_xy, np.ones(len(undistorted_xy))])
        no_rotation = no_translation = np.zeros(3)
        reprojected, _ = cv2.projectPoints(points_xyz, no_rotation, no_translation, matrix, distortion)
    reprojection_error = np.abs(reprojected.reshape(-1, 2) - distorted_xy).max(axis=1)
    undistorted_xy[reprojection_error > _MAX_REPROJECTION_ERROR] = np.nan
    return undistorted_xy
