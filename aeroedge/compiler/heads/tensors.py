"""What a recogniser finds."""

from typing import NamedTuple

from aeroedge.compiler.graphs import Tensor


class HeadTensors(NamedTuple):
    logits: Tensor
    distances: Tensor
    class_count: int
    cell_count: int
    strides: tuple[int, ...]
