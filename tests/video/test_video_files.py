"""Damage and time in video files."""

import itertools
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from aeroedge import InputError, open_source
from aeroedge.video.sources.video_clock import VideoClock

COUNT, FPS = 60, 30


def picture(index):
    """Noise, so that a frame fills some kilobytes, under a bar whose grey tells the frame's number."""
    image = np.random.default_rng(index).integers(0, 256, (64, 96, 3), np.uint8)
    image[:32] = 4 * index
    return image


def write(name, codec="libx264", first_tick=0, ticks=range(COUNT), thumbnail=False, **options):
    encoding = {"libx264": {"g": "10", "bf": "0"}, "libx265": {"x265-params": "keyint=10:log-level=0"}}.get(codec, {})
    with av.open(name, "w", options=options) as container:
        if thumbnail:
            still = container.add_stream("mjpeg", FPS, width=192, height=128, pix_fmt="yuvj420p")
        pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream = container.add_stream(codec, FPS, width=96, height=64, pix_fmt=pix_fmt, options=encoding)
        if thumbnail:
            container.mux(still.encode(av.VideoFrame.from_ndarray(picture(0), format="bgr24")) + still.encode())
        for index in ticks:
            frame = av.VideoFrame.from_ndarray(picture(index % COUNT), format="bgr24")
            frame.pts, frame.time_base = first_tick + index, Fraction(1, FPS)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Path(name).read_bytes()


def read_damaged(name):
    frames = []
    with pytest.raises(InputError, match=f"{name} is cut off or damaged: near"):
        frames.extend(open_source(name))
    return frames


CONTAINERS = [
    ("v.mp4", "libx264", {"movflags": "faststart"}),
    ("v.mov", "libx265", {"movflags": "faststart"}),
    ("v.mkv", "libx264", {"cluster_time_limit": "200"}),
    ("v.mkv", "libx264", {"cluster_time_limit": "200", "live": "1"}),
    ("v.avi", "libx264", {}),
    ("v.avi", "mjpeg", {}),
    ("v.flv", "libx264", {}),
    ("v.ts", "libx264", {}),
]


@pytest.mark.parametrize(("name", "codec", "options"), CONTAINERS)
def test_damage_is_named_and_the_frames_after_it_keep_their_times(name, codec, options):
    data = write(name, codec, **options)
    assert [frame.time_s for frame in open_source(name)] == pytest.approx(np.arange(COUNT) / FPS, abs=1e-3)
    for share in (0.3, 0.52, 0.65):
        at = int(len(data) * share)
        Path(name).write_bytes(data[:at])
        assert abs(len(read_damaged(name)) - share * COUNT) < 9
        Path(name).write_bytes(data[:at] + bytes(8192) + data[at + 8192 :])
        frames = read_damaged(name)
        assert len(frames) > COUNT - 25 and frames[-1].time_s == pytest.approx((COUNT - 1) / FPS, abs=1e-3)
        assert (np.diff([frame.time_s for frame in frames]) >= 0).all()


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv", "v.avi", "v.flv", "v.ts"])
def test_a_pause_in_the_recording_is_no_damage(name):
    ticks = [*range(20), *range(500, 520)]
    write(name, ticks=ticks)
    assert [frame.time_s for frame in open_source(name)] == pytest.approx(np.divide(ticks, FPS), abs=1e-3)


@pytest.mark.parametrize(("name", "codec"), [("v.h264", "libx264"), ("v.hevc", "libx265")])
def test_a_bare_stream_is_timed_at_its_own_rate(name, codec):
    data = write(name, codec)
    assert open_source(name).fps == FPS
    assert [frame.time_s for frame in open_source(name)] == pytest.approx(np.arange(COUNT) / FPS)
    Path(name).write_bytes(data[:20000] + bytes(8192) + data[28192:])
    assert len(read_damaged(name)) > COUNT - 25


def test_a_stream_that_states_no_rate_is_given_none(caplog):
    write("v.mjpeg", "mjpeg")
    assert [frame.time_s for frame in open_source("v.mjpeg")] == [None] * COUNT and "no frame rate" in caplog.text


@pytest.mark.parametrize("first_tick", [0, 500 * FPS])
def test_time_runs_on_through_joined_files(first_tick, caplog):
    Path("joined.ts").write_bytes(write("a.ts", first_tick=first_tick) + write("b.ts"))
    assert [frame.time_s for frame in open_source("joined.ts")] == pytest.approx(np.arange(2 * COUNT) / FPS)
    assert "starts again at 2.0 s" in caplog.text


def test_time_starts_at_zero_and_never_runs_back_whatever_the_stamps():
    rng = np.random.default_rng(0)
    for _ in range(200):
        clock = VideoClock(rng.choice([None, Fraction(30)]), may_wrap=rng.random() < 0.5)
        stamps = np.cumsum(rng.choice([1, 1, 1, 0, -2, 90, -900, 10**7], 30)).tolist()
        times_s = [
            clock.tick(None if at and rng.random() < 0.1 else Fraction(one, 30)) for at, one in enumerate(stamps)
        ]
        assert times_s[0] == 0 and all(before <= after for before, after in itertools.pairwise(times_s))


@pytest.mark.parametrize("codec", ["libx264", "libx264rgb"])
@pytest.mark.parametrize(("pixel_shape", "size_hw"), [("4/3", (64, 128)), ("1/2", (128, 96)), ("1071/1070", (64, 96))])
def test_pixels_are_made_square(codec, pixel_shape, size_hw):
    with av.open("v.mp4", "w") as container:
        stream = container.add_stream(codec, FPS, width=96, height=64, pix_fmt="rgb24" if "rgb" in codec else "yuv420p")
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_shape)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(30), format="bgr24")) + stream.encode())
    (frame,) = open_source("v.mp4")
    assert frame.size_hw == size_hw and abs(np.median(frame.planes[0][:24]) - 120) < 3


@pytest.mark.parametrize(
    ("name", "options"), [("v.mp4", {"movflags": "frag_keyframe+empty_moov"}), ("v.avi", {}), ("v.flv", {})]
)
def test_a_recording_that_stopped_before_its_first_frame_is_refused(name, options):
    with av.open(name, "w", options=options) as container:
        container.add_stream("libx264", FPS, width=96, height=64)
        container.start_encoding()
    with pytest.raises(InputError, match=f"{name} holds no frames"):
        open_source(name)


def test_a_thumbnail_is_not_taken_for_the_video():
    write("v.mov", thumbnail=True)
    assert [frame.size_hw for frame in open_source("v.mov")] == [(64, 96)] * COUNT


def test_drawing_on_a_frame_changes_no_later_one():
    with av.open("v.mp4", "w") as container:
        stream = container.add_stream("libx264", FPS, width=96, height=64)
        for _ in range(COUNT):  # a still scene, of which each frame is predicted from the one before
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(9), format="bgr24")))
        container.mux(stream.encode())
    expected = [frame.planes[0].copy() for frame in open_source("v.mp4")]
    for frame, luma in zip(open_source("v.mp4"), expected, strict=True):
        np.testing.assert_array_equal(frame.planes[0], luma)
        cv2.rectangle(frame.planes[0], (0, 0), (90, 60), 255, -1)
