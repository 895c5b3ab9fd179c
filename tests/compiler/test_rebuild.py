"""What goes on from one build to the next: the request, the gated graphs, the model, its classes and its tables."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from aeroedge import (
    Detector,
    EngineError,
    InputError,
    ModelError,
    ModelOptions,
    build_engine,
    calibrate,
    inspect_engine,
)
from aeroedge.compiler.gate import accuracy
from tests.support import models
from tests.support.pictures import assert_same, scene


def graphs_of(folder):
    return [graph for preparation in folder.manifest.preparations for graph in preparation.graphs]


def test_a_recipe_prepares_on_a_laptop_and_keeps_no_picture(quiet, lenient_gate):
    folder = build_engine(**quiet, recipe="orin-nano")
    kinds = [(one.precision, bool(one.contract.head.sparse), one.gate.verdict) for one in graphs_of(folder)]
    assert kinds == [(precision, sparse, "pass") for precision in ("fp16", "int8") for sparse in (False, True)]
    assert {path.suffix for path in folder.path.rglob("*.*")} == {".json", ".onnx", ".log"}
    assert (folder.manifest.plan, folder.manifest.request.workspace_mb) == (None, 512)
    assert len(Detector(folder.path)(scene()))


def test_a_rebuild_repeats_the_request_and_needs_no_frames(onnx_file, frames_folder, val, lenient_gate):
    first = build_engine(onnx_file, precision="int8", batch=2, calibration=frames_folder, val=val, max_frames=7)
    moved = shutil.move(first.path, "moved")
    again = build_engine(moved).manifest
    assert again.sha256["model.onnx"] == first.manifest.sha256["model.onnx"]
    assert (again.request, again.gate) == (first.manifest.request, first.manifest.gate)
    assert again.gate.map_share


def test_a_graph_keeps_its_labelled_gate_when_weaker_frames_are_given(onnx_file, frames_folder, val):
    gate = build_engine(onnx_file, "engine", precision="fp16", head="dense", val=val).manifest.gate
    assert build_engine("engine", calibration=frames_folder).manifest.gate == gate


def test_a_graph_that_failed_its_gate_is_not_built_later(onnx_file, frames_folder, val, monkeypatch):
    monkeypatch.setattr(accuracy, "LABELLED_LIMITS", dict.fromkeys(accuracy.LABELLED_LIMITS, 1.5))
    folder = build_engine(onnx_file, recipe="rtx", head="dense", calibration=frames_folder, val=val)
    assert all(graph.refusal for graph in graphs_of(folder)) and not list(folder.path.glob("prepared/*.onnx"))
    assert "will not get INT8" in folder.manifest.warnings[-1]
    with pytest.raises(ModelError, match="8 labelled images"):
        build_engine(folder.path, precision="int8")


def test_another_model_is_not_built_over(onnx_file):
    for run, seed in (("a", 1), ("b", 2)):
        Path(run).mkdir()
        models.save(f"{run}/best.onnx", seed=seed)
    first = build_engine("a/best.onnx").manifest
    with pytest.raises(InputError, match=r"holds another model.*replace=True"):
        build_engine("b/best.onnx")
    assert inspect_engine("engines/best") == first
    build_engine("a/best.onnx", options=ModelOptions(size_hw=(96, 160), scale=0.004))
    assert build_engine("b/best.onnx", replace=True).manifest.model_sha256 != first.model_sha256


def test_classes_come_back(onnx_file, cpu_engine):
    build_engine(onnx_file, "engine", options=ModelOptions(classes=("car",)))
    assert build_engine("engine").manifest.contract.head.class_names == ("car",)
    build_engine("engine", options=ModelOptions(classes=("all",)))
    assert_same(Detector("engine")(scene()), Detector(cpu_engine)(scene()))


def test_a_table_outlives_other_sizes_other_tables_and_builds_that_do_not_use_it(onnx_file, frames_folder):
    calibrate(onnx_file, frames_folder, "mine.json", method="mse")
    mine = Path("mine.json").read_bytes()
    first = build_engine(onnx_file, "engine", precision="int8", head="dense", calibration="mine.json").manifest
    build_engine("engine", precision="fp32", options=ModelOptions(size_hw=(96, 160)))
    build_engine(onnx_file, "engine")
    back = build_engine(
        "engine", precision="int8", head="dense", options=ModelOptions(size_hw=first.contract.input.size_hw)
    )
    assert back.manifest.sha256["model.onnx"] == first.sha256["model.onnx"]
    newer = build_engine("engine", calibration=frames_folder, method="percentile")
    assert newer.manifest.calibration_method == "percentile"
    assert mine in [newer.file(name).read_bytes() for name in newer.manifest.tables]


def test_a_damaged_prepared_graph_stops_a_rebuild_but_not_a_build_from_the_model(onnx_file):
    folder = build_engine(onnx_file, "engine", precision="fp16")
    folder.file(graphs_of(folder)[0].file).write_bytes(b"cut")
    with pytest.raises(EngineError, match="is cut off"):
        build_engine("engine")
    build_engine(onnx_file, "engine", precision="fp16")
    assert inspect_engine("engine")


def test_the_users_own_files_stay(onnx_file):
    folder = build_engine(onnx_file, "engine", precision="fp16")
    for name in ("notes.txt", "prepared/notes.txt"):
        (folder.path / name).write_text("mine")
    build_engine("engine", options=ModelOptions(size_hw=(96, 160)))
    assert [path.read_text() for path in folder.path.rglob("notes.txt")] == ["mine"] * 2


def test_a_build_killed_between_its_two_renames_is_recovered_by_the_same_command(onnx_file):
    first = build_engine(onnx_file, "engine", precision="fp16").manifest
    killed = """if True:
        import os, pathlib, aeroedge
        rename = pathlib.Path.rename
        pathlib.Path.rename = lambda path, to: os._exit(9) if pathlib.Path(to).name == "engine" else rename(path, to)
        aeroedge.build_engine("engine")"""
    assert subprocess.run([sys.executable, "-c", killed], check=False).returncode == 9 and not Path("engine").exists()
    assert build_engine("engine").manifest.request == first.request
