"""What aeroedge may replace, and what a job leaves when it is stopped."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import aeroedge
from aeroedge import Detector, EngineError, InputError, detect, open_source
from aeroedge.core import overwriting
from aeroedge.runtime.decode import not_finite_error
from aeroedge.video.outputs.ffmpeg_encoder import write_video
from tests.support.native import ROOT
from tests.support.pictures import scene
from tests.support.recordings import write_photo

ALL = {"jsonl": "out.jsonl", "video": "out.mp4", "images": "drawn"}


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and ".cache" not in path.parts}


def frames_in(name):
    return [json.loads(line)["frame"] for line in Path(name).read_text().splitlines()]


@pytest.fixture
def jobs(cpu_engine, onnx_file, frames_folder, val):
    """By the name of a file that each writes."""
    write_photo("photo.jpg")
    write_video(Path("clip.mp4"), [scene()])
    return {
        "out.jsonl": lambda **more: detect(cpu_engine, frames_folder, jsonl="out.jsonl", **more),
        "out.partial.jsonl": lambda **more: detect(cpu_engine, frames_folder, jsonl="out.jsonl", **more),
        "out.mp4": lambda **more: detect(cpu_engine, "clip.mp4", video="out.mp4", **more),
        "out.mov": lambda **more: detect(cpu_engine, "clip.mp4", video="out.mov", **more),
        "out.mkv": lambda **more: detect(cpu_engine, "clip.mp4", video="out.mkv", **more),
        "out.geojson": lambda **more: detect(cpu_engine, "photo.jpg", geojson="out.geojson", **more),
        "out.csv": lambda **more: detect(cpu_engine, "photo.jpg", csv="out.csv", **more),
        "d/index.html": lambda **more: detect(cpu_engine, "photo.jpg", review="d", confidence=0.29, **more),
        "d/frame3.png": lambda **more: detect(cpu_engine, frames_folder, images="d", **more),
        "d/clip_000000.jpg": lambda **more: detect(cpu_engine, "clip.mp4", images="d", **more),
        "out.onnx": lambda **more: aeroedge.export(onnx_file, "out.onnx", **more),
        "t.json": lambda **more: aeroedge.calibrate(onnx_file, frames_folder, "t.json", max_frames=2, **more),
        "t.cache": lambda **more: aeroedge.calibrate(onnx_file, frames_folder, "t.cache", max_frames=2, **more),
        "d/worst_1.jpg": lambda **more: aeroedge.evaluate(cpu_engine, val, "d", **more),
        "d/report.md": lambda **more: aeroedge.benchmark_engines(ROOT / "tests/stored/benchmark-v1.json", "d", **more),
    }


def test_only_our_own_files_are_replaced_and_every_command_can_be_repeated(jobs):
    for name, job in jobs.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("# The user's own\n")
        before = contents()
        with pytest.raises(InputError, match=f"{name} exists, and is not .* pass replace=True"):
            job()
        assert contents() == before
        job(replace=True)
        job()
        assert b"user's own" not in b"".join(contents().values())
        assert not [path for path in Path().rglob("*") if "partial" in path.name or ".aeroedge" in path.name]


def test_files_of_every_earlier_format_are_known_as_ours():
    for name, kind in {
        "benchmark-v1.json": overwriting.BENCHMARK,
        "evaluation-v1.json": overwriting.EVALUATION,
        "engine-v1/calibration.json": overwriting.TABLE,
        "table-v1.cache": overwriting.TABLE,
    }.items():
        assert kind.matches(ROOT / "tests/stored" / name), name


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"jsonl": "out", "images": "out"}, "as a file and as a folder"),
        ({"jsonl": "a", "video": "a/b/c.mp4"}, "as a file and as a folder"),
        ({"jsonl": "a.mp4", "video": "./a.mp4"}, "Two outputs"),
        ({"jsonl": "frames/frame0.png", "replace": True}, "an input of this same job"),
        ({"jsonl": "linked.png", "replace": True}, "an input of this same job"),
        ({"images": "frames", "replace": True}, "an input of this same job"),
        ({"images": "linked.png"}, "is a file, and a folder is needed"),
        ({"jsonl": "engine/model.onnx", "replace": True}, "part of an engine folder"),
        ({"jsonl": "other.mp4"}, "is not JSON lines"),  # ours, and of another kind
        ({"jsonl": "udp://127.0.0.1:5000"}, 'use send="udp://'),
        ({"images": "udp://127.0.0.1:5000"}, "is an address"),
        ({"geojson": "-"}, "only `jsonl` can go to a pipe"),
    ],
)
def test_a_clash_is_refused_before_any_work(cpu_engine, frames_folder, outputs, message):
    shutil.copytree(frames_folder, "frames"), shutil.copytree(cpu_engine, "engine")
    os.link("frames/frame0.png", "linked.png")
    write_video(Path("other.mp4"), [scene()])
    before = sorted(Path().rglob("*"))
    with pytest.raises(InputError, match=message):
        detect("no engine is opened", "frames", **outputs)
    assert sorted(Path().rglob("*")) == before


def test_an_export_never_breaks_an_engine_folder_and_a_submission_can_be_repeated(cpu_engine, frames_folder):
    shutil.copytree(cpu_engine, "engine")
    with pytest.raises(InputError, match="part of an engine folder"):
        aeroedge.export("engine", "engine/source.onnx", replace=True)
    for _ in range(2):
        assert aeroedge.write_submission("engine", frames_folder, "results", class_map=[["car"]]) == 12
    assert sum(map(len, map(Path.read_bytes, Path("results").iterdir()))) > 100


def test_ctrl_c_keeps_the_work_so_far_and_the_earlier_results(cpu_engine, frames_folder, caplog):
    def interrupt(_step, done, _total):
        if done == 7:
            raise KeyboardInterrupt

    detect(cpu_engine, frames_folder, confidence=0.9, **ALL)
    earlier = contents()
    with pytest.raises(KeyboardInterrupt):
        detect(cpu_engine, frames_folder, progress=interrupt, **ALL)
    assert earlier.items() < contents().items() and "so far are in out.partial.jsonl" in caplog.text
    assert frames_in("out.partial.jsonl") == list(range(7))
    assert len(list(open_source("out.partial.mp4"))) == len(open_source("drawn/images.partial")) == 7
    detect(cpu_engine, frames_folder, **ALL)
    assert contents().keys() == earlier.keys() and not Path("drawn/images.partial").exists()


def test_a_killed_job_leaves_partial_files_that_open_and_can_be_run_again(cpu_engine):
    write_video(Path("clip.mp4"), [scene(0, (48, 64))] * 400)
    program = f"""
