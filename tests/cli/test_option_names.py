"""A message names an option as its caller would type it."""

import ast
import inspect
import re

import pytest
import typer

import aeroedge
from aeroedge.cli.main import app
from aeroedge.core.option_names import named_as_flags, option
from aeroedge.training.settings import Settings
from tests.support.native import ROOT

LIBRARY = [path for path in sorted((ROOT / "aeroedge").rglob("*.py")) if path.parent.name != "cli"]
FLAGS = {
    flag
    for command in typer.main.get_command(app).commands.values()
    for parameter in command.params
    for flag in (*parameter.opts, *parameter.secondary_opts)
    if flag.startswith("--")
}


@pytest.mark.parametrize(
    ("arguments", "as_keyword", "as_flag"),
    [
        (("val",), "`val`", "--val"),
        (("class_map",), "`class_map`", "--map"),
        (("precision", "fp16"), 'precision="fp16"', "--precision fp16"),
        (("workspace_mb", 1), "workspace_mb=1", "--workspace-mb 1"),
        (("tile", True), "tile=True", "--tile"),
        (("tile", False), "tile=False", "--no-tile"),
        (("frame_hw", (1080, 1920)), "frame_hw=(1080, 1920)", "--frame 1920x1080"),
    ],
)
def test_both_spellings(arguments, as_keyword, as_flag):
    with named_as_flags():
        assert option(*arguments) == as_flag
    assert option(*arguments) == as_keyword


def text_of(part):
    """Of one part of an f-string. An engine folder's `rebuild_hint` ends in a whole command."""
    if isinstance(part, ast.Constant):
        return part.value
    return "aeroedge build-engine {}" if "rebuild_hint" in ast.unparse(part) else "{}"


def messages_in(path):
    """Each string that is not a docstring, with {} for what an f-string fills in."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    left_out = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
    left_out |= {id(part) for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            yield "".join(map(text_of, node.values))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in left_out:
            yield node.value


def test_no_library_message_names_a_flag_outside_a_whole_command():
    found = []
    for path in LIBRARY:
        for message in messages_in(path):
            prose = re.split(r"\baeroedge [a-z-]+ |\btegrastats --", message)[0]
            if len(prose.split()) > 3 and FLAGS.intersection(re.findall(r"--[a-z][a-z0-9-]*", prose)):
                found.append(f"{path.name}: {message}")
    assert not found


def test_each_option_that_a_message_names_is_a_real_keyword_and_a_real_flag():
    functions = [getattr(aeroedge, name) for name in aeroedge.__all__ if not name.endswith(("Error", "__"))]
    keywords = {keyword for function in [*functions, Settings] for keyword in inspect.signature(function).parameters}
    named = {name for path in LIBRARY for name in re.findall(r"\boption\(\s*[\"'](\w+)", path.read_text())}
    assert len(named) > 20
    assert named <= keywords
    with named_as_flags():
        assert {option(name).split()[0] for name in named} <= FLAGS
