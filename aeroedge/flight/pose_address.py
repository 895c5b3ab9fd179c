"""The value of the `pose` option: where poses come from, and from which aircraft."""

import re
from pathlib import Path
from typing import NamedTuple

from aeroedge.core.errors import InputError

_MAX_SYSTEM_ID = 255  # it is one byte, and 0 means all systems


class PoseAddress(NamedTuple):
    target: str  # a link's address, or a file's path
    system_id: int | None = None  # the aircraft's, in MAVLink

    @classmethod
    def of(cls, pose: str | Path) -> "PoseAddress":
        """It may end in ?system=2."""
        match = re.fullmatch(r"(.*)\?system=(.*)", str(pose), re.IGNORECASE)
        if not match:
            return cls(str(pose))
        target, system = match.groups()
        is_number = re.fullmatch("[0-9]{1,3}", system) is not None
        if not (is_number and 1 <= int(system) <= _MAX_SYSTEM_ID):
            raise InputError(
                f"?system= is {system!r}. Give the aircraft's MAVLink system id, from 1 to {_MAX_SYSTEM_ID}."
            )
        return cls(target, int(system))

    @property
    def is_file(self) -> bool:
        return Path(self.target).is_file()

    @property
    def is_subtitles(self) -> bool:
        return self.is_file and self.target.lower().endswith(".srt")

    @property
    def is_log(self) -> bool:
        return self.is_file and not self.is_subtitles
