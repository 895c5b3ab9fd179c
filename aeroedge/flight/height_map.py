"""A GeoTIFF of heights: its projection, its datum, and the height at any point in it."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from aeroedge.core.errors import InputError, first_line, require
from aeroedge.flight.pose import Datum, NoPose

# The file may be far larger than memory, so it is read in square blocks, and the latest are kept.
_BLOCK_PX = 256
_KEPT_BLOCKS = 256  # about 70 MB
# No ground is further from the sea. -9999 and -32768 mark holes, also in files that do not say so.
_MAX_HEIGHT_M = 9000
_METRES_BY_UNIT = {"ft": 0.3048, "foot": 0.3048, "feet": 0.3048, "us survey foot": 1200 / 3937}


class HeightMap:
    """Points in it are (column, row), counted from the first pixel's centre."""

    def __init__(self, file: str) -> None:
        rasterio = require("rasterio", "terrain")
        pyproj = require("pyproj", "terrain")
        self.path = Path(file)
        if not self.path.is_file():
            raise InputError(f"The terrain {file} does not exist. Give a GeoTIFF of heights.")
        try:
            # GDAL's other drivers would follow a file's links, also over the network.
            self._raster = rasterio.open(self.path.absolute(), driver="GTiff")
        except rasterio.errors.RasterioError as error:
            raise InputError(f"Cannot read {file}: {first_line(error)} Give a GeoTIFF of heights.") from error

        band_count = self._raster.count
        if not self._raster.crs or band_count != 1:
            projection = "a map projection" if self._raster.crs else "no map projection"
            self.close()
            raise InputError(f"{file} has {band_count} band(s) and {projection}. Give a GeoTIFF of heights.")

        crs = pyproj.CRS.from_wkt(self._raster.crs.to_wkt(version="WKT2_2019"))
        self.datum = _datum_of(crs)  # None if the file does not say
        self._metres_per_unit = _metres_per_unit(crs, self._raster.units[0])
        self._to_projection = pyproj.Transformer.from_crs("EPSG:4326", crs.to_2d(), always_xy=True)
        self._cached_block = lru_cache(_KEPT_BLOCKS)(self._read_block)

    def close(self) -> None:
        self._raster.close()

    def pixels_of(self, latitude: Any, longitude: Any) -> np.ndarray:
        """(..., 2) points. They are not finite where the file's projection does not reach."""
        x, y = map(np.array, self._to_projection.transform(longitude, latitude))
        to_pixels = ~self._raster.transform
        with np.errstate(invalid="ignore"):
            column = to_pixels.a * x + to_pixels.b * y + to_pixels.c
            row = to_pixels.d * x + to_pixels.e * y + to_pixels.f
            return np.stack([column, row], axis=-1) - 0.5

    def heights_m(self, pixels: np.ndarray) -> np.ndarray:
        """Bilinear heights at (..., 2) points. NaN outside the file, and at its holes."""
        points = pixels.reshape(-1, 2)
        width = self._raster.width
        last_pixel = (width - 1, self._raster.height - 1)
        inside_rows = np.flatnonzero(((points >= 0) & (points <= last_pixel)).all(axis=1))
        block_xy, within_block_xy = np.divmod(points[inside_rows], _BLOCK_PX)
        block_keys = block_xy[:, 1] * width + block_xy[:, 0]  # one number for each block

        heights_m = np.full(len(points), np.nan)
        for key in np.unique(block_keys):
            block_row, block_column = divmod(int(key), width)
            block = self._cached_block(block_row, block_column)
            is_in_block = block_keys == key
            heights_m[inside_rows[is_in_block]] = _bilinear(block, within_block_xy[is_in_block])
        return heights_m.reshape(pixels.shape[:-1])

    def _read_block(self, block_row: int, block_column: int) -> np.ndarray:
        """In metres, with a further row and column, so that each of its pixels has neighbours to interpolate with."""
        raster = self._raster
        top = block_row * _BLOCK_PX
        left = block_column * _BLOCK_PX
        rows = (top, min(top + _BLOCK_PX + 1, raster.height))
        columns = (left, min(left + _BLOCK_PX + 1, raster.width))
        try:
            stored = raster.read(1, window=(rows, columns), masked=True).astype(np.float32).filled(np.nan)
        except OSError as error:
            raise NoPose(f"{self.path.name} is damaged") from error
        heights_m = (stored * raster.scales[0] + raster.offsets[0]) * self._metres_per_unit
        heights_m[np.abs(heights_m) > _MAX_HEIGHT_M] = np.nan
        return np.pad(heights_m, ((0, 1), (0, 1)), "edge")  # for the file's last row and column


def _bilinear(grid: np.ndarray, points_xy: np.ndarray) -> np.ndarray:
    x, y = points_xy.astype(int).T
    fraction_x, fraction_y = (points_xy % 1).T
    upper = grid[y, x] * (1 - fraction_x) + grid[y, x + 1] * fraction_x
    lower = grid[y + 1, x] * (1 - fraction_x) + grid[y + 1, x + 1] * fraction_x
    return upper * (1 - fraction_y) + lower * fraction_y


def _datum_of(crs: Any) -> Datum | None:
    """A compound CRS has heights from a geoid, which is sea level. A plain CRS's third axis is from the ellipsoid."""
    if crs.is_compound:
        return "sea"
    return "ellipsoid" if len(crs.axis_info) == 3 else None


def _metres_per_unit(crs: Any, band_unit: str | None) -> float:
    if len(crs.axis_info) == 3:
        return float(crs.axis_info[2].unit_conversion_factor)
    if not band_unit:
        return 1.0
    return _METRES_BY_UNIT.get(band_unit.lower(), 1.0)
