"""INT8 as explicit Q/DQ nodes, placed so that a runtime can fuse them and keep whole blocks in INT8.

TensorRT takes symmetric activations only. x86 multiplies unsigned by signed bytes, so OpenVINO gets unsigned ones.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, Tensor, add_node
from aeroedge.compiler.int8.borders import computed_inputs, is_residual_add, only_moves_values

INT8_MAX, _UINT8_MAX = 127, 255
_MOST_SAFE_LEVEL = 48  # the mean unsigned input past which 8-bit weights overflow AVX2's 16-bit sums of two products


class Int8Layer(NamedTuple):
    """What is known of a convolution's input."""

    limit: float  # the |value| past which it is clipped
    unsigned_range: tuple[float, float]
    means: np.ndarray | None = None  # by channel
    tuned: tuple[np.ndarray, np.ndarray] | None = None  # weights as INT8 steps, and biases, from fine-tuning


def with_int8(graph: Graph, layers: Mapping[str, Int8Layer], unsigned: bool = False) -> Graph:
    """A copy in which the convolutions named in `layers` are quantized."""
    graph = graph.copy()
    convolutions = [node for node in graph.nodes if node.name in layers]
    fused_adds = _adds_after(convolutions)
    for tensors in sharing_a_scale(convolutions, layers):
        readers = [node for node in convolutions if node.inputs[0].name in tensors]
        scale, zero = _activation_scale([layers[node.name] for node in readers], unsigned)
        for node in readers:
            means = layers[node.name].means
            level = int(zero) + (means.mean() / scale if means is not None else INT8_MAX)
            overflows = unsigned and level > _MOST_SAFE_LEVEL and node.inputs[1].shape[1] > 1
            _quantize_weights(graph, node, layers[node.name], INT8_MAX // 2 if overflows else INT8_MAX)
        # TensorRT wants a pair after each join too. OpenVINO carries INT8 through, and would quantize again.
        for tensor in [one for one in tensors.values() if not (unsigned and _moved_into(one, layers))]:
            takers = [node for node in tensor.outputs if _takes_int8(node, tensors, layers)]
            takers += [node for node in tensor.outputs if node.op == "Add" and (unsigned or id(node) in fused_adds)]
            paired = _pair(graph, tensor, scale, zero)
            for node in takers:
                node.inputs = [paired if given is tensor else given for given in node.inputs]
    return graph


def sharing_a_scale(convolutions: list[Node], layers: Mapping[str, Int8Layer]) -> list[dict[str, Tensor]]:
    """The convolutions' inputs, each with all that is joined, pooled or upsampled into it."""
    groups: list[dict[str, Tensor]] = []
    for node in convolutions:
        tensors = [node.inputs[0]]
        for tensor in tensors:
            tensors += _moved_into(tensor, layers)
        group = {tensor.name: tensor for tensor in tensors}
        for other in [other for other in groups if other.keys() & group.keys()]:
            groups = [one for one in groups if one is not other]
            group |= other
        groups.append(group)
    return groups


def _moved_into(tensor: Tensor, layers: Mapping[str, Int8Layer]) -> list[Tensor]:
    """The tensors whose values this one only repeats. None, if a float layer needs those values unrounded."""
    if not tensor.inputs or any(graphs.is_learned(node) and node.name not in layers for node in tensor.outputs):
        return []
    node = tensor.inputs[0]
    return computed_inputs(node) if only_moves_values(node) else []


def _takes_int8(node: Node, group: Mapping[str, Tensor], layers: Mapping[str, Int8Layer]) -> bool:
    if node.name in layers:
        return True
    output = node.outputs[0]
    return output.name in group and bool(_moved_into(output, layers))


def _adds_after(convolutions: list[Node]) -> set[int]:
    """The ids of the residual Adds that fuse into these convolutions, if they take their skip input in INT8.

    Any other Add keeps float inputs. It would gain nothing, and TensorRT 10.16 fails on an Orin to build a
    DequantizeLinear that feeds a lone pointwise layer.
    """
    following = graphs.reach(convolutions, graphs.consumers, through=graphs.is_activation)
    return {key for key, node in following.items() if is_residual_add(node)}


def _activation_scale(layers: list[Int8Layer], unsigned: bool) -> tuple[np.ndarray, np.ndarray]:
    if not unsigned:
        return _scale(max(layer.limit for layer in layers) / INT8_MAX), np.zeros((), np.int8)
    ends = [0, *(end for layer in layers for end in layer.unsigned_range)]
    low, scale = min(ends), _scale((max(ends) - min(ends)) / (_UINT8_MAX - 1))
    return scale, np.array(np.ceil(-low / scale), np.uint8)


def weight_scales(weights: np.ndarray, steps: int = INT8_MAX) -> np.ndarray:
    """(output channels, 1, ...)"""
    return _scale(np.abs(weights).max(axis=tuple(range(1, weights.ndim)), keepdims=True).astype(np.float64) / steps)


def parameter_names(layer: str) -> tuple[str, str]:
    """Of a quantized layer's weights and biases."""
    return f"{layer}/int8", f"{layer}/int8/bias"


def scale_name(tensor: str) -> str:
    return f"{tensor}/scale"


def bias_of(node: Node) -> np.ndarray:
    return node.inputs[2].values if len(node.inputs) > 2 else np.zeros(len(node.inputs[1].values), np.float32)


def _quantize_weights(graph: Graph, node: Node, layer: Int8Layer, steps: int) -> None:
    exact = node.inputs[1].values
    scale, (weights_name, bias_name) = weight_scales(exact, steps), parameter_names(node.name)
    bias = bias_of(node)
    if layer.tuned:
        exact, bias = layer.tuned[0].reshape(exact.shape) * weight_scales(exact), layer.tuned[1]
    weights = np.clip(balanced_rounding(exact / scale), -steps, steps) * scale
    if layer.means is not None:  # what the rounding adds to each output on average comes off its bias
        drift = (weights - exact).reshape(node.attrs.get("group", 1), -1, exact.shape[1], exact[0, 0].size).sum(axis=3)
        bias = bias - (drift @ layer.means.reshape(len(drift), -1, 1)).ravel()
    rounded = _pair(graph, gs.Constant(weights_name, weights), scale.ravel(), np.zeros(len(scale), np.int8))
    node.inputs = [node.inputs[0], rounded, gs.Constant(bias_name, bias.astype(np.float32))]


def balanced_rounding(values: np.ndarray) -> np.ndarray:
    """Whole numbers whose errors cancel within each kernel, whose taps see much the same value (SQuant, Guo 2022)."""
    kernels = values.reshape(*values.shape[:2], -1)
    errors = kernels - np.rint(kernels)
    owed = np.rint(errors.sum(axis=2, keepdims=True))
    nearest_to_a_tie = np.argsort(-errors * np.sign(owed), axis=2).argsort(axis=2) < np.abs(owed)
    return (np.rint(kernels) + np.sign(owed) * nearest_to_a_tie).reshape(values.shape)


def _scale(step: float | np.ndarray) -> np.ndarray:
    """Rounded up to a positive FP16 number, so that the FP16 and FP32 forms of a graph quantize alike."""
    exact = np.asarray(step, np.float64)
    half = exact.astype(np.float16)
    return np.where((half < exact) | (half == 0), np.nextafter(half, np.float16(np.inf)), half).astype(np.float32)


def _pair(graph: Graph, tensor: Tensor, scale: np.ndarray, zero: np.ndarray) -> Tensor:
    name = tensor.name
    parameters = [gs.Constant(scale_name(name), scale), gs.Constant(f"{name}/zero", zero)]
    axis = {"axis": 0} if scale.ndim else {}
    quantized = add_node(graph, "QuantizeLinear", [tensor, *parameters], f"{name}/q", zero.dtype, **axis)
    return add_node(graph, "DequantizeLinear", [quantized, *parameters], f"{name}/dq", **axis)
