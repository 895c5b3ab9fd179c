"""Giving a static graph another input size.

Once the head is cut, the graph depends on its size only through the target shapes of Reshape and Resize nodes. So it
is walked in order, each target is worked out again from its node's new input, and ONNX infers the rest.
"""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from aeroedge.compiler import graphs
from aeroedge.compiler.importing.options import copy_metadata, write_metadata
from aeroedge.core.contract import IMAGES, Contract, Head
from aeroedge.core.errors import ModelError, first_line

Shape = tuple[int, ...]
SizeHW = tuple[int, int]
_LARGEST_INDEX_TENSOR = 64  # values. Larger constants are weights, which shape inference need not read.


class _TiedToSize(Exception):
    """The graph cannot take another size. The message says why."""


class _NodeShapes(NamedTuple):
    """Of a node's first input, before and after the input size changes; and of its outputs before."""

    old_input: Shape
    new_input: Shape
    old_outputs: list[Shape]


def reshape_input(model: onnx.ModelProto, contract: Contract, size_hw: SizeHW) -> tuple[onnx.ModelProto, Contract]:
    """The same weights at another size. Results change a little: attention and global pooling see other padding."""
    old_hw = contract.input.size_hw
    try:
        _check_head(contract.head, old_hw, size_hw)
        new_contract = contract.plain_at(size_hw)
        resized = onnx.shape_inference.infer_shapes(model)  # a copy, so it may be changed in place
        shapes = _update_targets(resized.graph, old_hw, size_hw)
        if any(shapes[name] != shape for name, shape in new_contract.shapes.items()):
            raise _TiedToSize("its outputs would not have a value for each cell")
    except (_TiedToSize, onnx.shape_inference.InferenceError) as error:
        raise ModelError(
            f"The model's input is fixed at {old_hw[1]}x{old_hw[0]}, and cannot be made {size_hw[1]}x{size_hw[0]}: "
            f"{first_line(error)}. Export it at that size, or as dynamic."
        ) from error

    del resized.graph.value_info[:]
    for value in (*resized.graph.input, *resized.graph.output):
        value.CopyFrom(helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, shapes[value.name]))
    resized = graphs.to_model(graphs.to_graph(resized))  # records the new shapes, and drops the old targets
    copy_metadata(model, resized)
    write_metadata(resized, new_contract)
    return resized, new_contract


def _check_head(head: Head, old_hw: SizeHW, new_hw: SizeHW) -> None:
    if head.kind == "queries":
        raise _TiedToSize("its position embeddings and anchors are of that size")
    if not head.has_levels:
        raise _TiedToSize("it decodes its own boxes")
    largest_stride = max(head.strides)
    if any(side % largest_stride != 0 for side in (*old_hw, *new_hw)):
        raise _TiedToSize(f"all sides must be multiples of its largest stride, {largest_stride}")


def _update_targets(graph: onnx.GraphProto, old_hw: SizeHW, new_hw: SizeHW) -> dict[str, Shape]:
    """In place. Returns every tensor's new shape."""
    old_shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        old_shapes[value.name] = _shape_of(value.type)
    inference = _ShapeInference(graph, new_hw)

    for node in graph.node:
        shapes = _NodeShapes(
            old_input=old_shapes[node.input[0]],
            new_input=inference.shape(node.input[0]),
            old_outputs=[old_shapes.get(name, ()) for name in node.output],
        )
        has_changed = shapes.old_input != shapes.new_input
        position = graphs.target_shape_position(node.op_type, list(node.input))
        if has_changed and position is not None:
            target = _reshape_target(shapes, old_hw, new_hw) if node.op_type == "Reshape" else _resize_target(shapes)
            name = f"{node.output[0]}/{new_hw[1]}x{new_hw[0]}"
            constant = numpy_helper.from_array(graphs.ints(*target), name)
            graph.initializer.append(constant)
            inference.add_constant(constant)
            node.input[position] = name
        inference.infer_outputs(node)
        if has_changed and _is_tied_to_size(node, shapes, new_output=inference.shape(node.output[0])):
            raise _TiedToSize(f"its {node.op_type} {node.name!r} is made for that size")
    return inference.all_shapes()


class _ShapeInference:
    """ONNX's shape inference for a new input size, run one node at a time."""

    def __init__(self, graph: onnx.GraphProto, size_hw: SizeHW) -> None:
        self._types = {IMAGES: helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, (1, 3, *size_hw))}
        self._index_tensors: dict[str, onnx.TensorProto] = {}
        for constant in graph.initializer:
            self.add_constant(constant)

    def add_constant(self, constant: onnx.TensorProto) -> None:
        self._types[constant.name] = helper.make_tensor_type_proto(constant.data_type, constant.dims)
        if prod(constant.dims) <= _LARGEST_INDEX_TENSOR:
            self._index_tensors[constant.name] = constant

    def infer_outputs(self, node: onnx.NodeProto) -> None:
        input_types = {name: self._types[name] for name in node.input if name}
        input_values = {name: self._index_tensors[name] for name in node.input if name in self._index_tensors}
        schema = onnx.defs.get_schema(node.op_type, graphs.OPSET)
        self._types |= onnx.shape_inference.infer_node_outputs(schema, node, input_types, input_values)

    def shape(self, name: str) -> Shape:
        return _shape_of(self._types[name])

    def all_shapes(self) -> dict[str, Shape]:
        return {name: self.shape(name) for name in self._types}


