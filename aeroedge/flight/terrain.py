"""Ground that follows a height map. Rays are marched until they pass through it."""

from collections.abc import Callable
from math import hypot
from pathlib import Path
from typing import Any, NamedTuple, get_args
from urllib.parse import parse_qsl

import numpy as np

from aeroedge.core.errors import InputError, require
from aeroedge.core.option_names import option
from aeroedge.flight.ground import Hits, checked_depth_m, checked_deviation_m
from aeroedge.flight.height_map import HeightMap
from aeroedge.flight.pose import Datum, NoPose, Pose

_USUAL_DEVIATION_M = 2.0  # of the file's heights; the public models of the whole earth are about that good
_MARCH_RANGES_M = np.append(0, np.geomspace(1, 5000, 200))  # where each ray is tested: steps of 4% of the range
_BISECTIONS = 8  # of the step in which a ray passes through the ground
_MIN_SLOPE_SPAN_M = 5.0  # a slope is measured over this, so that a kerb or a bush does not count as a steep one
_BASELINE_M = 100  # the projection's scale and rotation at the aircraft are measured over this


class _Settings(NamedTuple):
    home: tuple[float, float] | None
    datum: Datum | None


class Terrain:
    """`address` is a GeoTIFF's path, and may end in ?home=LATITUDE,LONGITUDE or ?datum=sea or ?datum=ellipsoid.

    If home is known and within the file, the aircraft's height above home is added to the file's height there, and no
    datum matters. Otherwise the aircraft's altitude and the file's heights must share a datum.
    """

    def __init__(self, address: str | Path, error_m: float | None = None) -> None:
        require("rasterio", "terrain")
        pyproj = require("pyproj", "terrain")
        file = str(address)
        query = ""
        if not Path(file).exists():  # a file's own name may hold a question mark
            file, _, query = file.partition("?")
        given_deviation_m = checked_deviation_m(error_m)
        settings = _parse_settings(query)

        self._deviation_m = _USUAL_DEVIATION_M if given_deviation_m is None else given_deviation_m
        self._map = HeightMap(file)
        self._home = settings.home
        self._datum = self._map.datum if settings.datum is None else settings.datum
        self._earth = pyproj.Geod(ellps="WGS84")

    def close(self) -> None:
        self._map.close()

    def intersect(self, pose: Pose, rays: np.ndarray, optical_axis: np.ndarray) -> Hits:
        aircraft_px, px_per_m = self._local_projection(pose)

        def ground_heights_m(points_m: np.ndarray) -> np.ndarray:
            """Under (..., 3) points, which are north, east and down from the aircraft."""
            return self._map.heights_m(aircraft_px + points_m[..., :2] @ px_per_m)

        altitude_m, altitude_deviation_m = self._altitude_of(pose)
        ground_below_m = ground_heights_m(np.zeros(3))
        if np.isfinite(ground_below_m):
            altitude_m = ground_below_m + checked_depth_m(pose, altitude_m - ground_below_m)

        def clearance_m(ranges_m: np.ndarray) -> np.ndarray:
            """How far each ray is above the ground, at (n, k) ranges."""
            points_m = rays[:, None] * ranges_m[..., None]
            return altitude_m - points_m[..., 2] - ground_heights_m(points_m)

        points_m = rays * _first_crossing_m(clearance_m, len(rays))[:, None]
        all_rays_miss = len(rays) > 0 and np.isnan(points_m).all()
        if all_rays_miss and np.isnan(ground_below_m):
            raise NoPose(f"the view is outside {self._map.path.name}")

        pixel_m = 1 / np.abs(px_per_m).max()
        normals = _normals(ground_heights_m, points_m, span_m=max(_MIN_SLOPE_SPAN_M, pixel_m))
        return Hits(points_m, normals, hypot(altitude_deviation_m, self._deviation_m))

    def _altitude_of(self, pose: Pose) -> tuple[float, float]:
        """The aircraft's altitude in the file's own datum, and its standard deviation."""
        home = pose.home if self._home is None else self._home
        if home:
            home_m = self._map.heights_m(self._map.pixels_of(latitude=home[0], longitude=home[1]))
            if np.isfinite(home_m):
                return float(home_m) + pose.height_m, hypot(pose.deviations.height_m, self._deviation_m)

        file_name = self._map.path.name
        give_home = f"end {option('terrain')} with ?home=LATITUDE,LONGITUDE, the place of take-off, within {file_name}"
        if not pose.altitude:
            raise NoPose(f"the aircraft gives no altitude that can be trusted; {give_home}")
        if not self._datum:
            raise NoPose(
                f"the terrain does not say what its heights are from; add ?datum=sea or ellipsoid, or {give_home}"
            )
        if self._datum != pose.altitude.datum:
            raise NoPose(
                f"the terrain's heights are from the {self._datum} and the aircraft's from the {pose.altitude.datum}; "
                f"{give_home}"
            )
        return pose.altitude.metres, hypot(pose.deviations.height_m, pose.altitude.deviation_m)

    def _local_projection(self, pose: Pose) -> tuple[np.ndarray, np.ndarray]:
        """The aircraft's pixel, and the (2, 2) change in that for a metre north and for a metre east."""
        # Three points: the aircraft, one to its north, and one to its east.
        longitude, latitude, _ = self._earth.fwd(
            lons=[pose.longitude] * 3, lats=[pose.latitude] * 3, az=[0, 0, 90], dist=[0, _BASELINE_M, _BASELINE_M]
        )
        pixels = self._map.pixels_of(latitude, longitude)
        if not np.isfinite(pixels).all():
            raise NoPose(f"the view is outside {self._map.path.name}")
        return pixels[0], (pixels[1:] - pixels[0]) / _BASELINE_M


