"""The commands on JetPack 6's own Python and wheels, in each power mode. `make test-arm` runs these."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import aeroedge
from tests.arm.emulator import QEMU, TOOLS, Board
from tests.support import pictures

STACK = os.environ.get("AEROEDGE_ARM_STACK")
if not STACK:
    pytest.skip("runs under an emulator: make test-arm", allow_module_level=True)

# The cores that are online, and how many are present.
ALL_ONLINE = {"6 of 6": (range(6), 6)}
SOME_OFFLINE = {"4 of 6": (range(4), 6), "4 of 8": (range(4), 8), "8 of 12": (range(8), 12)}
EVERY_MODE = ALL_ONLINE | SOME_OFFLINE


def in_modes(modes):
    return pytest.mark.parametrize("board", modes.values(), ids=list(modes), indirect=True)


@pytest.fixture
def board(request, tmp_path):
    if not shutil.which(QEMU):
        pytest.fail(f"{QEMU} is not on PATH. {TOOLS[QEMU]}", pytrace=False)
    online, present = request.param
    return Board(Path(STACK), tmp_path / "board", online, present)


@pytest.fixture(scope="module")
def x86_int8_engine(tmp_path_factory, onnx_file, frames_folder):
    folder = tmp_path_factory.mktemp("x86") / "int8"
    options = {"backend": "onnxruntime", "precision": "int8", "calibration": frames_folder}
    return aeroedge.build_engine(onnx_file, folder, **options).path


def boxes_in(jsonl):
    """The Detections of each frame."""
    frames = []
    for line in Path(jsonl).read_text().splitlines():
        found = json.loads(line)["detections"]
        xyxy = np.array([one["xyxy"] for one in found]).reshape(-1, 4)
        confidence = np.array([one["confidence"] for one in found])
        class_id = np.array([one["class_id"] for one in found], int)
        frames.append(aeroedge.Detections(xyxy, confidence, class_id))
    return frames


def assert_finds_the_same(board, engine, x86_engine, frames_folder, share, iou):
    """`engine` on the board, against `x86_engine` on this machine."""
    board.aeroedge("detect", engine, frames_folder, "--jsonl", "arm.jsonl")
    aeroedge.detect(x86_engine, str(frames_folder), jsonl="x86.jsonl")
    pairs = list(zip(boxes_in("x86.jsonl"), boxes_in("arm.jsonl"), strict=True))
    matched = sum(pictures.count_matched(expected, found, iou) for expected, found in pairs)
    total = sum(max(len(expected), len(found)) for expected, found in pairs)
    print(f"{matched} of {total} boxes match")
    assert total > 100, "too few boxes to tell"
    assert matched >= share * total


@in_modes(ALL_ONLINE)
def test_pip_picks_jetpack_6s_versions_and_no_nvrtc(board):
    run = board.python(
        "-m", "pip", "list", "--format=json", "--path", Path(STACK, "python/lib/python3.10/site-packages")
    )
    versions = {one["name"]: one["version"] for one in json.loads(run.stdout)}
    assert versions["numpy"].startswith("1.26.")
    assert versions["onnxruntime"] == "1.23.2"
    assert versions["cuda-bindings"].startswith("12.")
    assert not [name for name in versions if "nvrtc" in name or "opencv" in name]


@in_modes(EVERY_MODE)
def test_the_board_shows_its_cores(board):
    shown = board.python("-c", "print(open('/proc/cpuinfo').read())").stdout
    assert shown.count("0xd42") == len(board.online), "this qemu makes up a /proc/cpuinfo of its own; 7.2 does not"


@in_modes(SOME_OFFLINE)
def test_without_aeroedge_importing_onnxruntime_aborts(board):
    run = board.python("-c", "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); import onnxruntime")
    assert run.returncode == -signal.SIGABRT
    assert "__n < this->size()" in run.stderr


@in_modes(EVERY_MODE | {"a gap": ([0, 1, 4, 5], 6)})
def test_doctor(board):
    printed = board.aeroedge("doctor", "-o", "report.txt")
    assert "Nothing failed" in printed
    report = Path("report.txt").read_text()
    assert "Linux aarch64, Python 3.10" in report
    assert "OpenCV: ok: 4.8" in report
    assert "CPU engine: ok" in report


@in_modes(EVERY_MODE)
def test_an_fp32_build_finds_the_boxes_that_x86_does(board, onnx_file, cpu_engine, frames_folder):
    board.aeroedge("build-engine", onnx_file, "-o", "engine", "--precision", "fp32")
    manifest = aeroedge.inspect_engine("engine")
    assert (manifest.platform, manifest.precision) == ("Linux aarch64", "fp32")
    assert_finds_the_same(board, "engine", cpu_engine, frames_folder, share=0.99, iou=0.99)


@in_modes(EVERY_MODE)
def test_an_int8_build_finds_the_boxes_that_x86_does(board, onnx_file, x86_int8_engine, frames_folder):
    board.aeroedge("build-engine", onnx_file, "-o", "engine", "--precision", "int8", "--calibration", frames_folder)
    manifest = aeroedge.inspect_engine("engine")
    assert (manifest.platform, manifest.precision) == ("Linux aarch64", "int8")
    assert manifest.int8_convolutions > 0
    # A last bit that differs can tip a value into the next INT8 step.
    assert_finds_the_same(board, "engine", x86_int8_engine, frames_folder, share=0.97, iou=0.9)


@in_modes(EVERY_MODE)
def test_a_folder_from_x86_is_rebuilt_without_its_frames(board, x86_int8_engine, frames_folder):
    shutil.copytree(x86_int8_engine, "engine")
    board.aeroedge("build-engine", "engine", "--precision", "int8")
    manifest = json.loads(board.aeroedge("inspect", "engine", "--json"))
    assert (manifest["platform"], manifest["precision"]) == ("Linux aarch64", "int8")
    assert manifest["model_sha256"] == aeroedge.inspect_engine(x86_int8_engine).model_sha256
    assert_finds_the_same(board, "engine", x86_int8_engine, frames_folder, share=0.97, iou=0.9)


@in_modes(EVERY_MODE)
def test_the_systems_nvrtc_compiles_the_kernels_for_an_orin(board):
    program = """
