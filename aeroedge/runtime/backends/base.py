"""The two shapes of a backend, which take and give the tensors of core.contract; and what is built around either."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.frame import Frame, PixelFormat

HostNetwork = Callable[[np.ndarray], Sequence[np.ndarray]]
"""images -> (logits, distances), as new arrays. It takes float32, whichever type its graph has."""


class DeviceNetwork(Protocol):
    """A network on the GPU. Every call is made with the pipeline's CUDA context current."""

    capturable: bool  # whether its work can be recorded in a CUDA graph

    def bind(self, addresses: dict[str, int], stream: int) -> Callable[[], None]:
        """Tie a new execution state to these tensors for good. The result queues one run on `stream`."""

    def close(self) -> None:
        """Free everything, including what `bind` made."""


class Pipeline(Protocol):
    """Preprocessing, a network and decoding. Any thread may call it."""

    frames_in_flight: int  # how many batches are worth submitting before the first is waited for
    uses_cuda_graph: bool

    def submit(self, *frames: Frame) -> Callable[[], list[Detections]]:
        """Start on up to a batch of frames. The returned call waits for their detections."""

    def resident(self, frame: Frame) -> AbstractContextManager[Frame]:
        """The frame where the pipeline reads it, so that any number of crops of it can be submitted with no copy."""

    def lend_planes(self, pixel_format: PixelFormat, size_hw: tuple[int, int]) -> tuple[np.ndarray, ...]: ...

    def close(self) -> None: ...
