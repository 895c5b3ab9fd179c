from pathlib import Path

import pytest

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
