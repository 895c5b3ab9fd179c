import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from aeroedge import Detector, EngineError, InputError, build_engine
from aeroedge.runtime.backends import openvino
from tests.support.pictures import assert_close, scene

pytestmark = pytest.mark.usefixtures("with_openvino")


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_it_finds_what_onnx_runtime_does_in_the_same_graph(onnx_file, frames_folder, precision):
    folder = build_engine(onnx_file, backend="openvino", precision=precision, calibration=frames_folder)
    assert_close(Detector(folder.path)(scene()), Detector(folder.path, backend="onnxruntime")(scene()), 0.8, 0.7)


@pytest.mark.parametrize("has_bf16", [False, True])
def test_auto_times_it_and_tries_lossy_engines_only_with_labels(
    onnx_file, frames_folder, val, lenient_gate, monkeypatch, has_bf16
):
    monkeypatch.setattr(openvino, "has_bf16", lambda: has_bf16)

    def tried(**given):
        attempts = build_engine(onnx_file, calibration=frames_folder, head="dense", **given).manifest.attempts
        return [one.candidate.removesuffix(", dense") for one in attempts if one.latency_ms]

    floats = ["FP32", "FP32 on OpenVINO"]
    assert tried() == floats
    assert tried(val=val) == [
        *floats,
        *["BF16 on OpenVINO"] * has_bf16,
        "INT8 on OpenVINO",
        "aggressive INT8 on OpenVINO",
    ]
    assert tried(val=val, backend="onnxruntime") == []


def test_on_another_cpu_it_compiles_the_graph_and_leaves_the_blob(onnx_file, monkeypatch):
    folder = build_engine(onnx_file, backend="openvino")
    expected = Detector(folder.path)(scene())
    (folder.path / "model.blob").write_bytes(b"cut")
    with pytest.raises(EngineError, match=r"model\.blob is cut off"):
        Detector(folder.path)
    monkeypatch.setattr(openvino, "blob_target", lambda: "another")
    assert_close(Detector(folder.path)(scene()), expected)


def test_signed_int8_is_refused_and_so_is_bf16_elsewhere(onnx_file, frames_folder):
    folder = build_engine(onnx_file, precision="int8", calibration=frames_folder)
    with pytest.raises(EngineError, match="would compute wrongly"):
        Detector(folder.path, backend="openvino")
    with pytest.raises(InputError, match='bf16 needs backend="openvino"'):
        build_engine(onnx_file, precision="bf16")


def test_its_telemetry_is_never_loaded(cpu_engine):
    program = (
        f"import sys, aeroedge; aeroedge.Detector({str(cpu_engine)!r}, backend='openvino');"
        "print([name for name, module in sys.modules.items() if module and name.startswith('openvino_telemetry')])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_first_runs_take_turns_and_later_ones_do_not():
    running, most = [], []

    def infer(*_, **__):
        running.append(1)
        time.sleep(0.05)
        most.append(len(running))
        running.pop()
        return {"logits": 0, "distances": 0}

    compiled = SimpleNamespace(create_infer_request=lambda: SimpleNamespace(infer=infer))
    networks = [openvino._network(compiled) for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda network: network(None), networks))
        assert most == [1, 1]
        with openvino._FIRST_RUN_LOCK:
            assert threads.submit(networks[0], None).result(timeout=10) == [0, 0]
