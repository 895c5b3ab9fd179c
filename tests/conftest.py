"""Tests marked `gpu` run in a process of their own, with --gpu=simulated or --gpu=real: a process has one driver."""

import gc
import importlib.util
import signal
import sys
from contextlib import ExitStack

import cv2
import pytest

import aeroedge
from aeroedge.runtime import machine
from aeroedge.runtime.backends import openvino
from aeroedge.runtime.backends.tensorrt_library import load_library
from aeroedge.video import gstreamer
from tests.support import datasets, models, pictures
from tests.support.native import ROOT

SHARED = ROOT.parent / "shared" / "data"
SLOW_CASES = (  # of tests whose other cases are quick; a whole test is marked `slow`
    "real_models_build[yolo11n",
    "real_models_build[yolo26n-int8]",
    "real_models_build[yolov5n",
    "real_models_build[yolox",
    "real_models_build[deim",
    "gets_int8_wrong_is_found_out[discrete",
    "gives_the_dense_heads_boxes[discrete",
)
SLOW_FILES = (
    "test_prepared_for_a_board",
    "test_main_job",
    "test_faults_are_caught",
    "test_train",
    "test_shipped_models",
    "test_tensorrt_rtx",
)


def pytest_addoption(parser):
    parser.addoption("--gpu", choices=["none", "simulated", "real"], default="none")
    parser.addoption("--all", action="store_true", help="also run the slowest tests")


def pytest_configure():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with Ctrl-C ignored


def pytest_generate_tests(metafunc):
    real = metafunc.config.option.gpu == "real"
    names_its_gpu = any(mark.args[0] == "gpu" for mark in metafunc.definition.iter_markers("parametrize"))
    if "gpu" in metafunc.fixturenames and not names_its_gpu:
        metafunc.parametrize("gpu", ["real"] if real else ["integrated", "discrete"], indirect=True)
    if "gpu_backend" in metafunc.fixturenames:
        backends = ["tensorrt", "onnxruntime-cuda", *(["torch-cuda"] if real else [])]
        metafunc.parametrize("gpu_backend", backends, indirect=True)


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: item.path.stem not in SLOW_FILES)  # first, so that the workers finish together
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if not config.option.all and ("slow" in marks or any(part in item.name for part in SLOW_CASES)):
            item.add_marker(pytest.mark.skip(reason="slow: make test ALL=1"))
        allowed = {"simulated", "real"} if "gpu" in marks else {"none"}
        allowed -= {"real"} if "simulated" in marks else {"simulated"} if "real_gpu" in marks else set()
        if config.option.gpu not in allowed:
            item.add_marker(pytest.mark.skip(reason=f"needs --gpu={' or '.join(sorted(allowed))}"))


