"""Cameras and an autopilot on loopback, on the real clock."""

import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import cv2
import numpy as np
import pytest

from aeroedge import (
    Detections,
    Frame,
    InputError,
    Locator,
    ModelOptions,
    Pipeline,
    annotate,
    build_engine,
    detect,
    open_source,
)
from tests.support import aircraft, rtsp
from tests.support.native import ROOT

pytestmark = [pytest.mark.realtime, pytest.mark.usefixtures("with_gstreamer")]


def wait_until(is_so, within_s=20):
    deadline_s = time.monotonic() + within_s
    while not is_so():
        assert time.monotonic() < deadline_s
        time.sleep(0.05)


def lines_of(name):
    """Less one that is still being written."""
    return list(map(json.loads, Path(name).read_text().split("\n")[:-1])) if Path(name).exists() else []


def spots_in(frame):
    _, _, stats, centres = cv2.connectedComponentsWithStats((frame.planes[0][18:] > 128).astype(np.uint8))
    centres = centres[(stats[:, 4] > 70) & (stats[:, 4] < 200)] + (0.5, 18.5)
    return Detections(np.hstack([centres - 5, centres + 5]), np.ones(len(centres)), np.zeros(len(centres), int))


def test_a_slow_reader_gets_fresh_frames_and_places_marks_within_a_metre():
    Path("camera.toml").write_text(aircraft.CAMERA_FILE)
    port, ages_s, misses_m, frames = aircraft.free_port(), [], [], []
    with (
        rtsp.RtspCamera("marks") as camera,
        aircraft.autopilot(port, link_delay_s=0.06) as sent,
        Locator(f"udpin:127.0.0.1:{port}", "camera.toml") as locator,
    ):
        for frame in itertools.islice(open_source(camera.url), 70):
            ages_s.append(rtsp.age_s(frame))
            frames.append(frame)
            found = locator(frame, spots_in(frame))
            nearest = [aircraft.misses_m(found, np.tile(mark, (len(found), 1))) for mark in aircraft.MARKS]
            misses_m.append(np.min(nearest, axis=0))
            time.sleep(0.1)
    misses_m = np.concatenate(misses_m[20:])
    print(f"ages {np.percentile(ages_s[5:], [50, 90, 100])} s; misses {np.percentile(misses_m, [50, 100])} m")
    assert np.percentile(ages_s[5:], 90) < 2 / 30
    assert len(misses_m) > 200 and misses_m.max() < 1
    assert sum(frame.dropped + 1 for frame in frames) == frames[-1].index + 1 > 190
    assert frames[-1].source == "rtsp://***" and frames[-1].pixel_format == "i420"

    assert {message.get_type() for message in sent} == {"HEARTBEAT", "TIMESYNC", "COMMAND_LONG"}
    commands = [message for message in sent if message.get_type() == "COMMAND_LONG"]
    assert {(one.command, one.target_system, one.param1, one.param2) for one in commands} == {
        (511, 7, 33, 50000),
        (511, 7, 30, 50000),
        (511, 7, 24, 500000),  # the GPS's status
        (512, 7, 242, 0),  # home, once
    }
    assert {(one.type, one.get_srcComponent()) for one in sent if one.get_type() == "HEARTBEAT"} == {(18, 191)}


def test_one_command_from_rtsp_and_mavlink_to_video_and_a_map_through_an_outage(shared):
    engine = build_engine(shared / "models" / "yolo26n-coco.onnx", options=ModelOptions(size_hw=(224, 384))).path
    Path("camera.toml").write_text(aircraft.CAMERA_FILE)
    port = aircraft.free_port()
    with rtsp.RtspCamera(shared / "video" / "uav0000339_overlay.mp4") as camera, aircraft.autopilot(port):
        command = [sys.executable, "-m", "aeroedge", "detect", engine, camera.url, "--track", "--camera", "camera.toml"]
        command += f"--pose udpin:127.0.0.1:{port} --jsonl out.jsonl --video out.mp4 --geojson out.geojson".split()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
            try:
                wait_until(lambda: len(lines_of("out.jsonl")) > 30)
                camera.kill()
                time.sleep(10)
                before = len(lines_of("out.jsonl"))
                camera.start()
                wait_until(lambda: len(lines_of("out.jsonl")) > before + 30)
            finally:
                process.terminate()
            printed = process.communicate(timeout=20)[0]
    assert process.returncode == 0 and "Rejoined" in printed and "had 1 gap" in printed, printed
    lines = lines_of("out.jsonl")
    assert [(at, line["gap_s"] > 10) for at, line in enumerate(lines) if line["gap_s"]] == [(before, True)]
    assert abs(lines[-1]["unix_time_s"] - time.time()) < 10
    placed = {one["tracker_id"] for line in lines for one in line["detections"] if "latitude" in one}
    features = json.loads(Path("out.geojson").read_text())["features"]
    on_the_map = [one["properties"]["tracker_id"] for one in features]  # a later track may have joined an earlier
    assert set(on_the_map) <= placed and len(set(on_the_map)) == len(on_the_map) > len(placed) / 2
    assert sum(one["properties"]["class_name"] == "car" and one["properties"]["frames"] > 9 for one in features) > 1
    assert np.abs([one["geometry"]["coordinates"][::-1] for one in features] - np.array(aircraft.HOME)).max() < 0.005
    times_s = [frame.time_s for frame in open_source("out.mp4")]
    assert len(times_s) > len(lines) / 2 and np.diff(times_s).max() > 10
    assert "s3cr" not in printed + Path("out.jsonl").read_text() + Path("out.geojson").read_text()


