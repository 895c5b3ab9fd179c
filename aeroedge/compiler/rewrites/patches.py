"""Running a branch of the head around a few places of its map only.

Their neighbourhoods are gathered into a batch of small patches, and the branch's own convolutions run on those without
padding, until one value is left of each. Wherever the dense branch would have padded, the patch is zeroed instead.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, NodeMaker, Tensor, ints, is_constant

_NO_PADS = (0, 0, 0, 0)


class Branch(NamedTuple):
    """A chain of convolutions and activations."""

    input: Tensor  # (1, channels, height, width)
    nodes: list[Node]

    @property
    def output(self) -> Tensor:
        return self.nodes[-1].outputs[0]

    @property
    def radius(self) -> int:
        """Of its receptive field. A patch's side is 2 * radius + 1."""
        return sum(_kernel_radius(node) for node in self.nodes)

    @property
    def place_count(self) -> int:
        """The height times the width of its map."""
        return prod(self.input.shape[2:])

    def patch_cost(self) -> float:
        """The multiply-adds of one patch, over those of one place of the dense map."""
        radius_left = self.radius
        for_a_patch = 0
        for_a_place = 0
        for layer in graphs.with_op(self.nodes, "Conv"):
            radius_left -= _kernel_radius(layer)
            output_side = 2 * radius_left + 1
            weight_count = layer.inputs[1].values.size
            for_a_patch += output_side**2 * weight_count
            for_a_place += weight_count
        return for_a_patch / for_a_place


def own_branch(graph: Graph, last_layer: Node, others: list[Node]) -> Branch | None:
    """This layer, and what feeds it but none of the `others`; or None, if that is no chain that can run on patches."""
    shared_ids = graphs.reach(others, graphs.producers).keys()
    own_ids = graphs.ids_up_to([last_layer]) - shared_ids
    nodes = [node for node in graph.nodes if id(node) in own_ids]

    written = {tensor.name for node in nodes for tensor in node.outputs}
    inputs_by_name = {}
    for node in nodes:
        for tensor in node.inputs:
            if tensor.name and not is_constant(tensor) and tensor.name not in written:
                inputs_by_name[tensor.name] = tensor
    if len(inputs_by_name) != 1 or not all(_works_on_patches(node) for node in nodes):
        return None
    (branch_input,) = inputs_by_name.values()
    return Branch(branch_input, nodes)


def run_on_patches(make: NodeMaker, branch: Branch, places: Tensor, count: int) -> Tensor:
    """(1, channels, count): the branch's output at `places`, which are `count` positions in its flattened map.

    The branch's nodes are rewired in place, and so keep their names and weights.
    """
    _, _, height, width = branch.input.shape
    radius = branch.radius
    padded_width = width + 2 * radius
    # Each patch's top left corner in the flattened, padded map: row * padded_width + column.
    rows = make("Div", places, ints(width))
    corners = make("Add", places, make("Mul", rows, ints(2 * radius)))
    corners = make("Reshape", corners, ints(-1, 1, 1))

    def patch_positions(trimmed: int) -> Tensor:
        """(count, side, side): positions in the padded map, of patches that have lost `trimmed` from each edge."""
        steps = np.arange(trimmed, 2 * radius + 1 - trimmed)
        offsets = steps[:, None] * padded_width + steps
        return make("Add", corners, offsets.astype(np.int64))

    padded_map = _padded_channels_last(make, branch.input, radius)
    patches = make("Gather", padded_map, patch_positions(trimmed=0))
    patches = make("Transpose", patches, perm=[0, 3, 1, 2])  # (count, channels, side, side)

    is_inside_map = np.pad(np.ones((height, width), np.float32), radius).ravel()
    trimmed = 0
    for layer in branch.nodes:
        graphs.replace_input(layer, old=branch.input, new=patches)
        layer.outputs[0].shape = None
        kernel_radius = _kernel_radius(layer)
        if kernel_radius == 0:
            continue
        if layer.inputs[0] is not patches:  # earlier layers have written where the dense map has only padding
            mask = make("Gather", is_inside_map, patch_positions(trimmed))
            mask = make("Unsqueeze", mask, ints(1))
            layer.inputs[0] = make("Mul", layer.inputs[0], mask)
        layer.attrs["pads"] = list(_NO_PADS)
        trimmed += kernel_radius

    by_place = make("Reshape", branch.output, ints(1, count, -1))
    return make("Transpose", by_place, perm=[0, 2, 1])


def _padded_channels_last(make: NodeMaker, feature_map: Tensor, padding: int) -> Tensor:
    """(padded height * padded width, channels)"""
    _, channels, height, width = feature_map.shape
    # Transposed with three axes, which OpenVINO sees to be free for a map that it keeps channels last.
    flat = make("Reshape", feature_map, ints(1, channels, -1))
    by_place = make("Transpose", flat, perm=[0, 2, 1])
    channels_last = make("Reshape", by_place, ints(height, width, channels))
    padded = make("Pad", channels_last, ints(padding, padding, 0, padding, padding, 0))
    return make("Reshape", padded, ints(-1, channels))


def _kernel_radius(node: Node) -> int:
    return node.inputs[1].shape[-1] // 2 if node.op == "Conv" else 0


def _works_on_patches(node: Node) -> bool:
    """An activation does, and so does a convolution with a square kernel that keeps its map's size."""
    if node.op != "Conv":
        return graphs.is_activation(node)
    weights = node.inputs[1]
    if not is_constant(weights):
        return False
    radius = _kernel_radius(node)
    is_odd_square = all(side == 2 * radius + 1 for side in weights.shape[2:])
    pads_by_radius = tuple(node.attrs.get("pads", _NO_PADS)) == (radius, radius, radius, radius)
    has_unit_stride = all(stride == 1 for stride in node.attrs.get("strides", ()))
    is_undilated = all(dilation == 1 for dilation in node.attrs.get("dilations", ()))
    return is_odd_square and pads_by_radius and has_unit_stride and is_undilated
