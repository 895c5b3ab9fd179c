import json
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest

from aeroedge import Camera, Frame, InputError, Locator, detect
from aeroedge.flight.ground import FlatGround
from aeroedge.flight.placing import on_ground
from aeroedge.flight.pose import Deviations, NoPose, Pose, from_angles
from aeroedge.video.outputs.ffmpeg_encoder import write_video
from tests.support import aircraft, flights
from tests.support.aircraft import HOME, LENS, MARKS, SIZE_HW, boxes_at, misses_m, moved, pixels_of, turned
from tests.support.pictures import scene
from tests.support.recordings import write_log

DOWN = Camera(mount="fixed", mount_pitch_deg=-90, horizontal_fov_deg=90)


def placed(points_xy, camera, pose, ground_m=0):
    found = boxes_at(points_xy)
    latitude, longitude, error_m = on_ground(found.xyxy, SIZE_HW, camera, pose, FlatGround(ground_m, error_m=0))
    return replace(found, latitude=latitude, longitude=longitude, error_m=error_m)


def test_heading_east_the_pictures_top_is_east_and_its_right_south():
    found = placed([(320, 180), (320, 20), (640, 180)], DOWN, Pose(*HOME, 100, from_angles(0, 0, np.pi / 2)))
    assert misses_m(found, np.array([HOME, moved(0, 50), moved(-100, 0)])).max() < 0.001


def test_any_pose_mounting_and_lens_lead_back_to_the_mark():
    rng, count = np.random.default_rng(0), 0
    for _ in range(100):
        place, ground_m = (rng.uniform(-80, 80), rng.choice([179.9999, -60]), 120), rng.uniform(-30, 30)
        angles, mount_deg = rng.uniform(-1, 1, 3) * (0.3, 0.3, np.pi), rng.uniform((-180, -95, -180), (180, -50, 180))
        marks = np.array([moved(*offset, place) for offset in rng.uniform(-100, 100, (30, 2))])
        turn = turned(*angles) @ turned(*np.radians(mount_deg))
        inside = (np.abs(pixels_of(marks, place, turn, ground_m) - (320, 180)) < (380, 210)).all(axis=1)
        if not inside.any():
            continue
        mounting = dict(zip(("mount_roll_deg", "mount_pitch_deg", "mount_yaw_deg"), mount_deg, strict=True))
        lens = {"size_wh": (1280, 720), "focal_xy_px": (840, 840), "center_xy_px": (659.5, 349.5), "distortion": LENS}
        points = np.add(pixels_of(marks[inside], place, turn, ground_m, distortion=LENS), (10, -5))
        found = placed(points, Camera(mount="fixed", **mounting, **lens), Pose(*place, from_angles(*angles)), ground_m)
        assert misses_m(found, marks[inside]).max() < 0.02
        count += inside.sum()
    assert count > 500


def test_no_position_near_the_horizon_past_the_lens_model_or_from_the_ground():
    level = Pose(*HOME, 100, np.eye(3), Deviations(1, 1, np.radians(1), np.radians(3)))
    ahead = msgspec.structs.replace(DOWN, mount_pitch_deg=0)
    assert np.isnan(placed([(320, y) for y in (0, 180, 200, 230)], ahead, level).latitude).tolist() == [1, 1, 1, 0]
    wide = Camera(mount="fixed", mount_pitch_deg=-90, size_wh=(640, 360), focal_xy_px=(250, 250), distortion=LENS)
    assert np.isnan(placed([(400, 200), (639, 359)], wide, level).latitude).tolist() == [0, 1]
    with pytest.raises(NoPose, match="not above the ground"):
        placed([(0, 0)], DOWN, level, ground_m=103)
    with pytest.raises(InputError, match="another shape"):
        wide.rays(np.zeros((1, 2)), (480, 640))


