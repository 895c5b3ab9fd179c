"""A small random detector, made of the patterns that real ones use and that TensorRT fuses, at times wrongly."""

from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Tensor
from aeroedge.core.contract import DISTANCES, IMAGES, LOGITS

STRIDE = 8
_WIDTH = 32  # channels: TensorRT's INT8 kernels take them 32 at a time


def tiny_model(size_hw: tuple[int, int], class_bias: float) -> onnx.ModelProto:
    """SiLU, a residual Add inside a Concat, a depthwise layer and attention. A sparse head adds TopK."""
    net = _Network(size_hw)
    x = net.conv_silu(net.graph.inputs[0], 3, 16, stride=2)
    x = net.conv_silu(x, 16, _WIDTH, stride=2)
    x = net.conv_silu(x, _WIDTH, _WIDTH, stride=2)

    inner = net.conv_silu(net.conv_silu(x, _WIDTH, _WIDTH), _WIDTH, _WIDTH)
    joined = net.node("Concat", [x, net.node("Add", [x, inner])], axis=1)
    x = net.conv_silu(joined, 2 * _WIDTH, _WIDTH)
    x = net.node("Add", [x, net.attention(x)])

    for_classes = net.conv_silu(net.conv_silu(x, _WIDTH, _WIDTH, depthwise=True), _WIDTH, _WIDTH)
    net.output(LOGITS, net.conv(for_classes, _WIDTH, 2, gain=2, bias=class_bias), 2)
    net.output(DISTANCES, net.conv(x, _WIDTH, 4, gain=0.2, bias=1), 4)
    return graphs.to_model(net.graph)


class _Network:
    def __init__(self, size_hw: tuple[int, int]) -> None:
        self.graph = gs.Graph(opset=graphs.OPSET, inputs=[gs.Variable(IMAGES, np.float32, (1, 3, *size_hw))])
        self._grid_hw = size_hw[0] // STRIDE, size_hw[1] // STRIDE
        self._cells = self._grid_hw[0] * self._grid_hw[1]
        self._rng = np.random.default_rng(0)

    def node(self, op: str, inputs: list[Any], **attributes: Any) -> Tensor:
        return graphs.add_node(self.graph, op, inputs, f"{op.lower()}{len(self.graph.nodes)}", **attributes)

    def conv(
        self, x: Tensor, inputs: int, outputs: int, gain: float, bias: float = 0, stride: int = 1, groups: int = 1
    ) -> Tensor:
        """Each filter sums to zero, so that the picture's detail comes through, and not just its brightness."""
        fan_in = 9 * inputs // groups
        weights = self._rng.normal(0, gain / fan_in**0.5, (outputs, inputs // groups, 3, 3)).astype(np.float32)
        constants = [weights - weights.mean(axis=(2, 3), keepdims=True), np.full(outputs, bias, np.float32)]
        return self.node("Conv", [x, *constants], strides=[stride] * 2, pads=[1] * 4, group=groups)

    def conv_silu(self, x: Tensor, inputs: int, outputs: int, stride: int = 1, depthwise: bool = False) -> Tensor:
        x = self.conv(x, inputs, outputs, gain=2, stride=stride, groups=inputs if depthwise else 1)
        return self.node("Mul", [x, self.node("Sigmoid", [x])])

    def attention(self, x: Tensor) -> Tensor:
        query, key, value = (
            self.reshape(self.conv(x, _WIDTH, _WIDTH, gain=0.5), _WIDTH, self._cells) for _ in range(3)
        )
        scores = self.node("MatMul", [self.node("Transpose", [query], perm=[0, 2, 1]), key])  # (1, cells, cells)
        weights = self.node("Transpose", [self.node("Softmax", [scores], axis=-1)], perm=[0, 2, 1])
        return self.reshape(self.node("MatMul", [value, weights]), _WIDTH, *self._grid_hw)

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        return self.node("Reshape", [x, np.array([1, *shape], np.int64)])

    def output(self, name: str, x: Tensor, channels: int) -> None:
        output = graphs.add_node(self.graph, "Reshape", [x, np.array([1, channels, -1], np.int64)], name)
        output.shape = 1, channels, self._cells
        self.graph.outputs.append(output)
