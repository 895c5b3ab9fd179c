import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from aeroedge import Camera, Frame, Locator, detect, open_source
from aeroedge.flight.photos import is_dji_photo, read_photo
from tests.support.aircraft import LENS, boxes_at, misses_m, moved, pixels_of, turned
from tests.support.pictures import scene
from tests.support.recordings import write_photo


@pytest.mark.parametrize("as_elements", [False, True])
def test_a_photo_is_placed_by_its_own_tags(as_elements):
    place, turn = (-33.86, -70.5, 100), turned(*np.radians([0, -70, -120.5]))
    marks = np.array([moved(*offset, place) for offset in [(-20, -30), (-60, -20), (10, -70)]])
    calibration = {"DewarpData": " 2022-06-08;700,700,8,-6," + ",".join(map(str, LENS)), "DewarpFlag": "0"}
    for tags, focal_px, distortion, shift_xy in [
        ({}, 24 * 600 / np.hypot(36, 24), (0,) * 5, 0),
        (calibration | {"CalibratedOpticalCenterX": "480"}, 350, LENS, (4.5, -2.5)),  # shrunk by half
        (calibration | {"DewarpFlag": "1", "CalibratedFocalLength": "340"}, 340, (0,) * 5, 0),
    ]:
        write_photo("a.jpg", as_elements=as_elements, **tags)
        points = pixels_of(marks, place, turn, 0, focal_px, (360, 480), distortion) + shift_xy
        found = Locator()(Frame((scene(0, (360, 480)),), source="a.jpg"), boxes_at(points))
        assert misses_m(found, marks).max() < 0.02


def test_photos_whose_tags_cannot_be_trusted_are_named_and_left_off_the_map(cpu_engine):
    Path("d").mkdir()
    write_photo("d/good.jpg")
    write_photo("d/cropped.jpg", size_wh=(360, 360))
    write_photo("d/edited.jpg", exif_tags={0x0131: "Microsoft Windows Photo Viewer 10.0"})
    write_photo("d/turned.jpg", orientation=6)
    write_photo("d/unknown.jpg", GimbalPitchDegree="0", GimbalYawDegree="0")
    write_photo("d/garbled.jpg", RelativeAltitude="high")
    Image.fromarray(scene()).save("d/plain.png")
    summary = detect(cpu_engine, "d", geojson="map.geojson")
    features = json.loads(Path("map.geojson").read_text())["features"]
    assert len(summary.unlocated_frames) == 6 and len(features) == summary.located > 0
    assert {feature["properties"]["source"] for feature in features} == {"d/good.jpg"}


def placed_in(path, points_xy, **options):
    (frame,) = open_source(path)
    return Locator(**options)(frame, boxes_at(points_xy))


def test_an_edited_photo_is_placed_if_the_camera_file_vouches_for_it():
    write_photo("a.jpg", exif_tags={0x0131: "GIMP"})
    assert np.isnan(placed_in("a.jpg", [(9, 9)]).latitude)
    assert np.isfinite(
        placed_in("a.jpg", [(9, 9)], camera=Camera(mount="gimbal", edited_photos_are_upright=True)).latitude
    )


def test_a_tiffs_tags_are_found_wherever_they_are():
    write_photo("a.jpg")
    with Image.open("a.jpg") as photo:
        exif = photo.getexif()
        exif.get_ifd(0x8769), exif.get_ifd(0x8825)
        exif[700], exif[270] = photo.info["xmp"], "x" * 2**21
        photo.save("a.tif", exif=exif)
    assert Path("a.tif").read_bytes().index(b"drone-dji") > 2**20 and is_dji_photo(Path("a.tif"))
    assert placed_in("a.tif", [(9, 9)]).latitude == placed_in("a.jpg", [(9, 9)]).latitude


def test_a_real_16_9_photo_has_its_sensors_width_and_one_turned_in_a_viewer_is_refused(shared):
    _, camera = read_photo(shared / "flight/photos/DJI_0023.JPG", None)
    assert np.degrees(2 * np.arctan(2000 / camera.focal_xy_px[0])) == pytest.approx(81.7, abs=0.1)
    locator, (frame,) = Locator(), open_source(shared / "flight/photos/DJI_0024.JPG")
    assert np.isnan(locator(frame, boxes_at([(2000, 1000)])).latitude)
    assert "saved by another program" in next(iter(locator.failures))


def test_real_thermal_photos_are_placed_and_a_lasers_range_brings_one_nearer(shared):
    photo, laser_fix = shared / "flight/photos/H20N_DJI_0006_R.JPG", np.array([(22.5960255, 114.0066452)])
    by_laser, by_height = (placed_in(photo, [(320, 256)], ground_height_m=height_m) for height_m in (None, 0))
    assert misses_m(by_laser, laser_fix) < min(misses_m(by_height, laser_fix), 0.7)
    assert misses_m(by_height, laser_fix) < by_height.error_m < 12
    assert np.isfinite(placed_in(shared / "flight/photos/DJI_XT2.jpg", [(320, 500)]).error_m)
