"""A recipe: the build options that suit one board, as a TOML file."""

from pathlib import Path
from typing import Any

import msgspec

from aeroedge.core.errors import InputError
from aeroedge.core.files import read_toml

_SHIPPED_RECIPES = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}


class _Recipe(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Only the names and types are checked here. The build checks the values."""

    backend: str | None = None
    precision: str | None = None
    head: str | None = None
    method: str | None = None
    batch: int | None = None
    max_frames: int | None = None
    workspace_mb: int | None = None
    fps: float | None = None
    sizes: list[int] | None = None


def read_recipe(recipe: str | Path) -> dict[str, Any]:
    """Keywords for `build_engine`, from a shipped recipe's name or from a file."""
    path = _SHIPPED_RECIPES.get(str(recipe).lower(), Path(recipe))
    if not path.exists():
        raise InputError(f"There is no recipe {recipe}. Give a TOML file, or one of {', '.join(_SHIPPED_RECIPES)}.")
    return msgspec.to_builtins(read_toml(path, _Recipe, "recipe"))
