"""The gate, and the choice among candidates. A random model is labelled with its own detections."""

from pathlib import Path

import msgspec
import numpy as np
import onnxruntime
import pytest

from aeroedge import Detections, InputError, ModelError, ModelOptions, build_engine, calibrate, evaluate
from aeroedge.compiler import candidates
from aeroedge.compiler.candidates import Candidate, choose_engine
from aeroedge.compiler.gate.accuracy import AccuracyGate
from aeroedge.compiler.gate.frames import GateFrames
from aeroedge.compiler.importing.source import load_source
from aeroedge.core.files import to_json
from aeroedge.core.manifest import EngineFolder, Gate, Measure
from aeroedge.core.progress import silent
from aeroedge.data.folder import read_dataset
from aeroedge.evaluation.agreement import soft_agreement
from aeroedge.evaluation.classes import map_classes
from aeroedge.runtime.backends.onnxruntime import cpu_network
from tests.support import models
from tests.support.pictures import scene


def gate_of(onnx_file, gate_frames, harm):
    """`harm` changes the float outputs, given the frame's number."""
    source, frames = load_source(onnx_file, None, None, silent), iter(range(99))
    classes = map_classes(models.CLASS_NAMES, models.CLASS_NAMES, None, ())
    network = cpu_network(source.model.SerializeToString())
    return AccuracyGate(source, gate_frames, classes, silent).measure(
        lambda images: harm(next(frames), *network(images)), source.contract, ""
    )


def test_a_score_that_slips_across_the_threshold_costs_little_and_a_lost_box_all():
    def boxes(*scores):
        xyxy = np.array([[20 * at, 0, 20 * at + 10, 10] for at in range(len(scores))])
        return Detections(xyxy, np.array(scores), np.zeros(len(scores), int))

    assert soft_agreement(boxes(0.26), boxes(0.24), 0.25) == pytest.approx((24 / 26, 1))
    assert soft_agreement(boxes(0.9, 0.9), boxes(0.9), 0.25) == pytest.approx((2, 3))


@pytest.mark.parametrize(
    ("labelled", "harm", "verdict", "short"),
    [
        (True, lambda _, logits, distances: (logits, distances), "pass", set()),
        (True, lambda _, logits, distances: (logits, distances * 1.1), "fail", {"mAP50-95", "small-object mAP50-95"}),
        (True, lambda _, logits, distances: (logits - 0.5, distances), "fail", {"recall at 0.25"}),
        (True, lambda at, logits, distances: (logits, distances * (1.1 if at == 3 else 1)), "inconclusive", set()),
        (False, lambda _, logits, distances: (logits - 0.05, distances), "pass", set()),
        (False, lambda _, logits, distances: (logits - 0.5, distances), "fail", {"agreement"}),
    ],
)
def test_verdicts(onnx_file, val, labelled, harm, verdict, short):
    gate_frames = (
        GateFrames("", labelled=read_dataset(val))
        if labelled
        else GateFrames("", unlabelled=list(map(scene, range(8))))
    )
    gate = gate_of(onnx_file, gate_frames, harm)
    assert (gate.verdict, {one.name for one in gate.measures if one.high < one.limit}) == (verdict, short)


def test_too_few_frames_give_no_verdict(onnx_file):
    gate = gate_of(onnx_file, GateFrames("2 frames", unlabelled=[scene(0), scene(1)]), lambda _, *outputs: outputs)
    assert gate == Gate("inconclusive", "2 frames: too few frames or objects to tell", ())


def test_an_engine_that_loses_accuracy_is_not_installed(onnx_file, frames_folder, val):
    table = calibrate(onnx_file, frames_folder, "table.json")
    narrow = msgspec.structs.replace(table, ranges={name: 0.5 * limit for name, limit in table.ranges.items()})
    Path("table.json").write_bytes(to_json(narrow))
    with pytest.raises(ModelError, match=r"on 8 labelled images.*mAP50-95 \d+\.\d% .*99% is needed(.|\n)*fp16"):
        build_engine(onnx_file, "engine", precision="int8", calibration="table.json", val=val)
    assert not Path("engine").exists()


def test_what_reshaping_costs_is_told_apart(onnx_file, cpu_engine, val):
    folder = build_engine(onnx_file, val=val, options=ModelOptions(size_hw=(96, 160)))
    share = evaluate(folder.path, val).map50_95 / evaluate(cpu_engine, val).map50_95
    assert folder.manifest.kept_by_reshaping == pytest.approx(share, abs=1e-3) and share < 0.9


