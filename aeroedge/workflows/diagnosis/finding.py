"""What a check came to."""

from collections.abc import Callable
from typing import Literal

import msgspec


class Finding(msgspec.Struct, frozen=True):
    """`missing` is for what only some jobs need, and `failed` for what keeps an engine from running as it should."""

    state: Literal["ok", "missing", "failed"]
    detail: str
    fix: str = ""
    trace: str = ""


Checks = dict[str, Callable[[], Finding]]
