import ctypes
import errno
import gc
import itertools
import json
import os
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from aeroedge import Detections, Detector, Frame, InputError, LiveSource, Result, detect, open_source
from aeroedge.core.stamp import Stamp
from aeroedge.runtime.preprocess import RgbResizer
from aeroedge.video import gstreamer
from aeroedge.video.addresses import parse_address
from aeroedge.video.outputs import background
from aeroedge.video.outputs import gstreamer_encoder as encoder
from aeroedge.video.outputs.background import WriterThread
from aeroedge.video.outputs.lines import LinesFile
from aeroedge.video.outputs.videos import AnnotatedVideo
from aeroedge.video.sources.samples import FORMATS
from tests.support.disks import room_for

needs_gstreamer = pytest.mark.usefixtures("with_gstreamer")
LIVE = "gst:videotestsrc is-live=true ! video/x-raw,width=64,height=48,framerate=200/1"
NOTHING = Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))


def nothing_in(index):
    return Result("camera", None, Stamp.of(Frame((None,), index=index)), NOTHING, [])


def test_addresses_become_properties_and_never_pipeline_text():
    rtsp = parse_address('rtsp://me:p%40ss@w@cam:554/a" ! filesink location=x', False)
    assert rtsp.properties == {
        "location": 'rtsp://cam:554/a" ! filesink location=x',
        "user-id": "me",
        "user-pw": "p@ss@w",
    }
    assert "filesink" not in rtsp.pipeline
    assert parse_address("rtsp://token@cam/live", False).properties["user-id"] == "token"
    csi = parse_address("csi://1?fps=60", True)
    assert csi.properties == {"sensor-id": 1} and csi.pipeline.endswith("width=1920,height=1080,framerate=60/1")
    usb = parse_address("/dev/video2?format=MJPEG&width=1280", True)
    assert usb.properties == {"device": "/dev/video2"} and "image/jpeg,width=1280 ! nvv4l2decoder" in usb.pipeline
    assert parse_address("udp://:5600?codec=h265", False).properties == {"address": "0.0.0.0", "port": 5600}
    for caps, is_rgb in {"format=(string)BGR ! appsink": True, "format=BGRx": False, "format=RGB ! tee": False}.items():
        assert parse_address(f"gst:v4l2src ! video/x-raw, {caps}", True).bypasses_nvmm == is_rgb
    for wrong in ("csi://x", "csi://0?width=1 ! x", "v4l2://0?size=3", "udp://", "udp://:99999", "udp://:1?codec=vp8"):
        with pytest.raises(InputError, match="not a camera address"):
            parse_address(wrong, True)


@needs_gstreamer
def test_every_address_builds_a_pipeline_that_gstreamer_accepts(with_gstreamer):
    for text in ("/dev/video0?fps=30", "v4l2://0?format=mjpeg", "v4l2://0?format=h264", "rtp://:5600?codec=h265"):
        address = parse_address(text, False)
        with gstreamer.open_pipeline(f"{address.pipeline} ! fakesink", {"source": address.properties}) as pipeline:
            assert all(pipeline.get_by_name("source").get_property(k) == v for k, v in address.properties.items())


