"""Which engine a build keeps, and how it steps down when a plan fails. TensorRT is played by its double."""

import shutil
from pathlib import Path

import pytest

from aeroedge import Detector, DeviceError, ModelError, build_engine
from aeroedge.compiler.gate import accuracy
from aeroedge.runtime import machine
from tests.support.pictures import assert_close, scene

pytestmark = [pytest.mark.gpu, pytest.mark.simulated, pytest.mark.parametrize("gpu", ["integrated"], indirect=True)]
REASONS = {
    "wrong scores": "does not compute its graph",
    "wrong boxes": "does not compute its graph",
    "a tenth of the boxes lost": "does not compute its graph",
    "NaN": "gives NaN",
    "no memory to build": "out of memory",
    "no memory to run": "out of memory",
}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, quiet):
    """On a laptop, with a gate that the random model's INT8 passes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "has_nvidia_gpu", lambda: False)
        patch.setattr(accuracy, "LABELLED_LIMITS", dict.fromkeys(accuracy.LABELLED_LIMITS, 0.5))
        output = tmp_path_factory.mktemp("prepared") / "engine"
        return build_engine(**quiet, output=output, recipe="orin-nano")


@pytest.fixture
def folder(prepared, timed_as):
    timed_as(lambda built: {"fp32": 20, "fp16": 10, "int8": 7}[built.precision] - bool(built.contract.head.sparse))
    return shutil.copytree(prepared.path, Path("engine"))


def outcomes(manifest):
    return {one.candidate: one.outcome for one in manifest.attempts}


def assert_works(engine, prepared):
    with Detector(engine) as on_gpu, Detector(prepared.path, backend="onnxruntime") as on_cpu:
        assert_close(on_gpu(scene(20)), on_cpu(scene(20)), share=0.8, iou=0.7)


def test_a_bare_rebuild_gives_tensorrt_the_very_graphs_that_were_gated(gpu, play_tensorrt, prepared, folder):
    trt = play_tensorrt("10.3")
    manifest = build_engine(folder).manifest
    graphs = prepared.manifest.preparations[0].graphs
    assert len(graphs) == 4
    assert [network._model for network, _ in trt.builds] == [prepared.file(one.file).read_bytes() for one in graphs]
    assert (manifest.precision, manifest.gate, manifest.plan.workspace_mb) == ("int8", graphs[3].gate, 512)
    assert manifest.request == prepared.manifest.request and not manifest.warnings


@pytest.mark.parametrize(
    ("latencies_ms", "kept"),
    [
        ((10, 9.8, 9.1, 9.0), "FP16, dense"),
        ((10, 9.6, 8.7, 8.7), "FP16, sparse"),
        ((10, 10, 8.9, 8.8), "INT8, dense"),
        ((10, 10, 9.5, 8), "INT8, sparse"),
    ],
)
def test_int8_must_gain_a_tenth_and_a_sparse_head_three_hundredths(
    gpu, play_tensorrt, folder, timed_as, latencies_ms, kept
):
    play_tensorrt("11")
    timed_as(lambda built: latencies_ms[2 * (built.precision == "int8") + bool(built.contract.head.sparse)])
    assert outcomes(build_engine(folder).manifest)[kept] == "kept"


@pytest.mark.parametrize("labelled", [False, True])
def test_auto_never_builds_int8_whose_loss_is_not_shown_to_be_small(
    gpu, play_tensorrt, onnx_file, frames_folder, val, monkeypatch, labelled
):
    trt = play_tensorrt("11")
    monkeypatch.setattr(accuracy, "_MIN_FRAMES", 99)  # every gate is inconclusive
    manifest = build_engine(onnx_file, calibration=frames_folder, val=val if labelled else None, head="dense").manifest
    assert (manifest.precision, len(trt.builds)) == ("fp16", 1)
    assert outcomes(manifest)["INT8, dense"].startswith("not shown to keep its accuracy")


@pytest.mark.parametrize("fault", REASONS)
def test_a_bad_int8_plan_ends_in_fp16_with_its_reason(gpu, play_tensorrt, folder, prepared, fault, caplog):
    play_tensorrt("11").plant = lambda build: fault if build.precision == "int8" else None
    built = build_engine(folder, head="dense")
    assert built.manifest.precision == "fp16"
    for told in (outcomes(built.manifest)["INT8, dense"], *built.manifest.warnings, caplog.text):
        assert REASONS[fault] in told
    assert REASONS[fault] in built.file("build.log").read_text()
    assert_works(folder, prepared)


@pytest.mark.parametrize(
    ("is_bad", "asked", "expected"),
    [
        (lambda build: build.typing == "strong", {"head": "dense"}, ("int8", False, "weak")),
        (lambda build: build.sparse, {"head": "sparse", "precision": "int8"}, ("int8", False, "strong")),
        (lambda build: build.precision != "fp32", {}, ("fp32", False, "strong")),
        (lambda build: build.precision == "fp16", {"head": "dense"}, ("int8", False, "strong")),
    ],
)
def test_each_step_of_the_ladder(gpu, play_tensorrt, folder, prepared, is_bad, asked, expected):
    play_tensorrt("10.3").plant = lambda build: "wrong scores" if is_bad(build) else None
    manifest = build_engine(folder, **asked).manifest
    assert (manifest.precision, bool(manifest.contract.head.sparse), manifest.plan.typing) == expected
    assert manifest.warnings
    assert_works(folder, prepared)


@pytest.mark.parametrize(("fault", "error"), [("NaN", ModelError), ("no memory to run", DeviceError)])
def test_a_precision_that_was_named_is_never_swapped(gpu, play_tensorrt, prepared, folder, fault, error):
    play_tensorrt("10.3").plant = lambda build: fault if build.precision == "int8" else None
    with pytest.raises(error, match=rf"(?s){REASONS[fault]}.*failed-build\.log"):
        build_engine(folder, precision="int8")
    assert (prepared.path / "manifest.json").read_bytes() == (folder / "manifest.json").read_bytes()


def test_python_running_out_of_memory_skips_that_candidate(gpu, play_tensorrt, folder):
    def plant(build):
        if build.precision == "int8":
            raise MemoryError

    play_tensorrt("11").plant = plant
    assert "ran out of memory" in outcomes(build_engine(folder, head="dense").manifest)["INT8, dense"]