def test_check_frames_gate_a_rebuild_unless_they_were_left_out(onnx_file, val):
    build_engine(onnx_file, "engine", val=val)
    stored = Path("engine/check-frames.npz").read_bytes()
    gate = build_engine("engine", precision="fp16").manifest.gate
    assert (gate.verdict, gate.frames) == ("pass", "the folder's 8 check frames and their stored boxes")
    assert Path("engine/check-frames.npz").read_bytes() == stored
    build_engine("engine", check_frames=False)
    assert sorted(path.name for path in Path("engine").iterdir()) == ["manifest.json", "model.onnx", "source.onnx"]
    assert build_engine("engine", precision="fp16").manifest.gate is None


def test_a_rebuild_is_held_to_the_stored_boxes_where_this_machines_float_model_differs(onnx_file, val, monkeypatch):
    build_engine(onnx_file, "engine", val=val)
    run = onnxruntime.InferenceSession.run

    def drifting(session, names, given):
        outputs = run(session, names, given)
        return [outputs[0] - 0.5, outputs[1]] if names == ["logits", "distances"] else outputs

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", drifting)
    with pytest.raises(ModelError, match=r"stored boxes.*agreement"):
        build_engine("engine")
    assert build_engine("engine", options=ModelOptions(classes=("car",))).manifest.gate is None  # they no longer hold


def test_calibration_sees_neither_the_held_out_frames_nor_the_labelled_ones(onnx_file, frames_folder, val):
    manifest = build_engine(onnx_file, precision="fp16", calibration=frames_folder).manifest
    assert manifest.calibration_frames == 10 and manifest.gate.frames.startswith("2 frames held out")
    Path("root").mkdir()
    Path("root/val").symlink_to(val), Path("root/train").symlink_to(frames_folder)
    assert build_engine(onnx_file, calibration="root", val=val).manifest.calibration_frames == 10
    with pytest.raises(InputError, match="calibration must not see"):
        build_engine(onnx_file, calibration=val, val=val)


@pytest.mark.parametrize(
    ("results", "outcomes"),
    [
        ([(9, 1), (5, 1), (7, 1)], ["no faster", "kept", "no faster"]),
        ([(9, 1), (8.9, 1), (12, 1)], ["kept", "no faster", "no faster"]),
        ([(9, 1), (5, "lost"), (7, 1)], ["no faster", "lost", "kept"]),
        ([(9, 1), (5, 0.985), ("unbuilt", 1)], ["kept", "not shown to keep its accuracy", "unbuilt"]),
    ],
)
def test_the_fastest_good_candidate_is_kept(cpu_engine, monkeypatch, results, outcomes):
    offered = [Candidate("tensorrt", *kind) for kind in [("fp16", False), ("fp16", True), ("int8", False)]]
    result_of, folder = dict(zip(offered, results, strict=True)), EngineFolder.open(cpu_engine)
    monkeypatch.setattr(candidates, "_time", lambda built, *_: {one: result_of[one][0] for one in built})

    def step(value):
        if isinstance(value, str):
            raise ModelError(value)
        gate = Gate("inconclusive", "", (Measure("mAP50-95", 0.99, value, 0, 2),))
        return EngineFolder(folder.path, msgspec.structs.replace(folder.manifest, gate=gate))

    chosen = choose_engine(
        offered, lambda one: step(result_of[one][0]), lambda _, one: step(result_of[one][1]), scene(), silent
    )
    assert [one.outcome for one in chosen.manifest.attempts] == outcomes


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize("labelled", [False, True])
def test_on_tensorrt_auto_tries_int8_only_with_labels(
    gpu, play_tensorrt, onnx_file, frames_folder, val, monkeypatch, labelled
):
    play_tensorrt("11")
    monkeypatch.setattr(candidates, "_CALLS_ON_A_GPU", 1)
    manifest = build_engine(onnx_file, calibration=frames_folder, val=val if labelled else None, head="dense").manifest
    assert [one.candidate for one in manifest.attempts] == ["FP16, dense", "INT8, dense"][: 1 + labelled]
    assert all(bool(one.latency_ms) == labelled for one in manifest.attempts)
