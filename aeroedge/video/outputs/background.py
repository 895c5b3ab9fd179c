"""Writing on a thread, so that a slow or full disk never stalls detection."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from aeroedge.core.errors import first_line
from aeroedge.core.notices import warn
from aeroedge.core.results import Result

SYNC_EVERY_S = 0.5
CLOSE_WITHIN_S = 5.0
_WAITING_RESULTS, _WAITING_PICTURES = 1024, 3  # a long queue only helps a camera; from files it would hoard crops


class Writer:
    """An output. Its methods are called in turn, on a thread of its own."""

    needs_frame = False  # if so it gets pixels of its own, and may miss live frames while it is busy

    def write(self, result: Result) -> None:
        """Take one frame's results."""

    def sync(self) -> None:
        """Get what has been written onto the disk. It is called twice a second."""

    def finish(self) -> None:
        """Complete the output."""

    def close(self) -> None:
        """Free what it holds, finished or not."""


class Background:
    """When too many frames wait, new ones are left out; unless `lossless`, when the caller waits instead."""

    def __init__(self, name: str, writer: Writer, lossless: bool) -> None:
        self.name, self._writer, self._lossless = name, writer, lossless
        self._offered = self._written = 0
        self.failure: str | None = None
        self.has_no_reader = False  # a pipe's other end has closed, and will not come back
        self._queue: queue.Queue[Result | None] = queue.Queue(
            _WAITING_PICTURES if writer.needs_frame or lossless else _WAITING_RESULTS
        )
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="aeroedge-output", daemon=True)
        self._thread.start()

    @property
    def left_out(self) -> int:
        """Frames, once it is closed."""
        return self._offered - self._written

    def offer(self, result: Result) -> None:
        self._offered += 1
        if self._lossless or not self._queue.full():
            # A camera needs its buffer back, and a callback may yet draw on the frame.
            frame = result.frame.copied() if result.frame and self._writer.needs_frame else None
            self._queue.put(replace(result, frame=frame))

    def close(self) -> None:
        self._closing = True
        with suppress(queue.Full):
            self._queue.put_nowait(None)  # wakes the thread
        self._thread.join(None if self._lossless else CLOSE_WITHIN_S)
        if self._thread.is_alive():
            self.failure = f"it was still being written after {CLOSE_WITHIN_S:.0f} s"

    def _run(self) -> None:
        synced_s = time.monotonic()
        while not (self._closing and self._queue.empty()):
            with suppress(queue.Empty):
                if item := self._queue.get(timeout=0.05):
                    self._written += self._attempt(self._writer.write, item)
            if time.monotonic() - synced_s >= SYNC_EVERY_S:
                synced_s = time.monotonic()
                self._attempt(self._writer.sync)
        self._attempt(self._writer.finish)
        self._attempt(self._writer.close)

    def _attempt(self, step: Callable[..., None], *arguments: Any) -> bool:
        """Every later step is tried too, since a full disk may be given room again."""
        try:
            step(*arguments)
        except Exception as error:
            self.has_no_reader |= isinstance(error, BrokenPipeError)
            if not self.failure:
                cause = error.__cause__ or error  # the system's own words, from under our advice
                self.failure = getattr(cause, "strerror", None) or first_line(error)
                if not self._lossless:
                    warn(f"Cannot write {self.name}: {self.failure}.")
            return False
        return True
