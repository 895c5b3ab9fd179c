"""ONNX opset 19 operators in PyTorch: those that detectors use.

Each function takes the node's inputs by position, and its attributes as keywords with ONNX's names and defaults.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional as F

from aeroedge.core.errors import ModelError

Ints = Sequence[int]
_DTYPES: dict[int, torch.dtype] = {TensorProto.FLOAT: torch.float32, TensorProto.FLOAT16: torch.float16}


def unsupported(what: str) -> ModelError:
    return ModelError(f"The torch backend has no {what}. Use the onnxruntime or tensorrt backend.")


def _is_symmetric(pads: Ints) -> bool:
    """ONNX lists the padding before each axis, and then the padding after each."""
    axes = len(pads) // 2
    return pads[:axes] == pads[axes:]


def _torch_padding(pads: Ints | None, auto_pad: bytes, axes: int) -> list[int]:
    """One number for each spatial axis, since PyTorch's layers pad both ends alike."""
    pads = list(pads or [0] * (2 * axes))
    if auto_pad not in (b"NOTSET", b"VALID") or not _is_symmetric(pads):
        raise unsupported("uneven or automatic padding")
    return pads[:axes]


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    pads: Ints | None = None,
    auto_pad: bytes = b"NOTSET",
    strides: Ints | int = 1,
    dilations: Ints | int = 1,
    group: int = 1,
    **_: Any,
) -> Tensor:
    axes = x.ndim - 2
    conv = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}[axes]
    if pads and not _is_symmetric(pads):
        before = [0, 0, *pads[:axes]]  # the zeros are for the batch and channel axes
        after = [0, 0, *pads[axes:]]
        x = _pad(x, before + after)
        pads = None
    padding = _torch_padding(pads, auto_pad, axes)
    return conv(x, weight, bias, stride=strides, padding=padding, dilation=dilations, groups=group)


def _pooling_window(
    kernel_shape: Ints,
    strides: Ints | int = 1,
    pads: Ints | None = None,
    auto_pad: bytes = b"NOTSET",
    ceil_mode: int = 0,
    **_: Any,
) -> dict[str, Any]:
    """The attributes that both kinds of pooling have, as PyTorch's keywords."""
    return {
        "kernel_size": kernel_shape,
        "stride": strides,
        "padding": _torch_padding(pads, auto_pad, axes=2),
        "ceil_mode": bool(ceil_mode),
    }


def _average_pool(x: Tensor, *, count_include_pad: int = 0, **attributes: Any) -> Tensor:
    return F.avg_pool2d(x, count_include_pad=bool(count_include_pad), **_pooling_window(**attributes))


def _max_pool(x: Tensor, *, dilations: list[int] | int = 1, **attributes: Any) -> Tensor:
    return F.max_pool2d(x, dilation=dilations, **_pooling_window(**attributes))


def _batch_norm(
    x: Tensor, gain: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float = 1e-5, **_: Any
) -> Tensor:
    return F.batch_norm(x, mean, variance, weight=gain, bias=bias, eps=epsilon)


def _instance_norm(x: Tensor, gain: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    return F.group_norm(x, num_groups=x.shape[1], weight=gain, bias=bias, eps=epsilon)


def _layer_norm(
    x: Tensor, gain: Tensor, bias: Tensor | None = None, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> Tensor:
    return F.layer_norm(x, x.shape[axis:], weight=gain, bias=bias, eps=epsilon)


def _resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: bytes = b"nearest",
    coordinate_transformation_mode: bytes = b"half_pixel",
    nearest_mode: bytes = b"round_prefer_floor",
    **_: Any,
) -> Tensor:
    if sizes:
        size_hw = sizes[-2:]
    else:
        height, width = x.shape[2:]
        scale_y, scale_x = scales[-2:]
        size_hw = [int(height * scale_y), int(width * scale_x)]
    grid = coordinate_transformation_mode
    if mode == b"nearest" and grid == b"asymmetric" and nearest_mode == b"floor":
        return F.interpolate(x, size_hw)
    if mode == b"linear" and grid in (b"half_pixel", b"pytorch_half_pixel", b"align_corners"):
        return F.interpolate(x, size_hw, mode="bilinear", align_corners=grid == b"align_corners")
    raise unsupported(f"{mode.decode()} Resize on a {grid.decode()} grid")


def _reshape(x: Tensor, shape: Ints, allowzero: int = 0) -> Tensor:
    """A size of 0 keeps the input's size on that axis."""
    return x.reshape([x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)])


