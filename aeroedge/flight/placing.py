"""From a box to a latitude and longitude, and how far off those may be."""

from collections.abc import Iterator

import numpy as np

from aeroedge.flight.camera import Camera
from aeroedge.flight.ground import DOWN, Ground, Hits
from aeroedge.flight.pose import Pose, about_axis

_TRIED_DEVIATIONS = 2  # each doubt is tried this far either way, since near the horizon one way costs far more
# An error is of no use past both: metres, and a share of the distance to the object.
_USEFUL_M, _USEFUL_SHARE = 50.0, 0.5
# The radius that holds 95% of a flat Gaussian, in its larger deviation, by the ratio of the two (Leenhouts, 1985).
_RADIUS_95 = (0.371625, 0.114276, 0.004071, 1.960790)


def on_ground(xyxy: np.ndarray, frame_hw: tuple[int, int], camera: Camera, pose: Pose, ground: Ground) -> np.ndarray:
    """(3, n): WGS 84 latitudes and longitudes, and errors in metres. All are NaN where a box has no useful position."""
    from pyproj import Geod

    centres = (xyxy[:, :2].astype(np.float64) + xyxy[:, 2:]) / 2
    rays = camera.rays(centres, frame_hw) @ pose.rotation.T
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    axis = pose.rotation @ camera.mounting[:, 0]
    hits = ground.meet(pose, rays, axis)
    error_m = _errors_m(hits, rays, axis, pose, camera)

    is_useful = error_m < np.maximum(_USEFUL_M, _USEFUL_SHARE * np.linalg.norm(hits.points_m, axis=1))
    north, east, _ = hits.points_m[is_useful].T
    x, y = ([degrees] * len(north) for degrees in (pose.longitude, pose.latitude))
    bearing_deg, range_m = np.degrees(np.arctan2(east, north)), np.hypot(north, east)
    longitude, latitude, _ = Geod(ellps="WGS84").fwd(x, y, bearing_deg.tolist(), range_m.tolist())
    placed = np.full((3, len(xyxy)), np.nan)
    placed[:, is_useful] = latitude, longitude, error_m[is_useful]
    return placed


def _errors_m(hits: Hits, rays: np.ndarray, axis: np.ndarray, pose: Pose, camera: Camera) -> np.ndarray:
    """The doubts are independent, so the covariances of what each does to a point add up."""
    either_way = [
        [_slide_m(hits, shift_m, turned) for shift_m, turned in _doubts(hits, rays, axis, pose, camera, deviations)]
        for deviations in (_TRIED_DEVIATIONS, -_TRIED_DEVIATIONS)
    ]
    one_way, other_way = np.array(either_way) / _TRIED_DEVIATIONS  # each (doubts, n, 2)
    are_squares_larger = (one_way**2).sum(axis=2, keepdims=True) > (other_way**2).sum(axis=2, keepdims=True)
    slides_m = np.where(are_squares_larger, one_way, other_way + 0 * one_way)  # NaN if either way misses the ground
    north, east = slides_m[..., 0], slides_m[..., 1]
    north_m2, east_m2, both_m2 = (north * north).sum(axis=0), (east * east).sum(axis=0), (north * east).sum(axis=0)
    mean_m2, half_difference_m2 = (north_m2 + east_m2) / 2, np.hypot((north_m2 - east_m2) / 2, both_m2)
    larger_m, smaller_m = np.sqrt(mean_m2 + half_difference_m2), np.sqrt((mean_m2 - half_difference_m2).clip(min=0))
    return larger_m * np.polyval(_RADIUS_95, smaller_m / np.maximum(larger_m, 1e-9))


def _doubts(
    hits: Hits, rays: np.ndarray, axis: np.ndarray, pose: Pose, camera: Camera, deviations: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each thing that may be off by so many deviations: where the aircraft would then be, and the rays."""
    horizontal_m, _, tilt_rad, heading_rad, time_s = np.multiply(pose.deviations, deviations)
    (north, east, down), here = np.eye(3), np.zeros(3)
    yield horizontal_m * north, rays
    yield horizontal_m * east, rays
    yield deviations * np.reshape(hits.depth_deviation_m, (-1, 1)) * DOWN, rays
    for angles_rad in (tilt_rad * north, tilt_rad * east, heading_rad * down):
        yield here, rays @ about_axis(angles_rad).T
    yield time_s * pose.velocity_m_s, rays @ about_axis(time_s * pose.turn_rate_rad_s).T
    off_axis = rays - np.outer(rays @ axis, axis)
    yield here, rays + deviations * camera.focal_deviation * off_axis


def _slide_m(hits: Hits, shift_m: np.ndarray, rays: np.ndarray) -> np.ndarray:
    """(n, 2): how far north and east each point moves, along the ground's slope there."""
    approach = (rays * hits.normals).sum(axis=1)
    reach_m = ((hits.points_m - shift_m) * hits.normals).sum(axis=1) / np.where(approach > 0, approach, np.nan)
    return (shift_m + rays * reach_m.clip(min=0)[:, None] - hits.points_m)[:, :2]
