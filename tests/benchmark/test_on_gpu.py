from pathlib import Path

import pytest

from aeroedge import benchmark_engines, build_engine
from aeroedge.benchmark import harness
from aeroedge.runtime import machine

pytestmark = pytest.mark.gpu


def test_a_gpus_frame_is_split_into_its_stages(gpu, gpu_backend, onnx_file, frames_folder, monkeypatch):
    if gpu:  # a new process would not have the simulated driver
        monkeypatch.setattr(harness, "measure_startup", lambda *_: None)
        monkeypatch.setattr(machine, "JETSON_MARKS", [Path()] * gpu.integrated)
    folder = build_engine(onnx_file, backend=gpu_backend)
    (run,) = benchmark_engines(folder.path, "out", source=frames_folder / "frame0.png", calls=1, seconds=0.01).runs
    (result,) = run.results
    assert (
        list(result.stages_ms) == ["upload", "preprocess", "network", "decode"] and min(result.stages_ms.values()) > 0
    )
    assert ("Lent frame, after one device copy" in result.beside_ms) == folder.manifest.gpu.integrated
