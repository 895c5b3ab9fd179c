"""The result of a check."""

from collections.abc import Callable
from typing import Literal

import msgspec


class Finding(msgspec.Struct, frozen=True):
    """`missing` is for what only some jobs need, and `failed` for what keeps an engine from running as it should."""

    state: Literal["ok", "missing", "failed"]
    detail: str  # what was found
    fix: str = ""  # what to do about it
    trace: str = ""  # the traceback, if the check raised


Checks = dict[str, Callable[[], Finding]]  # by name, in the order in which they run
