import shutil
from pathlib import Path

import pytest

from aeroedge import InputError, build_engine, fine_tune
from aeroedge.compiler.int8.ranges import METHODS, least_squares_cut
from aeroedge.training import distillation
from tests.support import families


def test_tuning_lowers_the_error_and_travels_with_the_folder(onnx_file, frames_folder, monkeypatch):
    monkeypatch.setitem(METHODS, "mse", lambda counts: least_squares_cut(counts) // 2)  # ranges that clip
    table = fine_tune(onnx_file, frames_folder, "tuned.json", steps=150, method="mse")
    before, after = table.tuning_errors
    assert after < 0.5 * before
    built = build_engine(onnx_file, "engine", precision="int8", calibration="tuned.json").manifest
    assert built.int8_convolutions == len(table.tuned) and built.calibration_method.endswith("fine-tuned")
    assert build_engine("engine", "rebuilt", precision="int8").manifest.preparations == built.preparations
    plain = build_engine(onnx_file, "engine", calibration=frames_folder, method="mse").manifest
    assert plain.calibration_method == table.method


def test_weights_that_do_worse_are_not_kept(onnx_file, frames_folder, monkeypatch):
    monkeypatch.setattr(distillation, "_BIAS_RATE", 1.0)
    table = fine_tune(onnx_file, frames_folder, "tuned.json", steps=2)
    assert table.tuning_errors[1] > table.tuning_errors[0] and not table.tuned


@pytest.mark.parametrize(
    ("output", "steps", "message"), [("t.cache", 1, "no room"), ("t.json", 0, "1 or more"), ("t.json", 1, "too few")]
)
def test_bad_jobs(onnx_file, frames_folder, output, steps, message):
    with pytest.raises(InputError, match=message):
        fine_tune(onnx_file, shutil.copy(frames_folder / "frame0.png", "."), output, steps=steps)
    assert not Path(output).exists()


def test_an_oriented_model_is_tuned_too(frames_folder, monkeypatch):
    monkeypatch.setitem(METHODS, "mse", lambda counts: least_squares_cut(counts) // 2)  # ranges that clip
    model = families.save(Path("obb.onnx"), "oriented", score_bias=-1.7)
    table = fine_tune(model, frames_folder, "tuned.json", steps=30, method="mse")
    before, after = table.tuning_errors
    assert after < before and table.tuned
