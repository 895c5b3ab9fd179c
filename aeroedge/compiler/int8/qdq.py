"""INT8 as explicit Q/DQ nodes, placed so that a runtime can fuse them and keep whole blocks in INT8.

TensorRT takes symmetric activations only. x86 multiplies unsigned by signed bytes, so OpenVINO gets unsigned ones.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, Tensor, add_node
from aeroedge.compiler.int8.borders import commutes_with_quantization, computed_inputs, is_residual_add

INT8_MAX = 127
_INT7_MAX = 63
_UINT8_MAX = 255
_MAX_SAFE_MEAN_INPUT = 48  # as a uint8. Past it, 8-bit weights overflow AVX2's 16-bit sums of two products.


class TunedParameters(NamedTuple):
    """A convolution's parameters after fine-tuning."""

    weights: np.ndarray  # flat, in the INT8 steps of the model's own weights
    biases: np.ndarray


class Int8Layer(NamedTuple):
    """What quantizing one convolution needs. The first three describe its input."""

    limit: float  # the |value| past which signed INT8 clips it
    unsigned_range: tuple[float, float]  # the lowest and highest value that unsigned INT8 covers
    means: np.ndarray | None = None  # (channels,)
    tuned: TunedParameters | None = None


class _Quantization(NamedTuple):
    """Scalars for an activation; one of each per output channel for weights."""

    scale: np.ndarray
    zero_point: np.ndarray


def with_int8(graph: Graph, layers: Mapping[str, Int8Layer], unsigned: bool = False) -> Graph:
    """A copy in which the convolutions named in `layers` are quantized."""
    graph = graph.copy()
    convolutions = [node for node in graph.nodes if node.name in layers]
    fused_add_ids = _fused_add_ids(convolutions)
    for group in scale_groups(convolutions, layers):
        readers = [node for node in convolutions if node.inputs[0].name in group]
        quantization = _activation_quantization([layers[node.name] for node in readers], unsigned)
        for node in readers:
            layer = layers[node.name]
            needs_7_bits = unsigned and _may_overflow_avx2(node, layer, quantization)
            _quantize_weights(graph, node, layer, steps=_INT7_MAX if needs_7_bits else INT8_MAX)

        tensors = list(group.values())
        if unsigned:  # TensorRT wants Q/DQ after a Concat too. OpenVINO carries INT8 through, and would quantize again.
            tensors = [tensor for tensor in tensors if not _copied_from(tensor, layers)]
        for tensor in tensors:
            consumers = [node for node in tensor.outputs if _reads_int8(node, group, layers)]
            adds = [node for node in tensor.outputs if node.op == "Add"]
            consumers += [node for node in adds if unsigned or id(node) in fused_add_ids]
            dequantized = _add_qdq(graph, tensor, quantization)
            for node in consumers:
                graphs.replace_input(node, tensor, dequantized)
    return graph


def scale_groups(convolutions: list[Node], layers: Mapping[str, Int8Layer]) -> list[dict[str, Tensor]]:
    """Groups of tensors, by name: a convolution's input, with all that is concatenated, pooled or upsampled into it."""
    groups: list[dict[str, Tensor]] = []
    for node in convolutions:
        group = _with_its_sources(node.inputs[0], layers)
        overlapping = [other for other in groups if other.keys() & group.keys()]
        groups = [other for other in groups if not other.keys() & group.keys()]
        for other in overlapping:
            group |= other
        groups.append(group)
    return groups


def _with_its_sources(tensor: Tensor, layers: Mapping[str, Int8Layer]) -> dict[str, Tensor]:
    """This tensor and all that it is copied from, however indirectly. The nearest come first."""
    found = {}
    pending = [tensor]
    while pending:
        current = pending.pop(0)
        found[current.name] = current
        pending += _copied_from(current, layers)
    return found


def _copied_from(tensor: Tensor, layers: Mapping[str, Int8Layer]) -> list[Tensor]:
    """The tensors whose values this one only repeats. Empty if a float layer needs those values unrounded."""
    is_graph_input = not tensor.inputs
    feeds_float_layer = any(graphs.is_learned(node) and node.name not in layers for node in tensor.outputs)
    if is_graph_input or feeds_float_layer:
        return []
    producer = tensor.inputs[0]
    return computed_inputs(producer) if commutes_with_quantization(producer) else []


def _reads_int8(node: Node, group: Mapping[str, Tensor], layers: Mapping[str, Int8Layer]) -> bool:
    """Whether it is an INT8 convolution, or copies its input into another tensor of this group."""
    if node.name in layers:
        return True
    output = node.outputs[0]
    return output.name in group and bool(_copied_from(output, layers))


def _fused_add_ids(convolutions: list[Node]) -> set[int]:
    """The ids of the residual Adds that fuse into these convolutions, if they take their skip input in INT8.

    Any other Add keeps float inputs. It would gain nothing, and TensorRT 10.16 fails on an Orin to build a
    DequantizeLinear that feeds a lone pointwise layer.
    """
    following = graphs.reach(convolutions, graphs.consumers, through=graphs.is_activation)
    return {node_id for node_id, node in following.items() if is_residual_add(node)}


def _activation_quantization(layers: list[Int8Layer], unsigned: bool) -> _Quantization:
    """One scale and zero point that cover the inputs of all these layers."""
    if not unsigned:
        limit = max(layer.limit for layer in layers)
        return _Quantization(_fp16_scale(limit / INT8_MAX), np.zeros((), np.int8))
    bounds = [0.0]  # zero must be in the range
    for layer in layers:
        bounds += layer.unsigned_range
    low = min(bounds)
    high = max(bounds)
    scale = _fp16_scale((high - low) / (_UINT8_MAX - 1))  # one step is spare, since the zero point is rounded up
    return _Quantization(scale, np.array(np.ceil(-low / scale), np.uint8))


