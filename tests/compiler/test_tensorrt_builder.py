"""Building with TensorRT 10.3, 10.16 and 11, whose real bindings vet every call; and with a real one on a real GPU."""

import logging
import os
import signal
import sys
import time
from pathlib import Path

import msgspec
import onnx
import pytest

from aeroedge import Detector, DeviceError, EngineError, ModelError, build_engine
from aeroedge.benchmark.telemetry import sysfs
from aeroedge.core.files import to_json
from aeroedge.core.layer_report import read_layer_report
from aeroedge.runtime import machine
from tests.support import models
from tests.support.pictures import assert_close, scene
from tests.support.plan_rules import broken_rule
from tests.support.tensorrt_api import VERSIONS

pytestmark = pytest.mark.gpu
simulated = pytest.mark.simulated


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def jetson(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "JETSON_MARKS", [tmp_path])


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_laptops_folder_is_rebuilt_for_the_gpu_without_its_images(gpu_backend, onnx_file, frames_folder, precision):
    laptop = build_engine(
        onnx_file, backend="onnxruntime", precision=precision, head="dense", calibration=frames_folder
    )
    with Detector(laptop.path) as detector:
        expected = detector(scene(20))
    manifest = build_engine(laptop.path, backend=gpu_backend).manifest
    assert manifest.precision == precision and manifest.sha256["model.onnx"] == laptop.manifest.sha256["model.onnx"]
    assert "is allowed" in manifest.plan_check
    with Detector(laptop.path) as detector:
        assert_close(detector(scene(20)), expected, share=0.9, iou=0.8)


@simulated
@pytest.mark.parametrize("version", VERSIONS)
def test_each_version_builds_strongly_typed_and_runs(gpu, play_tensorrt, onnx_file, cpu_engine, version):
    trt, steps = play_tensorrt(version), []
    folder = build_engine(onnx_file, workspace_mb=300, progress=lambda *step: steps.append(step))
    ((network, config),) = trt.builds
    assert (network._strong, config._flags, config._limits) == (True, set(), {"WORKSPACE": 300 << 20})
    assert (folder.manifest.precision, folder.manifest.plan.version) == ("fp16", trt.__version__)
    assert [done for step, done, _ in steps if step == "Building the engine"] == [0, 249, 499, 749, 999, 1000]
    with Detector(folder.path) as on_gpu, Detector(cpu_engine) as on_cpu:
        assert_close(on_gpu(scene()), on_cpu(scene()))


@simulated
@pytest.mark.parametrize("version", ["10.3", "10.16"])
def test_10_x_falls_back_to_weak_typing_and_records_it(gpu, play_tensorrt, frames_folder, version):
    trt = play_tensorrt(version)
    trt.fail_strong_typing = True
    folder = build_engine(models.save("big.onnx", boost=1e5), precision="int8", calibration=frames_folder)
    network, config = trt.builds[-1]
    assert (folder.manifest.plan.typing, network._strong) == ("weak", False)
    assert config._flags == {"FP16", "INT8", "PREFER_PRECISION_CONSTRAINTS"}
    pinned = {layer._node.name for layer in network._layers if layer._output_types}
    assert pinned == set(folder.manifest.fp32_for_range) > set()
    graph = onnx.load_from_string(network._model).graph
    assert {tensor.data_type for tensor in graph.initializer}.isdisjoint({onnx.TensorProto.FLOAT16})
    assert "QuantizeLinear" in {node.op_type for node in graph.node}
    assert "Internal error in a strongly typed network" in folder.manifest.attempts[0].outcome


@simulated
def test_a_failed_build_quotes_tensorrt_and_keeps_the_old_folder(gpu, play_tensorrt, onnx_file):
    trt = play_tensorrt("11")
    before = contents(build_engine(onnx_file, "engine").path)
    trt.fail_strong_typing = True
    with pytest.raises(ModelError, match=r"TensorRT 11\S+ failed to build the engine: Internal error"):
        build_engine(onnx_file, "engine")
    trt.unsupported = ("Resize",)
    with pytest.raises(ModelError, match="no importer for Resize"):
        build_engine(onnx_file, "engine")
    assert contents("engine") == before
    assert "Compiling FP32, dense" in Path(".cache/aeroedge/failed-build.log").read_text()


