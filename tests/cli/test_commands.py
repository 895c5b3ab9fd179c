"""The commands as a user runs them."""

import json
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest

from aeroedge import Detector, open_source
from aeroedge.cli.main import main
from tests.support import models
from tests.support.pictures import scene


@pytest.fixture
def aeroedge(monkeypatch, capfd):
    """Run a command line; give its exit status and all that it printed. Any other exception fails the test."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(line, *more):
        monkeypatch.setattr(sys, "argv", ["aeroedge", *line.split(), *map(str, more)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capfd.readouterr())

    return run


@pytest.fixture
def workspace(onnx_file, frames_folder, cpu_engine):
    shutil.copy(onnx_file, "yolo.onnx")
    shutil.copytree(frames_folder, "frames")
    shutil.copytree(cpu_engine, "engine")


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and "matplotlib" not in path.parts}


def test_from_a_model_to_results(aeroedge, workspace):
    Path("names.txt").write_bytes("\ufeffvoiture\r\n[/b] van\r\n\r\nbus \r\n".encode())
    assert aeroedge("export yolo.onnx -o plain.onnx --class-names names.txt --scale 1/255 --pad-color 0")[0] == 0
    assert aeroedge("calibrate plain.onnx --data frames -o table.json")[0] == 0
    status, printed = aeroedge("build-engine plain.onnx --precision INT8 --calibration table.json")
    assert status == 0 and "No NVIDIA GPU was found" in printed
    assert "voiture, [/b] van, bus" in aeroedge("inspect engines/plain")[1]
    manifest = json.loads(aeroedge("inspect engines/plain --json")[1])
    assert (manifest["precision"], manifest["contract"]["input"]["pad_color"]) == ("int8", [0, 0, 0])

    assert (
        aeroedge("detect engines/plain frames --jsonl out.jsonl --video out.mp4 --images drawn --confidence 0.27")[0]
        == 0
    )
    lines = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert len(lines) == len(list(open_source("out.mp4"))) == len(list(Path("drawn").iterdir())) == 12
    detections, expected = lines[3].pop("detections"), Detector("engines/plain", confidence=0.27)(scene(3))
    assert lines[3] == {"frame": 3, "source": "frames/frame3.png", "time_s": None, "truncated": False}
    np.testing.assert_allclose([found["xyxy"] for found in detections], expected.xyxy, atol=0.006)
    assert list(detections[0]) == ["xyxy", "confidence", "class_id", "class_name"]
    x1, y1, x2, y2 = np.rint(expected.xyxy[0]).astype(int)
    is_drawn_on = (cv2.imread("drawn/frame3.png") != scene(3)).any(axis=2)
    assert is_drawn_on[y1:y2, max(0, x1 - 9) : x2 + 9].any(axis=1).all() and y2 > y1

    status, printed = aeroedge("detect engines/plain out.mp4 --jsonl again.jsonl --images stills --max-detections 2")
    assert status == 0 and "12 frame(s) held more objects" in printed
    assert json.loads(Path("again.jsonl").read_text().splitlines()[5])["time_s"] == 1
    assert Path("stills/out_000011.jpg").exists()


def make_bad_inputs():
    model = Path("yolo.onnx").read_bytes()
    Path("cut.onnx").write_bytes(model[: len(model) // 2])
    Path("empty.onnx").touch()
    Path("notes.txt").write_text("not a video\n" * 400)
    unknown = onnx.load("yolo.onnx")
    next(node for node in unknown.graph.node if node.op_type == "Resize").op_type = "DeformableMagic"
    onnx.save(unknown, "unknown.onnx")
    models.save("dynamic.onnx", dynamic=True)
    for name, shape in [("classifier", "1,3,8,8"), ("table", "1,10")]:
        text = f'<ir_version: 8, opset_import: ["": 17]> g (float[{shape}] x) => (float[1,?] y) {{ y = Flatten(x) }}'
        onnx.save(onnx.parser.parse_model(text), f"{name}.onnx")
    with zipfile.ZipFile("best.pt", "w") as archive:
        archive.writestr("best/data.pkl", b"\x80\x02cultralytics.nn.tasks\nDetectionModel\n")
    Path("last.pth").write_bytes(b"weights")
    for folder in ("nothing", "black", "broken"):
        Path(folder).mkdir()
    cv2.imwrite("black/a.png", np.zeros((40, 40, 3), np.uint8))
    photo = cv2.imencode(".jpg", scene())[1]
    photo[: len(photo) // 2].tofile("broken/half.jpg")
    for name, file, text in [("newer", "manifest.json", '{"format_version": 99}'), ("damaged", "model.onnx", "")]:
        (shutil.copytree("engine", Path(name)) / file).write_text(text)
    (shutil.copytree("engine", Path("garbled")) / "manifest.json").write_text('{"format_version": 1, "na')


BUILD, INT8 = "build-engine -o engine", "build-engine yolo.onnx -o engine --precision int8"
BAD_INPUT = {
    f"{BUILD} missing.onnx": "missing.onnx does not exist",
    f"{BUILD} cut.onnx": "cut off",
    f"{BUILD} empty.onnx": "cut off",
    f"{BUILD} notes.txt": "not an ONNX file",
    f"{BUILD} unknown.onnx": "DeformableMagic, which is not a standard ONNX operator",
    f"{BUILD} classifier.onnx": "not a detector",
    f"{BUILD} table.onnx": "must take one float image",
    f"{BUILD} best.pt": "yolo export model=best.pt format=onnx opset=19",
    f"{BUILD} last.pth": "--weights last.pth",
    f"{BUILD} frames": "not an engine folder",
    f"{BUILD} engine --scale 1": "preprocessing and names are fixed",
    f"{BUILD} engine/source.onnx": "would overwrite",
    f"{BUILD} dynamic.onnx --size 100": "multiple of its largest stride",
    f"{BUILD} dynamic.onnx --size 99999": "from 1 to 8192",
    f"{BUILD} yolo.onnx --precision int4": "Unknown precision",
    f"{BUILD} yolo.onnx --backend cuda": "Unknown backend",
    f"{BUILD} yolo.onnx --mean 1,2": "one number or 3",
    f"{BUILD} yolo.onnx --std 0": "above zero",
    f"{BUILD} yolo.onnx --channel-order gbr": "gbr",
    f"{BUILD} yolo.onnx --class-names gone.txt": "Cannot read class names",
    "build-engine yolo.onnx -o frames": "not an engine folder",
    "build-engine yolo.onnx -o notes.txt/engine": "notes.txt is a file",
    INT8: "INT8 needs calibration",
    f"{INT8} --calibration nothing": "holds no images",
    f"{INT8} --calibration black": "black or blank",
    f"{INT8} --calibration broken": "half.jpg: cut off",
    f"{INT8} --calibration newer/manifest.json": "format version 99",
    "calibrate yolo.onnx --data frames -o frames": "is a folder",
    "export yolo.onnx -o yolo.onnx": "would overwrite",
    "detect engine broken/half.jpg --jsonl out.jsonl --video out.mp4": "half.jpg: cut off",
    "detect engine notes.txt": "is text",
    "detect engine cut.onnx": "not a video",
    "detect engine gone.mp4": "not a file or a folder",
    "detect engine frames --video out.gif": ".mp4",
    "detect engine frames --images frames": "overwrite an input",
    "detect engine frames --jsonl engine/manifest.json": "part of an engine folder",
    "detect engine frames --confidence 25": "from 0 to 1",
    "detect yolo.onnx frames": "aeroedge build-engine",
    "detect newer frames": "Upgrade aeroedge",
    "detect garbled frames": "Cannot read",
    "inspect damaged": "cut off or has changed",
}


@pytest.mark.parametrize(("line", "message"), BAD_INPUT.items())
def test_bad_input_gets_one_message_and_changes_nothing(aeroedge, workspace, line, message):
    make_bad_inputs()
    before = files()
    status, printed = aeroedge(line)
    said = [text for text in printed.splitlines() if not text.endswith("...")]
    assert status == 1 and message in printed
    assert said[0].startswith("Error: ") and len(said) <= 3
    assert files() == before


def test_one_broken_image_does_not_lose_the_others(aeroedge, workspace):
    Path("frames/frame4.png").write_bytes(b"")
    status, printed = aeroedge("detect engine frames --jsonl out.jsonl")
    assert status == 1 and "frame4.png" in printed
    assert [json.loads(line)["frame"] for line in Path("out.jsonl").read_text().splitlines()] == [
        0,
        1,
        2,
        3,
        *range(5, 12),
    ]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_stopping_a_build_leaves_the_old_engine(workspace, stop):
    models.save("dynamic.onnx", dynamic=True)
    before = files()
    line = "-m aeroedge build-engine dynamic.onnx -o engine --size 1280 --precision int8 --calibration frames"
    with subprocess.Popen([sys.executable, *line.split()], stderr=subprocess.PIPE, text=True) as process:
        next(text for text in process.stderr if text.startswith("Calibrating"))
        process.send_signal(stop)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130 and files() == before


def test_the_options_that_shape_and_gate_a_build(aeroedge, workspace, tiny_set):
    options = (
        "--frame 1920x540 --size 256 --classes bus,car --head DENSE --precision fp16 --map car,bus+truck --check-frames"
    )
    status, printed = aeroedge(f"build-engine yolo.onnx {options} --val", tiny_set)
    assert status == 0 and "256x96 RGB" in printed and "2: bus, car" in printed
    assert "inconclusive, on 8 labelled images" in printed and "--no-check-frames" in printed


def test_preparing_for_a_board_and_choosing_a_size(aeroedge, workspace, val):
    status, printed = aeroedge(
        "build-engine yolo.onnx -o e --recipe orin-nano --sizes 128,192 --calibration frames --val", val
    )
    assert status == 0 and "only prepared" in printed and printed.count("INT8, dense") >= 2
    assert "Compiling" not in printed and "borders of INT8" in aeroedge("inspect e")[1]
    status, printed = aeroedge("build-engine e --backend onnxruntime --fps 0.01 --verbose")
    assert status == 0 and "192x128 (kept)" in printed and "Compiling FP32, dense" in printed
    assert aeroedge("build-engine e --sizes 640x384") == (
        1,
        "Error: --sizes is '640x384'. Give the inputs' long sides, as in --sizes 640,960,1280.\n",
    )


def test_from_a_dataset_to_a_score(aeroedge, tiny_set):
    assert [one["name"] for one in json.loads(aeroedge("models --json")[1])] == [
        "aero-yolo26n",
        "aero-yolo26s",
        "aerolight",
    ]
    assert "1.83 M" in aeroedge("models")[1]
    options = "--size 70x64 --epochs 1 --batch 4 --without DFF --set Learning-Rate=2e-3 --set ema=false"
    status, printed = aeroedge(f"train aerolight {options} --data", tiny_set)
    assert status == 0 and "at 96x64" in printed and "Validating on 1 (the last" in printed
    assert "Next: aeroedge build-engine runs/aerolight/best.safetensors" in printed
    status, printed = aeroedge("evaluate runs/aerolight/best.safetensors --map truck+car --data", tiny_set)
    assert status == 0 and "Scored car as truck" in printed and "AP50-95" in printed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train yolo.onnx --data DATA", "Cannot train yolo.onnx. Give aero-yolo26n"),
        ("train aerolight --data nowhere", "nowhere is not a folder"),
        ("train aerolight --data frames", "12 images but no labels"),
        ("train aerolight --data DATA --epochs 0", "$.epochs"),
        ("train aerolight --data DATA --set lr=1", "no setting 'lr'"),
        ("train aerolight --data DATA --set mixup", "NAME=VALUE"),
        ("train aerolight --data DATA --device cuda", "finds no GPU"),
        ("train aerolight --data DATA -o yolo.onnx", "is a file"),
        ("train starter --data DATA --without dff", "architecture is fixed"),
        ("evaluate yolo.onnx --data DATA", "Build it first"),
        ("evaluate engine --data DATA --size 320", "size is fixed"),
        ("evaluate starter --data DATA --split val", "no val split"),
        ("evaluate starter --data DATA --confidence 25", "confidence is 25"),
        ("evaluate lost.safetensors --data DATA", "Cannot read lost.safetensors"),
        ("demo -o frames", "holds other files"),
        ("fine-tune starter --data data.yaml -o t.json", "aeroedge train starter --data data.yaml"),
        ("doctor -o yolo.onnx", "pass --replace"),
        ("build-engine yolo.onnx --map car", "needs --val"),
    ],
)
def test_bad_input_to_the_commands_on_datasets(aeroedge, workspace, tiny_set, line, message):
    before = files()
    status, printed = aeroedge(line.replace("DATA", str(tiny_set)))
    assert status == 1 and message in printed
    assert files() == before


@pytest.mark.parametrize(
    "line", ["{}", "detect {} frames", "inspect engine {}", "train starter --data={}", "inspect {}"]
)
def test_an_address_typed_in_the_wrong_place_keeps_its_secret(aeroedge, workspace, line):
    status, printed = aeroedge(line.format("rtsp://hunter2@127.0.0.1/live?sig=hunter2"))
    assert status and "hunter2" not in printed and "***@127.0.0.1" in printed


def test_h_gives_help_and_a_second_path_is_never_dropped(aeroedge):
    assert aeroedge("-h") == aeroedge("--help") and aeroedge("detect -h") == aeroedge("detect --help")
    status, printed = aeroedge("evaluate engine --data a --data=b")
    assert status == 1 and "--data is given more than once" in printed


@pytest.mark.slow
def test_the_starter_is_built_once_when_it_is_given_to_detect(aeroedge):
    cv2.imwrite("a.jpg", scene(0, (576, 1024)))
    first, second = (aeroedge("detect starter a.jpg") for _ in range(2))
    assert first[0] == second[0] == 0 and "Building starter once" in first[1] and "Building" not in second[1]
    assert " car" in second[1]
