"""GStreamer is real here. NVIDIA's elements are not: a file stands in for each converter."""

import gc
from pathlib import Path

import numpy as np
import pytest

from aeroedge import Detector, LiveSource, annotate, build_engine
from aeroedge.video.sources import live
from aeroedge.workflows.diagnosis.self_test import SelfTest
from tests.support.nvmm import Surfaces
from tests.support.pictures import assert_same, noise_frame

pytestmark = [pytest.mark.gpu, pytest.mark.simulated, pytest.mark.usefixtures("with_gstreamer")]
FRAME = noise_frame(np.random.default_rng(0), "nv12", (120, 160), matrix="bt709")


@pytest.fixture
def camera(monkeypatch):
    Path("pixels").write_bytes(b"".join(plane.tobytes() for plane in FRAME.planes) * 3)
    caps = "format=NV12,width=160,height=120,framerate=30/1,colorimetry=bt709"
    for way, played in {
        live.IN_PLACE: f"location=surfaces blocksize=64 ! video/x-raw(memory:NVMM),{caps}",
        live.ONE_COPY: f"location=pixels blocksize={160 * 180} ! video/x-raw,{caps}",
    }.items():
        monkeypatch.setitem(live.CONVERTERS, way, f"fakesink filesrc {played}")
    monkeypatch.setattr(live.machine, "is_jetson", lambda: True)
    monkeypatch.setattr(live.gstreamer, "has_element", lambda name: name == "nvvidconv")
    return LiveSource("gst:videotestsrc num-buffers=1")


@pytest.mark.parametrize("tile", [False, True])
def test_the_kernel_reads_a_surface_in_place_and_it_is_then_released(gpu, play_tensorrt, onnx_file, tile, request):
    play_tensorrt("10.3")
    surfaces = Surfaces(gpu, FRAME, 3, Path("surfaces"))
    with Detector(build_engine(onnx_file, "engine").path, tile=tile) as detector:
        expected, camera = detector(FRAME), request.getfixturevalue("camera")
        gpu.copied_bytes.clear(), gpu.frame_addresses.clear()
        for index, (frame, found) in enumerate(detector.stream(camera)):
            assert frame.index == index
            assert_same(found, expected)
        assert frame.index == 2 and camera.memory == live.IN_PLACE and len(expected) > 0
        assert gpu.frame_addresses.count(surfaces.addresses[0]) >= 3 and max(gpu.copied_bytes) < 1000
        np.testing.assert_array_equal(annotate(frame, found, "abc"), annotate(FRAME, found, "abc"))
        np.testing.assert_array_equal(frame.planes[0].copy_to_host(row_step=7), FRAME.planes[0][::7])
        np.testing.assert_array_equal(frame.cropped(20, 10, 60, 50).copied().planes[1], FRAME.planes[1][5:25, 10:30])
    del frame
    gc.collect()
    assert surfaces.mapped == 0 and not gpu.egl_resources


def test_the_doctor_tells_sound_surfaces_from_garbled_and_copied_ones(gpu, play_tensorrt, tmp_path, request):
    play_tensorrt("10.3")
    SelfTest(tmp_path, "tensorrt").checks()["FP16 engine"]()
    request.getfixturevalue("camera")
    check = SelfTest(tmp_path, "tensorrt").checks()["Camera buffers"]
    other = noise_frame(np.random.default_rng(1), "nv12", FRAME.size_hw)
    for frame, changes, state in [(FRAME, {}, "ok"), (other, {}, "failed"), (FRAME, {16: 1}, "missing")]:
        surfaces = Surfaces(gpu, frame, 3, Path("surfaces"), changes)
        assert (check().state, surfaces.mapped) == (state, 0)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"changes": {0: 640}}, "does not match the caps"),
        ({"changes": {68: 0}}, "does not match the caps"),
        ({"changes": {16: 1}}, "not pitch-linear"),
        ({"changes": {12: 19}}, "not 8-bit NV12"),
        ({"changes": {84: 256}}, "two pitched planes"),
        ({"frame_type": 0}, "two pitched planes"),
        ({}, "cuGraphicsEGLRegisterImage failed"),
    ],
)
def test_a_surface_that_is_not_as_expected_is_copied_instead(gpu, camera, caplog, fault, cause):
    surfaces = Surfaces(gpu, FRAME, 3, Path("surfaces"), **fault)
    if not fault:
        gpu.failing["cuGraphicsEGLRegisterImage"] = 801
    frames = list(camera)
    assert [frame.index for frame in frames] == [0, 1, 2] and camera.memory == live.ONE_COPY and cause in caplog.text
    np.testing.assert_array_equal(frames[0].planes[1], FRAME.planes[1])
    assert surfaces.mapped == 0 and not gpu.egl_resources


def test_a_format_that_the_converter_refuses_comes_by_host_memory(gpu, camera, monkeypatch):
    monkeypatch.setitem(live.CONVERTERS, live.IN_PLACE, "identity ! video/x-raw,format=NV12")
    Path("raw").write_bytes(np.arange(160 * 120, dtype="<u2").tobytes())
    thermal = LiveSource("gst:filesrc location=raw ! rawvideoparse format=gray16-le width=160 height=120")
    assert [frame.pixel_format for frame in thermal] == ["gray"] and thermal.memory == live.HOST
