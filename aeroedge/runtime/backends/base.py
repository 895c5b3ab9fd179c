"""The runtime's interfaces: a network on the CPU, a network on the GPU, and the pipeline around either.

A network takes and gives the tensors that core.contract describes.
"""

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
        """Make an execution context that always uses the tensors at `addresses`, which are by name.

        The returned call queues one run on `stream`.
        """

    def close(self) -> None:
        """Free everything, including what `bind` made."""


class RegionBoxes(NamedTuple):
    """The detections from several regions of a frame, region by region. Each box is in its own region's pixels."""

    found: Detections
    counts: np.ndarray  # (regions,): how many of the boxes each region has

    @classmethod
    def of(cls, parts: Sequence[Detections]) -> "RegionBoxes":
        counts = np.array([len(part) for part in parts])
        return cls(concatenated(parts), counts)


class Pipeline(Protocol):
    """Preprocessing, a network and decoding. Any thread may call it."""

    frames_in_flight: int  # how many batches are worth submitting before the first is waited for
    uses_cuda_graph: bool

    def submit(self, *frames: Frame) -> Callable[[], list[Detections]]:
        """Start on up to a batch of frames. The returned call waits for their detections."""

    def size_hw(self, frame: Frame) -> tuple[int, int]:
        """The frame's size. Raises InputError if this pipeline cannot read the frame."""

    def search(self, frame: Frame, regions: np.ndarray) -> RegionBoxes:
        """Run the network on each region. `regions` is (n, 4) xyxy, with even left and top, as YUV's chroma needs."""

    def lend_planes(self, pixel_format: PixelFormat, size_hw: tuple[int, int]) -> tuple[np.ndarray, ...]:
        """Zeroed planes for one frame, in the host memory that this pipeline reads fastest."""

    def close(self) -> None:
        """Free the network and its buffers."""