import os, time, aeroedge
stop = lambda _, done, __: done == 399 and (time.sleep(0.5), os._exit(9))
aeroedge.detect({str(cpu_engine)!r}, "clip.mp4", jsonl="out.jsonl", video=["out.mp4", "out.mkv"], progress=stop)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 9
    assert len(frames_in("out.partial.jsonl")) > 300 and len(open_source("out.partial.mp4")) > 200
    detect(cpu_engine, "clip.mp4", jsonl="out.jsonl", video=["out.mp4", "out.mkv"], duration_s=0.1)
    assert sorted(map(str, Path().iterdir())) == ["clip.mp4", "out.jsonl", "out.mkv", "out.mp4"]


@pytest.mark.parametrize("batch", [1, 4])
def test_a_frame_that_overflows_the_network_costs_that_frame_alone(onnx_file, frames_folder, monkeypatch, batch):
    engine, submit, bad = aeroedge.build_engine(onnx_file, batch=batch).path, Detector._submit, {5}

    def failing_submit(detector, *frames):
        def fail():
            raise not_finite_error()

        return fail if bad & {frame.index for frame in frames} else submit(detector, *frames)

    monkeypatch.setattr(Detector, "_submit", failing_submit)
    with pytest.raises(InputError, match=r"(?s)NaN or infinity for 1 frame.*are in out\.partial\.jsonl"):
        detect(engine, frames_folder, jsonl="out.jsonl")
    assert frames_in("out.partial.jsonl") == [*range(5), *range(6, 12)] and not Path("out.jsonl").exists()
    bad.update(range(12))
    with pytest.raises(EngineError, match="FP16 overflow"):
        detect(engine, frames_folder, jsonl="out.jsonl")
    assert len(frames_in("out.partial.jsonl")) == 11


