"""Turning a model's own inputs into the contract's: one image of three channels."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from aeroedge.compiler.graphs import ints
from aeroedge.core.contract import InputSpec
from aeroedge.core.errors import ModelError

_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16)
_INTEGER_TYPES = (TensorProto.INT32, TensorProto.INT64)
_DYNAMIC = 0  # ONNX's value for a side that is not fixed
_LUMA_OF_RGB = np.array([0.299, 0.587, 0.114], np.float32).reshape(1, 3, 1, 1)  # ITU-R BT.601
_PREFIX = "aeroedge/grey/"


class ImageInput(NamedTuple):
    size_hw: tuple[int, int]  # 0 for a side that is dynamic
    is_grey: bool

    @property
    def is_static(self) -> bool:
        return _DYNAMIC not in self.size_hw

    def size_with(self, dynamic_hw: tuple[int, int]) -> tuple[int, int]:
        """Its size, with each dynamic side taken from `dynamic_hw`."""
        height, width = self.size_hw
        return (
            dynamic_hw[0] if height == _DYNAMIC else height,
            dynamic_hw[1] if width == _DYNAMIC else width,
        )


def image_input(model: onnx.ModelProto) -> ImageInput:
    """Refuses a model that takes anything but one float image and, perhaps, the frame's size."""
    inputs = _inputs(model)
    described = "; ".join(helper.printable_value_info(value) for value in inputs) if inputs else "nothing"
    image_inputs = [value for value in inputs if not _is_frame_size(value)]
    if len(image_inputs) != 1:
        raise ModelError(f"The model takes {described}. Export it with the image as its only input.")
    (images,) = image_inputs

    sides = _sides(images)
    has_image_shape = len(sides) == 4 and sides[1] in (_DYNAMIC, 1, 3)
    is_float = images.type.tensor_type.elem_type in _FLOAT_TYPES
    if not (has_image_shape and is_float):
        raise ModelError(
            f"The model takes {described}. A detector must take one float image of shape (batch, 1 or 3, height, "
            "width). If the graph converts or transposes its image first, export it without that step."
        )
    batch, channels, height, width = sides
    if batch > 1:
        raise ModelError(f"The model is fixed to batches of {batch}. Export it with batch=1, or as dynamic.")
    return ImageInput((height, width), is_grey=channels == 1)


def fix_inputs(model: onnx.ModelProto, spec: InputSpec) -> None:
    """In place, for a model in FP32 at our opset. It then takes one input, of `spec`'s shape."""
    is_grey = image_input(model).is_grey
    for value in _inputs(model):
        if _is_frame_size(value):
            _replace_with_ones(model.graph, value)
    (images,) = _inputs(model)
    if is_grey:
        _prepend_rgb_to_grey(model.graph, images)
    for side, length in zip(images.type.tensor_type.shape.dim, spec.shape, strict=True):
        side.dim_value = length


def _replace_with_ones(graph: onnx.GraphProto, frame_size: onnx.ValueInfoProto) -> None:
    """With a frame of 1x1, the model's boxes stay fractions of the image."""
    dtype = helper.tensor_dtype_to_np_dtype(frame_size.type.tensor_type.elem_type)
    graph.initializer.append(numpy_helper.from_array(np.ones((1, 2), dtype), frame_size.name))
    graph.input.remove(frame_size)


def _prepend_rgb_to_grey(graph: onnx.GraphProto, images: onnx.ValueInfoProto) -> None:
    """The new nodes write the tensor that the model's layers read, and the input takes a new name."""
    grey = images.name
    rgb = _PREFIX + "rgb"
    luma = _PREFIX + "luma"
    weighted = _PREFIX + "weighted"
    channel_axis = _PREFIX + "axis"
    graph.initializer.append(numpy_helper.from_array(_LUMA_OF_RGB, luma))
    graph.initializer.append(numpy_helper.from_array(ints(1), channel_axis))
    graph.node.insert(0, helper.make_node("Mul", [rgb, luma], [weighted]))
    graph.node.insert(1, helper.make_node("ReduceSum", [weighted, channel_axis], [grey]))
    images.name = rgb


def _inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    weights = {tensor.name for tensor in model.graph.initializer}  # old exporters list these as inputs too
    return [value for value in model.graph.input if value.name not in weights]


def _sides(value: onnx.ValueInfoProto) -> list[int]:
    """Some exporters write -1 for a dynamic side."""
    return [max(side.dim_value, _DYNAMIC) for side in value.type.tensor_type.shape.dim]


def _is_frame_size(value: onnx.ValueInfoProto) -> bool:
    """A DETR's postprocessor takes the frame's width and height, as (batch, 2) integers, to scale its boxes by."""
    return _sides(value)[1:] == [2] and value.type.tensor_type.elem_type in _INTEGER_TYPES
