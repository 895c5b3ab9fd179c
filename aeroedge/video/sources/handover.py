"""The one frame that waits between a camera's thread and its reader."""

import logging
import threading
from dataclasses import replace

from aeroedge.core.frame import Frame

_log = logging.getLogger("aeroedge")


class Handover:
    """It numbers the frames. A live one (it has `clock_s`) replaces the one that waits; any other waits its turn."""

    def __init__(self, name: str) -> None:
        self.count, self.is_wanted = 0, True
        self._name, self._changed = name, threading.Condition()
        self._frame: Frame | None = None
        self._ended, self._is_lost = False, False
        self._failure: Exception | None = None
        self._first_s = self._last_s = self._gap_s = 0.0
        self._last_taken = -1

    def give(self, frame: Frame) -> None:
        with self._changed:
            if frame.clock_s is None:
                self._changed.wait_for(lambda: not (self._frame and self.is_wanted))
            else:
                clock_s = max(frame.clock_s, self._last_s)
                if self._is_lost:
                    self._gap_s += clock_s - self._last_s
                    _log.warning("Rejoined %s after %.1f s.", self._name, clock_s - self._last_s)
                self._first_s, self._last_s, self._is_lost = self._first_s or clock_s, clock_s, False
                frame = replace(frame, clock_s=clock_s, time_s=round(clock_s - self._first_s, 6))
            self._frame = replace(frame, index=self.count, source=self._name) if self.is_wanted else None
            self.count += 1
            self._changed.notify_all()

    def take(self, timeout_s: float) -> Frame | None:
        with self._changed:
            self._changed.wait_for(lambda: self._frame or self._ended, timeout_s)
            frame, self._frame = self._frame, None
            if frame:
                frame = replace(frame, dropped=frame.index - self._last_taken - 1, gap_s=round(self._gap_s, 3))
                self._last_taken, self._gap_s = frame.index, 0.0
                self._changed.notify_all()
            return frame

    def lose(self) -> None:
        with self._changed:
            self._frame, self._is_lost = None, True

    def end(self, failure: Exception | None) -> None:
        with self._changed:
            self._ended, self._failure = True, failure
            self._changed.notify_all()

    def is_over(self) -> bool:
        """Once the last frame has been taken. If the camera's thread failed, this raises its error."""
        with self._changed:
            if (is_over := self._ended and not self._frame) and self._failure:
                raise self._failure
            return is_over

    def abandon(self) -> None:
        with self._changed:
            self._frame, self.is_wanted = None, False
            self._changed.notify_all()