def test_standard_output_is_added_to_and_holds_nothing_but_lines(cpu_engine, frames_folder):
    for name in ("/dev/stdout", "-"):
        with Path("all.jsonl").open("a") as file:
            command = [sys.executable, "-m", "aeroedge", "detect", cpu_engine, frames_folder, "--jsonl", name]
            subprocess.run(command, stdout=file, stderr=subprocess.DEVNULL, check=True)
    assert frames_in("all.jsonl") == 2 * list(range(12)) and list(map(str, Path().iterdir())) == ["all.jsonl"]


@pytest.mark.usefixtures("with_gstreamer")
def test_a_camera_stops_when_nobody_reads_and_its_recording_is_never_replaced(cpu_engine, frames_folder):
    camera = "gst:videotestsrc is-live=true ! video/x-raw,width=64,height=48"
    reader, writer = os.pipe()
    started = time.monotonic()
    with pytest.raises(InputError, match="Broken pipe"):
        stop_reading = [reader]
        detect(
            cpu_engine,
            camera,
            jsonl=f"/dev/fd/{writer}",
            duration_s=60,
            progress=lambda *_: stop_reading and os.close(stop_reading.pop()),
        )
    os.close(writer)
    assert time.monotonic() - started < 50
    detect(cpu_engine, camera, jsonl="flight.jsonl", video=["flight.mp4", "copy.mkv"], images="drawn", duration_s=0.3)
    assert len(list(open_source("copy.mkv"))) > 1
    for output in ({"jsonl": "flight.jsonl"}, {"video": "flight.mp4"}):
        with pytest.raises(InputError, match="can make again"):
            detect(cpu_engine, frames_folder, **output)
    with pytest.raises(InputError, match="can make again"):
        detect(cpu_engine, shutil.copy("copy.mkv", "frame.mkv"), images="drawn")
    Path("review/crops").mkdir(parents=True)
    Path("review/crops/9999.jpg").touch()
    detect(cpu_engine, camera, review="review", replace=True, duration_s=0.2)
    assert not Path("review/crops/9999.jpg").exists()


def test_drawn_copies_are_not_searched_again(cpu_engine, frames_folder, caplog):
    shutil.copytree(frames_folder, "p")
    first = detect(cpu_engine, "p", images="p/out")
    assert detect(cpu_engine, "p", images="p/out").by_class == first.by_class
    assert "skipped 12 pictures" in caplog.text and len(open_source("p/out")) == 12
    Image.open("p/out/frame1.png").save("p/out/frame1.png")  # once edited, it is the user's
    with pytest.raises(InputError, match=r"frame1\.png"):
        detect(cpu_engine, "p", images="p/out")


@pytest.mark.parametrize("name", ["a.JPG", "a.png", "a.tif", "a.webp"])
def test_a_drawn_photo_keeps_its_tags_and_is_upright(cpu_engine, name):
    write_photo("taken.jpg", orientation=6)
    with Image.open("taken.jpg") as photo:
        photo.save(name, exif=photo.info["exif"], xmp=photo.info["xmp"], quality=95) if name != "a.tif" else photo.save(
            name, exif=photo.info["exif"]
        )
    detect(cpu_engine, name, images="drawn", confidence=1)
    with Image.open(f"drawn/{name}") as drawn:
        tags = drawn.getexif()
        assert tags.get_ifd(0x8825)[2] == (33, 51, 36) and tags.get_ifd(0x8769)[0xA405] == 24
        assert name in ("a.png", "a.tif") or b"GimbalYawDegree" in drawn.info["xmp"]
    (before,), (after,) = open_source(name), open_source(f"drawn/{name}")
    assert before.size_hw == (480, 360) and np.abs(before.planes[0] - after.planes[0].astype(int)).mean() < 4


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("photo.jpg", {"duration_s": 1}, "has no times"),
        ("photo.jpg", {"ground_height_m": 5}, "are for map positions"),
        ("photo.jpg", {"geojson": "a.geojson", "video_start": 3}, "names no such file"),
        ("clip.mp4", {"camera": ROOT / "examples/camera.toml"}, "carry their own poses. Add `pose`"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(cpu_engine, jobs, source, options, message):
    with pytest.raises(InputError, match=message):
        detect(cpu_engine, source, **options)
