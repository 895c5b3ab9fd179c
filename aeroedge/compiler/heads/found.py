"""What a recogniser finds."""

from typing import NamedTuple

from aeroedge.compiler.graphs import Tensor
from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.core.contract import Head

YOLOV6 = ModelOptions(iou=0.45)  # its releases have two kinds of head


class FoundHead(NamedTuple):
    """The contract's two tensors, as new ends of the graph."""

    logits: Tensor
    distances: Tensor
    head: Head  # with classes that have only numbers
    usual: ModelOptions = ModelOptions()  # how the family's makers run it


def numbered_classes(count: int) -> tuple[str, ...]:
    return tuple(f"class_{index}" for index in range(count))
