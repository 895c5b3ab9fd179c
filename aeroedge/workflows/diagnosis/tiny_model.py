"""A small random detector, made of the patterns that real ones use and that TensorRT fuses, at times wrongly."""

from math import prod
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Tensor
from aeroedge.core.contract import DISTANCES, IMAGES, LOGITS

STRIDE = 8
_CHANNELS = 32  # TensorRT's INT8 kernels take channels 32 at a time
_CLASSES = 2
_BOX_SIDES = 4
_KERNEL_SIDE = 3


def tiny_model(size_hw: tuple[int, int], class_bias: float) -> onnx.ModelProto:
    """It has SiLU, a residual Add inside a Concat, a depthwise layer and attention. A sparse head adds TopK.

    The higher `class_bias` is, the more cells pass a confidence threshold.
    """
    net = _GraphBuilder(size_hw)
    x = net.conv_silu(net.graph.inputs[0], 3, 16, stride=2)
    x = net.conv_silu(x, 16, _CHANNELS, stride=2)
    x = net.conv_silu(x, _CHANNELS, _CHANNELS, stride=2)

    branch = net.conv_silu(x, _CHANNELS, _CHANNELS)
    branch = net.conv_silu(branch, _CHANNELS, _CHANNELS)
    residual = net.node("Add", [x, branch])
    joined = net.node("Concat", [x, residual], axis=1)
    x = net.conv_silu(joined, 2 * _CHANNELS, _CHANNELS)
    x = net.node("Add", [x, net.attention(x)])

    class_features = net.conv_silu(x, _CHANNELS, _CHANNELS, groups=_CHANNELS)  # depthwise
    class_features = net.conv_silu(class_features, _CHANNELS, _CHANNELS)
    logits = net.conv(class_features, _CHANNELS, _CLASSES, gain=2, bias=class_bias)
    net.output(LOGITS, logits, _CLASSES)
    distances = net.conv(x, _CHANNELS, _BOX_SIDES, gain=0.2, bias=1)  # each side is about a stride from the centre
    net.output(DISTANCES, distances, _BOX_SIDES)
    return graphs.to_model(net.graph)


class _GraphBuilder:
    def __init__(self, size_hw: tuple[int, int]) -> None:
        height, width = size_hw
        images = gs.Variable(IMAGES, np.float32, (1, 3, height, width))
        self.graph = gs.Graph(opset=graphs.OPSET, inputs=[images])
        self._grid_h = height // STRIDE
        self._grid_w = width // STRIDE
        self._cell_count = self._grid_h * self._grid_w
        self._rng = np.random.default_rng(0)

    def node(self, op: str, inputs: list[Any], **attributes: Any) -> Tensor:
        name = f"{op.lower()}{len(self.graph.nodes)}"
        return graphs.add_node(self.graph, op, inputs, name, **attributes)

    def conv(
        self,
        x: Tensor,
        in_channels: int,
        out_channels: int,
        *,
        gain: float,
        bias: float = 0,
        stride: int = 1,
        groups: int = 1,
    ) -> Tensor:
        """A 3x3 convolution with random weights, which scales its input by about `gain`."""
        shape = (out_channels, in_channels // groups, _KERNEL_SIDE, _KERNEL_SIDE)
        fan_in = prod(shape[1:])
        weights = self._rng.normal(0, gain / fan_in**0.5, shape).astype(np.float32)
        # Each filter sums to zero, so that the picture's detail comes through, and not just its brightness.
        weights -= weights.mean(axis=(2, 3), keepdims=True)
        biases = np.full(out_channels, bias, np.float32)
        return self.node("Conv", [x, weights, biases], strides=[stride, stride], pads=[1, 1, 1, 1], group=groups)

    def conv_silu(self, x: Tensor, in_channels: int, out_channels: int, *, stride: int = 1, groups: int = 1) -> Tensor:
        x = self.conv(x, in_channels, out_channels, gain=2, stride=stride, groups=groups)
        return self.node("Mul", [x, self.node("Sigmoid", [x])])

    def attention(self, x: Tensor) -> Tensor:
        query = self._projection(x)
        key = self._projection(x)
        value = self._projection(x)
        scores = self.node("MatMul", [self._transposed(query), key])  # (1, cells, cells)
        weights = self.node("Softmax", [scores], axis=-1)
        attended = self.node("MatMul", [value, self._transposed(weights)])
        return self._reshaped(attended, (1, _CHANNELS, self._grid_h, self._grid_w))

    def output(self, name: str, x: Tensor, channels: int) -> None:
        output = graphs.add_node(self.graph, "Reshape", [x, np.array([1, channels, -1], np.int64)], name)
        output.shape = (1, channels, self._cell_count)
        self.graph.outputs.append(output)

    def _projection(self, x: Tensor) -> Tensor:
        """(1, channels, cells)."""
        projected = self.conv(x, _CHANNELS, _CHANNELS, gain=0.5)
        return self._reshaped(projected, (1, _CHANNELS, self._cell_count))

    def _transposed(self, x: Tensor) -> Tensor:
        return self.node("Transpose", [x], perm=[0, 2, 1])

    def _reshaped(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        return self.node("Reshape", [x, np.array(shape, np.int64)])