@simulated
@pytest.mark.parametrize("version", [*VERSIONS, "rtx"])
def test_the_log_and_the_layers_stay_in_the_folder_and_warnings_are_shown(
    gpu, play_tensorrt, onnx_file, frames_folder, caplog, version
):
    play_tensorrt(version).warnings = ["Subnormal FP16 values detected"] * 2
    folder = build_engine(onnx_file, precision="int8", head="dense", calibration=frames_folder)
    (shown,) = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert shown.endswith("warning: Subnormal FP16 values detected") and folder.manifest.warnings == (shown,)
    log = folder.file("build.log").read_text()
    assert log.count("Subnormal") == 2 and "verbose: Timing tactics" in log
    layers = read_layer_report(folder).layers
    assert sum(one.precision == "int8" for one in layers) == folder.manifest.int8_convolutions
    assert {one.precision for one in layers} == {"int8", "fp16"} and layers[1].time_ms == 0.002


@simulated
def test_an_rtx_plan_can_be_captured_and_starts_without_compiling_its_kernels(gpu, play_tensorrt, onnx_file):
    trt = play_tensorrt("rtx")
    folder = build_engine(onnx_file)
    trt.kernel_compilations = 0
    with Detector(folder.path) as detector:
        assert len(detector(scene())) and detector.uses_cuda_graph
    assert trt.kernel_compilations == 0


@simulated
def test_a_capture_that_fails_is_told_and_kept(gpu, play_tensorrt, onnx_file):
    play_tensorrt("11").uncapturable = True
    assert any("CUDA graph" in warning for warning in build_engine(onnx_file).manifest.warnings)


@simulated
@pytest.mark.parametrize(("least_hz", "warns"), [(306e6, True), (1020e6, False)])
def test_a_build_says_when_the_clock_floats(gpu, play_tensorrt, onnx_file, monkeypatch, tmp_path, least_hz, warns):
    play_tensorrt("10.3")
    monkeypatch.setattr(sysfs, "ROOT", tmp_path)
    (clock := tmp_path / "sys/class/devfreq/17000000.gpu").mkdir(parents=True)
    (clock / "min_freq").write_text(f"{least_hz:.0f}\n")
    (clock / "max_freq").write_text("1020000000\n")
    assert ("between 306 and 1020 MHz" in "".join(build_engine(onnx_file).manifest.warnings)) == warns


@simulated
@pytest.mark.parametrize(
    ("position", "change", "rule"),
    [(2, lambda zero: zero + 3, "symmetric"), (1, lambda scale: scale * 0, "positive")],
)
def test_the_double_refuses_what_tensorrt_refuses(onnx_file, frames_folder, position, change, rule):
    folder = build_engine(onnx_file, backend="onnxruntime", precision="int8", head="dense", calibration=frames_folder)
    graph = onnx.load(folder.path / "model.onnx").graph
    assert broken_rule(graph) is None
    name = next(node.input[position] for node in graph.node if node.op_type == "QuantizeLinear")
    tensor = next(one for one in graph.initializer if one.name == name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(change(onnx.numpy_helper.to_array(tensor)), name))
    assert rule in broken_rule(graph)


@simulated
def test_ctrl_c_stops_the_build_and_leaves_nothing(gpu, play_tensorrt, onnx_file):
    trt, steps = play_tensorrt("10.3"), []

    def on_step(step):
        steps.append(step)
        if step == 2:
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.01)

    trt.build_steps, trt.on_step = 1000, on_step
    with pytest.raises(KeyboardInterrupt):
        build_engine(onnx_file, "engine")
    assert len(steps) < 500 and len(trt.builds) == 1
    assert not list(Path().iterdir())


