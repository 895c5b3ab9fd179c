"""The accuracy gate. A random model is labelled with its own detections."""

from pathlib import Path

import msgspec
import numpy as np
import pytest

from aeroedge import Detections, InputError, ModelError, ModelOptions, build_engine, calibrate, evaluate
from aeroedge.compiler.gate.accuracy import AccuracyGate
from aeroedge.compiler.gate.frames import GateFrames
from aeroedge.compiler.importing.source import load_source
from aeroedge.core.files import to_json
from aeroedge.core.prepared import Gate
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
    network = cpu_network(source.model.SerializeToString())
    return AccuracyGate(source, gate_frames, silent).measure(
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
        GateFrames(
            "", labelled=read_dataset(val), classes=map_classes(models.CLASS_NAMES, models.CLASS_NAMES, None, ())
        )
        if labelled
        else GateFrames("", unlabelled=list(map(scene, range(8))))
    )
    gate = gate_of(onnx_file, gate_frames, harm)
    assert (gate.verdict, {one.name for one in gate.measures if one.high < one.limit}) == (verdict, short)


def test_without_labels_a_fifth_of_the_objects_lost_is_a_failure(onnx_file):
    def harm(_, logits, distances):
        left_edge = np.concatenate([np.arange(side[0] * side[1]) % side[1] < side[1] / 5 for side in grids_hw])
        return np.where(left_edge, -9, logits).astype(np.float32), distances

    contract = load_source(onnx_file, None, None, silent).contract
    grids_hw = [np.array(contract.input.size_hw) // stride for stride in contract.head.strides]
    gate = gate_of(onnx_file, GateFrames("", unlabelled=list(map(scene, range(8)))), harm)
    assert gate.verdict == "fail" and gate.measures[1].high < gate.measures[1].limit


def test_a_float_model_that_finds_nothing_is_refused_and_preprocessing_is_named(val):
    with pytest.raises(ModelError, match=r"finds next to nothing in the 8 labelled images.*`mean`.*`class_map`"):
        build_engine(models.save("other.onnx", seed=5, score_bias=-12), val=val)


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


def test_check_frames_are_kept_only_when_asked_for_and_gate_a_graph_that_is_made_later(onnx_file, val):
    settings = {"val": val, "backend": "onnxruntime", "head": "dense"}
    assert "check-frames.npz" not in build_engine(onnx_file, "engine", **settings).manifest.sha256
    stored = build_engine(onnx_file, "engine", check_frames=True, **settings).file("check-frames.npz").read_bytes()
    gate = build_engine("engine", precision="fp16").manifest.gate
    assert (gate.verdict, gate.frames) == ("pass", "the folder's 8 check frames")
    assert Path("engine/check-frames.npz").read_bytes() == stored
    build_engine("engine", check_frames=False)
    assert not Path("engine/check-frames.npz").exists()


def test_calibration_sees_neither_the_held_out_frames_nor_the_labelled_ones(onnx_file, frames_folder, val):
    manifest = build_engine(onnx_file, precision="fp16", calibration=frames_folder).manifest
    assert manifest.calibration_frames == 10 and manifest.gate.frames.startswith("2 frames held out")
    Path("root").mkdir()
    Path("root/val").symlink_to(val), Path("root/train").symlink_to(frames_folder)
    assert build_engine(onnx_file, calibration="root", val=val).manifest.calibration_frames == 10
    with pytest.raises(InputError, match="calibration must not see"):
        build_engine(onnx_file, calibration=val, val=val)
