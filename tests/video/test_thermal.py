"""Raw thermal pictures give the same 8 bits by every way in, and do not flicker."""

from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from aeroedge import Detector, open_source, read_dataset
from aeroedge.core.stretch import Stretcher
from tests.support.pictures import assert_close, assert_same, scene

GREY = cv2.normalize(cv2.GaussianBlur(scene()[..., 1], (0, 0), 1), None, 32, 240, cv2.NORM_MINMAX)
RAW = GREY.astype(np.uint16) * 3 + 29000


def test_every_way_in_gives_the_same_picture(cpu_engine):
    expected = Stretcher()(RAW)
    assert np.abs(expected.astype(int) - GREY).mean() < 6
    Path("d").mkdir()
    celsius = (RAW / 100 - 273.15).astype(np.float32)
    for name, pixels in {
        "a.png": RAW,
        "b.tif": RAW,
        "c.tif": np.dstack([RAW] * 3),
        "d.TIFF": celsius,
        "e.tif": celsius.astype(np.float64),
        "f.tif": (RAW.astype(int) - 29100).astype(np.int16),
        "g.pgm": RAW,
    }.items():
        cv2.imwrite(f"d/{name}", pixels)
        Path("d", name).with_suffix(".txt").write_text("0 .5 .5 .1 .1")
    Path("d/classes.txt").write_text("person")
    images = [frame.planes[0] for frame in open_source("d")] + [one.read() for one in read_dataset("d").samples]
    assert len(images) == 14 and np.abs(np.array(images, int) - expected[..., None]).max() <= 1
    with Detector(cpu_engine, confidence=0.2) as detector:
        assert_same(detector(RAW), detector(images[0]))
        assert_same(detector(expected[..., None]), detector(images[0]))
        assert_close(detector(celsius), detector(images[0]), share=0.7)


def test_dead_pixels_empty_borders_and_nan_do_not_flatten_the_scene():
    for filler, dtype in [(0, np.uint16), (65535, np.uint16), (-9999, np.float32), (np.nan, np.float32)]:
        raw = np.pad(RAW.astype(dtype), 30, constant_values=filler)
        raw[0, :2] = 40000, 100
        assert np.abs(Stretcher()(raw)[30:-30, 30:-30].astype(int) - GREY).mean() < 6


def test_full_and_blank_scenes_stay_so_and_no_values_give_an_error():
    rng = np.random.default_rng(0)
    full = np.arange(256, dtype=np.uint16).repeat(4).reshape(32, 32)
    np.testing.assert_array_equal(Stretcher()(full * np.uint16(257)), full)
    assert np.ptp(Stretcher()(rng.integers(29000, 29004, (50, 50), np.uint16))) < 20
    for _ in range(100):
        values = rng.choice([0, 1, -1e38, 3e38, 1e-40, 1e300, np.nan, np.inf, -np.inf], rng.integers(1, 4))
        with np.errstate(all="raise", under="ignore"):
            assert Stretcher()(rng.choice(values, rng.integers(1, 9, 2))).dtype == np.uint8


def flight():
    """An engine comes into view and leaves; then the sensor changes its gain."""
    hot = RAW.copy()
    hot[:20, :20] += np.arange(600, 1000, dtype=np.uint16).reshape(20, 20)
    return [RAW] * 5 + [hot] * 10 + [RAW] * 5 + [RAW - np.uint16(20000)]


def assert_steady(images):
    background = [image[50:].mean() for image in images]
    jump_alone = abs(Stretcher()(flight()[5])[50:].mean() - background[0])
    assert np.abs(np.diff(background[:-1])).max() < jump_alone / 8 and abs(background[-1] - background[0]) < 1


def test_a_video_does_not_flicker_and_its_samples_look_the_same():
    with av.open("v.mkv", "w") as container:
        stream = container.add_stream("ffv1", 30, width=320, height=180, pix_fmt="gray16le")
        for raw in flight():
            container.mux(stream.encode(av.VideoFrame.from_ndarray(raw, format="gray16le")))
        container.mux(stream.encode())
    images = [frame.planes[0] for frame in open_source("v.mkv")]
    assert_steady(images)
    for frame in open_source("v.mkv").sample(4):
        np.testing.assert_array_equal(frame.planes[0], images[frame.index])


@pytest.mark.parametrize("tile", [False, True])
def test_a_stream_of_raw_arrays_is_stretched_as_a_video_is(cpu_engine, tile):
    stretch = Stretcher()
    with Detector(cpu_engine, tile=tile) as detector:
        for raw, found in detector.stream(iter(flight())):
            assert_same(found, detector(stretch(raw)))


@pytest.mark.usefixtures("with_gstreamer")
@pytest.mark.parametrize("order", ["le", "be"])
def test_a_camera_does_not_flicker(order):
    np.array(flight(), "<u2" if order == "le" else ">u2").tofile("raw")
    frames = open_source(f"gst:filesrc location=raw ! rawvideoparse format=gray16-{order} width=320 height=180")
    assert_steady([frame.planes[0] for frame in frames])


def test_a_flir_cameras_own_file(shared):
    (frame,) = open_source(shared / "flight/photos/flirpy_radiometric.tiff")
    assert len(np.unique(frame.planes[0])) > 200
