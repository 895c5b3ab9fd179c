import sys
from pathlib import Path

import pytest

from aeroedge import doctor
from tests.support import boards

pytestmark = pytest.mark.gpu
SELF_TEST = ("FP16 engine", "Kernels", "Graph capture", "Zero-copy", "Tiles", "INT8 engine")


def test_everything_passes_on_a_sound_gpu(gpu_backend):
    findings = doctor(backend=gpu_backend)
    assert all(findings[name].state == "ok" for name in ("CUDA", *SELF_TEST)), findings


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
    assert {findings[name].detail for name in SELF_TEST} == {"not tried, for want of TensorRT"}
