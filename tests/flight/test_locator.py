import json
from pathlib import Path

import msgspec
import numpy as np
import pytest
from PIL import Image
from pymavlink.dialects.v20 import common as dialect
from pymavlink.quaternion import QuaternionBase

from aeroedge import Camera, Detections, Frame, InputError, Locator, detect
from aeroedge.flight.aircraft import Aircraft
from aeroedge.flight.camera import read_camera
from aeroedge.flight.locator import on_ground
from aeroedge.flight.pose import NoPose, Pose, from_angles
from aeroedge.video.outputs.ffmpeg_encoder import write_video
from tests.support import aircraft
from tests.support.aircraft import HOME, MARKS, SIZE_HW, misses_m, moved, pixels_of, turned
from tests.support.pictures import scene
from tests.support.recordings import record, write_log, write_photo

LENS = (-0.268, 0.113, 4e-5, 2e-5, -0.034)  # as strong as a survey camera's
DOWN = Camera(mount="fixed", mount_pitch_deg=-90, horizontal_fov_deg=90)


def boxes_at(points_xy):
    points = np.array(points_xy, float)
    return Detections(np.hstack([points - 2, points + 2]), np.ones(len(points)), np.zeros(len(points), int))


def placed(points_xy, camera, pose, ground_m=0):
    found = boxes_at(points_xy)
    latitude, longitude = on_ground(found.xyxy, SIZE_HW, camera, pose, ground_m)
    return Detections(found.xyxy, found.confidence, found.class_id, latitude=latitude, longitude=longitude)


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
    level = Pose(*HOME, 100, np.eye(3))
    ahead = msgspec.structs.replace(DOWN, mount_pitch_deg=0)
    assert np.isnan(placed([(320, y) for y in (0, 180, 235, 238)], ahead, level).latitude).tolist() == [1, 1, 1, 0]
    wide = Camera(mount="fixed", mount_pitch_deg=-90, size_wh=(640, 360), focal_xy_px=(250, 250), distortion=LENS)
    assert np.isnan(placed([(400, 200), (639, 359)], wide, level).latitude).tolist() == [0, 1]
    with pytest.raises(NoPose, match="not above the ground"):
        placed([(0, 0)], DOWN, level, ground_m=100)
    with pytest.raises(InputError, match="another shape"):
        wide.rays(np.zeros((1, 2)), (480, 640))


@pytest.mark.parametrize(("video_start", "v1"), [(2, False), ("2", True), ("2026-09-21T16:13:22+02:00", False)])
def test_a_log_places_a_recording_except_where_it_has_a_hole(video_start, v1):
    write_log(hole_s=(10, 11), v1=v1)
    with Locator("flight.tlog", "camera.toml", video_start=video_start) as locator:
        for time_s in [*np.arange(0.013, 15, 0.37), *np.arange(21, 37, 0.41), 3, 50]:
            frame = Frame((np.zeros((*SIZE_HW, 3), np.uint8),), time_s=time_s)
            found = locator(frame, boxes_at(aircraft.marks_seen_at(time_s + 2)))
            if 10 < time_s + 2 < 11 or time_s == 50:
                assert np.isnan(found.latitude).all()
            else:
                assert misses_m(found, MARKS).max() < 0.5
    assert locator.failures == {"GLOBAL_POSITION_INT is stale; it is needed 10 times a second or more": 4}