def test_a_camera_that_goes_silent_is_rejoined_and_a_wrong_login_is_named():
    with rtsp.RtspCamera("marks") as camera:
        with pytest.raises(InputError, match=r"//\*\*\*.*Unauthorized") as refusal:
            next(iter(open_source(camera.url.replace("s3cr", "wrong"))))
        assert "wrong" not in str(refusal.value)
        frames = iter(open_source(camera.url))
        next(frames)
        camera.process.send_signal(signal.SIGSTOP)
        threading.Timer(3, camera.process.send_signal, [signal.SIGCONT]).start()
        after = next(frame for frame in itertools.islice(frames, 30) if frame.gap_s)
        assert after.gap_s + 0.1 >= 3 and rtsp.age_s(after) < 1
        frames.close()


def test_a_power_cut_leaves_files_that_open_and_a_restart_keeps_them(cpu_engine):
    command = [sys.executable, "-m", "aeroedge", "detect", cpu_engine, "gst:videotestsrc is-live=true pattern=ball"]
    command += ["--jsonl", "out.jsonl", "--video", "out.mp4"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: len(lines_of("out.jsonl")) > 75)
        finally:
            process.kill()
    kept = {name: Path(name).read_bytes() for name in ("out.jsonl", "out.mp4")}
    assert lines_of("out.jsonl")[-1]["time_s"] - list(open_source("out.mp4"))[-1].time_s < 1
    subprocess.run([*command, "--duration", "0.2"], check=True, capture_output=True)
    assert kept == {name: Path(name).read_bytes() for name in kept}
    assert len(list(open_source("out-2.mp4"))) == len(lines_of("out-2.jsonl")) > 3


def test_annotated_video_sent_over_rtp_comes_back_as_a_source(cpu_engine):
    url, stop = f"rtp://127.0.0.1:{aircraft.free_port()}", threading.Event()
    source = "gst:videotestsrc is-live=true pattern=solid-color foreground-color=0xffc8285a"
    sender = threading.Thread(
        target=detect, args=(cpu_engine, source), kwargs={"video": url, "stop": stop, "confidence": 1}
    )
    sender.start()
    try:
        frames = list(itertools.islice(open_source(url), 40))  # the first key frame may be met half way
    finally:
        stop.set()
        sender.join()
    picture = annotate(frames[-1], Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int)), [])
    assert picture.shape == (240, 320, 3)
    assert np.abs(np.median(picture, axis=(0, 1)) - (0x5A, 0x28, 0xC8)).max() <= 4


def test_a_link_that_gives_no_pose_names_what_is_missing(cpu_engine):
    Path("camera.toml").write_text(aircraft.CAMERA_FILE)
    port = aircraft.free_port()
    options = {"pose": f"udp://127.0.0.1:{port}", "camera": "camera.toml", "jsonl": "out.jsonl", "duration_s": 0.6}
    with pytest.raises(InputError, match=f"no MAVLink has arrived on udp://127.0.0.1:{port}"):
        detect(cpu_engine, "gst:videotestsrc is-live=true", **options)
    assert len(lines_of("out.jsonl")) > 5
    with (
        aircraft.autopilot(port, sends_poses=False),
        pytest.raises(InputError, match="GLOBAL_POSITION_INT or ATTITUDE"),
    ):
        detect(cpu_engine, "gst:videotestsrc is-live=true", **options)


def test_the_onboard_example_announces_objects_and_ends_on_sigterm(cpu_engine):
    port, examples = aircraft.free_port(), ROOT / "examples"
    command = [sys.executable, examples / "onboard.py", cpu_engine, "gst:videotestsrc is-live=true"]
    command += [f"udpin:127.0.0.1:{port}", examples / "camera.toml"]
    with aircraft.autopilot(port), subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        (limit := threading.Timer(20, process.kill)).start()
        line = process.stdout.readline()
        process.terminate()
        process.communicate()
        limit.cancel()
    assert " at " in line and process.returncode == 0


