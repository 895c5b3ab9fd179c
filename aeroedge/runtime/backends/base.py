"""The two shapes of a backend. Both take and give the tensors of core.contract."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

HostNetwork = Callable[[np.ndarray], Sequence[np.ndarray]]
"""images -> (logits, distances), as new arrays."""


class DeviceNetwork(Protocol):
    """A network on the GPU. Every call is made with the pipeline's CUDA context current."""

    capturable: bool  # whether its work can be recorded in a CUDA graph

    def bind(self, addresses: dict[str, int], stream: int) -> Callable[[], None]:
        """Tie a new execution state to these tensors for good. The result queues one run on `stream`."""

    def close(self) -> None:
        """Free everything, including what `bind` made."""
