"""The two shapes of a backend, which take and give the tensors of core.contract; and what is built around either."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from aeroedge.core.detections import Detections, concatenated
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


class RegionBoxes(NamedTuple):
    """What was found in several regions of a frame: one region's boxes after another's, each in its region's pixels."""

    found: Detections
    counts: np.ndarray  # of boxes, by region

    @classmethod
    def of(cls, parts: Sequence[Detections]) -> "RegionBoxes":
        return cls(concatenated(parts), np.array([len(part) for part in parts]))


class Pipeline(Protocol):
    """Preprocessing, a network and decoding. Any thread may call it."""

    frames_in_flight: int  # how many batches are worth submitting before the first is waited for
    uses_cuda_graph: bool

    def submit(self, *frames: Frame) -> Callable[[], list[Detections]]:
        """Start on up to a batch of frames. The returned call waits for their detections."""

    def size_hw(self, frame: Frame) -> tuple[int, int]:
        """Raises InputError if this pipeline cannot read the frame."""

    def search(self, frame: Frame, regions: np.ndarray) -> RegionBoxes:
        """A pass of the network over each of (n, 4) corners. Their left and top are even, as YUV's chroma needs."""

    def lend_planes(self, pixel_format: PixelFormat, size_hw: tuple[int, int]) -> tuple[np.ndarray, ...]: ...

    def close(self) -> None: ...
