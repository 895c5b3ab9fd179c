"""A frame that overflows a sparse head is run again with the dense one, so that no box is lost."""

from collections.abc import Callable
from typing import Generic, TypeVar

from aeroedge.core.contract import Contract

Network = TypeVar("Network")
_DENSE_FRAMES = 30  # after an overflow, this many frames skip the sparse head: about a second of video


class DenseFallback(Generic[Network]):
    """The dense network of a sparse engine, and when to go straight to it.

    A crowd stays in view for a while. Trying the sparse head on each of its frames would nearly double their time.
    """

    def __init__(self, load_network: Callable[[], Network], contract: Contract) -> None:
        self.load_network = load_network
        self.contract = contract
        self._frames_left = 0  # threads may race on it, which changes only the speed

    def note_overflow(self) -> None:
        self._frames_left = _DENSE_FRAMES

    def takes_next_frame(self) -> bool:
        """Whether the next frame should go straight to the dense network. Each call counts one frame."""
        if self._frames_left <= 0:
            return False
        self._frames_left -= 1
        return True
