"""Each of our parsers, on seeded mutations of a good file. It may refuse one, but only with an error of ours."""

import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import pytest

from aeroedge import (
    AeroEdgeError,
    Detections,
    Detector,
    Frame,
    Locator,
    open_source,
    read_dataset,
    read_recipe,
    read_tegrastats,
)
from aeroedge.compiler.int8.table import size_of_table
from aeroedge.core.redaction import scrubbed, shown
from aeroedge.flight.camera import read_camera
from aeroedge.video.addresses import parse_address
from tests.support import aircraft
from tests.support.native import ROOT
from tests.support.pictures import scene
from tests.support.recordings import write_dataflash, write_log, write_photo, write_ulog

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 150))
WORDS = [
    b"",
    b"0",
    b"-1",
    b"1e999",
    b"nan",
    b"9" * 30,
    b"1e38",
    b"null",
    b"[]",
    b"{}",
    b'""',
    b"true",
    b"\xff",
    b"\0",
    b".",
    b"\n",
]
BOX = Detections(np.array([[90.0, 90, 99, 99]]), np.ones(1), np.zeros(1, int))
COCO = {
    "images": [{"id": 1, "file_name": "a.png", "width": 320, "height": 180}],
    "annotations": [{"image_id": 1, "category_id": 2, "bbox": [1, 2, 30, 40], "iscrowd": 0}],
    "categories": [{"id": 2, "name": "car"}],
}
VOC = "<annotation><size><width>320</width><height>180</height></size>"
VOC += "<object><name>car</name><bndbox>{}</bndbox></object></annotation>"
LABELS = {
    "VisDrone": {"annotations/a.txt": "1,2,30,40,1,4,0,0\n5,5,90,90,0,0,0,0\n200,2,30,40,1,4,0,0\n"},
    "YOLO": {"labels/a.txt": "0 0.5 0.5 0.1 0.1\n1 0.2 0.2 0.4 0.2 0.3 0.4\n", "classes.txt": "car\nvan\n"},
    "YAML": {"data.yaml": "path: .\nval: images\nnames:\n  0: car\n  1: van\n", "labels/a.txt": "0 0.5 0.5 0.1 0.1\n"},
    "COCO": {"a.json": json.dumps(COCO)},
    "VOC": {"a.xml": VOC.format("<xmin>1</xmin><ymin>2</ymin><xmax>30</xmax><ymax>40</ymax>")},
}


def mutations(data, within=None):
    rng, within = np.random.default_rng(0), within or len(data)
    tokens = [match.span() for match in re.finditer(rb'"\w*"|\[[^][]*\]|[\w.+-]+', data[:within])]
    for _ in range(ROUNDS):
        start, end = tokens[rng.integers(len(tokens))]
        at, word = rng.integers(within), WORDS[rng.integers(len(WORDS))]
        yield [
            data[:start] + word + data[end:],
            data[:start] + word.rjust(end - start)[: end - start] + data[end:],
            data[:at] + rng.bytes(1) + data[at + 1 :],
            data[:at] + data[at + rng.integers(1, 9) :],
            data[:at],
        ][rng.choice(5, p=[0.45, 0.2, 0.2, 0.1, 0.05])]


def fuzz(path, read, within=None):
    read()
    for data in mutations(Path(path).read_bytes(), within):
        Path(path).write_bytes(data)
        try:
            with suppress(AeroEdgeError):
                read()
        except Exception as error:
            raise AssertionError(f"{data[:3000]!r}") from error


@pytest.mark.parametrize("kind", LABELS)
def test_labels(kind):
    def read():
        for sample in read_dataset("d").samples:
            assert ((sample.xyxy >= 0) & (sample.xyxy <= 320)).all() and (sample.class_id >= 0).all()

    for name, text in (LABELS[kind] | {"images/a.png": ""}).items():
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Path("d", name).write_text(text)
    cv2.imwrite("d/images/a.png", scene())
    fuzz(Path("d", next(iter(LABELS[kind]))), read)


