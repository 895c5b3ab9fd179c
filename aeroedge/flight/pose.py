"""Where the aircraft was, and how it was turned.

A rotation is a 3x3 matrix from forward-right-down axes to north-east-down ones. Angles are MAVLink's: yaw clockwise
from true north, then pitch with the nose up, then roll with the right side down.
"""

from dataclasses import dataclass, field
from math import atan2, cos, isfinite, sin
from typing import Literal, NamedTuple

import numpy as np

from aeroedge.core.errors import AeroEdgeError

Datum = Literal["sea", "ellipsoid"]  # what an altitude is measured from. The two differ by up to 100 m.


class NoPose(AeroEdgeError):
    """A frame cannot be put on the map. The message says why, and is the same for all frames with that cause."""


class Deviations(NamedTuple):
    """How well a pose is known. Each is one standard deviation, along or about one axis."""

    horizontal_m: float = 0.0
    height_m: float = 0.0
    tilt_rad: float = 0.0
    heading_rad: float = 0.0
    time_s: float = 0.0  # of the moment at which the frame was taken


class Altitude(NamedTuple):
    metres: float
    datum: Datum
    deviation_m: float


@dataclass(frozen=True, eq=False)
class Pose:
    latitude: float
    longitude: float
    height_m: float  # above home
    rotation: np.ndarray  # of what the camera is fixed to: the airframe, or a gimbal
    deviations: Deviations = field(default_factory=Deviations)
    velocity_m_s: np.ndarray = field(default_factory=lambda: np.zeros(3))  # north, east and down
    turn_rate_rad_s: np.ndarray = field(default_factory=lambda: np.zeros(3))  # about north, east and down
    home: tuple[float, float] | None = None  # latitude and longitude
    altitude: Altitude | None = None
    laser_range_m: float | None = None  # to the ground at the picture's centre


def from_angles(roll_rad: float, pitch_rad: float, yaw_rad: float) -> np.ndarray:
    (cr, sr), (cp, sp), (cy, sy) = ((cos(angle), sin(angle)) for angle in (roll_rad, pitch_rad, yaw_rad))
    return np.array(
        [
            [cy * cp, cy * sp * sr - sy * cr, cy * sp * cr + sy * sr],
            [sy * cp, sy * sp * sr + cy * cr, sy * sp * cr - cy * sr],
            [-sp, cp * sr, cp * cr],
        ]
    )


def from_quaternion(wxyz: np.ndarray) -> np.ndarray:
    w, x, y, z = np.divide(wxyz, np.linalg.norm(wxyz))
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return np.eye(3) + 2 * w * cross + 2 * cross @ cross


def heading_only(rotation: np.ndarray) -> np.ndarray:
    return from_angles(0, 0, atan2(rotation[1, 0], rotation[0, 0]))


def quaternion_of(roll_rad: float, pitch_rad: float, yaw_rad: float) -> np.ndarray:
    """NaN for angles that are not finite, as a damaged log may have."""
    if not isfinite(roll_rad + pitch_rad + yaw_rad):
        return np.full(4, np.nan)
    (cr, sr), (cp, sp), (cy, sy) = ((cos(angle / 2), sin(angle / 2)) for angle in (roll_rad, pitch_rad, yaw_rad))
    return np.array(
        [
            cr * cp * cy + sr * sp * sy,
            sr * cp * cy - cr * sp * sy,
            cr * sp * cy + sr * cp * sy,
            cr * cp * sy - sr * sp * cy,
        ]
    )


def turn_of(change: np.ndarray, wxyz: np.ndarray) -> np.ndarray:
    """The (..., 3) angles about the outer axes by which (..., 4) small changes would turn this quaternion."""
    w, x, y, z = wxyz / (wxyz @ wxyz)
    return 2 * change @ np.array([[-x, -y, -z], [w, z, -y], [-z, w, x], [y, -x, w]])


def about_axis(angles_rad: np.ndarray) -> np.ndarray:
    """The rotation about this vector, by its length."""
    angle_rad = float(np.linalg.norm(angles_rad))
    return from_quaternion(np.append(cos(angle_rad / 2), angles_rad * np.sinc(angle_rad / 2 / np.pi) / 2))
