"""The query heads of RT-DETR, D-FINE and DEIM, with or without their postprocessor."""

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, NodeMaker, Tensor, ints, is_constant
from aeroedge.compiler.heads.found import FoundHead, numbered_classes
from aeroedge.compiler.heads.probe import Probe, as_rows, has_cells
from aeroedge.compiler.heads.stated_layout import distances_from_origin
from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.core.contract import Head, scores_of

_OURS = "aeroedge/queries/"
_USUAL = ModelOptions(placement="stretch")
_ON_A_VISION_TRANSFORMER = ModelOptions(placement="stretch", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
_LEAST_PATCH_PX = 8
_FAR = 1e4  # as a logit it is as good as infinity, and FP16 holds it
_CONFIRMED_QUERIES = 5


def find_query_head(probe: Probe) -> FoundHead | None:
    count = _query_count(probe)
    if not (count and (logits := _logits(probe, count)) and (boxes := _boxes(probe, count, logits))):
        return None
    node = NodeMaker(probe.graph, _OURS)
    logit_rows, box_rows = _rows(node, logits, count), node.slice(_rows(node, boxes, count), 0, 4, axis=1)
    logit_values, box_values = (values[0] for values in probe.values([logit_rows, box_rows]))
    if not _are_returned(probe, logit_values, box_values):
        return None

    # Small boxes all over the picture: as centre and size, most would end before they start.
    is_xyxy = (box_values[2:] >= box_values[:2]).mean() > 0.95
    if np.median(box_values[:2]) < 2:  # fractions of the picture
        height, width = probe.spec.size_hw
        box_rows = node("Mul", box_rows, np.array([[width], [height]] * 2, np.float32))
    _make_finite(probe.graph)
    head = Head(numbered_classes(len(logit_values)), count, (), False, kind="queries", family="RT-DETR, D-FINE or DEIM")
    usual = _ON_A_VISION_TRANSFORMER if _cuts_patches(probe.graph) else _USUAL
    return FoundHead(logit_rows, distances_from_origin(node, box_rows, is_xyxy), head, usual)


def _query_count(probe: Probe) -> int | None:
    """These models pick their queries from the feature maps by a top-k, and only then sample those maps.

    Older DETRs do not. They score by a softmax or take other preprocessing, so we would read them wrongly.
    """
    in_tail = set(map(id, probe.tail))
    picking = next((node for node in probe.graph.nodes if node.op == "TopK" and id(node) not in in_tail), None)
    if not picking or not is_constant(picking.inputs[1]):
        return None
    samples_first = any(node.op == "GridSample" for node in graphs.reach([picking], graphs.producers).values())
    return None if samples_first else int(picking.inputs[1].values.item())


def _logits(probe: Probe, count: int) -> Tensor | None:
    """What goes into a last sigmoid, or else is returned as it is. Boxes may pass through a sigmoid too."""
    tensors = [node.inputs[0] for node in probe.tail if node.op == "Sigmoid"]
    if len(probe.graph.outputs) == 2:
        tensors += [x for x in probe.graph.outputs if "Sigmoid" not in _operators_just_before(x)]
    tensors = [x for x in tensors if graphs.is_float32(x) and has_cells(x, count)]
    tables = [as_rows(values, count) for values in probe.values(tensors)]
    # With four classes, shapes cannot tell. Class logits are far below zero, and those of box centres around it.
    ranks = [(len(table) == 4, table[:2].mean()) for table in tables]
    return tensors[ranks.index(min(ranks))] if tensors else None


def _operators_just_before(tensor: Tensor) -> set[str]:
    before = graphs.reach(tensor.inputs, graphs.producers, through=lambda node: node.op in graphs.REARRANGING)
    made_by = tensor.inputs[0]
    return {node.op for node in before.values()} if made_by.op in graphs.REARRANGING else {made_by.op}


def _boxes(probe: Probe, count: int, logits: Tensor) -> Tensor | None:
    """A table that starts with each query's box: what a postprocessor picks from, or else an output."""
    picked_from = [node.inputs[0] for node in probe.tail if node.op in ("GatherElements", "GatherND", "Gather")]
    tensors = picked_from[::-1] if graphs.selects(probe.tail) else probe.graph.outputs
    tables = [x for x in tensors if x is not logits and graphs.is_float32(x) and has_cells(x, count)]
    widths = [int(np.prod(x.shape)) // count for x in tables]
    wide_enough = [(width != 4, position) for position, width in enumerate(widths) if width >= 4]
    return tables[min(wide_enough)[1]] if wide_enough else None


def _rows(node: NodeMaker, table: Tensor, count: int) -> Tensor:
    """(1, rows, queries)"""
    first_side = next(side for side in table.shape if side != 1)
    if first_side != count:
        return node("Reshape", table, ints(1, -1, count))
    return node("Transpose", node("Reshape", table, ints(1, count, -1)), perm=[0, 2, 1])


def _are_returned(probe: Probe, logits: np.ndarray, boxes: np.ndarray) -> bool:
    """Whether the model's outputs hold the best queries' boxes, and their scores or logits."""
    returned = np.concatenate([values.ravel() for values in probe.values(list(probe.graph.outputs))])
    best = np.argsort(-logits.max(axis=0))[:_CONFIRMED_QUERIES]
    best_logits = logits.max(axis=0)[best]

    def has_all(values: np.ndarray) -> bool:
        return all(np.isclose(returned, value, rtol=1e-4, atol=1e-6).any() for value in values.ravel())

    return has_all(boxes[:, best]) and (has_all(best_logits) or has_all(scores_of(best_logits)))


def _make_finite(graph: Graph) -> None:
    """The anchors at a picture's rim are marked by infinity, which calibration and FP16 would take for a fault."""
    for tensor in graph.tensors().values():
        if is_constant(tensor) and tensor.dtype == np.float32 and tensor.values.size > 1:
            is_marked = np.abs(tensor.values) > 1e30
            if is_marked.any():
                tensor.values = np.where(is_marked, np.sign(tensor.values) * np.float32(_FAR), tensor.values)


def _cuts_patches(graph: Graph) -> bool:
    """A vision transformer does, as in the larger DEIMv2 models. Those take ImageNet's normalisation."""
    strides = [min(node.attrs.get("strides", [1])) for node in graph.nodes if node.op == "Conv"]
    return max(strides, default=1) >= _LEAST_PATCH_PX
