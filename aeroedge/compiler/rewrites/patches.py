"""Running a branch of the head around a few cells only.

Their neighbourhoods are gathered into a batch of small patches, and the branch's own convolutions run on those without
padding. Wherever the dense branch would have padded, the patch is zeroed instead.
"""

from typing import NamedTuple

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, NodeMaker, Tensor, ints, is_constant


class Branch(NamedTuple):
    """A chain of convolutions and activations."""

    entry: Tensor  # (1, channels, height, width)
    nodes: list[Node]

    @property
    def reach(self) -> int:
        return sum(map(_reach_of, self.nodes))

    @property
    def output(self) -> Tensor:
        return self.nodes[-1].outputs[0]

    @property
    def places(self) -> int:
        """On its map."""
        return int(np.prod(self.entry.shape[2:]))

    def cost_of_a_patch(self) -> float:
        """In dense cells."""
        reach, sparse, dense = self.reach, 0, 0
        for node in self.nodes:
            if node.op == "Conv":
                reach -= _reach_of(node)
                sparse += (2 * reach + 1) ** 2 * node.inputs[1].values.size
                dense += node.inputs[1].values.size
        return sparse / dense


def own_branch(graph: Graph, last_layer: Node, others: list[Node]) -> Branch | None:
    """What feeds this layer and none of the `others`, if that is a chain that can run on patches."""
    shared = graphs.reach(others, graphs.producers)
    own = (graphs.reach([last_layer], graphs.producers).keys() | {id(last_layer)}) - shared.keys()
    nodes = [node for node in graph.nodes if id(node) in own]
    made = {tensor.name for node in nodes for tensor in node.outputs}
    taken = [tensor for node in nodes for tensor in node.inputs if tensor.name]
    entries = {tensor.name: tensor for tensor in taken if not is_constant(tensor) and tensor.name not in made}
    is_chain = len(entries) == 1 and all(map(_works_on_patches, nodes))
    return Branch(entries.popitem()[1], nodes) if is_chain else None


def run_on_patches(node: NodeMaker, branch: Branch, chosen: Tensor, count: int) -> Tensor:
    """(1, channels, cells). The branch's nodes are rewired in place, and so keep their names and weights."""
    (_, channels, height, width), reach = branch.entry.shape, branch.reach
    padded_width = width + 2 * reach
    rows = node("Div", chosen, ints(width))
    corner = node("Add", chosen, node("Mul", rows, ints(2 * reach)))  # of each patch, in the padded map
    corner = node("Reshape", corner, ints(-1, 1, 1))

    def positions(margin: int) -> Tensor:
        steps = np.arange(margin, 2 * reach + 1 - margin)
        return node("Add", corner, (steps[:, None] * padded_width + steps).astype(np.int64))

    # Transposed with three axes, which OpenVINO sees to be free for a map that it keeps channels last.
    by_cell = node("Transpose", node("Reshape", branch.entry, ints(1, channels, -1)), perm=[0, 2, 1])
    by_cell = node("Pad", node("Reshape", by_cell, ints(height, width, channels)), ints(*(reach, reach, 0) * 2))
    by_cell = node("Reshape", by_cell, ints(-1, channels))
    patches = node("Transpose", node("Gather", by_cell, positions(0)), perm=[0, 3, 1, 2])
    on_map, margin = np.pad(np.ones((height, width), np.float32), reach).ravel(), 0
    for layer in branch.nodes:
        layer.inputs = [patches if tensor is branch.entry else tensor for tensor in layer.inputs]
        layer.outputs[0].shape = None
        if _reach_of(layer):
            if layer.inputs[0] is not patches:
                mask = node("Unsqueeze", node("Gather", on_map, positions(margin)), ints(1))
                layer.inputs[0] = node("Mul", layer.inputs[0], mask)
            margin += _reach_of(layer)
            layer.attrs["pads"] = [0] * 4
    by_cell = node("Reshape", branch.output, ints(1, count, -1))
    return node("Transpose", by_cell, perm=[0, 2, 1])


def _reach_of(node: Node) -> int:
    return node.inputs[1].shape[-1] // 2 if node.op == "Conv" else 0


def _works_on_patches(node: Node) -> bool:
    if node.op != "Conv":
        return graphs.is_activation(node)
    if not is_constant(node.inputs[1]):
        return False
    attrs, reach = node.attrs, _reach_of(node)
    keeps_size = list(attrs.get("pads", [0] * 4)) == [reach] * 4 and set(node.inputs[1].shape[2:]) == {2 * reach + 1}
    return keeps_size and {*attrs.get("strides", [1]), *attrs.get("dilations", [1])} == {1}
