"""Ground from a GeoTIFF of heights."""

from functools import lru_cache
from math import hypot
from pathlib import Path
from typing import Any, get_args
from urllib.parse import parse_qsl

import numpy as np

from aeroedge.core.errors import InputError, first_line, require
from aeroedge.flight.ground import Hits, checked_deviation_m, depth_below
from aeroedge.flight.pose import Datum, NoPose, Pose

_USUAL_DEVIATION_M = 2.0  # of the file's heights; the public models of the whole earth are about that good
_RANGES_M = np.append(0, np.geomspace(1, 5000, 200))  # where a ray is first held against the ground
_HALVINGS = 8  # of the step in which it passes through
_BLOCK_PX, _KEPT_BLOCKS = 256, 256
_LEAST_SLOPE_SPAN_M = 5.0  # so that a kerb or a bush does not count as a steep slope
_FEET = {"ft": 0.3048, "foot": 0.3048, "feet": 0.3048, "us survey foot": 1200 / 3937}


class Terrain:
    """`address` is the file, and may end in ?home=LATITUDE,LONGITUDE or ?datum=sea or ?datum=ellipsoid.

    Where home is known and in the file, the aircraft is as far above the file's home as it says that it is above
    home, and no datum matters. Otherwise the aircraft's altitude and the file's heights must share a datum.
    """

    def __init__(self, address: str | Path, error_m: float | None = None) -> None:
        rasterio, pyproj = require("rasterio", "terrain"), require("pyproj", "terrain")
        file, _, query = (str(address), "", "") if Path(address).exists() else str(address).partition("?")
        self._path, stated_deviation_m = Path(file), checked_deviation_m(error_m)
        self._deviation_m = _USUAL_DEVIATION_M if stated_deviation_m is None else stated_deviation_m
        self._home, datum = _settings_in(query)
        if not self._path.is_file():
            raise InputError(f"The terrain {file} does not exist. Give a GeoTIFF of heights.")
        try:
            # GDAL's other drivers would follow a file's links, also over the network.
            self._raster = rasterio.open(self._path.absolute(), driver="GTiff")
        except rasterio.errors.RasterioError as error:
            raise InputError(f"Cannot read {file}: {first_line(error)} Give a GeoTIFF of heights.") from error
        if not self._raster.crs or self._raster.count != 1:
            bands, placed = self._raster.count, "a" if self._raster.crs else "no"
            self.close()
            raise InputError(f"{file} has {bands} band(s) and {placed} place on the map. Give a GeoTIFF of heights.")
        crs = pyproj.CRS.from_wkt(self._raster.crs.to_wkt(version="WKT2_2019"))
        self._datum = datum or _datum_of(crs)
        self._metres_a_unit = _metres_a_unit(crs, self._raster.units[0])
        self._to_map = pyproj.Transformer.from_crs("EPSG:4326", crs.to_2d(), always_xy=True)
        self._earth = pyproj.Geod(ellps="WGS84")
        self._block = lru_cache(_KEPT_BLOCKS)(self._read_block)

    def close(self) -> None:
        self._raster.close()

    def meet(self, pose: Pose, rays: np.ndarray, axis: np.ndarray) -> Hits:
        origin_px, px_a_metre = self._around(pose)

        def heights_m(points_m: np.ndarray) -> np.ndarray:
            return self._heights_m(origin_px + points_m[..., :2] @ px_a_metre)

        altitude_m, altitude_deviation_m = self._altitude_of(pose)
        if np.isfinite(below_m := heights_m(np.zeros(3))):
            altitude_m = below_m + depth_below(pose, altitude_m - below_m)

        def clearance_m(ranges_m: np.ndarray) -> np.ndarray:
            """Of each ray over the ground, at (n, k) ranges."""
            points_m = rays[:, None] * ranges_m[..., None]
            return altitude_m - points_m[..., 2] - heights_m(points_m)

        points_m = rays * _first_crossing_m(clearance_m, len(rays))[:, None]
        if len(rays) and np.isnan(points_m).all() and np.isnan(below_m):
            raise NoPose(f"the view is outside {self._path.name}")
        span_m = max(_LEAST_SLOPE_SPAN_M, 1 / np.abs(px_a_metre).max())
        rises_m = [heights_m(points_m + step) - heights_m(points_m - step) for step in np.eye(3)[:2] * span_m / 2]
        normals = np.column_stack([*np.nan_to_num(rises_m) / span_m, np.ones(len(rays))])
        return Hits(points_m, normals, hypot(altitude_deviation_m, self._deviation_m))

    def _altitude_of(self, pose: Pose) -> tuple[float, float]:
        """Among the file's own heights; and its deviation."""
        if (home := self._home or pose.home) and np.isfinite(home_m := self._heights_m(self._pixels_of(*home))):
            return float(home_m) + pose.height_m, hypot(pose.deviations.height_m, self._deviation_m)
        give_home = f"end --terrain with ?home=LATITUDE,LONGITUDE, the place of take-off, within {self._path.name}"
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

    def _pixels_of(self, latitude: Any, longitude: Any) -> np.ndarray:
        """(..., 2): column and row, counted from the first pixel's centre."""
        x, y = self._to_map.transform(longitude, latitude)
        a, b, c, d, e, f = (~self._raster.transform)[:6]
        with np.errstate(invalid="ignore"):  # a place that the file's projection does not have is infinite
            return np.stack([a * np.array(x) + b * np.array(y) + c, d * np.array(x) + e * np.array(y) + f], -1) - 0.5

    def _around(self, pose: Pose) -> tuple[np.ndarray, np.ndarray]:
        """The aircraft's pixel, and the (2, 2) change in that for a metre north and for a metre east."""
        longitude, latitude, _ = self._earth.fwd([pose.longitude] * 3, [pose.latitude] * 3, [0, 0, 90], [0, 100, 100])
        pixels = self._pixels_of(latitude, longitude)
        if not np.isfinite(pixels).all():
            raise NoPose(f"the view is outside {self._path.name}")
        return pixels[0], (pixels[1:] - pixels[0]) / 100

    def _heights_m(self, pixels: np.ndarray) -> np.ndarray:
        """Between the four nearest pixels of (..., 2). NaN outside the file, and at its holes."""
        flat = pixels.reshape(-1, 2)
        heights_m = np.full(len(flat), np.nan)
        inside = np.flatnonzero(((flat >= 0) & (flat <= (self._raster.width - 1, self._raster.height - 1))).all(axis=1))
        blocks, within = np.divmod(flat[inside], _BLOCK_PX)
        keys = blocks[:, 1] * self._raster.width + blocks[:, 0]
        for key in np.unique(keys):
            rows = keys == key
            block = self._block(*divmod(int(key), self._raster.width))
            (x, y), (right, low) = within[rows].astype(int).T, (within[rows] % 1).T
            upper = block[y, x] * (1 - right) + block[y, x + 1] * right
            lower = block[y + 1, x] * (1 - right) + block[y + 1, x + 1] * right
            heights_m[inside[rows]] = upper * (1 - low) + lower * low
        return heights_m.reshape(pixels.shape[:-1])

    def _read_block(self, row: int, column: int) -> np.ndarray:
        """With one more row and column, so that any pixel in it has its neighbours."""
        raster = self._raster
        window = tuple(
            (index * _BLOCK_PX, min((index + 1) * _BLOCK_PX + 1, length))
            for index, length in ((row, raster.height), (column, raster.width))
        )
        try:
            stored = raster.read(1, window=window, masked=True).astype(np.float32).filled(np.nan)
        except OSError as error:
            raise NoPose(f"{self._path.name} is damaged") from error
        heights_m = (stored * raster.scales[0] + raster.offsets[0]) * self._metres_a_unit
        heights_m[np.abs(heights_m) > 9000] = np.nan  # -9999 and -32768 mark holes, also in files that do not say so
        return np.pad(heights_m, ((0, 1), (0, 1)), "edge")


