"""The benchmarks must be ready to run when a GPU comes along. No figure from here means anything."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from aeroedge import Detections
from aeroedge.benchmark import timing
from tests.support.native import ROOT
from tests.support.pictures import count_matched


def test_the_timing_loop_takes_turns_and_leaves_out_the_warm_up(monkeypatch):
    clock_s, order = [0.0], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock_s[0])

    def taking(name, cost_s):
        def call(number):
            clock_s[0] += cost_s * (number + 1)
            order.append(name)

        return call

    latency_ms = timing.time_interleaved({"a": taking("a", 0.001), "b": taking("b", 0.01)}, 3, warm_up=2, turn=2)
    np.testing.assert_allclose([latency_ms["a"], latency_ms["b"]], [[1, 2, 3], [10, 20, 30]])
    assert "".join(order) == "aaaabbbbaabb"


def test_a_box_is_matched_once_and_only_in_its_class():
    def boxes(lefts, classes):
        return Detections(np.array([[x, 0, x + 10, 10] for x in lefts]), np.ones(len(lefts)), np.array(classes))

    assert count_matched(boxes([0, 0, 20, 40], [0, 0, 1, 0]), boxes([1, 20, 44], [0, 2, 0]), 0.8) == 1


@pytest.mark.gpu
@pytest.mark.simulated
def test_the_gpu_benchmark_runs(gpu, play_tensorrt, onnx_file, monkeypatch, capsys):
    play_tensorrt("11")
    monkeypatch.setattr(sys, "argv", ["", "--model", str(onnx_file), "--calls", "1"])
    main = runpy.run_path(ROOT / "benchmarks" / "gpu_pipeline.py")["main"]
    main.__globals__["SIZE_HW"] = (180, 320)  # the tests' tiny model would need hundreds of tiles for 4K
    main()
    printed = capsys.readouterr().out
    assert f"on {gpu.name}, one CUDA graph" in printed and "| Lent NV12 |" in printed


def test_the_papers_table_says_what_cannot_run_here(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "aero-yolo26n", "--size", "64", "--calls", "1"])
    runpy.run_path(ROOT / "benchmarks" / "papers_table.py")["main"]()
    row = capsys.readouterr().out.splitlines()[-1]
    assert (row.count("FPS"), row.count("unavailable: no GPU")) == (2, 2)


def test_gpu_check_fails_plainly_without_a_gpu():
    command = [sys.executable, ROOT / "benchmarks" / "gpu_check.py", "--report", "report"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 1 and "needs an NVIDIA GPU" in run.stderr
    assert "## GPU: FAILED" in Path("report/report.md").read_text()
