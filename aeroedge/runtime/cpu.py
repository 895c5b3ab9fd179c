"""The pipelines for machines without a GPU."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from queue import SimpleQueue
from typing import Any

import numpy as np

from aeroedge.core.contract import IMAGES, Contract
from aeroedge.core.detections import Detections
from aeroedge.core.frame import Frame, PixelFormat, as_frame, plane_shapes
from aeroedge.runtime.backends.base import HostNetwork, RegionBoxes
from aeroedge.runtime.decode import DecodeOptions, Decoder
from aeroedge.runtime.overflow import DenseFallback
from aeroedge.runtime.preprocess import Preprocessor, host_size_hw
from aeroedge.runtime.tiles import Tiling, detect_in_tiles


class _HostPipeline(ABC):
    """What both CPU pipelines share. backends/base.py describes the methods."""

    frames_in_flight = 1
    uses_cuda_graph = False
    batch: int

    @abstractmethod
    def submit(self, *frames: Frame) -> Callable[[], list[Detections]]: ...

    def size_hw(self, frame: Frame) -> tuple[int, int]:
        return host_size_hw(frame)

    def search(self, frame: Frame, regions: np.ndarray) -> RegionBoxes:
        tiles = [frame.cropped(*region) for region in regions.tolist()]  # views, not copies
        parts: list[Detections] = []
        pending: deque[Callable[[], list[Detections]]] = deque()
        try:
            for start in range(0, len(tiles), self.batch):
                pending.append(self.submit(*tiles[start : start + self.batch]))
                if len(pending) == self.frames_in_flight:
                    wait = pending.popleft()
                    parts += wait()
        finally:  # after an error too, nothing may still be reading the frame
            for wait in pending:
                parts += wait()
        return RegionBoxes.of(parts)

    def lend_planes(self, pixel_format: PixelFormat, size_hw: tuple[int, int]) -> tuple[np.ndarray, ...]:
        return tuple(np.zeros(shape, np.uint8) for shape in plane_shapes(pixel_format, size_hw))

    def close(self) -> None:  # noqa: B027
        """Host memory and threads go when the pipeline does."""


class CpuPipeline(_HostPipeline):
    """One network, run on the caller's thread."""

    def __init__(
        self,
        network: HostNetwork,
        contract: Contract,
        options: DecodeOptions,
        fallback: DenseFallback[HostNetwork] | None = None,
    ) -> None:
        self.batch = contract.batch
        self._network = network
        self._options = options
        self._fallback = fallback
        self._images = np.zeros(contract.shapes[IMAGES], np.float32)
        self._preprocessors = [Preprocessor(contract.input, image[None]) for image in self._images]
        self._decoder = Decoder(contract, options)
        self._lock = threading.Lock()  # there is one input buffer

    def submit(self, *frames: Frame) -> Callable[[], list[Detections]]:
        """The network runs now, and decoding when the result is asked for. The frames need not fill the batch."""
        with self._lock:
            letterboxes = [preprocess(frame) for preprocess, frame in zip(self._preprocessors, frames, strict=False)]
            decoder, outputs = self._run_network()
        logits, distances = outputs

        def decode() -> list[Detections]:
            return [decoder(logits[index], distances[index], letterbox) for index, letterbox in enumerate(letterboxes)]

        return decode

    def _run_network(self) -> tuple[Decoder, Sequence[np.ndarray]]:
        """The decoder that suits the network which ran, and that network's outputs."""
        if not self._fallback:
            return self._decoder, self._network(self._images)
        if not self._fallback.takes_next_frame():
            logits, distances = self._network(self._images)
            if not self._decoder.overflows(logits[0]):
                return self._decoder, (logits, distances)
            self._fallback.note_overflow()
        dense_decoder, dense_network = self._dense
        return dense_decoder, dense_network(self._images)

    @cached_property
    def _dense(self) -> tuple[Decoder, HostNetwork]:
        """Loaded at the first overflow, which many runs never have."""
        assert self._fallback
        return Decoder(self._fallback.contract, self._options), self._fallback.load_network()


class CpuPool(_HostPipeline):
    """Several pipelines at once, each on a thread, for the many tiles of a frame."""

    def __init__(self, pipelines: list[CpuPipeline]) -> None:
        self.batch = pipelines[0].batch
        self.frames_in_flight = 2 * len(pipelines)  # for each thread, one batch running and the next queued
        self._threads = ThreadPoolExecutor(len(pipelines))
        self._idle: SimpleQueue[CpuPipeline] = SimpleQueue()
        for pipeline in pipelines:
            self._idle.put(pipeline)

    def submit(self, *frames: Frame) -> Callable[[], list[Detections]]:
        future = self._threads.submit(self._detect, frames)
        return future.result

    def _detect(self, frames: tuple[Frame, ...]) -> list[Detections]:
        pipeline = self._idle.get()
        try:
            wait = pipeline.submit(*frames)
            return wait()
        finally:
            self._idle.put(pipeline)


def host_detector(
    network: HostNetwork,
    contract: Contract,
    options: DecodeOptions,
    tile: bool = False,
    *,
    overlap_px: int | None = None,
) -> Callable[[Any], Detections]:
    """A function from a Frame or a BGR image to detections: what Detector is, for a network that is already loaded.

    With `tile`, a large frame is searched in tiles of the network's input size. Tiling explains `overlap_px`.
    """
    pipeline = CpuPipeline(network, contract, options)
    tiling = Tiling(contract.input.size_hw, overlap_px)

    def detect(image: Any) -> Detections:
        frame = as_frame(image)
        if tile:
            return detect_in_tiles(pipeline, tiling, options.max_detections, frame)
        wait = pipeline.submit(frame)
        return wait()[0]

    return detect
