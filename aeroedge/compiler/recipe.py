"""A recipe: the build options that suit one board, as a TOML file."""

from pathlib import Path
from typing import Any

import msgspec

from aeroedge.core.files import read_toml


class _Recipe(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The build checks the values."""

    backend: str | None = None
    precision: str | None = None
    head: str | None = None
    method: str | None = None
    batch: int | None = None
    max_frames: int | None = None
    workspace_mb: int | None = None


def read_recipe(path: str | Path) -> dict[str, Any]:
    """Keywords for `build_engine`."""
    return msgspec.to_builtins(read_toml(path, _Recipe, "recipe"))