@pytest.fixture(autouse=True)
def _isolated(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    if request.config.option.gpu != "real":  # so that the suite means the same on a machine that has a GPU
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0" if request.config.option.gpu == "simulated" else "")
        monkeypatch.setattr(machine, "JETSON_MARKS", [])
        monkeypatch.setattr(machine, "GPU_NODES", tmp_path)
    if "with_openvino" not in request.fixturenames:
        monkeypatch.setattr(openvino, "is_installed", lambda: False)
    load_library.cache_clear()


@pytest.fixture
def with_openvino():
    if not openvino.is_installed():
        pytest.skip("OpenVINO is not installed")


@pytest.fixture
def with_gstreamer():
    try:
        return gstreamer.load()
    except aeroedge.DeviceError:
        pytest.skip("GStreamer or PyGObject is not installed")


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("the real models and footage are not beside this checkout")
    return SHARED


@pytest.fixture(scope="session")
def frames_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frames")
    for seed in range(12):
        cv2.imwrite(str(folder / f"frame{seed}.png"), pictures.scene(seed))
    return folder


@pytest.fixture(scope="session")
def tiny_set(tmp_path_factory):
    return datasets.write_tiny_set(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def onnx_file(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("model") / "yolo.onnx")


@pytest.fixture(scope="session")
def cpu_engine(onnx_file):
    return aeroedge.build_engine(onnx_file, onnx_file.parent / "engine", backend="onnxruntime").path


@pytest.fixture(scope="session")
def val(tmp_path_factory, cpu_engine):
    return datasets.write_own_detections(tmp_path_factory.mktemp("val"), cpu_engine)


@pytest.fixture(scope="session")
def quiet(tmp_path_factory, frames_folder):
    """Keywords for build_engine: a model that fires on so few cells that a sparse head gains, with its frames."""
    folder = tmp_path_factory.mktemp("quiet")
    model, options = models.save(folder / "quiet.onnx", score_bias=-2.6), aeroedge.ModelOptions(size_hw=(256, 448))
    engine = aeroedge.build_engine(model, folder / "engine", backend="onnxruntime", options=options)
    labelled = datasets.write_own_detections(tmp_path_factory.mktemp("quiet-val"), engine.path)
    return {"model": model, "options": options, "calibration": frames_folder, "val": labelled}


@pytest.fixture
def lenient_gate(monkeypatch):
    """A random model, labelled by itself, loses far more to INT8 than a trained one does."""
    from aeroedge.compiler.gate import accuracy

    monkeypatch.setattr(accuracy, "LABELLED_LIMITS", dict.fromkeys(accuracy.LABELLED_LIMITS, 0.5))


@pytest.fixture
def timed_as(monkeypatch):
    """Takes a function from a candidate's manifest to its latency in ms, so that no test depends on a clock."""
    from aeroedge.compiler import compile as compiling

    def set_timer(latency_ms):
        def time_engines(paths, *_):
            return [latency_ms(aeroedge.inspect_engine(path)) for path in paths]

        monkeypatch.setattr(compiling, "time_engines", time_engines)

    return set_timer


@pytest.fixture
def gpu(request, monkeypatch):
    """The SimulatedGpu, or None for a real one. A simulated test also fails on a broken rule or a leak."""
    if request.param == "real":
        assert machine.has_nvidia_gpu(), "--gpu=real needs an NVIDIA GPU"
        yield None
        return
    from tests.support import libcuda, simulated_gpu

    monkeypatch.setattr("aeroedge.compiler.compile._GPU_TIMING_CALLS", 1)  # its timings mean nothing
    simulated = libcuda.plug_in(simulated_gpu.SimulatedGpu(integrated=request.param == "integrated"))
    yield simulated
    gc.collect()
    assert not simulated.violations, simulated.violations[0]
    assert not simulated.stack, "a context was left current"
    assert not simulated.live_objects(), "something was never freed"


@pytest.fixture
def play_tensorrt(monkeypatch):
    def play(version):
        from tests.support import tensorrt_double

        load_library.cache_clear()
        module = tensorrt_double.play(version)
        monkeypatch.setitem(sys.modules, module.__name__, module)
        return module

    return play


@pytest.fixture
def gpu_backend(request, gpu, monkeypatch, play_tensorrt):
    """The name of a GPU backend that works here: its double on a simulated GPU, the real library on a real one."""
    import onnxruntime

    name = request.param
    if gpu:
        from tests.support import ort_cuda_double

        play_tensorrt("10.3" if gpu.integrated else "11") if name == "tensorrt" else ort_cuda_double.install(
            monkeypatch
        )
    elif not {
        "tensorrt": any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))),
        "onnxruntime-cuda": "CUDAExecutionProvider" in onnxruntime.get_available_providers(),
        "torch-cuda": importlib.util.find_spec("torch"),
    }[name]:
        pytest.skip(f"{name} is not installed")
    return name


@pytest.fixture
def device(gpu):
    from aeroedge.runtime.cuda.driver import Device

    return Device(share_current_context=False)


@pytest.fixture
def owner(gpu):
    with ExitStack() as stack:
        yield stack
