"""The pipelines for machines without a GPU."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue

import numpy as np

from aeroedge.core.contract import IMAGES, Contract
from aeroedge.core.detections import Detections
from aeroedge.core.frame import Frame, PixelFormat, as_frame, plane_shapes
from aeroedge.runtime.backends.base import HostNetwork
from aeroedge.runtime.decode import DecodeOptions, Decoder
from aeroedge.runtime.preprocess import Preprocessor, host_size_hw


class _OnHost:
    frames_in_flight = 1
    uses_cuda_graph = False

    @contextmanager
    def resident(self, frame: Frame) -> Iterator[Frame]:
        """The CPU reads a frame where it is."""
        host_size_hw(frame)
        yield frame

    def lend_planes(self, pixel_format: PixelFormat, size_hw: tuple[int, int]) -> tuple[np.ndarray, ...]:
        return tuple(np.zeros(shape, np.uint8) for shape in plane_shapes(pixel_format, size_hw))

    def close(self) -> None:
        """Host memory and threads go when the pipeline does."""


class CpuPipeline(_OnHost):
    def __init__(self, network: HostNetwork, contract: Contract, options: DecodeOptions) -> None:
        self._network = network
        self._images = np.zeros(contract.shapes[IMAGES], np.float32)
        self._preprocessors = [Preprocessor(contract.input, one[None]) for one in self._images]
        self._decode = Decoder(contract, options)
        self._lock = threading.Lock()  # there is one input buffer

    def submit(self, *frames: Frame) -> Callable[[], list[Detections]]:
        with self._lock:
            boxes = [preprocess(frame) for preprocess, frame in zip(self._preprocessors, frames, strict=False)]
            logits, distances = self._network(self._images)
        return lambda: list(map(self._decode, logits, distances, boxes))


class CpuPool(_OnHost):
    """Several pipelines at once, each on a thread, for the many tiles of a frame."""

    def __init__(self, networks: list[HostNetwork], contract: Contract, options: DecodeOptions) -> None:
        self._idle: SimpleQueue[CpuPipeline] = SimpleQueue()
        for network in networks:
            self._idle.put(CpuPipeline(network, contract, options))
        self._threads, self.frames_in_flight = ThreadPoolExecutor(len(networks)), 2 * len(networks)

    def submit(self, *frames: Frame) -> Callable[[], list[Detections]]:
        return self._threads.submit(self._run, frames).result

    def _run(self, frames: tuple[Frame, ...]) -> list[Detections]:
        pipeline = self._idle.get()
        try:
            return pipeline.submit(*frames)()
        finally:
            self._idle.put(pipeline)


def host_detector(
    network: HostNetwork, contract: Contract, options: DecodeOptions
) -> Callable[[np.ndarray], Detections]:
    """From a BGR image to detections, for a network that is in no engine folder."""
    pipeline = CpuPipeline(network, contract, options)
    return lambda image: pipeline.submit(as_frame(image))()[0]
