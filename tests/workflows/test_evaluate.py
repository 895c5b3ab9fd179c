import json
from pathlib import Path

import cv2
import numpy as np
import pytest

import aeroedge
from aeroedge import Detections, InputError
from aeroedge.data.formats.visdrone import CLASS_NAMES
from aeroedge.data.scenes import write_scenes
from aeroedge.evaluation.matching import match
from aeroedge.evaluation.overlays import class_activation
from aeroedge.evaluation.scores import score
from aeroedge.workflows.scored_model import open_for_scoring

SIZE_HW = (160, 256)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    write_scenes(folder := tmp_path_factory.mktemp("scenes"), 4, SIZE_HW, 0)
    return folder


def test_the_report_its_pictures_and_the_robustness_table(scenes):
    Path("report").mkdir()
    Path("report/worst_6.jpg").touch()
    evaluation = aeroedge.evaluate("starter", scenes, "report", size_hw=SIZE_HW, robustness=True)
    assert evaluation.map50 > 0.85
    assert list(evaluation.robustness) == ["low_light", "glare", "motion_blur", "rain", "fog"]
    assert 0 < evaluation.robustness["glare"].map50_95 < evaluation.map50_95
    stored = json.loads(Path("report/evaluation.json").read_text())
    assert (stored["format_version"], stored["map50"]) == (1, evaluation.map50)
    pictures = {"pr_curves.png", "confusion.png"} | {
        f"{kind}_{n}.jpg" for kind in ("worst", "heat") for n in range(1, 5)
    }
    assert {path.name for path in Path("report").iterdir()} == pictures | {"evaluation.json"}
    assert all(cv2.imread(f"report/{name}").std() > 10 for name in pictures)


def test_the_heat_lies_on_the_objects_of_a_letterboxed_frame(scenes):
    sample = aeroedge.read_dataset(scenes).samples[0]
    with open_for_scoring("starter", (256, 256), "cpu", None, None) as opened:
        heat = class_activation(opened.load_network(), opened.contract, sample.read())
    on_objects = np.zeros(SIZE_HW, bool)
    for x1, y1, x2, y2 in np.rint(sample.xyxy).astype(int):
        on_objects[y1:y2, x1:x2] = True
    assert heat[on_objects].mean() > 20 * heat[~on_objects].mean()


def test_a_submission_scores_as_the_model_does(scenes):
    assert aeroedge.write_submission("starter", scenes, "results", size_hw=SIZE_HW) == 4
    matches = []
    for sample in aeroedge.read_dataset(scenes).with_classes(CLASS_NAMES).samples:
        rows = np.loadtxt(f"results/{sample.path.stem}.txt", delimiter=",")
        assert (rows[:, 6:] == -1).all()
        xyxy = np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]])
        matches.append(match(sample, Detections(xyxy, rows[:, 4], rows[:, 5].astype(int) - 1)))
    expected = aeroedge.evaluate("starter", scenes, size_hw=SIZE_HW).map50_95
    assert score(matches, CLASS_NAMES).map50_95 == pytest.approx(expected, abs=0.005)
    with pytest.raises(InputError, match="same names as label files"):
        aeroedge.write_submission("starter", scenes, scenes)


def test_an_engine_with_other_classes_needs_a_mapping_whose_names_stay_text(cpu_engine, tmp_path):
    write_scenes(tmp_path / "d", 2, SIZE_HW, 0)
    Path("d/classes.txt").write_text("car\n_$\\frac{$\n")
    with pytest.raises(InputError, match="class_map"):
        aeroedge.evaluate(cpu_engine, "d")
    evaluation = aeroedge.evaluate(cpu_engine, "d", "report", class_map=[["_$\\frac{$", "bus"]])
    assert evaluation.scored_as == {"car": None, "_$\\frac{$": "_$\\frac{$"}
    assert Path("report/confusion.png").exists()
