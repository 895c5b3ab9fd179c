"""Poses from a log, for a video that was recorded on the same flight."""

import math
from collections.abc import Generator
from pathlib import Path
from typing import Any

from aeroedge.core.errors import InputError
from aeroedge.core.frame import Frame
from aeroedge.flight.aircraft import Aircraft
from aeroedge.flight.camera import Camera
from aeroedge.flight.logs import dataflash, ulog
from aeroedge.flight.logs.tlog import read_tlog
from aeroedge.flight.logs.video_time import start_unix_s, time_in_video_s
from aeroedge.flight.messages import ATTITUDE, POSITION, Senders
from aeroedge.flight.pose import Pose
from aeroedge.flight.readings import Attitude, Position

_LEAST_AHEAD_S, _MOST_AHEAD_S = 2.0, 30.0  # how far past a frame the log is read
_START_DEVIATION_S = 0.15  # of --video-start, and of a radio's delay


class LoggedPoses:
    """The log is read along with the video, so that its clock's drift is followed."""

    _entries: Generator[tuple[float, Any], None, None]  # each with its Unix time: MAVLink messages, or else readings
    _listener: Senders | Aircraft
    _read_s: float
    _asked_s: float

    def __init__(self, path: Path, camera: Camera, video_start: str | float | None, system: int | None) -> None:
        self._path, self._camera, self._system = path, camera, system
        self._rewind()
        first_s = next((time_s for time_s, entry in self._entries if _is_a_pose(entry)), None)
        self.close()
        if first_s is None:
            raise InputError(
                f"{path} holds no position or attitude. Give a ground station's .tlog, ArduPilot's .bin, PX4's .ulg "
                "or DJI's .srt."
            )
        self._start_s = start_unix_s(video_start, path, first_s)
        self._rewind()

    def pose_of(self, frame: Frame) -> Pose:
        time_s = self._start_s + time_in_video_s(frame, self._path)
        if time_s < self._asked_s - _LEAST_AHEAD_S:
            self.close()
            self._rewind()
        self._asked_s = time_s
        self._read_until(time_s + _LEAST_AHEAD_S)
        while self._read_s < time_s + _MOST_AHEAD_S and self._lacks_readings_after(time_s):
            self._read_until(self._read_s + 1)
        return self._listener.pose_at(time_s, self._camera, self._camera.time_deviation_s(_START_DEVIATION_S))

    def close(self) -> None:
        self._entries.close()

    def _rewind(self) -> None:
        with self._path.open("rb") as file:
            start = file.read(8)
        if start.startswith(dataflash.START):
            self._entries, self._listener = dataflash.read_dataflash(self._path), Aircraft(dataflash.NAMES)
        elif start.startswith(ulog.START):
            self._entries, self._listener = ulog.read_ulog(self._path), Aircraft(ulog.NAMES)
        else:
            self._entries, self._listener = read_tlog(self._path), Senders(self._system)
        self._read_s = self._asked_s = -math.inf

    def _read_until(self, time_s: float) -> None:
        take = self._listener.hear if isinstance(self._listener, Senders) else self._listener.take
        while self._read_s < time_s:
            self._read_s, entry = next(self._entries, (math.inf, None))
            if entry is not None:
                take(entry, self._read_s)

    def _lacks_readings_after(self, time_s: float) -> bool:
        listener = self._listener
        all_aircraft = listener.possible_aircraft() if isinstance(listener, Senders) else [listener]
        timelines = [timeline for aircraft in all_aircraft for timeline in aircraft.timelines_for(self._camera)]
        return any(timeline.boot_s and timeline.seconds_past(time_s) < 0 for timeline in timelines)


def _is_a_pose(entry: Any) -> bool:
    if isinstance(entry, tuple):
        return isinstance(entry, Position | Attitude)
    return entry.get_type() in (POSITION, ATTITUDE)
