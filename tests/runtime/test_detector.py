import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from aeroedge import Detector, DeviceError, EngineError, Frame, InputError
from tests.support.pictures import assert_same, scene


def test_running_loads_neither_torch_nor_the_compiler(cpu_engine):
    program = (
        "import sys, numpy, aeroedge;"
        "assert 'cv2' not in sys.modules;"
        f"aeroedge.Detector({str(cpu_engine)!r})(numpy.zeros((9, 9, 3), 'uint8'));"
        "print(sorted({'torch', 'onnx', 'av', 'typer', 'onnxruntime'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "['onnxruntime']"


def test_onnx_runtimes_telemetry_is_off(cpu_engine, tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setenv("HOME", str(tmp_path))
    program = "import os, sys, aeroedge; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["1", "False"]
    subprocess.run([sys.executable, "-c", f"import aeroedge; aeroedge.Detector({str(cpu_engine)!r})"], check=True)
    assert not list(tmp_path.iterdir()), "it stored a device id"


def test_threads_streams_and_lent_frames_give_the_same_results(cpu_engine):
    images = [scene(seed, (120 + seed % 3 * 50, 300)) for seed in range(24)]
    with Detector(cpu_engine) as detector, ThreadPoolExecutor(6) as pool:
        expected = [detector(image) for image in images]
        for results in (pool.map(detector, images), (found for _, found in detector.stream(images))):
            for found, wanted in zip(results, expected, strict=True):
                assert_same(found, wanted)
        lent = detector.lend_frame((120, 300), "rgb")
        lent.planes[0][:] = images[0][..., ::-1]
        assert_same(detector(lent), expected[0])
        assert_same(detector(lent.planes[0][..., ::-1]), expected[0])
    assert min(map(len, expected)) > 0


def test_a_cut_result_says_so_and_keeps_the_most_confident(cpu_engine):
    whole, cut = Detector(cpu_engine)(scene()), Detector(cpu_engine, max_detections=3)(scene())
    assert (whole.truncated, cut.truncated) == (False, True)
    np.testing.assert_array_equal(cut.xyxy, whole[:3].xyxy)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (None, "pixels are needed"),
        ("photo.jpg", "open_source"),
        ([[1, 2]], "is a list"),
        (np.zeros((9, 9, 4), np.uint8), r"needs uint8 \(9, 9, 3\)"),
        (np.zeros((1620, 1920), np.uint8), "NV12 or I420 in one array"),
        (np.zeros((0, 9), np.uint16), "9x0"),
        (np.zeros((9, 9, 3)), "float64"),
        (np.zeros((1, 9, 9, 3), np.uint8), "one image at a time"),
        (np.zeros((0, 9, 3), np.uint8), "9x0"),
        (Frame((np.zeros((8, 8), np.uint8),) * 2, "nv12"), r"\(4, 4, 2\)"),
    ],
)
def test_bad_frames(cpu_engine, image, message):
    with pytest.raises(InputError, match=message):
        Detector(cpu_engine)(image)


def test_bad_uses(cpu_engine):
    with pytest.raises(InputError, match="Unknown backend 'cuda'"):
        Detector(cpu_engine, backend="cuda")
    with pytest.raises(DeviceError, match="needs an NVIDIA GPU"):
        Detector(cpu_engine, backend="torch-cuda")
    with Detector(cpu_engine) as detector:
        pass
    with pytest.raises(EngineError, match="closed"):
        detector(scene())