@pytest.mark.parametrize(
    ("sample", "read"),
    [
        ((ROOT / "engines/orin-nano.toml").read_text(), read_recipe),
        (
            aircraft.CAMERA_FILE + "distortion = [0.1, 0, 0, 0]",
            lambda path: read_camera(path).rays(np.ones((1, 2)), (9, 16)),
        ),
        ("TRT-100300-EntropyCalibration2\nimages: 3c010204\na:b: 0\naeroedge-ab12-96-128: 3f800000\n", size_of_table),
        ("RAM 1/2MB CPU [1%@883,off] GR3D_FREQ 5%@[305,305] gpu@46.6C VDD_IN 4694mW/4694mW\n", read_tegrastats),
    ],
    ids=["recipe", "camera", "cache", "tegrastats"],
)
def test_text_files(sample, read):
    Path("file").write_text(sample)
    fuzz("file", lambda: read(Path("file")))


@pytest.mark.parametrize("text", ["rtsp://me:pw@cam:554/a?b=1", "csi://0?width=9&fps=30", "udp://host:5600?codec=h265"])
def test_addresses(text):
    def read():
        parse_address(given := Path("file").read_text(errors="replace"), True)
        scrubbed(shown(given))

    Path("file").write_text(text)
    fuzz("file", read)


def test_manifests(cpu_engine):
    shutil.copytree(cpu_engine, "engine")
    text, image = Path("engine/manifest.json").read_text(), scene(0, (40, 60))
    fuzz("engine/manifest.json", lambda: Detector("engine")(image), within=text.index('"platform"'))


def assert_on_earth(found):
    assert not (np.abs(found.latitude) > 90).any() and not (np.abs(found.longitude) > 180).any()


def test_telemetry_logs():
    def read():
        with Locator("flight.tlog", "camera.toml", video_start=0) as locator:
            assert_on_earth(locator(Frame((np.zeros((360, 640, 3)),), time_s=0.25), BOX))

    write_log()
    Path("flight.tlog").write_bytes(Path("flight.tlog").read_bytes()[:900])
    fuzz("flight.tlog", read)


@pytest.mark.parametrize("write", [write_dataflash, write_ulog])
def test_onboard_logs(write):
    def read():
        with Locator("flight.log", "camera.toml", video_start=0) as locator:
            assert_on_earth(locator(Frame((np.zeros((360, 640, 3)),), time_s=0.25), BOX))

    Path("camera.toml").write_text(aircraft.CAMERA_FILE)
    Path("flight.log").write_bytes(write(Path("flight.log"))[:2500])
    fuzz("flight.log", read)


def test_subtitles():
    def read():
        assert_on_earth(Locator("a.srt", "camera.toml")(Frame((np.zeros((360, 640, 3)),), time_s=1.5), BOX))

    Path("camera.toml").write_text(aircraft.CAMERA_FILE)
    line = "HOME(149.1,-35.3) GPS(149.1001,-35.3002,17) H 45.6m G.PRY (-60.0, 0.0, 110.4)"
    Path("a.srt").write_text("".join(f"{n}\n00:00:0{n},000 --> 00:00:0{n + 1},000\n{line}\n\n" for n in range(4)))
    fuzz("a.srt", read)


def test_calibrations():
    lens = "intrinsics: [280, 275, 320, 240], distortion_coeffs: [0.1, 0, 0, 0], resolution: [640, 480]"
    Path("a.yaml").write_text(f"cam0: {{{lens}, distortion_model: equidistant}}")
    fuzz("a.yaml", lambda: read_camera("a.yaml").rays(np.ones((1, 2)), (12, 16)))


def test_photos():
    def read():
        for frame in open_source("a.jpg"):
            assert_on_earth(Locator()(frame, BOX))

    write_photo("a.jpg", DewarpFlag="0", DewarpData="2022;700,700,8,-6,-0.1,0.1,0,0,0", CalibratedOpticalCenterX="480")
    fuzz("a.jpg", read, within=Path("a.jpg").read_bytes().index(b"\xff\xdb"))
