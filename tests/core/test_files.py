import subprocess
import sys
from pathlib import Path

import pytest

from aeroedge import InputError
from aeroedge.core.files import whole_file, whole_folder


def test_a_failed_write_leaves_the_old_file():
    Path("out").write_text("old")
    with pytest.raises(KeyboardInterrupt), whole_file(Path("out")) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("out", "old")]


def test_a_folder_is_replaced_and_the_users_files_carry_over():
    Path("f/notes").mkdir(parents=True)
    for name in ("ours", "stale", "notes/ours"):
        Path("f", name).write_text("old")
    with whole_folder(Path("f"), ["ours", "stale"]) as draft:
        (draft / "ours").write_text("new")
    found = {str(path): path.read_text() for path in Path().rglob("*") if path.is_file()}
    assert found == {"f/ours": "new", "f/notes/ours": "old"}


def test_an_interruption_between_the_two_renames_puts_the_old_folder_back(monkeypatch):
    Path("f").mkdir()
    Path("f/ours").write_text("old")
    rename = Path.rename

    def interrupted(path, target):
        if path.name == "new":
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt), whole_folder(Path("f"), ["ours"]):
        pass
    assert Path("f/ours").read_text() == "old"


@pytest.mark.parametrize("when", ["filling", "between the renames"])
def test_what_a_killed_writer_left_is_put_right_by_the_next(when):
    Path("f").mkdir()
    Path("f/ours").write_text("old")
    script = f"""
import os, pathlib
from aeroedge import InputError
from aeroedge.core.files import whole_folder
rename = pathlib.Path.rename
pathlib.Path.rename = lambda path, target: os._exit(9) if path.name == "new" else rename(path, target)
with whole_folder(pathlib.Path("f"), ["ours"]) as draft:
    (draft / "ours").write_text("half")
    {when == "filling"} and os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9
    with pytest.raises(KeyError), whole_folder(Path("f"), ["ours"]) as draft:
        assert not list(draft.iterdir())
        raise KeyError
    assert list(Path().iterdir()) == [Path("f")] and Path("f/ours").read_text() == "old"


def test_a_second_writer_is_refused_and_the_first_finishes():
    with whole_folder(Path("f"), ["ours"]) as draft:
        (draft / "ours").write_text("first")
        with pytest.raises(InputError, match="Another job is writing"), whole_folder(Path("./f"), ["ours"]):
            pass
    assert Path("f/ours").read_text() == "first" and list(Path().iterdir()) == [Path("f")]