def test_poses_over_tcp_and_a_serial_port_and_a_link_that_comes_back():
    def feed(write, locator):
        """The worst miss of the tenth frame that is placed. Earlier ones may be from within an outage."""
        placed = 0
        for _ in range(100):
            now_s = time.monotonic()
            write(b"\x00noise" + b"".join(one.pack(mav) for one in aircraft.pose_messages(now_s, now_s)))
            time.sleep(0.05)
            frame = Frame((np.zeros((*aircraft.SIZE_HW, 3), np.uint8),), clock_s=now_s)
            found = locator(
                frame, Detections(np.tile(aircraft.marks_seen_at(now_s - aircraft.DELAY_S), 2), *np.ones((2, 9)))
            )
            if np.isfinite(found.latitude).all():
                misses_m, placed = aircraft.misses_m(found, aircraft.MARKS), placed + 1
                assert (misses_m < found.error_m).all()
                if placed == 10:
                    return misses_m.max()

    Path("camera.toml").write_text(aircraft.CAMERA_FILE)
    mav, (cable, port) = aircraft.dialect.MAVLink(None, 1, 1), os.openpty()
    with Locator(f"{os.ttyname(port)}:921600", "camera.toml") as locator:
        assert feed(lambda data: os.write(cable, data), locator) < 1
    os.close(cable), os.close(port)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(10)
        with Locator(f"tcp:127.0.0.1:{server.getsockname()[1]}", "camera.toml") as locator:
            for _ in range(2):
                with server.accept()[0] as link:
                    assert feed(link.sendall, locator) < 1


def test_the_two_camera_example_shares_one_link_and_fills_every_output(cpu_engine):
    Path("camera.toml").write_text(aircraft.CAMERA_FILE)
    example, port = (ROOT / "examples/two_cameras.py").read_text(), aircraft.free_port()
    assert len(example.splitlines()) <= 20
    Path("example.py").write_text(example.replace("camera=camera", "camera=camera, confidence=0.15"))
    rgb, thermal = (
        f"gst:videotestsrc is-live=true ! video/x-raw,width=320,height=180,format={x}" for x in ("I420", "GRAY16_LE")
    )
    with socket.socket(type=socket.SOCK_DGRAM) as ground, aircraft.autopilot(port) as heard:
        ground.bind(("127.0.0.1", 0)), ground.settimeout(30)
        command = [sys.executable, "example.py", cpu_engine, rgb, cpu_engine, thermal, f"udpin:127.0.0.1:{port}"]
        command += ["camera.toml", f"udp://127.0.0.1:{ground.getsockname()[1]}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                placed, deadline_s = set(), time.monotonic() + 60
                while len(placed) < 2:
                    assert time.monotonic() < deadline_s
                    message = json.loads(ground.recv(2000))
                    placed |= {message["source"]} if message["latitude"] else set()
                wait_until(lambda: any(one.get_type() == "STATUSTEXT" and " 47.39" in one.text for one in heard))
            finally:
                process.terminate()
            printed = process.communicate(timeout=20)[0]
    assert process.returncode == 0 and "rgb sees" in printed and "thermal sees" in printed
    assert {one.get_type() for one in heard} <= {"HEARTBEAT", "TIMESYNC", "COMMAND_LONG", "STATUSTEXT"}
    assert {(one.get_srcSystem(), one.severity) for one in heard if one.get_type() == "STATUSTEXT"} == {(7, 6)}
    rows = Path("finds.csv").read_text().splitlines()[1:]
    assert len(rows) == printed.count(" sees ") == len(list(Path("review/crops").iterdir()))
    assert {one["properties"]["source"] for one in json.loads(Path("finds.geojson").read_text())["features"]} == placed
    assert min(len(list(open_source(name))) for name in ("rgb.mp4", "thermal.mp4")) > 0


def test_cameras_get_equal_turns_and_one_that_fails_leaves_the_others_running(cpu_engine):
    pipeline, frames = Pipeline(), []
    for source in ["gst:videotestsrc is-live=true ! video/x-raw,framerate=200/1"] * 2 + ["gst:nosuchsrc"]:
        pipeline.add(cpu_engine, source)
    pipeline.on_frame(lambda result: (frames.append(result.source_name), time.sleep(0.02)))
    with pytest.raises(InputError, match="nosuchsrc"):
        pipeline.run(duration_s=1.5)
    assert min(frames.count("camera"), frames.count("camera-2")) > max(0.35 * len(frames), 9)


def test_gstreamers_classes_are_made_before_cameras_threads_could_race_to():
    program = "from aeroedge.video.gstreamer import load; m = load('GstVideo')"
    program += "; print('VideoColorimetry' in vars(getattr(m, '_introspection_module', m)))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "True"
