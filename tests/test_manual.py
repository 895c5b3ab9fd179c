"""The manual's own commands and Python, run as they are written, on tiny stand-ins for the files that they name."""

import csv
import json
import re
import runpy
import shlex
import shutil
import signal
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import safetensors.torch
from PIL import Image

import aeroedge
from aeroedge.cli.main import main
from aeroedge.compiler.importing import source
from aeroedge.data.formats.visdrone import CLASS_NAMES
from aeroedge.data.scenes import generate_flight
from aeroedge.models.catalog import STARTER_FILE
from aeroedge.video.outputs.ffmpeg_encoder import write_video
from tests.support import aircraft, models
from tests.support.native import ROOT
from tests.support.pictures import scene
from tests.support.recordings import write_log, write_photo, write_subtitles

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WALKTHROUGHS = ("jetson", "count-vehicles", "find-people")
# Later options win, so these shorten a command and leave the rest of it as it is.
SHORTER = {
    "benchmark": "--calls 5 --seconds 0.1 --source flight.mp4",
    "train": "--size 64 --crop 64 --epochs 1 --batch 2 --set generated=0",
    "evaluate runs": "--size 64",
    "build-engine engines": "--backend onnxruntime",
    "detect engines/starter csi": "--duration 1",
    "detect engines/mine csi": "--duration 1",
    "detect engines/starter rtsp": "--duration 0.1",
}
BLOCKS = {
    f"{page.stem}-{number}": (language, text)
    for page in PAGES
    if page.stem not in WALKTHROUGHS
    for number, (language, text) in enumerate(re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", page.read_text()), 1)
    if language == "python" or re.search(r"(?m)^aeroedge ", text)
}


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory, frames_folder):
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(
        ROOT / "engines", folder / "engines", ignore=lambda _, names: [x for x in names if ".toml" not in x]
    )
    models.save(folder / "yolo26n.onnx")
    write_video(folder / "flight.mp4", map(scene, range(2)))
    shutil.copy(folder / "flight.mp4", folder / "DJI_0001.MP4")
    write_subtitles(folder / "DJI_0001.SRT", lambda _: "GPS(149.1,-35.3,17) H 45.6m G.PRY (-60.0, 0.0, 110.4)")
    for name in ("frames", "images", "VisDrone2019-DET-test-challenge"):
        shutil.copytree(frames_folder, folder / name)
    for name in ("orin", "rtx"):
        (folder / name).mkdir()
        shutil.copy(ROOT / "tests/stored/benchmark-v1.json", folder / name / "report.json")
    (folder / "photos").mkdir()
    write_photo(folder / "photos/a.jpg")
    for name in ("VisDrone", "visdrone-subset", "farm", "labelled", "my-labels", "survey"):
        for split in ("train", "val", "test"):
            for seed in range(2):
                (data := folder / name / split).mkdir(parents=True, exist_ok=True)
                cv2.imwrite(str(data / f"{seed}.png"), scene(seed, (96, 128)))
                (data / f"{seed}.txt").write_text("3 0.5 0.5 0.2 0.2\n")
        (folder / name / "classes.txt").write_text("\n".join(CLASS_NAMES))
    module_text = (
        (ROOT / "examples/tiny_detector.py").read_text().replace('"car", "truck"', '"person", "car", "truck", "bus"')
    )
    (folder / "my_models.py").write_text(module_text + "build = TinyDetector\n")
    safetensors.torch.save_file(
        runpy.run_path(str(folder / "my_models.py"))["build"]().state_dict(), folder / "weights.safetensors"
    )
    for name, model in {"starter": "yolo26n.onnx", "y26": "yolo26n.onnx", "yolo26n": "my_models.py:build"}.items():
        frames = {"calibration": frames_folder, "max_frames": 2, "head": "dense"} if name == "y26" else {}
        aeroedge.build_engine(folder / model, folder / "engines" / name, backend="onnxruntime", **frames)
    return folder


