"""From a box to a latitude and longitude, with the error that the uncertainty of the pose gives them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from aeroedge.flight.camera import Camera
from aeroedge.flight.ground import DOWN, Ground, Hits
from aeroedge.flight.pose import Pose, from_rotation_vector

# Each source of error is tried at this many standard deviations, in both directions: near the horizon, one direction
# moves a point much further than the other.
_PERTURBATION_DEVIATIONS = 2

# A position is dropped if its error is over both of these.
_MAX_ERROR_M = 50.0
_MAX_ERROR_SHARE = 0.5  # of the distance to the object

# A polynomial for the radius that holds 95% of a 2D Gaussian (Leenhouts, 1985). It takes the ratio of the smaller
# standard deviation to the larger, and gives the radius in units of the larger.
_RADIUS_95_COEFFICIENTS = (0.371625, 0.114276, 0.004071, 1.960790)

_NORTH = np.array([1.0, 0.0, 0.0])
_EAST = np.array([0.0, 1.0, 0.0])
_NO_SHIFT = np.zeros(3)


class _View(NamedTuple):
    """The rays through one frame's boxes, in north-east-down axes and of unit length, and where they end."""

    rays: np.ndarray  # (n, 3)
    optical_axis: np.ndarray  # (3,)
    hits: Hits


class _Perturbation(NamedTuple):
    """The view as it would be if one thing were off."""

    shift_m: np.ndarray  # of the aircraft: (3,), or (n, 3) if it differs by ray
    rays: np.ndarray


def on_ground(xyxy: np.ndarray, frame_hw: tuple[int, int], camera: Camera, pose: Pose, ground: Ground) -> np.ndarray:
    """(3, n): WGS 84 latitudes and longitudes, and errors in metres. All are NaN where a box has no useful position."""
    from pyproj import Geod

    centres_xy = (xyxy[:, :2].astype(np.float64) + xyxy[:, 2:]) / 2
    rays = camera.rays(centres_xy, frame_hw) @ pose.rotation.T
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    optical_axis = pose.rotation @ camera.mounting[:, 0]
    hits = ground.intersect(pose, rays, optical_axis)
    error_m = _errors_m(_View(rays, optical_axis, hits), pose, camera)

    distance_m = np.linalg.norm(hits.points_m, axis=1)
    is_useful = error_m < np.maximum(_MAX_ERROR_M, _MAX_ERROR_SHARE * distance_m)  # False for NaN
    north_m, east_m, _ = hits.points_m[is_useful].T
    count = len(north_m)
    longitude, latitude, _ = Geod(ellps="WGS84").fwd(
        lons=[pose.longitude] * count,
        lats=[pose.latitude] * count,
        az=np.degrees(np.arctan2(east_m, north_m)).tolist(),
        dist=np.hypot(north_m, east_m).tolist(),
    )
    positions = np.full((3, len(xyxy)), np.nan)
    positions[:, is_useful] = latitude, longitude, error_m[is_useful]
    return positions


def _errors_m(view: _View, pose: Pose, camera: Camera) -> np.ndarray:
    """(n,): the radius that holds each point 95% of the time. NaN if any perturbation makes its ray miss the ground."""
    positive_m = _displacements_m(view, pose, camera, _PERTURBATION_DEVIATIONS)
    negative_m = _displacements_m(view, pose, camera, -_PERTURBATION_DEVIATIONS)
    is_positive_larger = (positive_m**2).sum(axis=2, keepdims=True) > (negative_m**2).sum(axis=2, keepdims=True)
    worse_m = np.where(is_positive_larger | np.isnan(positive_m), positive_m, negative_m)
    return _radius_95_m(worse_m / _PERTURBATION_DEVIATIONS)


def _radius_95_m(displacements_m: np.ndarray) -> np.ndarray:
    """From (sources, n, 2) displacements at one standard deviation. Sources are independent, so covariances add up."""
    north_m = displacements_m[..., 0]
    east_m = displacements_m[..., 1]
    north_variance = (north_m * north_m).sum(axis=0)
    east_variance = (east_m * east_m).sum(axis=0)
    covariance = (north_m * east_m).sum(axis=0)

    # The eigenvalues of the covariance matrix are `mean` plus and minus `spread`.
    mean = (north_variance + east_variance) / 2
    spread = np.hypot((north_variance - east_variance) / 2, covariance)
    major_m = np.sqrt(mean + spread)
    minor_m = np.sqrt((mean - spread).clip(min=0))
    axis_ratio = minor_m / np.maximum(major_m, 1e-9)
    return major_m * np.polyval(_RADIUS_95_COEFFICIENTS, axis_ratio)


def _displacements_m(view: _View, pose: Pose, camera: Camera, deviations: float) -> np.ndarray:
    """(sources, n, 2): how far north and east each point moves, with each source of error at so many deviations."""
    perturbations = _perturbations(view, pose, camera, deviations)
    return np.array([_displacement_m(view.hits, perturbation) for perturbation in perturbations])


def _perturbations(view: _View, pose: Pose, camera: Camera, deviations: float) -> Iterator[_Perturbation]:
    rays = view.rays

    horizontal_m = deviations * pose.deviations.horizontal_m
    yield _Perturbation(horizontal_m * _NORTH, rays)
    yield _Perturbation(horizontal_m * _EAST, rays)

    depth_m = deviations * np.reshape(view.hits.depth_deviation_m, (-1, 1))  # the aircraft's height and the ground's
    yield _Perturbation(depth_m * DOWN, rays)

    tilt_rad = deviations * pose.deviations.tilt_rad
    heading_rad = deviations * pose.deviations.heading_rad
    for rotation_vector in (tilt_rad * _NORTH, tilt_rad * _EAST, heading_rad * DOWN):
        yield _Perturbation(_NO_SHIFT, rays @ from_rotation_vector(rotation_vector).T)

    time_s = deviations * pose.deviations.time_s
    rotation = from_rotation_vector(time_s * pose.turn_rate_rad_s)
    yield _Perturbation(time_s * pose.velocity_m_s, rays @ rotation.T)

    # An error in the focal length scales the part of each ray that is across the optical axis.
    across_axis = rays - np.outer(rays @ view.optical_axis, view.optical_axis)
    yield _Perturbation(_NO_SHIFT, rays + deviations * camera.focal_deviation * across_axis)


def _displacement_m(hits: Hits, perturbation: _Perturbation) -> np.ndarray:
    """(n, 2): how far north and east each point moves, within the plane that touches the ground there."""
    shift_m, rays = perturbation
    towards_ground = (rays * hits.normals).sum(axis=1)
    above_plane_m = ((hits.points_m - shift_m) * hits.normals).sum(axis=1)
    range_m = above_plane_m / np.where(towards_ground > 0, towards_ground, np.nan)
    moved_points_m = shift_m + rays * range_m.clip(min=0)[:, None]
    return (moved_points_m - hits.points_m)[:, :2]