def _first_crossing_m(clearance_m: Any, count: int) -> np.ndarray:
    """The range at which each ray first goes under the ground. NaN unless it does so where heights are known."""
    clearances_m = clearance_m(np.tile(_RANGES_M, (count, 1)))
    first_under = (clearances_m <= 0).argmax(axis=1)
    was_above = clearances_m[np.arange(count), first_under - 1] > 0
    near_m, far_m = _RANGES_M[first_under - 1], _RANGES_M[first_under]
    for _ in range(_HALVINGS):
        middle_m = (near_m + far_m) / 2
        is_above = clearance_m(middle_m[:, None])[:, 0] > 0
        near_m, far_m = np.where(is_above, middle_m, near_m), np.where(is_above, far_m, middle_m)
    return np.where(was_above & (first_under > 0), (near_m + far_m) / 2, np.nan)


def _settings_in(query: str) -> tuple[tuple[float, float] | None, Datum | None]:
    settings: dict[str, Any] = dict(parse_qsl(query.lower(), keep_blank_values=True))
    home, datum = settings.pop("home", None), settings.pop("datum", None)
    try:
        latitude, longitude = map(float, home.split(",")) if home is not None else (0.0, 0.0)
    except ValueError:
        latitude = longitude = np.nan
    if settings or datum not in (None, *get_args(Datum)) or not (abs(latitude) <= 90 and abs(longitude) <= 180):
        raise InputError(
            f"The terrain ends in ?{query}. It may have home=LATITUDE,LONGITUDE and datum=sea or ellipsoid."
        )
    return None if home is None else (latitude, longitude), datum


def _datum_of(crs: Any) -> Datum | None:
    """Heights of their own system are from a geoid, which is the sea's level. A third axis is from the ellipsoid."""
    if crs.is_compound:
        return "sea"
    return "ellipsoid" if len(crs.axis_info) == 3 else None


def _metres_a_unit(crs: Any, band_unit: str | None) -> float:
    if len(crs.axis_info) == 3:
        return float(crs.axis_info[2].unit_conversion_factor)
    return _FEET.get((band_unit or "").lower(), 1.0)
