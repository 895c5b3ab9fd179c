"""The pipelines for machines without a GPU."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from queue import SimpleQueue

import numpy as np

from aeroedge.core.contract import IMAGES, Contract
from aeroedge.core.detections import Detections
from aeroedge.core.frame import Frame, PixelFormat, as_frame, plane_shapes
from aeroedge.runtime.backends.base import HostNetwork, RegionBoxes
from aeroedge.runtime.decode import DecodeOptions, Decoder
from aeroedge.runtime.overflow import DenseFallback
from aeroedge.runtime.preprocess import Preprocessor, host_size_hw
from aeroedge.runtime.tiles import Tiling, detect_in_tiles


class _OnHost(ABC):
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
                    parts += pending.popleft()()
        finally:  # after an error too, nothing may still be reading the frame
            for result in pending:
                parts += result()
        return RegionBoxes.of(parts)

    def lend_planes(self, pixel_format: PixelFormat, size_hw: tuple[int, int]) -> tuple[np.ndarray, ...]:
        return tuple(np.zeros(shape, np.uint8) for shape in plane_shapes(pixel_format, size_hw))

    def close(self) -> None:  # noqa: B027
        """Host memory and threads go when the pipeline does."""


class CpuPipeline(_OnHost):
    def __init__(
        self,
        network: HostNetwork,
        contract: Contract,
        options: DecodeOptions,
        fallback: DenseFallback[HostNetwork] | None = None,
    ) -> None:
        self._network, self._options, self._fallback = network, options, fallback
        self.batch = contract.batch
        self._images = np.zeros(contract.shapes[IMAGES], np.float32)
        self._preprocessors = [Preprocessor(contract.input, one[None]) for one in self._images]
        self._decode = Decoder(contract, options)
        self._lock = threading.Lock()  # there is one input buffer

    def submit(self, *frames: Frame) -> Callable[[], list[Detections]]:
        with self._lock:
            boxes = [preprocess(frame) for preprocess, frame in zip(self._preprocessors, frames, strict=False)]
            decode, (logits, distances) = self._run()
        return lambda: list(map(decode, logits, distances, boxes))

    def _run(self) -> tuple[Decoder, Sequence[np.ndarray]]:
        """The network's outputs, and the decoder for them."""
        if not self._fallback:
            return self._decode, self._network(self._images)
        if not self._fallback.takes_next_frame():
            logits, distances = self._network(self._images)
            if not self._decode.overflows(logits[0]):
                return self._decode, (logits, distances)
            self._fallback.note_overflow()
        decode, network = self._dense
        return decode, network(self._images)

    @cached_property
    def _dense(self) -> tuple[Decoder, HostNetwork]:
        """Loaded at the first overflow, which many runs never have."""
        assert self._fallback
        return Decoder(self._fallback.contract, self._options), self._fallback.load_network()


class CpuPool(_OnHost):
    """Several pipelines at once, each on a thread, for the many tiles of a frame."""

    def __init__(self, pipelines: list[CpuPipeline]) -> None:
        self.batch = pipelines[0].batch
        self._idle: SimpleQueue[CpuPipeline] = SimpleQueue()
        for pipeline in pipelines:
            self._idle.put(pipeline)
        self._threads, self.frames_in_flight = ThreadPoolExecutor(len(pipelines)), 2 * len(pipelines)

    def submit(self, *frames: Frame) -> Callable[[], list[Detections]]:
        return self._threads.submit(self._run, frames).result

    def _run(self, frames: tuple[Frame, ...]) -> list[Detections]:
        pipeline = self._idle.get()
        try:
            return pipeline.submit(*frames)()
        finally:
            self._idle.put(pipeline)


def host_detector(
    network: HostNetwork, contract: Contract, options: DecodeOptions, tile: bool = False
) -> Callable[[np.ndarray], Detections]:
    """From a BGR image to detections, for a network that is in no engine folder."""
    pipeline = CpuPipeline(network, contract, options)
    if tile:
        tiling = Tiling(contract.input.size_hw)
        return lambda image: detect_in_tiles(pipeline, tiling, options.max_detections, as_frame(image))
    return lambda image: pipeline.submit(as_frame(image))()[0]
