"""The aircraft's position and orientation, and conversions between forms of a rotation.

A rotation is a 3x3 matrix from forward-right-down axes to north-east-down ones. Angles are MAVLink's: yaw clockwise
from true north, then pitch with the nose up, then roll with the right side down.
Throughout this package, a deviation is one standard deviation, and an error is a bound that holds 95% of the time.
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
    laser_range_m: float | None = None  # to the ground at the image's centre


def from_angles(roll_rad: float, pitch_rad: float, yaw_rad: float) -> np.ndarray:
    cr, sr = cos(roll_rad), sin(roll_rad)
    cp, sp = cos(pitch_rad), sin(pitch_rad)
    cy, sy = cos(yaw_rad), sin(yaw_rad)
    return np.array(
        [
            [cy * cp, cy * sp * sr - sy * cr, cy * sp * cr + sy * sr],
            [sy * cp, sy * sp * sr + cy * cr, sy * sp * cr - cy * sr],
            [-sp, cp * sr, cp * cr],
        ]
    )


def from_quaternion(wxyz: np.ndarray) -> np.ndarray:
    """The quaternion need not have unit length."""
    w, x, y, z = np.divide(wxyz, np.linalg.norm(wxyz))
    cross_product = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return np.eye(3) + 2 * w * cross_product + 2 * cross_product @ cross_product


def from_rotation_vector(vector_rad: np.ndarray) -> np.ndarray:
    """The rotation about this vector, by its length."""
    half_angle_rad = float(np.linalg.norm(vector_rad)) / 2
    xyz = vector_rad * np.sinc(half_angle_rad / np.pi) / 2  # sinc avoids dividing by a length of zero
    return from_quaternion(np.append(cos(half_angle_rad), xyz))


def heading_only(rotation: np.ndarray) -> np.ndarray:
    """The same yaw, with no roll or pitch."""
    return from_angles(0, 0, atan2(rotation[1, 0], rotation[0, 0]))


def quaternion_of(roll_rad: float, pitch_rad: float, yaw_rad: float) -> np.ndarray:
    """In the order w, x, y, z. It is NaN for angles that are not finite, as a damaged log may have."""
    if not isfinite(roll_rad + pitch_rad + yaw_rad):
        return np.full(4, np.nan)
    cr, sr = cos(roll_rad / 2), sin(roll_rad / 2)
    cp, sp = cos(pitch_rad / 2), sin(pitch_rad / 2)
    cy, sy = cos(yaw_rad / 2), sin(yaw_rad / 2)
    return np.array(
        [
            cr * cp * cy + sr * sp * sy,
            sr * cp * cy - cr * sp * sy,
            cr * sp * cy + sr * cp * sy,
            cr * cp * sy - sr * sp * cy,
        ]
    )


def angular_rate(wxyz_rate: np.ndarray, wxyz: np.ndarray) -> np.ndarray:
    """From (..., 4) time derivatives of this quaternion to (..., 3) angular ones, about north, east and down."""
    w, x, y, z = wxyz / (wxyz @ wxyz)
    return 2 * wxyz_rate @ np.array([[-x, -y, -z], [w, z, -y], [-z, w, x], [y, -x, w]])
