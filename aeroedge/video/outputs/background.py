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
_POLL_S = 0.05
# A long queue helps only a camera, which cannot wait. From files it would just hold many crops in memory, and
# for a writer that needs pixels, many frames.
_LONG_QUEUE_SIZE = 1024
_SHORT_QUEUE_SIZE = 3


class Writer:
    """An output. Its methods are called one at a time, on a thread of its own."""

    needs_frame = False  # if so it gets its own copy of the pixels, and may miss live frames while it is busy

    def write(self, result: Result) -> None:
        """Take one frame's results."""

    def sync(self) -> None:
        """Get what has been written onto the disk. It is called twice a second."""

    def finish(self) -> None:
        """Complete the output."""

    def close(self) -> None:
        """Free what it holds, finished or not."""


class WriterThread:
    """Runs a Writer behind a queue. When that is full, new results are dropped; if `lossless`, the caller waits."""

    def __init__(self, name: str, writer: Writer, *, lossless: bool) -> None:
        self.name = name
        self.failure: str | None = None  # the cause of the first error
        self.has_broken_pipe = False  # the reader at the other end has gone, and will not come back
        self._writer = writer
        self._lossless = lossless
        self._submitted_count = 0
        self._written_count = 0
        self._is_closing = False
        queue_size = _SHORT_QUEUE_SIZE if writer.needs_frame or lossless else _LONG_QUEUE_SIZE
        self._queue: queue.Queue[Result | None] = queue.Queue(queue_size)
        self._thread = threading.Thread(target=self._run, name="aeroedge-output", daemon=True)
        self._thread.start()

    @property
    def left_out(self) -> int:
        """How many frames were dropped or failed. Until it is closed, this includes those in the queue."""
        return self._submitted_count - self._written_count

    def submit(self, result: Result) -> None:
        self._submitted_count += 1
        if not self._lossless and self._queue.full():
            return
        frame = None
        if result.frame is not None and self._writer.needs_frame:
            frame = result.frame.copied()  # a camera needs its buffer back, and a callback may yet draw on the frame
        self._queue.put(replace(result, frame=frame))

    def close(self) -> None:
        """Wait for the queue to drain and the writer to finish. It may be called more than once."""
        self._is_closing = True
        with suppress(queue.Full):
            self._queue.put_nowait(None)  # wakes the thread
        self._thread.join(timeout=None if self._lossless else CLOSE_WITHIN_S)
        if self._thread.is_alive():
            self.failure = f"it was still being written after {CLOSE_WITHIN_S:.0f} s"

    def _run(self) -> None:
        last_sync_s = time.monotonic()
        while not (self._is_closing and self._queue.empty()):
            self._write_next()
            if time.monotonic() - last_sync_s >= SYNC_EVERY_S:
                last_sync_s = time.monotonic()
                self._try(self._writer.sync)
        self._try(self._writer.finish)
        self._try(self._writer.close)

    def _write_next(self) -> None:
        try:
            result = self._queue.get(timeout=_POLL_S)
        except queue.Empty:
            return
        if result is not None and self._try(self._writer.write, result):
            self._written_count += 1

    def _try(self, method: Callable[..., None], *arguments: Any) -> bool:
        """Returns whether it succeeded. An error does not stop the thread, since a full disk may get room again."""
        try:
            method(*arguments)
        except Exception as error:
            self._record_failure(error)
            return False
        return True

    def _record_failure(self, error: Exception) -> None:
        if isinstance(error, BrokenPipeError):
            self.has_broken_pipe = True
        if self.failure:
            return
        # Our own errors wrap the system's in advice. Only the system's words are wanted here.
        cause = error.__cause__ or error
        self.failure = getattr(cause, "strerror", None) or first_line(error)
        if not self._lossless:  # a lossless run stops, and reports the failure itself
            warn(f"Cannot write {self.name}: {self.failure}.")
