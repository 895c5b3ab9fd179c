"""A queue of one frame, between a camera's capture thread and the thread that reads it."""

import logging
import threading
from dataclasses import replace

from aeroedge.core.frame import Frame

_log = logging.getLogger("aeroedge")


class FrameQueue:
    """It fills in each frame's index and source, and a live frame's `time_s`, `dropped` and `gap_s`.

    For a live frame (one with `clock_s`) the queue is leaky: the new frame replaces the one that waits.
    For any other, `put` blocks until there is room, so none is dropped.
    """

    def __init__(self, source_name: str) -> None:
        self.frame_count = 0  # put so far, dropped ones included
        self.is_closed = False  # the reader wants no more frames
        self._source_name = source_name
        self._changed = threading.Condition()
        self._frame: Frame | None = None
        self._last_read_index = -1
        self._has_finished = False  # the capture thread has ended
        self._error: Exception | None = None
        self._is_disconnected = False
        self._first_clock_s = 0.0
        self._last_clock_s = 0.0
        self._gap_s = 0.0  # time spent disconnected since the last frame that was read

    # The capture thread's side

    def put(self, frame: Frame) -> None:
        with self._changed:
            if frame.clock_s is None:
                self._changed.wait_for(lambda: self._frame is None or self.is_closed)
            else:
                clock_s = self._advance_clock(frame.clock_s)
                frame = replace(frame, clock_s=clock_s, time_s=round(clock_s - self._first_clock_s, 6))
            if not self.is_closed:
                self._frame = replace(frame, index=self.frame_count, source=self._source_name)
            self.frame_count += 1
            self._changed.notify_all()

    def mark_disconnected(self) -> None:
        """Drop the waiting frame. The time until the next one counts as a gap."""
        with self._changed:
            self._frame = None
            self._is_disconnected = True

    def finish(self, error: Exception | None = None) -> None:
        with self._changed:
            self._has_finished = True
            self._error = error
            self._changed.notify_all()

    def _advance_clock(self, clock_s: float) -> float:
        """Record a live frame's arrival, and return its time, which never runs backwards."""
        clock_s = max(clock_s, self._last_clock_s)
        if self._is_disconnected:
            outage_s = clock_s - self._last_clock_s
            self._gap_s += outage_s
            self._is_disconnected = False
            _log.warning("Rejoined %s after %.1f s.", self._source_name, outage_s)
        if not self._first_clock_s:
            self._first_clock_s = clock_s
        self._last_clock_s = clock_s
        return clock_s

    # The reader's side

    def get(self, timeout_s: float) -> Frame | None:
        """None if no frame comes in time."""
        with self._changed:
            self._changed.wait_for(lambda: self._frame is not None or self._has_finished, timeout_s)
            if self._frame is None:
                return None
            dropped = self._frame.index - self._last_read_index - 1
            frame = replace(self._frame, dropped=dropped, gap_s=round(self._gap_s, 3))
            self._frame = None
            self._last_read_index = frame.index
            self._gap_s = 0.0
            self._changed.notify_all()
            return frame

    def is_exhausted(self) -> bool:
        """Whether the last frame has been read. If the capture thread failed, this raises its error at that point."""
        with self._changed:
            if not self._has_finished or self._frame is not None:
                return False
            if self._error:
                raise self._error
            return True

    def close(self) -> None:
        with self._changed:
            self._frame = None
            self.is_closed = True
            self._changed.notify_all()
