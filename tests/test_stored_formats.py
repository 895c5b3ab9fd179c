"""Files written by each released format version must open for good. Add to tests/stored; never change what is there."""

import hashlib
import json
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import pytest

from aeroedge import Detections, Detector, InputError, Result, benchmark_engines, build_engine, inspect_engine
from aeroedge.core.contract import Head
from aeroedge.core.layer_report import read_layer_report
from aeroedge.core.manifest import EngineFolder
from aeroedge.core.stamp import Stamp
from aeroedge.models.catalog import Architecture
from aeroedge.models.checkpoint import Checkpoint, write_tensors
from aeroedge.tracking.ledger import Ledger
from aeroedge.training.run_folder import load_state
from aeroedge.video.outputs.geojson import GeoJsonWriter
from aeroedge.video.outputs.lines import json_line
from aeroedge.video.outputs.table import CsvWriter
from aeroedge.workflows.evaluate import Evaluation
from tests.support.pictures import assert_close, scene

STORED = Path(__file__).parent / "stored"
ENGINE = STORED / "engine-v1"


@pytest.mark.parametrize("folder", [STORED / f"engine-v{version}" for version in range(1, 6)])
def test_a_manifest_is_read_whole(folder):
    stored = json.loads((folder / "manifest.json").read_text())
    assert holds(json.loads(msgspec.json.encode(inspect_engine(folder))), stored)
    assert not inspect_engine(folder).tiles_by_default


def test_a_version_2_folder_runs_sparse_and_is_gated_again_on_its_check_frames():
    rebuilt = build_engine(STORED / "engine-v2", "rebuilt", precision="fp16", head="dense")
    assert (rebuilt.manifest.gate.verdict, rebuilt.manifest.gate.frames) == ("pass", "the folder's 5 check frames")
    assert_close(Detector(STORED / "engine-v2")(scene()), Detector(rebuilt.path)(scene()))


def test_a_version_3_folder_runs_and_rebuilds_from_its_tuned_table():
    rebuilt = build_engine(STORED / "engine-v3", "rebuilt", precision="int8")
    assert rebuilt.manifest.calibration_method == "mse, fine-tuned" and rebuilt.manifest.gate.verdict == "pass"
    assert Path("rebuilt/calibration.json").read_bytes() == (STORED / "engine-v3" / "calibration.json").read_bytes()
    assert_close(Detector(STORED / "engine-v3", backend="onnxruntime")(scene()), Detector("rebuilt")(scene()), 0.7, 0.7)


def test_a_version_4_folder_runs_and_rebuilds_from_its_request_and_its_gated_graph():
    stored = EngineFolder.open(STORED / "engine-v4")
    rebuilt = build_engine(stored.path, "rebuilt", backend="onnxruntime").manifest
    assert (rebuilt.sha256["model.onnx"], rebuilt.gate) == (stored.manifest.sha256["model.onnx"], stored.manifest.gate)
    assert_close(Detector(stored.path, backend="onnxruntime")(scene()), Detector("rebuilt")(scene()))
    layers = json.loads(stored.file("layers.json").read_text())
    assert layers.items() <= json.loads(msgspec.json.encode(read_layer_report(stored))).items()


def test_a_version_5_folder_runs_and_rebuilds_with_its_familys_settings():
    stored, rebuilt = Detector(STORED / "engine-v5"), Detector(build_engine(STORED / "engine-v5", "rebuilt").path)
    assert rebuilt.manifest.contract == stored.manifest.contract
    assert (stored.manifest.contract.input.placement, stored.iou) == ("corner", 0.45)
    assert_close(rebuilt(scene()), stored(scene()))


def test_a_head_that_was_stored_with_no_kind_has_its_own():
    assert [inspect_engine(STORED / f"engine-v{n}").contract.head.kind for n in (1, 2)] == ["grid", "sparse"]
    own_decoding = '{"class_names": ["car"], "cell_count": 9, "strides": [], "needs_nms": true}'
    assert msgspec.json.decode(own_decoding, type=Head).kind == "boxes"


