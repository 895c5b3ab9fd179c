"""A recipe: the build options that suit one board, as a TOML file."""

from pathlib import Path
from typing import Any

import msgspec

from aeroedge.core.errors import InputError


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
    """Keywords for `build_engine`. Keys may be written as the command's options are, with hyphens."""
    try:
        written = msgspec.toml.decode(Path(path).read_text(encoding="utf-8-sig").lower())
        recipe = msgspec.convert({key.replace("-", "_"): value for key, value in written.items()}, _Recipe)
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise InputError(
            f"Cannot read the recipe {path}: {error}. It is TOML, and may set {', '.join(_Recipe.__struct_fields__)}."
        ) from error
    return msgspec.to_builtins(recipe)
