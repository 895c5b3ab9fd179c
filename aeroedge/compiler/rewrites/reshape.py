"""Giving a static graph another input size.

Once the head is cut, the old size lives on only in the targets of Reshape and Resize nodes. So the graph is walked in
order, each target is worked out again from its node's new input, and ONNX infers the rest.
"""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np
import onnx
from onnx import numpy_helper

from aeroedge.compiler import graphs
from aeroedge.compiler.importing.options import metadata_of, write_metadata
from aeroedge.core.contract import IMAGES, Contract
from aeroedge.core.errors import ModelError, first_line

Shape = tuple[int, ...]
_CUTTING = {"Split", "Pad"}  # their positions along an axis are constants too
_LARGEST_INDEX_TENSOR = 64


class _Unrecognised(Exception):
    pass


def reshape_input(
    model: onnx.ModelProto, contract: Contract, size_hw: tuple[int, int]
) -> tuple[onnx.ModelProto, Contract]:
    """The same weights at another size. It is no exact pass: attention and global pooling see less or more padding."""
    head, old_hw = contract.head, contract.input.size_hw
    fixed = f"The model's input is fixed at {old_hw[1]}x{old_hw[0]}, and cannot be made {size_hw[1]}x{size_hw[0]}"
    remedy = "Export it at that size, or as dynamic."
    if head.kind == "queries":
        raise ModelError(f"{fixed}: its position embeddings and anchors are of that size. {remedy}")
    if not head.has_levels:
        raise ModelError(f"{fixed}: it decodes its own boxes. {remedy}")
    if any(side % max(head.strides) for side in (*old_hw, *size_hw)):
        raise ModelError(f"{fixed}: all sides must be multiples of its largest stride, {max(head.strides)}. {remedy}")
    contract, metadata = contract.plain_at(size_hw), metadata_of(model)
    model = onnx.shape_inference.infer_shapes(model)  # which also copies it
    try:
        shapes = _retarget(model, old_hw, size_hw)
        if any(shapes[name] != shape for name, shape in contract.shapes.items()):
            raise _Unrecognised("its outputs would not have a value for each cell")
    except (_Unrecognised, onnx.shape_inference.InferenceError) as error:
        raise ModelError(f"{fixed}: {first_line(error)}. {remedy}") from error
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, shapes[value.name]))
    model = graphs.to_model(graphs.to_graph(model))
    onnx.helper.set_model_props(model, metadata)
    write_metadata(model, contract)
    return model, contract


def _retarget(model: onnx.ModelProto, old_hw: Shape, new_hw: Shape) -> dict[str, Shape]:
    """In place. Returns every tensor's new shape."""
    graph, make_type = model.graph, onnx.helper.make_tensor_type_proto
    constants = {tensor.name: tensor for tensor in graph.initializer if prod(tensor.dims) <= _LARGEST_INDEX_TENSOR}
    types = {tensor.name: make_type(tensor.data_type, tensor.dims) for tensor in graph.initializer}
    old = {name: _shape(kind) for name, kind in types.items()}
    old |= {value.name: _shape(value.type) for value in (*graph.input, *graph.value_info, *graph.output)}
    types[IMAGES] = make_type(onnx.TensorProto.FLOAT, (1, 3, *new_hw))
    for node in graph.node:
        before, now, made = (
            old[node.input[0]],
            _shape(types[node.input[0]]),
            [old.get(name, ()) for name in node.output],
        )
        position = graphs.TARGET_INPUT.get(node.op_type, len(node.input))
        if before != now and position < len(node.input) and node.input[position]:
            is_reshape = node.op_type == "Reshape"
            target = _reshaped(before, now, made[0], old_hw, new_hw) if is_reshape else _resized(before, now, made[0])
            name = node.input[position] = f"{node.output[0]}/{new_hw[1]}x{new_hw[0]}"
            constants[name] = numpy_helper.from_array(np.array(target, np.int64), name)
            graph.initializer.append(constants[name])
            types[name] = make_type(onnx.TensorProto.INT64, [len(target)])
        given = {name: constants[name] for name in node.input if name in constants}
        schema = onnx.defs.get_schema(node.op_type, graphs.OPSET)
        types |= onnx.shape_inference.infer_node_outputs(
            schema, node, {name: types[name] for name in node.input if name}, given
        )
        if before != now:
            _refuse_if_tied_to_size(node, before, now, made, _shape(types[node.output[0]]))
    return {name: _shape(kind) for name, kind in types.items()}


def _shape(kind: onnx.TypeProto) -> Shape:
    return tuple(side.dim_value for side in kind.tensor_type.shape.dim)


def _refuse_if_tied_to_size(
    node: onnx.NodeProto, before: Shape, now: Shape, made: Sequence[Shape], made_now: Shape
) -> None:
    """Shape inference passes these, and the results would be wrong."""
    changed = [axis for axis in range(len(before)) if before[axis] != now[axis]]
    is_tied = node.op_type in ("AveragePool", "MaxPool") and made[0][2:] == (1, 1)
    if node.op_type == "Gather":
        axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
        is_tied = axis % len(before) in changed
    elif node.op_type == "Slice":  # one that takes every other pixel, as YOLOX's stem does, suits any size
        is_tied = any(made_now[axis] * before[axis] != made[0][axis] * now[axis] for axis in changed)
    elif node.op_type in _CUTTING:
        is_tied = any(shape[axis] != before[axis] for shape in made for axis in changed)
    if is_tied:
        raise _Unrecognised(f"its {node.op_type} {node.name!r} is made for that size")


def _resized(before: Shape, now: Shape, made: Shape) -> Shape:
    if any(side * new % was for was, new, side in zip(before, now, made, strict=True)):
        raise _Unrecognised("a Resize would not give whole pixels")
    return tuple(side * new // was for was, new, side in zip(before, now, made, strict=True))


def _reshaped(before: Shape, now: Shape, made: Shape, old_hw: Shape, new_hw: Shape) -> Shape:
    """Within each run of axes that a Reshape regroups, the change goes to a map's height and width if the run makes
    them; or else to its longest axis, which in attention counts the cells, beside a few areas or heads.
    """
    target = list(made)
    for taken, given in _runs(before, made):
        if before[taken] == now[taken]:
            continue
        size, axes = prod(now[taken]), range(given.start, given.stop)
        for axis in axes[:-1]:
            stride = old_hw[0] // made[axis]
            if (made[axis] * stride, made[axis + 1] * stride) == old_hw:
                target[axis : axis + 2] = (side // stride for side in new_hw)
                break
        else:
            longest = max(reversed(axes), key=made.__getitem__)
            target[longest] = made[longest] * size // prod(before[taken])
        if prod(target[given]) != size:
            raise _Unrecognised(f"its cells cannot be grouped as in {list(made)}")
    return tuple(target)


def _runs(before: Shape, made: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of input axes and of output axes that hold the same values."""
    counts = [np.cumprod(shape) for shape in (before, made)]
    starts = (0, 0)
    for count in np.intersect1d(counts[0], counts[1]):
        taken, given = (int(np.searchsorted(one, count, "right")) for one in counts)
        yield slice(starts[0], taken), slice(starts[1], given)
        starts = taken, given
