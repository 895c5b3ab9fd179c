"""Where the aircraft was, and how it was turned.

A rotation is a 3x3 matrix from forward-right-down axes to north-east-down ones. Angles are MAVLink's: yaw clockwise
from true north, then pitch with the nose up, then roll with the right side down.
"""

from dataclasses import dataclass
from math import atan2, cos, sin

import numpy as np

from aeroedge.core.errors import AeroEdgeError


class NoPose(AeroEdgeError):
    """A frame cannot be put on the map. The message says why, and is the same for all frames with that cause."""


@dataclass(frozen=True, eq=False)
class Pose:
    latitude: float
    longitude: float
    height_m: float  # above home
    rotation: np.ndarray  # of what the camera is fixed to: the airframe, or a gimbal


def from_angles(roll_rad: float, pitch_rad: float, yaw_rad: float) -> np.ndarray:
    (cr, sr), (cp, sp), (cy, sy) = ((cos(angle), sin(angle)) for angle in (roll_rad, pitch_rad, yaw_rad))
    return np.array(
        [
            [cy * cp, cy * sp * sr - sy * cr, cy * sp * cr + sy * sr],
            [sy * cp, sy * sp * sr + cy * cr, sy * sp * cr - cy * sr],
            [-sp, cp * sr, cp * cr],
        ]
    )


def from_quaternion(wxyz: list[float]) -> np.ndarray:
    w, x, y, z = np.divide(wxyz, np.linalg.norm(wxyz))
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return np.eye(3) + 2 * w * cross + 2 * cross @ cross


def heading_only(rotation: np.ndarray) -> np.ndarray:
    return from_angles(0, 0, atan2(rotation[1, 0], rotation[0, 0]))


def nearest_rotation(matrix: np.ndarray) -> np.ndarray:
    """A blend of two rotations, made one again. Unlike a blend of angles, it has no jump at north or straight down."""
    left, _, right = np.linalg.svd(matrix.reshape(3, 3))
    return left @ right
