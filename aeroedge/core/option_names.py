"""How a message names an option: as a flag on the command line, and as a keyword in a Python program."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

# The keywords whose flag is not just the same words with dashes.
_FLAGS = {
    "class_map": "--map",
    "duration_s": "--duration",
    "frame_hw": "--frame",
    "full_size": "--size full",
    "ground_error_m": "--ground-error",
    "ground_height_m": "--ground-height",
    "long_side": "--size",
    "needs_nms": "--nms",
    "size_hw": "--size",
}

_on_command_line = False  # one value for the process, since errors are also raised in its threads


@contextmanager
def named_as_flags() -> Iterator[None]:
    """The command line runs each command inside this."""
    global _on_command_line
    before = _on_command_line
    _on_command_line = True
    try:
        yield
    finally:
        _on_command_line = before


def option(keyword: str, value: str | float | tuple[int, int] | None = None) -> str:
    """An option, with a value if one is given, as this caller would type it. A pair is a height and a width.

    option("precision", "fp16") is `--precision fp16`, or `precision="fp16"` in Python.
    option("tile", False) is `--no-tile`, or `tile=False`.

    Call it when the message is made. In a module's constant it would run before the caller is known.
    """
    if _on_command_line:
        return _as_flag(keyword, value)
    return _as_keyword(keyword, value)


def _as_flag(keyword: str, value: str | float | tuple[int, int] | None) -> str:
    flag = _FLAGS.get(keyword, "--" + keyword.replace("_", "-"))
    if value is None or value is True:
        return flag
    if value is False:
        return flag.replace("--", "--no-")
    if isinstance(value, tuple):
        height, width = value
        return f"{flag} {width}x{height}"
    return f"{flag} {value}"


def _as_keyword(keyword: str, value: str | float | tuple[int, int] | None) -> str:
    if value is None:
        return f"`{keyword}`"
    if isinstance(value, str):
        return f"{keyword}={json.dumps(value, ensure_ascii=False)}"
    return f"{keyword}={value}"