@needs_gstreamer
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("gst:nosuchsrc user-pw=hunter2", "no element"),
        ("gst:videotestsrc text=a hunter2 ! fakesink", "cannot build"),
        ("gst:videotestsrc horizontal-speed=hunter2", "could not set"),
        ("gst:filesrc location=gone.mp4 ! decodebin", "No such file"),
        ("/dev/video-gone", "Cannot identify device"),
        ("csi://0", "needs a Jetson"),
        ("videotestsrc ! videoflip", "Put gst: before"),
        ("ftp://me:hunter2@127.0.0.1/", "not a camera address"),
    ],
)
def test_a_source_that_cannot_work_fails_at_once_and_leaves_nothing(cpu_engine, source, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        detect(cpu_engine, source, jsonl="out.jsonl")
    assert "hunter2" not in str(refusal.value) and not list(Path().iterdir())


@needs_gstreamer
@pytest.mark.parametrize("name", [*(name for name in FORMATS if "GRAY" not in name), "I420_10LE"])
def test_each_format_is_read_as_it_lies_with_its_colours(name):
    picture = "videotestsrc num-buffers=1 pattern=smpte75 ! video/x-raw,format=RGB,width=322,height=241"
    (expected,) = open_source(f"gst:{picture}")
    for colorimetry in ["sRGB"] if "GR" in name or name == "RGB" else ["bt601", "bt709", "1:4:0:0"]:
        (frame,) = open_source(f"gst:{picture} ! videoconvert ! video/x-raw,format={name},colorimetry={colorimetry}")
        assert not any(plane.flags.owndata for plane in frame.planes)
        gc.collect()
        error = np.abs(np.dstack(RgbResizer()(frame, (241, 322))).astype(int) - expected.planes[0])
        assert np.percentile(error[:160], 80) <= 3


@needs_gstreamer
def test_a_pipeline_that_is_not_live_drops_nothing_however_slow_its_reader():
    frames = []
    for frame in open_source("gst:videotestsrc num-buffers=20 ! video/x-raw,framerate=10/1 ! appsink drop=true"):
        frames.append((frame.index, frame.time_s, frame.dropped, frame.clock_s))
        time.sleep(0.005)
    assert frames == [(index, index / 10, 0, None) for index in range(20)]


@needs_gstreamer
def test_a_duration_ends_a_run_whose_camera_has_gone_quiet(cpu_engine):
    quiet = "gst:videotestsrc is-live=true ! video/x-raw,framerate=1/60"
    summary = detect(cpu_engine, quiet, duration_s=0.3)
    assert summary.frames == 1 and summary.elapsed_s < 30


@needs_gstreamer
def test_a_hundred_cameras_opened_and_closed_leave_nothing_behind(cpu_engine):
    def cycle():
        with Detector(cpu_engine) as detector:
            assert len(list(itertools.islice(detector.stream(LiveSource(LIVE)), 2))) == 2
        ctypes.CDLL(None).malloc_trim(0)  # or else freed memory would count, by what earlier tests left of the heap
        memory = process.memory_info()
        return memory.rss - memory.shared, process.num_fds(), threading.active_count()

    process = psutil.Process()
    before = [cycle() for _ in range(10)][-1]
    after = [cycle() for _ in range(100)][-1]
    assert after[0] - before[0] < 10e6 and after[1] <= before[1] and after[2] <= before[2]


@needs_gstreamer
def test_a_stuck_output_costs_its_own_frames_and_never_holds_the_cameras(cpu_engine, monkeypatch):
    held, release = [], threading.Event()
    monkeypatch.setattr(background, "CLOSE_WITHIN_S", 0.1)
    monkeypatch.setattr(AnnotatedVideo, "write", lambda _, result: (held.append(result.frame), release.wait()))
    with pytest.raises(InputError, match=r"out\.mp4: it was still being written.*lacks \d+ frame"):
        detect(cpu_engine, LIVE, jsonl="out.jsonl", video="out.mp4", duration_s=1)
    assert len(Path("out.jsonl").read_text().splitlines()) > 20 and held[0].planes[0].flags.owndata
    release.set()


def test_a_full_disk_leaves_whole_lines_and_writing_resumes_with_room():
    writer = LinesFile(Path("out.jsonl"))
    with closing(WriterThread("out.jsonl", writer, lossless=False)) as sink:
        with room_for(200):
            for index in range(3):
                sink.submit(nothing_in(index))
            while not sink.failure:
                time.sleep(0.01)
        sink.submit(nothing_in(9))
    assert [json.loads(line)["frame"] for line in Path("out.jsonl").read_text().splitlines()] == [0, 1, 9]
    assert (sink.left_out, sink.failure) == (1, os.strerror(errno.EFBIG))


def test_what_is_written_is_synced_even_when_nothing_follows(monkeypatch):
    synced = threading.Event()
    with closing(WriterThread("", LinesFile(Path("out.jsonl")), lossless=False)) as sink:
        monkeypatch.setattr(os, "fsync", lambda _: Path("out.jsonl").stat().st_size and synced.set())
        sink.submit(nothing_in(0))
        assert background.SYNC_EVERY_S <= 1 and synced.wait(5)


@needs_gstreamer
def test_an_encoder_that_is_listed_but_does_not_work_is_passed_over(monkeypatch):
    monkeypatch.setattr(encoder, "ENCODERS", {"identity": "identity error-after=1", **encoder.ENCODERS})
    assert encoder.best_encoder.__wrapped__() != "identity"


@needs_gstreamer
@pytest.mark.parametrize("name", ["v.mp4", "v.MOV", "v.mkv"])
def test_growing_video_keeps_its_times_and_fits_other_sizes(name):
    with closing(encoder.GstreamerEncoder(Path(name))) as video:
        for time_s, size_hw in [(0, (91, 161)), (0.04, (91, 161)), (0.5, (300, 100))]:
            video.encode(np.zeros((*size_hw, 3), np.uint8), time_s)
        video.finish()
    frames = list(open_source(name))
    assert [frame.time_s for frame in frames] == pytest.approx([0, 0.04, 0.5], abs=0.002)
    assert {frame.size_hw for frame in frames} == {(92, 162)}


@needs_gstreamer
def test_video_on_a_full_disk_fails_and_does_not_hang():
    with closing(encoder.GstreamerEncoder(Path("v.mp4"))) as video, Path("/dev/full").open("wb") as full:
        os.dup2(full.fileno(), video._file.file.fileno())
        with pytest.raises(OSError, match="No space left"):
            for _ in range(200):
                video.encode(np.zeros((48, 64, 3), np.uint8), None)
