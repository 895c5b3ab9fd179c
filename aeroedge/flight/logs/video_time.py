"""When, by a log's clock, a video's frame was taken."""

import math
from datetime import datetime, timezone
from pathlib import Path

from aeroedge.core.errors import InputError
from aeroedge.core.frame import Frame
from aeroedge.core.option_names import option

_LATEST_UNIX_S = 2**32  # a damaged log may have a time that datetime cannot hold


def time_in_video_s(frame: Frame, log: Path) -> float:
    if frame.time_s is None:
        source = frame.source if frame.source else "this frame"
        raise InputError(f"{log} places frames by their times, and {source} has none.")
    if frame.clock_s is not None:
        raise InputError(f"{log} can place only a video file. For a live camera, give a MAVLink address.")
    return frame.time_s


def start_unix_s(video_start: str | float | None, log: Path, first_pose_s: float) -> float:
    """`video_start` is a number of seconds after the log's first pose, or an ISO 8601 time with its zone."""
    start_s = None if video_start is None else _parse_start_s(video_start, first_pose_s)
    if start_s is not None:
        return start_s
    given = "missing" if video_start is None else repr(video_start)
    first_pose = datetime.fromtimestamp(min(first_pose_s, _LATEST_UNIX_S), timezone.utc)
    raise InputError(
        f"{option('video_start')} is {given}. It says when the video's first frame was taken: in seconds after the "
        f"first pose in {log}, or as a time with its zone. "
        f"That pose is at {first_pose.isoformat(timespec='milliseconds')}."
    )


def _parse_start_s(video_start: str | float, first_pose_s: float) -> float | None:
    try:
        if isinstance(video_start, str) and ":" in video_start:
            moment = datetime.fromisoformat(video_start.upper().replace("Z", "+00:00"))  # Python 3.10 knows no Z
            return moment.timestamp() if moment.tzinfo else None
        offset_s = float(video_start)
    except ValueError:
        return None
    return first_pose_s + offset_s if math.isfinite(offset_s) else None
