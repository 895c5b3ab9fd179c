"""What a recogniser finds."""

from typing import NamedTuple

from aeroedge.compiler.graphs import Tensor
from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.core.contract import Head

YOLOV6_DEFAULTS = ModelOptions(iou=0.45)  # shared, since its releases have two kinds of head


class FoundHead(NamedTuple):
    """The two tensors that will become the graph's outputs, and what they mean."""

    logits: Tensor
    distances: Tensor
    head: Head  # its classes are only numbered so far, unless the user stated a layout
    defaults: ModelOptions = ModelOptions()  # the preprocessing and NMS settings of the family's own code


def numbered_classes(count: int) -> tuple[str, ...]:
    return tuple(f"class_{index}" for index in range(count))