def _slice(x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    index = [slice(None)] * x.ndim
    for position, axis in enumerate(axes or range(len(starts))):
        step = steps[position] if steps else 1
        if step < 0:
            raise unsupported("backward Slice")
        index[axis] = slice(starts[position], ends[position], step)
    return x[tuple(index)]


def _split(x: Tensor, split: Ints | None = None, axis: int = 0, num_outputs: int = 0) -> tuple[Tensor, ...]:
    if split:
        return tuple(x.split(list(split), axis))
    return tuple(x.chunk(num_outputs, axis))


def _unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    output_rank = x.ndim + len(axes)  # negative axes count from the end of the output
    for axis in sorted(axis % output_rank for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _pad(
    x: Tensor, pads: Ints, value: float | None = None, axes: Ints | None = None, mode: bytes = b"constant"
) -> Tensor:
    if mode != b"constant" or axes:
        raise unsupported("Pad with `axes`, or with a mode other than constant")
    torch_pads = []  # before and after each axis, from the last axis to the first
    for axis in reversed(range(x.ndim)):
        torch_pads += [pads[axis], pads[x.ndim + axis]]
    return F.pad(x, torch_pads, value=value)


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= x.ndim
    positions = indices.flatten() % x.shape[axis]  # ONNX allows negative indices, and index_select does not
    picked = x.index_select(axis, positions)
    return picked.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _grid_sample(
    x: Tensor, grid: Tensor, *, mode: bytes = b"bilinear", padding_mode: bytes = b"zeros", align_corners: int = 0
) -> Tensor:
    # In FP32, since PyTorch's FP16 on a CPU gives NaN for finite values.
    sampled = F.grid_sample(
        x.float(),
        grid.float(),
        mode=mode.decode(),
        padding_mode=padding_mode.decode(),
        align_corners=bool(align_corners),
    )
    return sampled.to(x.dtype)


def _gemm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | float = 0.0,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if transA:
        a = a.T
    if transB:
        b = b.T
    return alpha * (a @ b) + beta * bias


def _cast(x: Tensor, to: int, **_: Any) -> Tensor:
    if to not in _DTYPES:
        raise unsupported(f"Cast to {TensorProto.DataType.Name(to)}")
    return x.to(_DTYPES[to])


def _reduce(reduction: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def operator(x: Tensor, axes: Ints | None = None, keepdims: int = 1, **_: Any) -> Tensor:
        return reduction(x, dim=axes or list(range(x.ndim)), keepdim=bool(keepdims))

    return operator


def _per_channel(values: Tensor, x: Tensor, axis: int) -> Tensor:
    """A scale or zero point, shaped to broadcast along one axis of `x`."""
    return values.reshape([-1 if position == axis else 1 for position in range(x.ndim)])


def _quantize(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int = 1) -> Tensor:
    limits = torch.iinfo(zero_point.dtype)
    scaled = x.float() / _per_channel(scale, x, axis).float()
    levels = scaled.round() + _per_channel(zero_point, x, axis)
    return levels.clamp(limits.min, limits.max).to(zero_point.dtype)


def _dequantize(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int = 1) -> Tensor:
    levels = x.to(scale.dtype) - _per_channel(zero_point, x, axis)
    return levels * _per_channel(scale, x, axis)


# After the first, these operators' inputs are shapes, axes or limits. They are passed as Python values, not tensors.
TAKE_PYTHON_VALUES = {
    "Clip",
    "Expand",
    "Pad",
    "ReduceMax",
    "ReduceMean",
    "ReduceSum",
    "Reshape",
    "Resize",
    "Slice",
    "Split",
    "Squeeze",
    "Tile",
    "TopK",
    "Unsqueeze",
}

OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Clip": lambda x, low=None, high=None: x.clamp(low, high),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": _conv,
    "DequantizeLinear": _dequantize,
    "Div": lambda x, y: torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc"),
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "Flatten": lambda x, axis=1: x.reshape(x.shape[:axis].numel(), -1),
    "Gather": _gather,
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices % x.shape[axis]),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "Greater": torch.gt,
    "GridSample": _grid_sample,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": F.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "Less": torch.lt,
    "Log": torch.log,
    "MatMul": torch.matmul,
    "MaxPool": _max_pool,
    "Mish": F.mish,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Pad": _pad,
    "Pow": torch.pow,
    "QuantizeLinear": _quantize,
    "ReduceMax": _reduce(torch.amax),
    "ReduceMean": _reduce(torch.mean),
    "ReduceSum": _reduce(torch.sum),
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Resize": _resize,
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": F.softplus,
    "Split": _split,
    "Sqrt": torch.sqrt,
    "Squeeze": lambda x, axes=None: x.squeeze(axes) if axes else x.squeeze(),
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Tile": torch.tile,
    "TopK": lambda x, k, axis=-1, largest=1, **_: tuple(x.topk(k[0], axis, bool(largest))),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": _unsqueeze,
    "Where": torch.where,
}
