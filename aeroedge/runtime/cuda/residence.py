"""Putting one frame on the GPU once, for all of its tiles to read."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from aeroedge.core.errors import EngineError
from aeroedge.core.frame import Frame
from aeroedge.runtime.cuda.arrays import View, borrow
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
    def holding(self, frame: Frame, regions: np.ndarray) -> Iterator[list[View]]:
        """The frame's planes, good within these regions. Wait for all work that reads them before leaving the block."""
        with self._lock:
            if self._intake is None:
                raise closed_error()
            views, _ = borrow(frame, self._stream)
            with current(self._context):
                on_gpu = self._intake.from_gpu(views) if views else self._intake.regions_from_host(frame, regions)
                self._wait()  # other streams will read it
            yield on_gpu

    def size_hw(self, frame: Frame) -> tuple[int, int]:
        with self._lock:
            if self._intake is None:
                raise closed_error()
            return borrow(frame, self._stream)[1]

    def retire(self) -> None:
        with self._lock:
            self._intake = None


def closed_error() -> EngineError:
    return EngineError("This Detector was closed by another thread. Close it after its last frame.")