@simulated
def test_timings_are_reused_and_a_bad_cache_is_replaced(gpu, play_tensorrt, onnx_file):
    play_tensorrt("10.3")
    for _ in range(2):
        build_engine(onnx_file)
    (cache,) = Path(".cache/aeroedge").iterdir()
    assert cache.read_bytes() == gpu.name.encode() + b"++"
    for bad in (b"rubbish", b"Simulated Thor+++"):
        cache.write_bytes(bad)
        build_engine(onnx_file)
        assert cache.read_bytes() == gpu.name.encode() + b"+"
    Path("notes.txt").write_text("mine")
    build_engine(onnx_file, timing_cache="notes.txt")
    assert Path("notes.txt").read_text() == "mine"


@simulated
def test_a_plan_from_elsewhere_names_both_sides(gpu, play_tensorrt, onnx_file, monkeypatch):
    play_tensorrt("10.3")
    folder = build_engine(onnx_file, "engine")
    play_tensorrt("10.16")
    with pytest.raises(EngineError, match=r"TensorRT 10\.3\.0 .* has TensorRT 10\.16.* aeroedge build-engine engine"):
        Detector("engine")
    play_tensorrt("10.3")
    gpu.multiprocessors *= 2  # an AGX Orin is 8.7, like an Orin Nano
    with pytest.raises(EngineError, match=f"{gpu.multiprocessors // 2} multiprocessors and this GPU has"):
        Detector("engine")
    built_for, gpu.capability = gpu.capability, (9, 0)
    with pytest.raises(EngineError, match=rf"capability 8\.{built_for[1]}.* capability 9\.0"):
        Detector("engine")
    (folder.path / "manifest.json").write_bytes(to_json(msgspec.structs.replace(folder.manifest, gpu=None)))
    with pytest.raises(EngineError, match=r"cannot load .* Serialization assertion failed"):
        Detector("engine")
    monkeypatch.setattr(machine, "platform_name", lambda: "Plan9 mips")
    with pytest.raises(EngineError, match="this machine is Plan9 mips"):
        Detector("engine")


@simulated
def test_a_cut_off_plan_is_refused_and_a_rebuild_mends_it(gpu, play_tensorrt, onnx_file):
    play_tensorrt("11")
    plan = build_engine(onnx_file, "engine").path / "model.engine"
    plan.write_bytes(plan.read_bytes()[:1000])
    with pytest.raises(EngineError, match=r"model\.engine is cut off"):
        Detector("engine")
    with Detector(build_engine("engine").path) as detector:
        assert len(detector(scene()))


@simulated
def test_a_jetson_without_tensorrt_never_takes_rtx(gpu, jetson, onnx_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(DeviceError, match="--system-site-packages"):
        build_engine(onnx_file)


@simulated
def test_tensorrt_8_names_the_jetpack_to_move_to(gpu, jetson, play_tensorrt, onnx_file):
    play_tensorrt("10.3").__version__ = "8.6.2"
    with pytest.raises(DeviceError, match=r"8\.6\.2 .* JetPack 6\.1"):
        build_engine(onnx_file)


@simulated
def test_a_broken_gpu_is_an_error_and_never_a_cpu_build(gpu, play_tensorrt, onnx_file):
    play_tensorrt("11")
    gpu.failing = {"cuInit": 803}
    with pytest.raises(DeviceError, match="SYSTEM_DRIVER_MISMATCH"):
        build_engine(onnx_file)


@simulated
def test_a_folder_from_a_machine_with_no_gpu_does_not_run_on_the_cpu_unasked(gpu, onnx_file):
    gpu.failing = {"cuInit": 100}
    folder = build_engine(onnx_file)
    gpu.failing = {}
    with pytest.raises(EngineError, match="this one has a GPU"):
        Detector(folder.path)
    assert len(Detector(folder.path, backend="onnxruntime")(scene()))


@simulated
def test_a_cuda_provider_that_does_not_start_is_an_error(gpu, cpu_engine, monkeypatch):
    from tests.support import ort_cuda_double

    with pytest.raises(DeviceError, match="onnxruntime-gpu"):
        Detector(cpu_engine, backend="onnxruntime-cuda")
    monkeypatch.setattr(ort_cuda_double.install(monkeypatch), "starts", False)
    with pytest.raises(DeviceError, match="did not start"):
        Detector(cpu_engine, backend="onnxruntime-cuda")
