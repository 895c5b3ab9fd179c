"""Putting one frame on the GPU once, for all of its tiles to read."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from aeroedge.core.errors import EngineError
from aeroedge.core.frame import Frame
from aeroedge.runtime.cuda.arrays import borrow
from aeroedge.runtime.cuda.driver import Device, current, new_stream, new_waiter
from aeroedge.runtime.cuda.intake import Intake


class Residence:
    """It holds one frame at a time, so callers take turns. It allocates nothing until it is used."""

    def __init__(self, owner: ExitStack, device: Device) -> None:
        self._context, self._stream = device.context, new_stream(owner)
        self._intake: Intake | None = Intake(owner, device, self._stream)
        self._wait = new_waiter(owner, self._stream)
        self._lock = threading.Lock()

    @contextmanager
    def holding(self, frame: Frame) -> Iterator[Frame]:
        """Wait for all work that reads the frame before leaving the block."""
        with self._lock:
            if self._intake is None:
                raise closed_error()
            borrowed, (height, _) = borrow(frame, self._stream)
            with current(self._context):
                views = self._intake.from_gpu(borrowed) if borrowed else self._intake.from_host(frame.planes, height)
                self._wait()  # other streams will read it
            yield replace(frame, planes=tuple(replace(view, stream=None) for view in views))

    def retire(self) -> None:
        with self._lock:
            self._intake = None


def closed_error() -> EngineError:
    return EngineError("This Detector was closed by another thread. Close it after its last frame.")
