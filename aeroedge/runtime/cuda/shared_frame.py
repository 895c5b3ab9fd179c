"""Putting one frame on the GPU once, for all of its tiles to read."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from aeroedge.core.errors import EngineError
from aeroedge.core.frame import Frame
from aeroedge.runtime.cuda.arrays import View, borrow
from aeroedge.runtime.cuda.driver import Device, current, new_stream, new_waiter
from aeroedge.runtime.cuda.uploader import FrameUploader


class SharedFrameBuffer:
    """A frame that several streams read. It holds one at a time, so callers take turns.

    It allocates no memory until it is used.
    """

    def __init__(self, owner: ExitStack, device: Device) -> None:
        self._context = device.context
        self._stream = new_stream(owner)
        self._uploader: FrameUploader | None = FrameUploader(owner, device, self._stream)  # None once closed
        self._wait = new_waiter(owner, self._stream)
        self._lock = threading.Lock()

    @contextmanager
    def uploaded(self, frame: Frame, regions: np.ndarray) -> Iterator[list[View]]:
        """The frame's planes on the GPU, valid only within these regions.

        Wait for all work that reads them before leaving the block.
        """
        with self._lock:
            if self._uploader is None:
                raise closed_error()
            borrowed = borrow(frame, self._stream)
            with current(self._context):
                if borrowed.gpu_planes:
                    views = self._uploader.from_gpu(borrowed.gpu_planes)
                else:
                    views = self._uploader.regions_from_host(frame, regions)
                self._wait()  # other streams will read it
            yield views

    def size_hw(self, frame: Frame) -> tuple[int, int]:
        with self._lock:
            if self._uploader is None:
                raise closed_error()
            return borrow(frame, self._stream).size_hw

    def close(self) -> None:
        """Wait for the present caller, and refuse any more. The owner frees the memory."""
        with self._lock:
            self._uploader = None


def closed_error() -> EngineError:
    return EngineError("This Detector was closed by another thread. Close it after its last frame.")
