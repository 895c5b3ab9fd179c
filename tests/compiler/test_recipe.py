import subprocess
import sys
from pathlib import Path

import pytest

from aeroedge import InputError, build_engine, inspect_engine, read_recipe
from tests.support.native import ROOT


@pytest.mark.parametrize("board", ["orin-nano", "orin-nx", "agx-orin", "rtx"])
def test_each_boards_recipe_builds(onnx_file, board):
    pytest.importorskip("tensorrt_rtx")
    recipe = read_recipe(ROOT / "engines" / f"{board}.toml")
    assert recipe == read_recipe(board.upper())
    assert build_engine(onnx_file, **recipe).manifest.plan.workspace_mb == recipe["workspace_mb"]


def test_the_commands_own_options_go_before_a_recipe_as_people_save_it(onnx_file):
    Path("mine.toml").write_bytes(b'\xef\xbb\xbfPrecision = "FP16"\r\n\r\nbatch = 2\r\nmax-frames = 9\r\n')
    command = ["build-engine", onnx_file, "-o", "engine", "--batch", "3", "--recipe", "mine.toml"]
    subprocess.run([sys.executable, "-m", "aeroedge", *command], check=True)
    assert (inspect_engine("engine").precision, inspect_engine("engine").contract.batch) == ("fp16", 3)


def test_an_unknown_recipe_lists_the_known():
    with pytest.raises(InputError, match="agx-orin, orin-nano, orin-nx, rtx"):
        read_recipe("orin")


@pytest.mark.parametrize(
    ("text", "message"), [("speed = 1", "unknown field"), ('batch = "two"', "int"), ("= 1", "line 1")]
)
def test_bad_recipes(text, message):
    Path("bad.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_recipe("bad.toml")
