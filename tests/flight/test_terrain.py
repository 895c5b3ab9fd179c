from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pyproj import Transformer

from aeroedge import Camera, InputError, Locator
from aeroedge.flight.ground import FlatGround
from aeroedge.flight.placing import on_ground
from aeroedge.flight.pose import Altitude, Deviations, NoPose, Pose, from_angles
from aeroedge.flight.terrain import Terrain
from tests.support import aircraft, flights
from tests.support.aircraft import HOME, HOME_M, SIZE_HW, boxes_at, misses_m, moved

rasterio = pytest.importorskip("rasterio")

AHEAD = flights.fixed_camera(-45)
POSE = Pose(*HOME, 100, from_angles(0, 0, 0), Deviations(1, 1, 0.01, 0.03), home=HOME)
AHEAD_M = np.array([(north, east) for north in (60, 90, 130) for east in (-40, 0, 40)])


def hill_m(north_m, east_m):
    """Above home."""
    return 0.2 * north_m + 8 * np.sin(east_m / 25)


def write_terrain(crs="EPSG:32632", unit_m=1.0, heights_of=hill_m, nodata=None):
    """A square of 1.2 km around home, in more than one block."""
    to_map = Transformer.from_crs("EPSG:4326", crs.split("+")[0], always_xy=True)
    (x, right), (y, top) = to_map.transform(*np.transpose([HOME, moved(600, 600)])[::-1])
    transform = rasterio.Affine((right - x) / 200, 0, 2 * x - right, 0, (y - top) / 200, top)
    rows, columns = np.indices((400, 400)) + 0.5
    longitude, latitude = to_map.transform(
        transform.c + columns * transform.a, top + rows * transform.e, direction="INVERSE"
    )
    north_m, east_m = (latitude - HOME[0]) * 111_180, (longitude - HOME[1]) * 75_490
    shape = {"width": 400, "height": 400, "count": 1, "dtype": "float32", "nodata": nodata}
    with rasterio.open("dem.tif", "w", driver="GTiff", crs=crs, transform=transform, **shape) as file:
        file.write(((HOME_M + heights_of(north_m, east_m)) / unit_m).astype(np.float32), 1)
    return "dem.tif"


def placed(ground, pose=POSE):
    """The marks' misses and errors, in metres."""
    marks, turn = np.array([moved(*offset) for offset in AHEAD_M]), aircraft.turned(0, np.radians(-45), 0)
    points = [
        aircraft.pixels_of(mark[None], (*HOME, 100), turn, hill_m(*at))[0]
        for mark, at in zip(marks, AHEAD_M, strict=True)
    ]
    found = boxes_at(points)
    latitude, longitude, error_m = on_ground(found.xyxy, SIZE_HW, AHEAD, pose, ground)
    return misses_m(replace(found, latitude=latitude, longitude=longitude), marks), error_m


@pytest.mark.parametrize(("crs", "unit_m"), [("EPSG:32632", 1), ("EPSG:4326", 1), ("EPSG:32632+6360", 1200 / 3937)])
def test_marks_on_a_hill_are_found_whatever_the_files_projection_and_unit(crs, unit_m):
    assert placed(Terrain(write_terrain(crs, unit_m)))[0].max() < 0.2
    assert placed(FlatGround())[0].max() > 30


def test_with_home_known_the_datum_does_not_matter():
    write_terrain(heights_of=lambda *at: hill_m(*at) + 47)
    assert placed(Terrain("dem.tif"))[0].max() < 0.2
    assert placed(Terrain(f"dem.tif?home={HOME[0]},{HOME[1]}"), replace(POSE, home=None))[0].max() < 0.2


@pytest.mark.parametrize(
    ("crs", "query", "datum", "refusal"),
    [
        ("EPSG:32632+5773", "", "sea", None),
        ("EPSG:4979", "", "ellipsoid", None),
        ("EPSG:32632", "?datum=sea", "sea", None),
        ("EPSG:32632", "", "sea", "does not say what its heights are from"),
        ("EPSG:32632+5773", "", "ellipsoid", "from the sea and the aircraft's from the ellipsoid"),
        ("EPSG:32632+5773", "", None, "no altitude that can be trusted"),
    ],
)
def test_without_home_the_aircraft_and_the_file_must_share_a_datum(crs, query, datum, refusal):
    ground = Terrain(write_terrain(crs) + query)
    pose = replace(POSE, home=None, altitude=datum and Altitude(HOME_M + 100, datum, 4))
    if not refusal:
        assert placed(ground, pose)[0].max() < 0.2
        return
    with pytest.raises(NoPose, match=refusal):
        placed(ground, pose)


def test_a_ray_stops_at_a_ridge_and_finds_nothing_in_a_hole_or_outside():
    write_terrain(heights_of=lambda north_m, _: 60.0 * (np.abs(north_m - 50) < 10))
    centre = boxes_at([(320, 180)])
    latitude, _, _ = on_ground(centre.xyxy, SIZE_HW, AHEAD, POSE, Terrain("dem.tif", error_m=0))
    assert latitude[0] == pytest.approx(moved(42, 0)[0], abs=3e-5)
    write_terrain(heights_of=lambda north_m, east_m: np.where(north_m > 110, -32768 - HOME_M, hill_m(north_m, east_m)))
    assert np.isnan(placed(Terrain("dem.tif"))[1]).tolist() == [False] * 6 + [True] * 3
    with pytest.raises(NoPose, match=r"outside dem\.tif"):
        placed(Terrain("dem.tif"), replace(POSE, latitude=10))


def test_what_is_no_terrain_is_named():
    Path("notes.tif").write_text("<VRTDataset/>")
    write_terrain()
    for options, cause in [
        ({"terrain": "gone.tif"}, "does not exist"),
        ({"terrain": "notes.tif"}, "Give a GeoTIFF"),
        ({"terrain": "dem.tif?home=47"}, "home=LATITUDE,LONGITUDE"),
        ({"terrain": "dem.tif", "ground_height_m": 3}, "Give one of them"),
        ({"ground_error_m": -1}, "from 0 up"),
    ]:
        with pytest.raises(InputError, match=cause):
            Locator(camera=Camera(mount="gimbal"), **options)