import pathlib
from cuda.bindings import nvrtc
from cuda.pathfinder import load_nvidia_dynamic_lib
from aeroedge.runtime.cuda.program import compile_cubin
pathlib.Path("kernels.cubin").write_bytes(compile_cubin("8.7"))
print(*nvrtc.nvrtcVersion()[1:], load_nvidia_dynamic_lib("nvrtc").found_via)
"""
    run = board.python("-c", program)
    assert run.stdout.split() == ["12", "6", "system-search"], run.stderr
    cubin = Path("kernels.cubin").read_bytes()
    assert cubin.startswith(b"\x7fELF")
    assert cubin[48] == 87  # the ELF flags hold the architecture
    assert b".text.preprocess" in cubin


@in_modes({"4 of 6": SOME_OFFLINE["4 of 6"]})
def test_an_import_by_onnxsim_is_guarded_too(board):
    run = board.python("-c", "import sys, aeroedge, onnxsim; print('onnxruntime' in sys.modules)")
    assert (run.returncode, run.stdout) == (0, "True\n"), run.stderr


@in_modes({"core 0 offline": (range(1, 4), 6)})
@pytest.mark.parametrize("command", ["doctor", "build-engine"])
def test_what_cannot_be_mended_gives_an_error_and_no_abort(board, command, onnx_file):
    arguments = [onnx_file] if command == "build-engine" else []
    run = board.python("-m", "aeroedge", command, *arguments)
    assert run.returncode == 1
    assert "Of CPU cores 0-5, only 1-3 are online" in run.stdout + run.stderr
    assert "Traceback" not in run.stderr
