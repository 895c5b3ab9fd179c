"""The camera file, and the direction in which each pixel looks."""

from math import isfinite, radians, tan
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from aeroedge.core.errors import InputError, require
from aeroedge.core.files import read_toml
from aeroedge.flight.pose import from_angles

Mount = Literal["fixed", "stabilized", "gimbal"]


class Camera(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """docs/flight.md describes each field. Intrinsics and distortion are OpenCV's."""

    mount: Mount
    mount_roll_deg: float = 0.0
    mount_pitch_deg: float | None = None
    mount_yaw_deg: float = 0.0
    horizontal_fov_deg: float | None = None
    size_wh: tuple[int, int] | None = None
    focal_xy_px: tuple[float, float] | None = None
    center_xy_px: tuple[float, float] | None = None
    distortion: tuple[float, ...] = ()
    video_delay_s: float = 0.0

    def __post_init__(self) -> None:
        fov_deg, calibration = self.horizontal_fov_deg, (self.size_wh, self.focal_xy_px)
        numbers = [np.ravel(value) for value in msgspec.structs.astuple(self)[1:] if value is not None]
        for is_wrong, message in (
            (not all(map(isfinite, np.concatenate(numbers))), "Every number must be finite."),
            (
                not all(calibration) if fov_deg is None else any((*calibration, self.center_xy_px, self.distortion)),
                "Give either horizontal_fov_deg alone, or a calibration: size_wh and focal_xy_px, "
                "with center_xy_px and distortion if they are known.",
            ),
            (fov_deg is not None and not 0 < fov_deg < 180, f"horizontal_fov_deg is {fov_deg}, not from 0 to 180."),
            (any(min(pair) < 1 for pair in calibration if pair), "size_wh and focal_xy_px must be in pixels."),
            (len(self.distortion) not in (0, 4, 5, 8), "distortion takes k1, k2, p1, p2, then k3, then k4 to k6."),
            (
                self.mount != "gimbal" and self.mount_pitch_deg is None,
                "A camera that is on no gimbal needs mount_pitch_deg: 0 looks ahead, and -90 straight down.",
            ),
            (not 0 <= self.video_delay_s <= 5, f"video_delay_s is {self.video_delay_s}, not from 0 to 5 seconds."),
        ):
            if is_wrong:
                raise InputError(message)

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
        if any(self.distortion) and len(slopes):
            slopes = _undistorted(slopes, np.array(self.distortion))
        mounting = from_angles(*np.radians([self.mount_roll_deg, self.mount_pitch_deg or 0, self.mount_yaw_deg]))
        return np.column_stack([np.ones(len(slopes)), slopes]) @ mounting.T


def read_camera(path: str | Path) -> Camera:
    return read_toml(path, Camera, "camera file")


def _undistorted(slopes: np.ndarray, distortion: np.ndarray) -> np.ndarray:
    cv2, lens, still = require("cv2", "opencv"), (np.eye(3), distortion), np.zeros(3)
    undistort = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)  # OpenCV 5 merged the two
    criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-7
    straight = undistort(slopes[:, None], *lens, R=None, P=None, criteria=criteria).reshape(-1, 2)
    again = cv2.projectPoints(np.column_stack([straight, np.ones(len(slopes))]), still, still, *lens)[0].reshape(-1, 2)
    straight[np.abs(again - slopes).max(axis=1) > 1e-3] = np.nan  # OpenCV does not say when it has failed
    return straight
