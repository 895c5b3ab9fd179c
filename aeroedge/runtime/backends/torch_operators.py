"""ONNX opset 19 operators in PyTorch: those that detectors use. Keyword names are ONNX's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional as F

from aeroedge.core.errors import ModelError

Ints = Sequence[int]
_DTYPES: dict[int, torch.dtype] = {TensorProto.FLOAT: torch.float32, TensorProto.FLOAT16: torch.float16}


def _unsupported(what: str) -> ModelError:
    return ModelError(f"The torch backend has no {what}. Use the onnxruntime or tensorrt backend.")


def _padding(pads: Ints | None, auto_pad: bytes, axes: int) -> list[int]:
    pads = list(pads or [0] * 2 * axes)
    if auto_pad not in (b"NOTSET", b"VALID") or pads[:axes] != pads[axes:]:
        raise _unsupported("uneven or automatic padding")
    return pads[:axes]


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **a: Any) -> Tensor:
    conv = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}[x.ndim]
    axes, pads = x.ndim - 2, a.get("pads")
    if pads and pads[:axes] != pads[axes:]:  # PyTorch's convolutions pad both ends alike
        x, pads = _pad(x, [0, 0, *pads[:axes], 0, 0, *pads[axes:]]), None
    padding = _padding(pads, a.get("auto_pad", b"NOTSET"), axes)
    return conv(x, weight, bias, a.get("strides", 1), padding, a.get("dilations", 1), a.get("group", 1))


def _window(a: dict[str, Any]) -> dict[str, Any]:
    return {
        "kernel_size": a["kernel_shape"],
        "stride": a.get("strides", 1),
        "padding": _padding(a.get("pads"), a.get("auto_pad", b"NOTSET"), 2),
        "ceil_mode": bool(a.get("ceil_mode")),
    }


def _resize(x: Tensor, roi: Any = None, scales: Any = None, sizes: Any = None, **a: Any) -> Tensor:
    size = sizes[-2:] if sizes else [int(side * scale) for side, scale in zip(x.shape[2:], scales[-2:], strict=True)]
    mode, grid = a.get("mode", b"nearest"), a.get("coordinate_transformation_mode", b"half_pixel")
    if (mode, grid, a.get("nearest_mode")) == (b"nearest", b"asymmetric", b"floor"):
        return F.interpolate(x, size)
    if mode == b"linear" and grid in (b"half_pixel", b"pytorch_half_pixel", b"align_corners"):
        return F.interpolate(x, size, mode="bilinear", align_corners=grid == b"align_corners")
    raise _unsupported(f"{mode.decode()} Resize on a {grid.decode()} grid")


def _slice(x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    index = [slice(None)] * x.ndim
    for position, axis in enumerate(axes or range(len(starts))):
        if steps and steps[position] < 0:
            raise _unsupported("backward Slice")
        index[axis] = slice(starts[position], ends[position], steps[position] if steps else 1)
    return x[tuple(index)]


def _split(x: Tensor, split: Ints | None = None, axis: int = 0, num_outputs: int = 0) -> tuple[Tensor, ...]:
    return tuple(x.split(list(split), axis) if split else x.chunk(num_outputs, axis))


def _unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _pad(
    x: Tensor, pads: Ints, value: float | None = None, axes: Ints | None = None, mode: bytes = b"constant"
) -> Tensor:
    if mode != b"constant" or axes:
        raise _unsupported("Pad but that of all axes with a constant")
    return F.pad(x, [side for axis in reversed(range(x.ndim)) for side in pads[axis :: x.ndim]], value=value)


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= x.ndim
    picked = x.index_select(axis, indices.flatten() % x.shape[axis])
    return picked.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


def _grid_sample(x: Tensor, grid: Tensor, **a: Any) -> Tensor:
    mode, padding = a.get("mode", b"bilinear").decode(), a.get("padding_mode", b"zeros").decode()
    # In FP32, since PyTorch's FP16 on a CPU gives NaN for finite values.
    return F.grid_sample(x.float(), grid.float(), mode, padding, bool(a.get("align_corners"))).to(x.dtype)


def _gemm(x: Tensor, y: Tensor, bias: Tensor | float = 0.0, **a: Any) -> Tensor:
    product = (x.T if a.get("transA") else x) @ (y.T if a.get("transB") else y)
    return a.get("alpha", 1.0) * product + a.get("beta", 1.0) * bias


def _cast(x: Tensor, to: int, **_: Any) -> Tensor:
    if to not in _DTYPES:
        raise _unsupported(f"Cast to {TensorProto.DataType.Name(to)}")
    return x.to(_DTYPES[to])


def _reduce(reduction: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axes=None, keepdims=1, **_: reduction(x, axes or list(range(x.ndim)), bool(keepdims))


def _along(scale: Tensor, like: Tensor, axis: int) -> Tensor:
    return scale.reshape([-1 if position == axis else 1 for position in range(like.ndim)])


def _quantize(x: Tensor, scale: Tensor, zero: Tensor, axis: int = 1) -> Tensor:
    limits = torch.iinfo(zero.dtype)
    steps = (x.float() / _along(scale, x, axis).float()).round() + _along(zero, x, axis)
    return steps.clamp(limits.min, limits.max).to(zero.dtype)


def _dequantize(x: Tensor, scale: Tensor, zero: Tensor, axis: int = 1) -> Tensor:
    return (x.to(scale.dtype) - _along(zero, x, axis)) * _along(scale, x, axis)


# The position of each operator's first input that is a shape, an axis or a limit rather than data.
PLAIN_INPUTS = {
    **dict.fromkeys(
        ["Clip", "Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze", "TopK", "Unsqueeze"], 1
    ),
    **dict.fromkeys(["ReduceMax", "ReduceMean", "ReduceSum", "Tile"], 1),
}

OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "AveragePool": lambda x, **a: F.avg_pool2d(x, count_include_pad=bool(a.get("count_include_pad")), **_window(a)),
    "BatchNormalization": lambda x, gain, bias, mean, variance, epsilon=1e-5, **_: F.batch_norm(
        x, mean, variance, gain, bias, eps=epsilon
    ),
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
    "InstanceNormalization": lambda x, gain, bias, epsilon=1e-5: F.group_norm(x, x.shape[1], gain, bias, epsilon),
    "LayerNormalization": lambda x, gain, bias=None, axis=-1, epsilon=1e-5, **_: F.layer_norm(
        x, x.shape[axis:], gain, bias, epsilon
    ),
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "Less": torch.lt,
    "Log": torch.log,
    "MatMul": torch.matmul,
    "MaxPool": lambda x, **a: F.max_pool2d(x, dilation=a.get("dilations", 1), **_window(a)),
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
    "Reshape": lambda x, shape, allowzero=0: x.reshape([side or x.shape[axis] for axis, side in enumerate(shape)]),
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
