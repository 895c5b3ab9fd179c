"""A model's inputs as its makers have them, made into the contract's one image of three channels."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from aeroedge.core.contract import InputSpec
from aeroedge.core.errors import ModelError

_FLOATS, _INTEGERS = (TensorProto.FLOAT, TensorProto.FLOAT16), (TensorProto.INT32, TensorProto.INT64)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32).reshape(1, 3, 1, 1)  # of R, G and B
_OURS = "aeroedge/grey/"


class ImageInput(NamedTuple):
    size_hw: tuple[int, int]  # each 0 if it is dynamic
    is_grey: bool


def image_input(model: onnx.ModelProto) -> ImageInput:
    inputs = [value for value in _inputs(model) if not _is_frame_size(value)]
    found = "; ".join(map(helper.printable_value_info, _inputs(model))) or "nothing"
    if len(inputs) != 1:
        raise ModelError(f"The model takes {found}. Export it with the image as its only input.")
    sides = _sides(inputs[0])
    if len(sides) != 4 or sides[1] not in (0, 1, 3) or inputs[0].type.tensor_type.elem_type not in _FLOATS:
        raise ModelError(
            f"The model takes {found}. A detector must take one float image of shape (batch, 1 or 3, height, width). "
            "If the graph converts or transposes its image first, export it without that step."
        )
    if sides[0] > 1:
        raise ModelError(f"The model is fixed to batches of {sides[0]}. Export it with batch=1, or as dynamic.")
    return ImageInput((sides[2], sides[3]), is_grey=sides[1] == 1)


def fix_inputs(model: onnx.ModelProto, spec: InputSpec) -> None:
    """In place, for a model in FP32 at our opset. It then takes `spec`'s shape, and nothing else."""
    graph, is_grey = model.graph, image_input(model).is_grey
    for value in filter(_is_frame_size, _inputs(model)):  # with ones, its boxes stay fractions of the picture
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        graph.initializer.append(numpy_helper.from_array(np.ones((1, 2), dtype), value.name))
        graph.input.remove(value)
    (images,) = _inputs(model)
    if is_grey:
        graph.initializer.append(numpy_helper.from_array(_LUMA, _OURS + "luma"))
        graph.initializer.append(numpy_helper.from_array(np.array([1], np.int64), _OURS + "axis"))
        graph.node.insert(0, helper.make_node("Mul", [_OURS + "rgb", _OURS + "luma"], [_OURS + "weighted"]))
        graph.node.insert(1, helper.make_node("ReduceSum", [_OURS + "weighted", _OURS + "axis"], [images.name]))
        images.name = _OURS + "rgb"
    for side, size in zip(images.type.tensor_type.shape.dim, spec.shape, strict=True):
        side.dim_value = size


def _inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    weights = {tensor.name for tensor in model.graph.initializer}  # old exporters list these as inputs too
    return [value for value in model.graph.input if value.name not in weights]


def _sides(value: onnx.ValueInfoProto) -> list[int]:
    """0 where dynamic."""
    return [max(side.dim_value, 0) for side in value.type.tensor_type.shape.dim]


def _is_frame_size(value: onnx.ValueInfoProto) -> bool:
    """A DETR's postprocessor takes the frame's width and height, to scale its boxes by."""
    return _sides(value)[1:] == [2] and value.type.tensor_type.elem_type in _INTEGERS
