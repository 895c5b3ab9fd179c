"""Where rays from the aircraft meet the ground."""

from math import hypot, isfinite
from typing import NamedTuple, Protocol

import numpy as np

from aeroedge.core.earth import metres_from
from aeroedge.core.errors import InputError
from aeroedge.flight.camera import ERROR_IN_DEVIATIONS
from aeroedge.flight.pose import NoPose, Pose

DOWN = np.array([0.0, 0.0, 1.0])
_UNKNOWN_DEVIATION_M, _UNKNOWN_SLOPE = 3.0, 0.01  # of ground that is only taken to be at home's height
_STATED_DEVIATION_M = 1.0
_LASER_DEVIATION_M, _SLOPE_AROUND_LASER = 0.3, 0.05
_LEAST_HEIGHT_M = 1.0


class Hits(NamedTuple):
    """For n rays. All vectors are north, east and down; NaN where a ray meets no ground."""

    points_m: np.ndarray  # (n, 3), from the aircraft
    normals: np.ndarray  # (n, 3) or (3,), of the ground there
    depth_deviation_m: np.ndarray | float  # of how far the ground is below the aircraft


class Ground(Protocol):
    def meet(self, pose: Pose, rays: np.ndarray, axis: np.ndarray) -> Hits:
        """`rays` is (n, 3), and `axis` the ray through the picture's centre. All are of unit length."""


class FlatGround:
    """Level ground: at a stated height above home; or else where a laser found it; or else at home's height."""

    def __init__(self, height_m: float | None = None, error_m: float | None = None) -> None:
        if not isfinite(height_m or 0):
            raise InputError(f"The ground's height is {height_m}. Give it in metres above home.")
        self._height_m, self._stated_deviation_m = height_m, checked_deviation_m(error_m)

    def meet(self, pose: Pose, rays: np.ndarray, axis: np.ndarray) -> Hits:
        laser_m = None if self._height_m is not None or not pose.laser_range_m else axis * pose.laser_range_m
        if laser_m is not None and laser_m[2] > _LEAST_HEIGHT_M:
            points_m = _on_level_ground(rays, laser_m[2])
            slope_m = _SLOPE_AROUND_LASER * np.linalg.norm(points_m - laser_m, axis=1)
            # The laser's own ray tilts with the others, but is counted as if it did not: that errs on the safe side.
            return Hits(points_m, DOWN, np.hypot(_LASER_DEVIATION_M, slope_m))
        depth_m = depth_below(pose, pose.height_m - (self._height_m or 0))
        return Hits(_on_level_ground(rays, depth_m), DOWN, hypot(pose.deviations.height_m, self._deviation_m(pose)))

    def _deviation_m(self, pose: Pose) -> float:
        if self._stated_deviation_m is not None:
            return self._stated_deviation_m
        if self._height_m is not None:
            return _STATED_DEVIATION_M
        from_home_m = np.linalg.norm(metres_from(pose.home, pose.latitude, pose.longitude)) if pose.home else 0
        return hypot(_UNKNOWN_DEVIATION_M, _UNKNOWN_SLOPE * from_home_m)


def checked_deviation_m(error_m: float | None) -> float | None:
    if error_m is not None and not 0 <= error_m < np.inf:
        raise InputError(f"The ground's error is {error_m}. Give how many metres its height may be off, from 0 up.")
    return None if error_m is None else error_m / ERROR_IN_DEVIATIONS


def depth_below(pose: Pose, reckoned_m: float) -> float:
    """A barometer drifts, so an aircraft that flies low may seem to be under the ground."""
    if not reckoned_m > -2 * pose.deviations.height_m:
        raise NoPose("the aircraft is not above the ground; if the ground lies below home, give its height")
    return max(reckoned_m, _LEAST_HEIGHT_M)


def _on_level_ground(rays: np.ndarray, depth_m: float) -> np.ndarray:
    return rays * depth_m / np.where(rays[:, 2:] > 0, rays[:, 2:], np.nan)
