"""Real logs, and onboard logs and subtitles in the forms that real ones have."""

from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import pytest
import pyulog

from aeroedge import Camera, Frame, InputError, Locator, detect
from aeroedge.flight.logs.subtitles import SubtitlePoses
from aeroedge.flight.pose import NoPose
from aeroedge.video.outputs.ffmpeg_encoder import write_video
from tests.support import aircraft, flights
from tests.support.aircraft import HOME_M, MARKS, SIZE_HW, boxes_at, misses_m
from tests.support.pictures import scene
from tests.support.recordings import write_dataflash, write_subtitles, write_ulog

DOWN = flights.fixed_camera(-90)


def frame_at(time_s, source=None):
    return Frame((np.zeros((*SIZE_HW, 3), np.uint8),), time_s=time_s, source=source)


def centres_at(locator, times_s):
    found = [locator(frame_at(time_s), boxes_at([(320, 180)])) for time_s in times_s]
    return np.array([(one.latitude[0], one.longitude[0], one.error_m[0]) for one in found])


def test_a_flight_over_a_slow_radio_is_placed_nearly_all_the_time_that_it_is_armed(shared):
    path = shared / "flight/logs/radio.tlog"
    first_s = flights.messages_in(path, "GLOBAL_POSITION_INT", "ATTITUDE")[0][0]
    armed_s = [time_s - first_s for time_s, beat in flights.messages_in(path, "HEARTBEAT") if beat.base_mode & 128]
    with Locator(path, DOWN, video_start=0) as locator:
        assert np.isnan(centres_at(locator, [20, 40])).all(), "it had no fix yet"
        placed = centres_at(locator, armed_s)
    assert len(armed_s) > 400 and np.isfinite(placed[:, 2]).mean() > 0.95 and np.nanmedian(placed[:, 2]) < 10


def test_the_errors_hold_against_a_simulators_own_truth(shared):
    path = shared / "flight/logs/simulated-vtol.tlog"
    with Locator(path, flights.fixed_camera(-60), video_start=0) as locator:
        rows = flights.misses_and_errors_m(locator, flights.simulated_truths(path), -60, np.random.default_rng(0))
    placed_share, within_share, _ = flights.summary_of(rows)
    assert len(rows) > 1000 and placed_share > 0.9 and within_share >= 0.95


@pytest.mark.parametrize(
    ("name", "start", "place"),
    [
        ("ardupilot.bin", "2015-11-21T23:45:00Z", (-35.3622, 149.1658)),
        ("px4.ulg", "2021-04-21T06:31:01Z", (63.417, 10.4082)),
    ],
)
def test_real_onboard_logs_are_read_on_the_gpss_clock(shared, name, start, place):
    with Locator(shared / "flight/logs" / name, DOWN, video_start=start) as locator:
        placed = centres_at(locator, [0, 0.5, 1])
    assert np.abs(placed[:, :2] - place).max() < 5e-4 and placed[:, 2].max() < 10


@pytest.mark.parametrize("write", [write_dataflash, write_ulog])
def test_an_onboard_log_places_a_video_and_a_cut_one_is_read_as_far_as_it_goes(write):
    Path("camera.toml").write_text(aircraft.CAMERA_FILE)
    data = write(path := Path("flight.log"))
    path.write_bytes(data[:-7])
    with Locator(path, "camera.toml", video_start=1) as locator:
        for time_s in (0.03, 4.44, 2):
            assert misses_m(locator(frame_at(time_s), boxes_at(aircraft.marks_seen_at(time_s + 1))), MARKS).max() < 0.5
    path.write_bytes(data[:40])
    with pytest.raises(InputError, match=r"holds no position|is damaged"):
        Locator(path, "camera.toml", video_start=1)


def test_an_onboard_log_is_parsed_once_for_frames_in_order(monkeypatch):
    Path("camera.toml").write_text(aircraft.CAMERA_FILE)
    path = Path("flight.ulg")
    path.write_bytes(write_ulog(path))
    parser = Mock(wraps=pyulog.ULog)
    monkeypatch.setattr(pyulog, "ULog", parser)
    with Locator(path, "camera.toml", video_start=1) as locator:
        assert np.isfinite(centres_at(locator, [0, 1, 2])).all()
    assert parser.call_count == 1


KNOWN = {"mount": "stabilized", "mount_pitch_deg": -90, "heading_deg": 0}