@pytest.mark.parametrize(("video_start", "v1"), [(2, False), ("2", True), ("2026-09-21T16:13:22+02:00", False)])
def test_a_log_places_a_recording_also_across_a_hole_and_not_long_past_its_end(video_start, v1):
    write_log(hole_s=(10, 11), v1=v1)
    with Locator("flight.tlog", "camera.toml", video_start=video_start) as locator:
        for time_s in [*np.arange(0.013, 15, 0.37), *np.arange(21, 37, 0.41), 3, 50]:
            frame = Frame((np.zeros((*SIZE_HW, 3), np.uint8),), time_s=time_s)
            found = locator(frame, boxes_at(aircraft.marks_seen_at(time_s + 2)))
            if time_s == 50:
                assert np.isnan([found.latitude, found.error_m]).all()
            else:
                assert misses_m(found, MARKS).max() < (4 if 10 < time_s + 2 < 11 else 0.5) < found.error_m.min()
    assert ["too old or too far apart" in cause for cause in locator.failures.elements()] == [True]


def test_a_recording_and_its_log_give_a_map_with_a_point_for_each_track(cpu_engine):
    write_log()
    write_video(Path("flight.mp4"), (scene(index // 12) for index in range(24)))
    options = {"pose": "flight.tlog", "camera": "camera.toml", "jsonl": "out.jsonl", "geojson": "out.geojson"}
    for start in (None, "12:30", "2026-09-21T16:13:22", "nan"):
        with pytest.raises(InputError, match=r"`video_start` is .* 2026-09-21T14:13:20.000\+00:00"):
            detect(cpu_engine, "flight.mp4", video_start=start, **options)
    summary = detect(cpu_engine, "flight.mp4", video_start=1, **options)
    seen = [one for line in Path("out.jsonl").read_text().splitlines() for one in json.loads(line)["detections"]]
    features = json.loads(Path("out.geojson").read_text())["features"]
    assert summary.located == len(seen) > len(features) == summary.tracks > 3
    for feature in features:
        own = [one for one in seen if one["tracker_id"] == feature["properties"]["tracker_id"]]
        places = np.array([[one["longitude"], one["latitude"]] for one in own])
        point = feature["geometry"]["coordinates"]
        assert (places.min(axis=0) <= point).all() and (point <= places.max(axis=0)).all()
        assert min(one["error_m"] for one in own) <= feature["properties"]["error_m"]
        assert feature["properties"]["frames"] == len(own)


def test_each_source_of_error_gives_the_error_that_is_worked_out_by_hand():
    camera = msgspec.structs.replace(DOWN, focal_error=0)

    def error_m(point_xy, velocity_m_s=(0, 0, 0), turn_rate_rad_s=(0, 0, 0), **deviations):
        pose = Pose(*HOME, 100, np.eye(3), Deviations(**deviations), np.array(velocity_m_s), np.array(turn_rate_rad_s))
        return placed([point_xy], camera, pose).error_m[0]

    below, at_45_degrees = (320, 180), (640, 180)
    assert error_m(below, horizontal_m=2) == pytest.approx(2.448 * 2, rel=0.01)
    assert error_m(below, tilt_rad=0.01) == pytest.approx(2.448 * 1, rel=0.01)
    assert error_m(below, height_m=5, heading_rad=0.1) == pytest.approx(0, abs=1e-6)
    assert error_m(at_45_degrees, height_m=5) == pytest.approx(1.96 * 5, rel=0.01)
    assert error_m(at_45_degrees, heading_rad=0.02) == pytest.approx(1.96 * 2, rel=0.01)
    assert error_m(below, (20, 0, 0), time_s=0.1) == pytest.approx(1.96 * 2, rel=0.01)
    assert error_m(at_45_degrees, turn_rate_rad_s=(0, 0, 0.3), time_s=0.1) == pytest.approx(1.96 * 3, rel=0.01)


@pytest.mark.parametrize(("pitch_deg", "step_s"), [(-90, 0.1), (-45, 0.5), (-70, 1.7)])
def test_on_modelled_flights_the_errors_hold_and_are_not_twice_too_wide(pitch_deg, step_s):
    steps_s = step_s * np.random.default_rng(1).uniform(0.7, 1.3, 200)
    rows = flights.many_flights(Path("flight.tlog"), aircraft.state_at, steps_s, pitch_deg, 60, (0, 100))
    placed_share, within_share, width = flights.summary_of(rows)
    assert placed_share > 0.95 and within_share >= 0.93 and width < 2  # 60 flights leave a few points of chance
