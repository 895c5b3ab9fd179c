import sys
from pathlib import Path

import onnx
import pytest

from aeroedge import doctor
from tests.support import boards

pytestmark = pytest.mark.gpu
SELF_TEST = ("FP16 engine", "Kernels", "Graph capture", "Zero-copy", "Tiles", "INT8 engine", "Sparse head")


def test_everything_passes_on_a_sound_gpu(gpu_backend):
    findings = doctor(backend=gpu_backend)
    assert not [findings[name] for name in ("CUDA", *SELF_TEST) if findings[name].state != "ok"]


@pytest.mark.simulated
@pytest.mark.parametrize(("version", "state"), [("10.3", "missing"), ("11", "failed")])
def test_a_tensorrt_that_gets_int8_wrong_is_found_out(gpu, play_tensorrt, version, state):
    trt = play_tensorrt(version)
    trt.plant = lambda build: "wrong boxes" if (build.precision, build.typing) == ("int8", "strong") else None
    findings = doctor()
    assert findings["INT8 engine"].state == state and "does not compute its graph" in findings["INT8 engine"].detail
    graphs = [onnx.load_from_string(network._model).graph for network, _ in trt.builds]
    patterns = {"Sigmoid", "Add", "Concat", "MatMul", "Softmax", "TopK", "QuantizeLinear"}
    assert patterns <= {node.op_type for graph in graphs for node in graph.node}


@pytest.mark.simulated
def test_each_fault_fails_its_own_check(gpu, play_tensorrt, monkeypatch):
    from aeroedge.runtime.cuda import job

    play_tensorrt("10.3")
    monkeypatch.setattr(job, "CHANNELS", job.CHANNELS | {"i420": ((0, 0), (2, 0), (1, 0))})
    gpu.failing["cuGraphInstantiateWithFlags"] = 801
    findings = doctor()
    assert [name for name, one in findings.items() if one.state == "failed"] == ["Kernels", "Graph capture"]


@pytest.mark.simulated
def test_a_board_without_tensorrt_is_told_how_to_get_it(gpu, monkeypatch):
    boards.lay_out(monkeypatch, boards.NANO)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    findings = doctor("report.txt")
    assert "--system-site-packages" in findings["TensorRT"].detail and "Traceback" in Path("report.txt").read_text()
    assert {findings[name].detail for name in SELF_TEST} == {"not tried, since the TensorRT check failed"}
