"""Where rays from the aircraft meet the ground."""

from math import hypot, isfinite
from typing import NamedTuple, Protocol

import numpy as np

from aeroedge.core.earth import metres_from
from aeroedge.core.errors import InputError
from aeroedge.flight.camera import ERROR_IN_DEVIATIONS
from aeroedge.flight.pose import NoPose, Pose

DOWN = np.array([0.0, 0.0, 1.0])

# The uncertainty of the ground's height, by where that height came from. Slopes are metres for each metre.
_ASSUMED_DEVIATION_M = 3.0  # it is only assumed to be home's,
_ASSUMED_SLOPE = 0.01  # and is less certain the further from home
_GIVEN_DEVIATION_M = 1.0  # the user gave it
_LASER_DEVIATION_M = 0.3  # a laser measured it at one spot,
_SLOPE_AROUND_LASER = 0.05  # and it is less certain the further from that spot

_MIN_HEIGHT_M = 1.0  # over the ground; from less, all rays would meet it at the aircraft
_MAX_UNDERGROUND_DEVIATIONS = 2  # an aircraft that seems to be further under the ground than this is not flying low


class Hits(NamedTuple):
    """Where n rays meet the ground. All vectors are north, east and down; NaN where a ray does not meet it."""

    points_m: np.ndarray  # (n, 3), from the aircraft
    normals: np.ndarray  # (n, 3) or (3,), of the ground there; they point into it
    depth_deviation_m: np.ndarray | float  # of how far the ground is below the aircraft


class Ground(Protocol):
    def intersect(self, pose: Pose, rays: np.ndarray, optical_axis: np.ndarray) -> Hits:
        """`rays` is (n, 3), and `optical_axis` (3,). All are of unit length."""


class FlatGround:
    """Level ground: at a given height above home; or else where a laser found it; or else at home's height."""

    def __init__(self, height_m: float | None = None, error_m: float | None = None) -> None:
        if height_m is not None and not isfinite(height_m):
            raise InputError(f"The ground's height is {height_m}. Give it in metres above home.")
        self._height_m = height_m
        self._given_deviation_m = checked_deviation_m(error_m)

    def intersect(self, pose: Pose, rays: np.ndarray, optical_axis: np.ndarray) -> Hits:
        if self._height_m is None and pose.laser_range_m:
            laser_spot_m = optical_axis * pose.laser_range_m
            if laser_spot_m[2] > _MIN_HEIGHT_M:
                return _hits_by_laser(rays, laser_spot_m)
        ground_height_m = 0.0 if self._height_m is None else self._height_m
        depth_m = checked_depth_m(pose, pose.height_m - ground_height_m)
        deviation_m = hypot(pose.deviations.height_m, self._deviation_m(pose))
        return Hits(_on_level_ground(rays, depth_m), DOWN, deviation_m)

    def _deviation_m(self, pose: Pose) -> float:
        if self._given_deviation_m is not None:
            return self._given_deviation_m
        if self._height_m is not None:
            return _GIVEN_DEVIATION_M
        if not pose.home:
            return _ASSUMED_DEVIATION_M
        from_home_m = np.linalg.norm(metres_from(pose.home, pose.latitude, pose.longitude))
        return hypot(_ASSUMED_DEVIATION_M, _ASSUMED_SLOPE * from_home_m)


def checked_deviation_m(error_m: float | None) -> float | None:
    """The standard deviation of the ground's height, from the error that the user gave, if any."""
    if error_m is None:
        return None
    if not 0 <= error_m < np.inf:  # written so that NaN is refused too
        raise InputError(f"The ground's error is {error_m}. Give how many metres its height may be off, from 0 up.")
    return error_m / ERROR_IN_DEVIATIONS


def checked_depth_m(pose: Pose, depth_m: float) -> float:
    """How far the ground is below the aircraft. A barometer drifts, so one that flies low may seem to be under it."""
    lowest_m = -_MAX_UNDERGROUND_DEVIATIONS * pose.deviations.height_m
    if not depth_m > lowest_m:  # written so that NaN is refused too
        raise NoPose("the aircraft is not above the ground; if the ground lies below home, give its height")
    return max(depth_m, _MIN_HEIGHT_M)


def _hits_by_laser(rays: np.ndarray, laser_spot_m: np.ndarray) -> Hits:
    # A tilt error moves the laser's spot with the rays, and partly cancels. Ignoring that errs on the safe side.
    points_m = _on_level_ground(rays, depth_m=laser_spot_m[2])
    from_spot_m = np.linalg.norm(points_m - laser_spot_m, axis=1)
    return Hits(points_m, DOWN, np.hypot(_LASER_DEVIATION_M, _SLOPE_AROUND_LASER * from_spot_m))


def _on_level_ground(rays: np.ndarray, depth_m: float) -> np.ndarray:
    down = rays[:, 2:]
    return rays * depth_m / np.where(down > 0, down, np.nan)