def run_commands(text, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for line in re.findall(r"(?m)^aeroedge (.*)", text.replace("\\\n", "")):
        more = [word for start, words in SHORTER.items() if line.startswith(start) for word in words.split()]
        camera = re.sub(r"(csi|rtsp)://\S+", "'gst:videotestsrc is-live=true ! video/x-raw,width=320,height=180'", line)
        with aircraft.autopilot(port := aircraft.free_port()):
            words = shlex.split(camera.replace("/dev/ttyTHS1:921600", f"udpin:127.0.0.1:{port}"), comments=True)
            monkeypatch.setattr(sys, "argv", ["aeroedge", *words, *more])
            with pytest.raises(SystemExit) as stop:
                main()
        assert not stop.value.code, line


def run_python(text):
    text = text.replace("csi://0", "gst:videotestsrc num-buffers=2")
    text = text.replace('"minutes": 30', '"epochs": 1, "size_hw": (64, 64), "batch": 2')
    planes = {"luma": np.zeros((4, 8), np.uint8), "chroma": np.zeros((2, 3, 2), np.uint8), "width": 6}
    with aeroedge.Detector("engines/starter") as detector:
        given = {"aeroedge": aeroedge, "Frame": aeroedge.Frame, "ModelOptions": aeroedge.ModelOptions}
        exec(text, given | planes | {"detector": detector, "image": scene(), "fill": len})


@pytest.mark.parametrize("block", BLOCKS)
def test_it_runs(block, stand_ins, monkeypatch, request):
    language, text = BLOCKS[block]
    if "://" in text:
        request.getfixturevalue("with_gstreamer")
    shutil.copytree(stand_ins, ".", dirs_exist_ok=True)
    write_log()
    if re.search(r"build.engine\W+yolo26n\.onnx", text):  # the stand-in there is another model
        shutil.rmtree("engines/yolo26n")
    if "evaluate runs" in text:
        Path("runs/farm").mkdir(parents=True)
        shutil.copy(STARTER_FILE, "runs/farm/best.safetensors")
    # Tracing a real checkpoint takes ten seconds, and the demo's test does it.
    monkeypatch.setattr(source, "_from_checkpoint", lambda _, options: source._load("yolo26n.onnx", None, options))
    run_python(text) if language == "python" else run_commands(text, monkeypatch)


def walk_through(page, monkeypatch):
    run_commands((ROOT / f"docs/{page}.md").read_text(), monkeypatch)


def read_table(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_the_jetson_walkthrough_ends_in_a_flight_with_positions(stand_ins, monkeypatch, with_gstreamer):
    shutil.copytree(stand_ins, ".", dirs_exist_ok=True)
    write_log()  # and the camera file
    walk_through("jetson", monkeypatch)
    manifest = aeroedge.inspect_engine("engines/mine")
    assert {graph.precision for one in manifest.preparations for graph in one.graphs} >= {"fp16", "int8"}
    assert len(aeroedge.open_source("live.mp4")) > 0
    assert json.loads(Path("live.geojson").read_text())["features"]


@pytest.mark.slow
def test_the_counting_walkthrough_counts_the_vehicles(monkeypatch):
    flight = list(generate_flight(20, (576, 1024), seed=3))
    write_video(Path("flight.mp4"), (one.image for one in flight))
    walk_through("count-vehicles", monkeypatch)
    vehicles = np.unique(np.concatenate([one.vehicle_id for one in flight]))
    rows = read_table("vehicles.csv")
    assert len(rows) == pytest.approx(len(vehicles), rel=0.1)
    assert len(list(Path("review/crops").iterdir())) == len(rows)
    assert len(aeroedge.open_source("counted.mp4")) == len(flight)


@pytest.mark.slow
def test_the_search_walkthrough_puts_real_people_on_the_map(monkeypatch, shared):
    """The photo is one of VisDrone's, with a DJI photo's tags."""
    dataset = aeroedge.read_dataset(shared / "visdrone", "val")
    pedestrian = dataset.class_names.index("pedestrian")
    sample = max(dataset.samples, key=lambda one: (one.class_id == pedestrian).sum())
    Path("photos").mkdir()
    write_photo("photos/a.jpg", size_wh=sample.size_hw[::-1])
    with Image.open("photos/a.jpg") as tagged, Image.open(sample.path) as real:
        real.save("photos/a.jpg", exif=tagged.getexif(), xmp=tagged.info["xmp"], quality=95)
    walk_through("find-people", monkeypatch)
    rows = read_table("people.csv")
    assert len(rows) > (sample.class_id == pedestrian).sum() / 2
    assert {row["class_name"] for row in rows} <= {"pedestrian", "people"}
    assert len(json.loads(Path("people.geojson").read_text())["features"]) == len(rows)
    assert Path("found/index.html").is_file()


def test_every_link_leads_somewhere():
    for page in [*PAGES, ROOT / "benchmarks/README.md"]:
        for place, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / place if place else page
            assert target.exists(), (page, place)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], (
                page,
                anchor,
            )


def test_the_api_page_names_all_that_is_exported():
    assert set(aeroedge.__all__) - set(re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text())) == {"__version__"}
