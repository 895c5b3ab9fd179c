"""Which frame a result belongs to, without its pixels."""

import time
from typing import NamedTuple

from aeroedge.core.files import as_utf8
from aeroedge.core.frame import Frame


class Stamp(NamedTuple):
    frame: int
    source: str | None
    time_s: float | None
    unix_time_s: float | None  # of the capture; live sources only
    dropped: int
    gap_s: float

    @classmethod
    def of(cls, frame: Frame, video_delay_s: float = 0.0) -> "Stamp":
        unix_time_s = None
        if frame.clock_s is not None:
            age_s = time.monotonic() - frame.clock_s + video_delay_s
            unix_time_s = round(time.time() - age_s, 4)
        source = None if frame.source is None else as_utf8(frame.source)
        return cls(frame.index, source, frame.time_s, unix_time_s, frame.dropped, frame.gap_s)
