"""Poses from a ground station's telemetry log, for a video that was recorded on the same flight."""

import math
from collections.abc import Generator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from pymavlink.dialects.v20 import common as dialect

from aeroedge.core.errors import InputError
from aeroedge.core.frame import Frame
from aeroedge.flight.aircraft import ATTITUDE, GIMBAL, POSITION, Aircraft
from aeroedge.flight.camera import Camera
from aeroedge.flight.pose import Pose

_READ_AHEAD_S = 2.0
_STAMP_BYTES, _HEADER_BYTES = 8, 3
_OVERHEAD_BYTES = {dialect.PROTOCOL_MARKER_V1: 8, dialect.PROTOCOL_MARKER_V2: 12}
_WANTED = {getattr(dialect, f"MAVLINK_MSG_ID_{name}") for name in (POSITION, ATTITUDE, GIMBAL)}


class LoggedPoses:
    """The log is read along with the video, so memory does not grow with it and its clock's drift is followed."""

    _read_s: float
    _asked_s: float

    def __init__(self, path: Path, camera: Camera, video_start: str | float | None) -> None:
        self._path, self._mount = path, camera.mount
        self._rewind()
        if not (first := next(self._messages, None)):
            raise InputError(f"{path} holds no {POSITION} or {ATTITUDE}. Give the .tlog that the ground station saved.")
        self._start_s = _unix_time_s(video_start, path, first[0])
        self._rewind()

    def pose_of(self, frame: Frame) -> Pose:
        if frame.time_s is None:
            raise InputError(f"{self._path} places frames by their times, and {frame.source or 'this frame'} has none.")
        if frame.clock_s is not None:
            raise InputError(f"{self._path} can place only a video file. For a live camera, give a MAVLink address.")
        time_s = self._start_s + frame.time_s
        if time_s < self._asked_s - _READ_AHEAD_S:
            self._rewind()
        self._asked_s = time_s
        while self._read_s < time_s + _READ_AHEAD_S:
            self._read_s, message = next(self._messages, (math.inf, None))
            if message:
                self._aircraft.hear(message, self._read_s)
        return self._aircraft.pose_at(time_s)

    def close(self) -> None:
        self._messages.close()

    def _rewind(self) -> None:
        self._messages, self._aircraft = _read(self._path), Aircraft(self._mount)
        self._read_s = self._asked_s = -math.inf


def _read(path: Path) -> Generator[tuple[float, Any], None, None]:
    """A record is a Unix time in microseconds and one packet. After damage, the next whole record is looked for.

    mavutil's reader would decode every message, and switches the whole process's MAVLink version as it goes.
    """
    mav = dialect.MAVLink(None)
    with path.open("rb") as file:
        while len(head := file.read(_STAMP_BYTES + _HEADER_BYTES)) == _STAMP_BYTES + _HEADER_BYTES:
            marker, length, flags = head[_STAMP_BYTES:]
            if marker not in _OVERHEAD_BYTES or head[0]:  # a real time starts with a zero byte
                file.seek(1 - len(head), 1)
                continue
            is_v2 = marker == dialect.PROTOCOL_MARKER_V2
            size = _OVERHEAD_BYTES[marker] + length + dialect.MAVLINK_SIGNATURE_BLOCK_LEN * (is_v2 and flags & 1)
            packet = head[_STAMP_BYTES:] + file.read(size - _HEADER_BYTES)
            if int.from_bytes(packet[7:10] if is_v2 else packet[5:6], "little") in _WANTED:
                try:
                    yield int.from_bytes(head[:_STAMP_BYTES], "big") / 1e6, mav.decode(bytearray(packet))
                except dialect.MAVError:
                    continue


def _unix_time_s(video_start: str | float | None, path: Path, first_s: float) -> float:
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