def _first_crossing_m(clearance_m: Callable[[np.ndarray], np.ndarray], ray_count: int) -> np.ndarray:
    """The range at which each ray first goes under the ground. NaN unless it does so where heights are known."""
    clearances_m = clearance_m(np.tile(_MARCH_RANGES_M, (ray_count, 1)))
    first_under = (clearances_m <= 0).argmax(axis=1)  # 0 for a ray that never is
    was_above = clearances_m[np.arange(ray_count), first_under - 1] > 0  # False over a hole, where it is NaN
    has_crossing = was_above & (first_under > 0)

    near_m = _MARCH_RANGES_M[first_under - 1]
    far_m = _MARCH_RANGES_M[first_under]
    for _ in range(_BISECTIONS):
        middle_m = (near_m + far_m) / 2
        is_above = clearance_m(middle_m[:, None])[:, 0] > 0
        near_m = np.where(is_above, middle_m, near_m)
        far_m = np.where(is_above, far_m, middle_m)
    return np.where(has_crossing, (near_m + far_m) / 2, np.nan)


def _normals(ground_heights_m: Callable[[np.ndarray], np.ndarray], points_m: np.ndarray, span_m: float) -> np.ndarray:
    """(n, 3), not of unit length, from central differences. Beside a hole, the ground counts as level."""

    def slopes(direction: tuple[int, int, int]) -> np.ndarray:
        step_m = np.array(direction) * span_m / 2
        rise_m = ground_heights_m(points_m + step_m) - ground_heights_m(points_m - step_m)
        return np.nan_to_num(rise_m) / span_m

    north_slopes = slopes((1, 0, 0))
    east_slopes = slopes((0, 1, 0))
    return np.column_stack([north_slopes, east_slopes, np.ones(len(points_m))])


def _parse_settings(query: str) -> _Settings:
    settings: dict[str, Any] = dict(parse_qsl(query.lower(), keep_blank_values=True))
    home_text = settings.pop("home", None)
    datum = settings.pop("datum", None)
    home = None if home_text is None else _parse_position(home_text)

    has_unknown_keys = bool(settings)
    is_home_wrong = home_text is not None and home is None
    is_datum_wrong = datum is not None and datum not in get_args(Datum)
    if has_unknown_keys or is_home_wrong or is_datum_wrong:
        raise InputError(
            f"The terrain ends in ?{query}. It may have home=LATITUDE,LONGITUDE and datum=sea or ellipsoid."
        )
    return _Settings(home, datum)


def _parse_position(text: str) -> tuple[float, float] | None:
    """None unless it is a latitude and a longitude."""
    try:
        latitude, longitude = map(float, text.split(","))
    except ValueError:
        return None
    is_on_earth = abs(latitude) <= 90 and abs(longitude) <= 180  # False for NaN
    return (latitude, longitude) if is_on_earth else None
