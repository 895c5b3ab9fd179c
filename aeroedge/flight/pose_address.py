"""What --pose names."""

import re
from pathlib import Path
from typing import NamedTuple

from aeroedge.core.errors import InputError


class PoseAddress(NamedTuple):
    place: str  # a link's address, or a file
    system: int | None = None  # the aircraft's MAVLink id

    @classmethod
    def of(cls, pose: str | Path) -> "PoseAddress":
        """It may end in ?system=2."""
        if not (match := re.fullmatch(r"(.*)\?system=(.*)", str(pose), re.IGNORECASE)):
            return cls(str(pose))
        if not (re.fullmatch("[0-9]{1,3}", match[2]) and 1 <= int(match[2]) <= 255):
            raise InputError(f"?system= is {match[2]!r}. Give the aircraft's MAVLink system id, from 1 to 255.")
        return cls(match[1], int(match[2]))

    @property
    def is_file(self) -> bool:
        return Path(self.place).is_file()

    @property
    def is_subtitles(self) -> bool:
        return self.is_file and self.place.lower().endswith(".srt")