@pytest.mark.parametrize("calibration", [None, STORED / "table-v1.cache"])
def test_a_version_1_folder_runs_and_rebuilds_from_its_tables(calibration):
    rebuilt = build_engine(ENGINE, "rebuilt", precision="int8", calibration=calibration)
    assert_close(Detector(rebuilt.path)(scene()), Detector(ENGINE)(scene()), share=0.7, iou=0.7)


def test_a_version_1_benchmark_report_is_read_whole():
    benchmark_engines(STORED / "benchmark-v1.json", "out")
    assert holds(
        json.loads(Path("out/report.json").read_text()), json.loads((STORED / "benchmark-v1.json").read_text())
    )


def test_a_version_1_evaluation_report_is_read_whole():
    text = (STORED / "evaluation-v1.json").read_text()
    assert (
        json.loads(text).items() <= json.loads(msgspec.json.encode(msgspec.json.decode(text, type=Evaluation))).items()
    )


def test_maps_tables_and_json_lines_keep_every_field_that_they_have_had():
    found = Detections(np.array([[1, 2, 3, 4]]), np.array([0.5]), np.array([0]), False, *np.array([[7], [47], [8]]))
    stamp = Stamp(3, "csi://0", 0.1, 1.8e9, 2, 0.0)
    objects = Ledger("camera", ["car"], iter(()), keeps_crops=False).update(None, stamp, found, 0.1)
    for writer in (GeoJsonWriter(Path("map.geojson")), CsvWriter(Path("table.csv"))):
        with closing(writer):
            writer.write(Result("camera", None, stamp, found, ["car"], objects))
            writer.finish()
    new, old = (path.read_text(encoding="utf-8").splitlines() for path in (Path("table.csv"), STORED / "table-v1.csv"))
    assert all(line.startswith(start) for line, start in zip(new, old, strict=True))
    assert holds(json.loads(Path("map.geojson").read_text()), json.loads((STORED / "map-v1.geojson").read_text()))
    assert holds(json.loads(json_line(stamp, found, ["car"])), json.loads((STORED / "line.jsonl").read_text()))


def holds(new, old):
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def test_version_1_checkpoints_and_run_states_are_read_whole():
    """Whole files are megabytes each, so their headers are stored, and a hash of the tensors' names and shapes."""
    stored = json.loads((STORED / "checkpoint-v1.json").read_text())
    for name, layout in stored["tensor_layouts"].items():
        tensors = Architecture(name).network(10).state_dict()
        assert (
            hashlib.sha256(repr(sorted((k, tuple(x.shape)) for k, x in tensors.items())).encode()).hexdigest() == layout
        )
    write_tensors(Path("old.safetensors"), tensors, "aeroedge", stored["checkpoint"])
    write_tensors(Path("state.safetensors"), {}, "aeroedge-run", stored["run"])
    read = {
        "checkpoint": Checkpoint.load(Path("old.safetensors")).description,
        "run": load_state(Path(), stored["run"]["job"])[0],
    }
    for kind, description in read.items():
        assert holds(json.loads(msgspec.json.encode(description)), stored[kind])


def test_a_run_state_from_before_a_setting_existed_resumes_only_with_its_default():
    run = json.loads((STORED / "checkpoint-v1.json").read_text())["run"]
    write_tensors(Path("state.safetensors"), {}, "aeroedge-run", run)
    assert load_state(Path(), run["job"] | {"freeze": 0, "scales": [1.0]})[0].steps == run["steps"]
    with pytest.raises(InputError, match="freeze was 0 and is now 1"):
        load_state(Path(), run["job"] | {"freeze": 1})


def test_a_version_2_checkpoint_with_nms_is_read_whole():
    stored = json.loads((STORED / "checkpoint-v2.json").read_text())
    tensors = Architecture("aero-yolo26n").network(4).state_dict()
    one_head = {name: tensor for name, tensor in tensors.items() if not name.startswith("teacher.")}
    write_tensors(Path("old.safetensors"), one_head, "aeroedge", stored)
    checkpoint = Checkpoint.load(Path("old.safetensors"))
    assert checkpoint.contract.head.needs_nms
    assert holds(json.loads(msgspec.json.encode(checkpoint.description)), stored)
