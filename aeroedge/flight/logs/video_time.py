"""When, by a log's clock, a video's frame was taken."""

import math
from datetime import datetime, timezone
from pathlib import Path

from aeroedge.core.errors import InputError
from aeroedge.core.frame import Frame


def time_in_video_s(frame: Frame, log: Path) -> float:
    if frame.time_s is None:
        raise InputError(f"{log} places frames by their times, and {frame.source or 'this frame'} has none.")
    if frame.clock_s is not None:
        raise InputError(f"{log} can place only a video file. For a live camera, give a MAVLink address.")
    return frame.time_s


def start_unix_s(video_start: str | float | None, path: Path, first_s: float) -> float:
    try:
        if isinstance(video_start, str) and ":" in video_start:
            if (moment := datetime.fromisoformat(video_start.upper().replace("Z", "+00:00"))).tzinfo:
                return moment.timestamp()
        elif video_start is not None and math.isfinite(float(video_start)):
            return first_s + float(video_start)
    except ValueError:
        pass
    first = datetime.fromtimestamp(min(first_s, 2**32), timezone.utc).isoformat(timespec="milliseconds")
    raise InputError(
        f"--video-start is {'missing' if video_start is None else repr(video_start)}. It says when the video's first "
        f"frame was taken: in seconds after the first pose in {path}, or as a time with its zone. "
        f"That pose is at {first}."
    )