def _may_overflow_avx2(convolution: Node, layer: Int8Layer, quantization: _Quantization) -> bool:
    """With unsigned inputs. An input whose mean is unknown is taken to be large."""
    mean_steps = INT8_MAX if layer.means is None else layer.means.mean() / quantization.scale
    mean_input = int(quantization.zero_point) + mean_steps
    is_depthwise = convolution.inputs[1].shape[1] == 1
    return bool(mean_input > _MAX_SAFE_MEAN_INPUT) and not is_depthwise


def weight_scales(weights: np.ndarray, steps: int = INT8_MAX) -> np.ndarray:
    """One scale for each output channel, shaped (output channels, 1, ...) to broadcast against `weights`."""
    other_axes = tuple(range(1, weights.ndim))
    peaks = np.abs(weights).max(axis=other_axes, keepdims=True)
    return _fp16_scale(peaks.astype(np.float64) / steps)


def parameter_names(layer: str) -> tuple[str, str]:
    """The tensor names of a quantized layer's weights and biases."""
    return f"{layer}/int8", f"{layer}/int8/bias"


def scale_name(tensor: str) -> str:
    return f"{tensor}/scale"


def bias_of(node: Node) -> np.ndarray:
    """A convolution's biases, or zeros if it has none."""
    if len(node.inputs) > 2:
        return node.inputs[2].values
    output_channels = len(node.inputs[1].values)
    return np.zeros(output_channels, np.float32)


def _quantize_weights(graph: Graph, node: Node, layer: Int8Layer, steps: int) -> None:
    """Round a convolution's weights to `steps` steps each side of zero, and put Q/DQ on them."""
    weights = node.inputs[1].values
    bias = bias_of(node)
    scales = weight_scales(weights, steps)
    if layer.tuned:
        weights = layer.tuned.weights.reshape(weights.shape) * weight_scales(weights)
        bias = layer.tuned.biases
    rounded = np.clip(balanced_rounding(weights / scales), -steps, steps) * scales
    if layer.means is not None:  # bias correction
        bias = bias - _mean_output_shift(rounded - weights, layer.means, groups=node.attrs.get("group", 1))

    weights_name, bias_name = parameter_names(node.name)
    quantization = _Quantization(scales.ravel(), np.zeros(len(scales), np.int8))
    dequantized = _add_qdq(graph, gs.Constant(weights_name, rounded), quantization)
    node.inputs = [node.inputs[0], dequantized, gs.Constant(bias_name, bias.astype(np.float32))]


def _mean_output_shift(weight_errors: np.ndarray, input_means: np.ndarray, groups: int) -> np.ndarray:
    """(output channels,): what these errors in a convolution's weights add to its output, on average."""
    inputs_per_group = weight_errors.shape[1]
    taps = weight_errors[0, 0].size
    # (groups, outputs per group, inputs per group)
    kernel_errors = weight_errors.reshape(groups, -1, inputs_per_group, taps).sum(axis=3)
    return (kernel_errors @ input_means.reshape(groups, -1, 1)).ravel()


def balanced_rounding(values: np.ndarray) -> np.ndarray:
    """Round weights to whole numbers so that the errors within each kernel cancel (SQuant, Guo 2022).

    A kernel's taps see much the same value, so the sum of their errors is what counts. Where that sum is n steps, the
    n taps that were nearest to a tie are rounded the other way.
    """
    kernels = values.reshape(*values.shape[:2], -1)  # (outputs, inputs, taps)
    nearest = np.rint(kernels)
    errors = kernels - nearest
    excess_steps = np.rint(errors.sum(axis=2, keepdims=True))
    direction = np.sign(excess_steps)
    rank = np.argsort(-errors * direction, axis=2).argsort(axis=2)  # 0 for the tap that is nearest to a tie
    is_flipped = rank < np.abs(excess_steps)
    return (nearest + direction * is_flipped).reshape(values.shape)


def _fp16_scale(step: float | np.ndarray) -> np.ndarray:
    """`step` rounded up to a positive FP16 number, so that the FP16 and FP32 forms of a graph quantize alike."""
    exact = np.asarray(step, np.float64)
    nearest = exact.astype(np.float16)
    next_up = np.nextafter(nearest, np.float16(np.inf))
    is_too_small = (nearest < exact) | (nearest == 0)
    return np.where(is_too_small, next_up, nearest).astype(np.float32)


def _add_qdq(graph: Graph, tensor: Tensor, quantization: _Quantization) -> Tensor:
    """Add a QuantizeLinear and a DequantizeLinear after `tensor`. Returns the dequantized tensor."""
    name = tensor.name
    scale = gs.Constant(scale_name(name), quantization.scale)
    zero_point = gs.Constant(f"{name}/zero", quantization.zero_point)
    is_per_channel = quantization.scale.ndim > 0
    attrs = {"axis": 0} if is_per_channel else {}
    integer_dtype = quantization.zero_point.dtype
    quantized = add_node(graph, "QuantizeLinear", [tensor, scale, zero_point], f"{name}/q", integer_dtype, **attrs)
    return add_node(graph, "DequantizeLinear", [quantized, scale, zero_point], f"{name}/dq", **attrs)