def _shape_of(type_proto: onnx.TypeProto) -> Shape:
    return tuple(side.dim_value for side in type_proto.tensor_type.shape.dim)


def _is_tied_to_size(node: onnx.NodeProto, shapes: _NodeShapes, new_output: Shape) -> bool:
    """Whether its constants suit only the old size. Shape inference passes such a node, and its results are wrong."""
    old_input, new_input, old_outputs = shapes
    old_output = old_outputs[0]
    changed_axes = [axis for axis in range(len(old_input)) if old_input[axis] != new_input[axis]]
    if node.op_type in ("AveragePool", "MaxPool"):  # global pooling, written with a kernel of the map's size
        return old_output[2:] == (1, 1)
    if node.op_type == "Gather":
        gathered_axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
        return gathered_axis % len(old_input) in changed_axes
    if node.op_type == "Slice":
        # One whose output keeps in proportion suits any size, as when YOLOX's stem takes every other pixel.
        return any(new_output[axis] * old_input[axis] != old_output[axis] * new_input[axis] for axis in changed_axes)
    if node.op_type in ("Split", "Pad"):  # at constant positions, so they must not act on an axis that has changed
        return any(output[axis] != old_input[axis] for output in old_outputs for axis in changed_axes)
    return False


def _resize_target(shapes: _NodeShapes) -> Shape:
    """Each axis keeps its scale."""
    target = []
    for old_input, new_input, old_output in zip(shapes.old_input, shapes.new_input, shapes.old_outputs[0], strict=True):
        new_output, remainder = divmod(old_output * new_input, old_input)
        if remainder != 0:
            raise _TiedToSize("a Resize would not give whole pixels")
        target.append(new_output)
    return tuple(target)


def _reshape_target(shapes: _NodeShapes, old_hw: SizeHW, new_hw: SizeHW) -> Shape:
    """Each group of axes that the Reshape merges or splits must hold its new number of values."""
    old_output = shapes.old_outputs[0]
    target = list(old_output)
    for input_axes, output_axes in _axis_groups(shapes.old_input, old_output):
        old_sides = shapes.old_input[input_axes]
        new_sides = shapes.new_input[input_axes]
        if old_sides == new_sides:
            continue
        group = _with_new_map_size(old_output[output_axes], old_hw, new_hw)
        if group is None:
            group = _with_longest_side_scaled(old_output[output_axes], prod(new_sides))
        if prod(group) != prod(new_sides):
            raise _TiedToSize(f"its cells cannot be grouped as in {list(old_output)}")
        target[output_axes] = group
    return tuple(target)


def _with_new_map_size(sides: Shape, old_hw: SizeHW, new_hw: SizeHW) -> Shape | None:
    """None unless two neighbouring sides are the height and width of a map of the input, at some stride."""
    for axis in range(len(sides) - 1):
        height, width = sides[axis : axis + 2]
        stride = old_hw[0] // height
        if (height * stride, width * stride) == old_hw:
            new_map_hw = (new_hw[0] // stride, new_hw[1] // stride)
            return sides[:axis] + new_map_hw + sides[axis + 2 :]
    return None


def _with_longest_side_scaled(sides: Shape, value_count: int) -> Shape:
    """In attention, the longest side counts the cells, beside a few areas or heads. Of equals, the last is taken."""
    longest_axis = max(reversed(range(len(sides))), key=lambda axis: sides[axis])
    scaled = list(sides)
    scaled[longest_axis] = sides[longest_axis] * value_count // prod(sides)
    return tuple(scaled)


def _axis_groups(input_shape: Shape, output_shape: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of a Reshape's input axes and output axes that hold the same values.

    From (2, 8, 6) to (2, 2, 4, 6), the runs are (2) and (2), then (8) and (2, 4), then (6) and (6).
    """
    input_products = np.cumprod(input_shape)
    output_products = np.cumprod(output_shape)
    input_start = 0
    output_start = 0
    for product in np.intersect1d(input_products, output_products):
        input_stop = int(np.searchsorted(input_products, product, side="right"))
        output_stop = int(np.searchsorted(output_products, product, side="right"))
        yield slice(input_start, input_stop), slice(output_start, output_stop)
        input_start = input_stop
        output_start = output_stop
