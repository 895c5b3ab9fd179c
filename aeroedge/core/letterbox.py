"""Fitting a frame into the network's input."""

from functools import lru_cache
from math import ceil
from typing import Literal, NamedTuple

SIDE_MULTIPLE = 32  # of a network's input: the largest stride that is usual

# Where the picture goes: in the middle of the padding, in its top left corner, or over the whole input.
Placement = Literal["centre", "corner", "stretch"]


class Letterbox(NamedTuple):
    """The frame is resized to `content_hw` and placed at (`top`, `left`); the rest of the input is padding."""

    frame_hw: tuple[int, int]
    content_hw: tuple[int, int]
    top: int
    left: int

    @property
    def to_frame_xy(self) -> tuple[float, float]:
        """Frame pixels per input pixel. Even without a stretch the two differ slightly: each side is rounded."""
        return self.frame_hw[1] / self.content_hw[1], self.frame_hw[0] / self.content_hw[0]


@lru_cache(maxsize=64)
def fit(frame_hw: tuple[int, int], input_hw: tuple[int, int], placement: Placement = "centre") -> Letterbox:
    if placement == "stretch":
        return Letterbox(frame_hw, input_hw, 0, 0)
    ratio = min(input_hw[0] / frame_hw[0], input_hw[1] / frame_hw[1])
    if placement == "corner":  # the families that pad this way also round down
        height, width = (max(1, int(side * ratio)) for side in frame_hw)
        return Letterbox(frame_hw, (height, width), 0, 0)
    height, width = (max(1, round(side * ratio)) for side in frame_hw)
    top = (input_hw[0] - height) // 2
    left = (input_hw[1] - width) // 2
    return Letterbox(frame_hw, (height, width), top, left)


def fitting_size_hw(size_hw: tuple[int, int]) -> tuple[int, int]:
    """Each side rounded up to one that a network takes."""
    height, width = (ceil(side / SIDE_MULTIPLE) * SIDE_MULTIPLE for side in size_hw)
    return height, width