def test_a_recording_and_its_log_give_a_map_with_a_point_for_each_track(cpu_engine):
    write_log()
    write_video(Path("flight.mp4"), (scene(index // 12) for index in range(24)))
    options = {"pose": "flight.tlog", "camera": "camera.toml", "jsonl": "out.jsonl", "geojson": "out.geojson"}
    for start in (None, "12:30", "2026-09-21T16:13:22", "nan"):
        with pytest.raises(InputError, match=r"--video-start is .* 2026-09-21T14:13:20.000\+00:00"):
            detect(cpu_engine, "flight.mp4", video_start=start, **options)
    summary = detect(cpu_engine, "flight.mp4", video_start=1, **options)
    seen = [one for line in Path("out.jsonl").read_text().splitlines() for one in json.loads(line)["detections"]]
    features = json.loads(Path("out.geojson").read_text())["features"]
    assert summary.located == len(seen) > len(features) == summary.tracks > 3
    for feature in features:
        own = [one for one in seen if one["tracker_id"] == feature["properties"]["tracker_id"]]
        surest = [
            [one["longitude"], one["latitude"]] for one in own if one["confidence"] == max(o["confidence"] for o in own)
        ]
        assert feature["geometry"]["coordinates"] in surest and feature["properties"]["frames"] == len(own)


def flown(mount, more=lambda *_: []):
    craft = Aircraft(mount)
    for time_s in np.arange(7, 9, 0.1):  # the heading passes south
        messages = [(one, (1, 1)) for one in aircraft.pose_messages(time_s, time_s)] + more(time_s)
        for message, sender in messages:
            craft.hear(dialect.MAVLink(None).decode(bytearray(record(message, 0, sender)[8:])), time_s)
    return craft


def gimbal(time_s, flags, yaw, component=154):
    q = QuaternionBase([0, -np.pi / 2, yaw]).q
    return dialect.MAVLink_gimbal_device_attitude_status_message(
        0, 0, round(time_s * 1e3) + 777, flags, q, 0, 0, 0, 0
    ), (1, component)


@pytest.mark.parametrize(("flags", "from_north"), [(0, False), (16, True), (32, False), (16 | 32, False), (64, True)])
def test_a_gimbals_yaw_is_read_in_the_frame_that_its_flags_name(flags, from_north):
    craft = flown("gimbal", lambda time_s: [gimbal(time_s, flags, 0.1 * time_s)])
    for time_s in (7.55, 7.85, 8.95):
        heading = 0 if from_north else aircraft.state_at(time_s)[1][2]
        np.testing.assert_allclose(
            craft.pose_at(time_s).rotation, turned(0, -np.pi / 2, heading + 0.1 * time_s), atol=2e-3
        )
    np.testing.assert_allclose(flown("stabilized").pose_at(7.85).rotation, turned(0, 0, 0.4 * 7.85), atol=2e-3)


def test_doubt_gives_no_pose():
    no_fix = dialect.MAVLink_global_position_int_message(*[0] * 9)
    for mount, more, cause in [
        ("gimbal", lambda _: [], "no GIMBAL_DEVICE_ATTITUDE_STATUS has arrived"),
        ("gimbal", lambda t: [gimbal(t, 0, 0), gimbal(t, 0, 1, component=171)], "several gimbals"),
        ("gimbal", lambda t: [gimbal(t, 16 * (t > 8.05), 0)], "changing its yaw mode"),
        ("fixed", lambda t: [(aircraft.pose_messages(t, t)[1], (2, 1))], "several aircraft"),
        ("fixed", lambda _: [(no_fix, (1, 1))], "no position fix"),
    ]:
        with pytest.raises(NoPose, match=cause):
            flown(mount, more).pose_at(8.05)
    for time_s, cause in [(6.9, "older than"), (9.05, "stale")]:
        with pytest.raises(NoPose, match=cause):
            flown("fixed").pose_at(time_s)
    craft, answer = flown("fixed"), dialect.MAVLink_timesync_message(round(8e9), round(7.5e9))
    craft.synced(dialect.MAVLink(None).decode(bytearray(record(answer, 0)[8:])), 8.5)
    with pytest.raises(NoPose, match="lags"):
        craft.pose_at(8)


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
    write_photo("d/wide.jpg", size_wh=(640, 360))
    write_photo("d/turned.jpg", orientation=6)
    write_photo("d/unknown.jpg", GimbalPitchDegree="0", GimbalYawDegree="0")
    write_photo("d/garbled.jpg", RelativeAltitude="high")
    Image.fromarray(scene()).save("d/plain.png")
    summary = detect(cpu_engine, "d", geojson="map.geojson")
    features = json.loads(Path("map.geojson").read_text())["features"]
    assert len(summary.unlocated_frames) == 5 and len(features) == summary.located > 0
    assert {feature["properties"]["source"] for feature in features} == {"d/good.jpg"}


def test_a_camera_file_as_people_save_it():
    Path("c.toml").write_bytes(
        b'\xef\xbb\xbfMount = "Fixed"\r\n\r\nmount-pitch-deg = "-90"\r\nHorizontal_FOV_deg = 90 # wide'
    )
    assert read_camera("c.toml") == DOWN
    for text, cause in {
        "horizontal_fov_deg = 90": "missing required field `mount`",
        'mount = "fixed"\nhorizontal_fov_deg = 90': "needs mount_pitch_deg",
        'mount = "gimbal"': "Give either",
        'mount = "gimbal"\nhorizontal_fov_deg = 90\ndistortion = [0.1, 0, 0, 0]': "Give either",
        'mount = "gimbal"\nhorizontal_fov_deg = nan': "finite",
        'mount = "gimbal"\nhorizontal_fov_deg = 90\nvideo_delay_s = 200': "not from 0 to 5 seconds",
        'mount = "gimbal"\nfov = 90': "unknown field `fov`",
        'mount = "gimbal"\nhorizontal_fov_deg = 72,5': "line 2",
    }.items():
        Path("c.toml").write_text(text)
        with pytest.raises(InputError, match=cause):
            read_camera("c.toml")