@pytest.mark.parametrize(
    ("name", "asked", "place"),
    [
        ("MAVIC3_head.srt", {}, None),
        ("matrice_300.srt", {"subtitle_order": "latitude first"}, (36.9846, -5.742, 0.3)),
        ("mavic_2_style.SRT", {"height_m": 50}, (-19.8833, 149.3951, 50)),
        ("mavic_air2.srt", {"home_altitude_m": 7.3}, (41.790684, 2.532162, 20)),
        ("p4p_sample.SRT", {"subtitle_order": "longitude first"}, (47.8392, 8.579, 45.6)),
        ("p4_rtk.SRT", {"subtitle_order": "longitude first"}, (-33.867922, -58.481745, 85.8)),
    ],
)
def test_real_subtitles_are_read_and_what_they_leave_open_is_asked_for(shared, name, asked, place):
    path = shared / "flight/srt" / name
    for key in asked:
        with pytest.raises(InputError, match=f"In the camera file, set {key}"):
            SubtitlePoses(path, Camera(**KNOWN))
    if name != "p4_rtk.SRT":
        with pytest.raises(InputError, match=r"gives no gimbal angles.*mount_pitch_deg.*heading_deg"):
            SubtitlePoses(path, Camera(mount="gimbal", **asked))
    pose = SubtitlePoses(path, Camera(**{"mount": "gimbal"} if name == "p4_rtk.SRT" else KNOWN, **asked)).pose_of(
        frame_at(0)
    )
    assert (pose.latitude, pose.longitude, pose.height_m) == pytest.approx(place or (3.78531, -3.0044, -2.4))
    if name == "p4_rtk.SRT":
        np.testing.assert_allclose(pose.rotation, aircraft.turned(*np.radians([0, -24.4, 110.4])), atol=1e-6)
    assert (pose.deviations.horizontal_m > 3) == (name[:9] in ("matrice_3", "mavic_2_s", "p4p_sampl")), "four decimals"


def with_gimbal(time_s):
    (latitude, longitude, height_m), (_, _, yaw) = aircraft.state_at(time_s)
    return (
        f"[focal_len: {24 if time_s < 5 else 48}] [latitude: {latitude:.7f}] [longitude: {longitude:.7f}] "
        f"[rel_alt: {height_m:.3f} abs_alt: {height_m + HOME_M:.3f}] "
        f"[gb_yaw: {np.degrees(yaw):.1f} gb_pitch: -80.0 gb_roll: 0.0]"
    )


def test_subtitles_beside_a_video_place_it_until_it_zooms(cpu_engine):
    write_subtitles("DJI_1.SRT", with_gimbal)
    Path("camera.toml").write_text(f'mount = "gimbal"\nhorizontal_fov_deg = {flights.FOV_DEG}')
    locator = Locator(camera="camera.toml")
    for time_s in (0, 2.345, 4.9):
        place, (_, _, yaw) = aircraft.state_at(time_s)
        points = aircraft.pixels_of(MARKS, place, aircraft.turned(0, np.radians(-80), yaw))
        assert misses_m(locator(frame_at(time_s, "DJI_1.MP4"), boxes_at(points)), MARKS).max() < 0.3
    assert np.isnan(locator(frame_at(5.5, "DJI_1.MP4"), boxes_at(points)).latitude).all()

    write_video(Path("DJI_1.mp4"), [scene()] * 6)
    assert detect(cpu_engine, "DJI_1.mp4", camera="camera.toml", geojson="map.geojson").located > 0
    with pytest.raises(InputError, match="Placing video needs `camera`"):
        detect(cpu_engine, "DJI_1.mp4", geojson="map.geojson")
    Path("DJI_1.SRT").unlink()
    with pytest.raises(InputError, match=r"with its \.SRT beside it"):
        detect(cpu_engine, "DJI_1.mp4", camera="camera.toml")


def test_a_subtitle_is_parsed_once_however_many_frames_use_it():
    write_subtitles("a.srt", with_gimbal)
    with patch.object(SubtitlePoses, "_readings_at", autospec=True, side_effect=SubtitlePoses._readings_at) as parse:
        poses = SubtitlePoses(Path("a.srt"), Camera(mount="gimbal"))
        for time_s in np.arange(0, 4, 1 / 30):
            poses.pose_of(frame_at(time_s))
    indices = [call.args[1] for call in parse.call_args_list]
    assert len(indices) == len(set(indices)) >= 20


def test_only_a_number_past_90_tells_the_order_and_a_course_serves_only_while_the_aircraft_moves():
    write_subtitles("a.srt", lambda time_s: f"GPS ({149 + min(time_s, 6) * 1e-4:.6f}, -35.000000, 18), H 40.0m", 12)
    poses = SubtitlePoses(
        Path("a.srt"), Camera(**KNOWN | {"heading_deg": "course", "subtitle_order": "latitude first"})
    )
    pose = poses.pose_of(frame_at(3))
    assert (pose.latitude, pose.longitude) == pytest.approx((-35, 149.0003))
    np.testing.assert_allclose(pose.rotation, aircraft.turned(0, 0, np.pi / 2), atol=1e-3)
    with pytest.raises(NoPose, match="where the camera looked"):
        poses.pose_of(frame_at(10))
