"""Files written by each released format version must open for good. Add to tests/stored; never change what is there."""

import json
from pathlib import Path

import msgspec
import pytest

from aeroedge import Detector, build_engine, inspect_engine
from tests.support.pictures import assert_close, scene

STORED = Path(__file__).parent / "stored"
ENGINE = STORED / "engine-v1"


def test_a_version_1_manifest_is_read_whole():
    stored = json.loads((ENGINE / "manifest.json").read_text())
    assert stored.items() <= json.loads(msgspec.json.encode(inspect_engine(ENGINE))).items()


@pytest.mark.parametrize("calibration", [None, STORED / "table-v1.cache"])
def test_a_version_1_folder_runs_and_rebuilds_from_its_tables(calibration):
    rebuilt = build_engine(ENGINE, "rebuilt", precision="int8", calibration=calibration)
    assert_close(Detector(rebuilt.path)(scene()), Detector(ENGINE)(scene()), share=0.7, iou=0.7)
