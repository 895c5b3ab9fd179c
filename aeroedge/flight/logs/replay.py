"""Poses from a log, for a video that was recorded on the same flight."""

import math
from collections import deque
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

# How far past a frame the log is read.
_MIN_LOOKAHEAD_S = 2.0
_MAX_LOOKAHEAD_S = 30.0  # in search of the far side of a gap
_LOOKAHEAD_STEP_S = 1.0

_MAX_STEP_BACK_S = 2.0  # for a frame that is further back than this, the log is read again from its start
_START_DEVIATION_S = 0.15  # of `video_start`, and of a radio's delay

Entry = tuple[float, Any]  # a Unix time, and a MAVLink message from a .tlog or a Reading from an onboard log


class _Replay:
    """One pass through a log, which feeds its entries to `receiver`."""

    def __init__(self, path: Path, system_id: int | None) -> None:
        with path.open("rb") as file:
            header = file.read(max(len(dataflash.MAGIC), len(ulog.MAGIC)))
        self._entries: Generator[Entry, None, None]
        self.receiver: Senders | Aircraft
        if header.startswith(dataflash.MAGIC):
            self._entries = dataflash.read_dataflash(path)
            self.receiver = Aircraft(dataflash.READING_NAMES)
        elif header.startswith(ulog.MAGIC):
            self._entries = ulog.read_ulog(path)
            self.receiver = Aircraft(ulog.READING_NAMES)
        else:
            self._entries = read_tlog(path)
            self.receiver = Senders(system_id)
        self._peeked: deque[Entry] = deque()  # read from the file, and not yet fed to the receiver
        self._fed_until_s = -math.inf  # infinite once the log has ended

    def peek_first_pose_s(self) -> float | None:
        """The time of the first position or attitude. What is read on the way is kept, as opening a log is slow."""
        for time_s, content in self._entries:
            self._peeked.append((time_s, content))
            if _is_pose(content):
                return time_s
        return None

    def read_past(self, time_s: float, camera: Camera) -> None:
        """Far enough that the camera's pose at this time can be interpolated."""
        self._feed_until(time_s + _MIN_LOOKAHEAD_S)
        while self._fed_until_s < time_s + _MAX_LOOKAHEAD_S and self._needs_more_for(time_s, camera):
            self._feed_until(self._fed_until_s + _LOOKAHEAD_STEP_S)

    def close(self) -> None:
        self._peeked.clear()
        self._entries.close()

    def _feed_until(self, time_s: float) -> None:
        feed = self.receiver.receive if isinstance(self.receiver, Senders) else self.receiver.take
        while self._fed_until_s < time_s:
            entry = self._peeked.popleft() if self._peeked else next(self._entries, None)
            if entry is None:
                self._fed_until_s = math.inf
                return
            self._fed_until_s, content = entry
            feed(content, self._fed_until_s)

    def _needs_more_for(self, time_s: float, camera: Camera) -> bool:
        receiver = self.receiver
        candidates = receiver.candidate_aircraft() if isinstance(receiver, Senders) else [receiver]
        for aircraft in candidates:
            for timeline in aircraft.timelines_for(camera):
                if len(timeline) > 0 and timeline.needs_more_for(time_s):
                    return True
        return False


class LoggedPoses:
    """The log is read along with the video, so that the drift of its clock is followed."""

    def __init__(self, path: Path, camera: Camera, video_start: str | float | None, system_id: int | None) -> None:
        self._path = path
        self._camera = camera
        self._system_id = system_id
        self._last_frame_s = -math.inf
        self._replay = _Replay(path, system_id)
        try:
            self._video_start_s = start_unix_s(video_start, path, self._first_pose_s())
        except BaseException:
            self.close()
            raise

    def pose_of(self, frame: Frame) -> Pose:
        time_s = self._video_start_s + time_in_video_s(frame, self._path)
        if time_s < self._last_frame_s - _MAX_STEP_BACK_S:
            self._replay.close()
            self._replay = _Replay(self._path, self._system_id)
        self._last_frame_s = time_s
        self._replay.read_past(time_s, self._camera)
        return self._replay.receiver.pose_at(time_s, self._camera, self._camera.time_deviation_s(_START_DEVIATION_S))

    def close(self) -> None:
        self._replay.close()

    def _first_pose_s(self) -> float:
        first_pose_s = self._replay.peek_first_pose_s()
        if first_pose_s is None:
            raise InputError(
                f"{self._path} holds no position or attitude. Give a ground station's .tlog, ArduPilot's .bin, "
                "PX4's .ulg or DJI's .srt."
            )
        return first_pose_s


def _is_pose(content: Any) -> bool:
    is_reading = isinstance(content, tuple)
    if is_reading:
        return isinstance(content, Position | Attitude)
    return content.get_type() in (POSITION, ATTITUDE)
