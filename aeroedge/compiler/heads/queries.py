"""The query heads of RT-DETR, D-FINE and DEIM, with or without their postprocessor."""

from math import prod

import numpy as np

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, NodeMaker, Tensor, ints, is_constant
from aeroedge.compiler.heads.found import FoundHead, numbered_classes
from aeroedge.compiler.heads.probe import Probe, as_table, is_table
from aeroedge.compiler.heads.stated_layout import LARGEST_NORMALISED_COORDINATE, XYXY_SHARE, distances_from_origin
from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.core.contract import Head, scores_of

_PREFIX = "aeroedge/queries/"
_DEFAULTS = ModelOptions(placement="stretch")
# The larger DEIMv2 models have a vision transformer as their backbone, and take ImageNet's normalisation.
_VISION_TRANSFORMER_DEFAULTS = ModelOptions(placement="stretch", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
_SMALLEST_PATCH_PX = 8  # a convolution with at least this stride is a vision transformer's patch embedding
_INFINITE = 1e30  # a constant past this stands for infinity
_LARGE_LOGIT = np.float32(1e4)  # its sigmoid is that of infinity, and FP16 holds it
_QUERIES_CONFIRMED = 5  # the best few, which any postprocessor keeps


def find_query_head(probe: Probe) -> FoundHead | None:
    query_count = _query_count(probe)
    if not query_count:
        return None
    model_logits = _find_logits(probe, query_count)
    if model_logits is None:
        return None
    model_boxes = _find_boxes(probe, query_count, model_logits)
    if model_boxes is None:
        return None

    make = NodeMaker(probe.graph, _PREFIX)
    logits = _queries_last(make, model_logits, query_count)
    boxes = make.slice(_queries_last(make, model_boxes, query_count), 0, 4, axis=1)
    (logit_values,), (box_values,) = probe.values([logits, boxes])
    if not _outputs_hold_best_queries(probe, logit_values, box_values):
        return None

    is_normalised = np.median(box_values[:2]) < LARGEST_NORMALISED_COORDINATE
    if is_normalised:
        height, width = probe.spec.size_hw
        boxes = make("Mul", boxes, np.array([[width], [height], [width], [height]], np.float32))
    _replace_infinities(probe.graph)
    is_xyxy = (box_values[2:] >= box_values[:2]).mean() > XYXY_SHARE
    distances = distances_from_origin(make, boxes, is_xyxy=is_xyxy)
    head = Head(
        class_names=numbered_classes(len(logit_values)),
        cell_count=query_count,
        strides=(),
        needs_nms=False,
        kind="queries",
        family="RT-DETR, D-FINE or DEIM",
    )
    defaults = _VISION_TRANSFORMER_DEFAULTS if _has_patch_embedding(probe.graph) else _DEFAULTS
    return FoundHead(logits, distances, head, defaults)


def _query_count(probe: Probe) -> int | None:
    """These models pick their queries from the feature maps by a top-k, and only then sample those maps.

    Older DETRs do not. They score by a softmax or take other preprocessing, so we would read them wrongly.
    """
    tail_ids = graphs.ids_of(probe.tail)
    top_ks = [node for node in graphs.with_op(probe.graph.nodes, "TopK") if id(node) not in tail_ids]
    if not top_ks:
        return None
    top_k = top_ks[0]
    count = top_k.inputs[1]
    before_top_k = graphs.reach([top_k], graphs.producers).values()
    if not is_constant(count) or graphs.with_op(before_top_k, "GridSample"):
        return None
    return int(count.values.item())


def _find_logits(probe: Probe, query_count: int) -> Tensor | None:
    """The class logits go into a sigmoid in the tail, or are returned as they are. Boxes may have a sigmoid too."""
    tensors = [sigmoid.inputs[0] for sigmoid in graphs.with_op(probe.tail, "Sigmoid")]
    if len(probe.graph.outputs) == 2:
        tensors += [output for output in probe.graph.outputs if not _comes_from_sigmoid(output)]
    candidates = [tensor for tensor in tensors if is_table(tensor, query_count)]
    if not candidates:
        return None
    tables = [as_table(values, query_count) for values in probe.values(candidates)]

    def likeness_to_boxes(position: int) -> tuple[bool, float]:
        # With four classes, shapes cannot tell. Class logits are far below zero, and those of box centres around it.
        table = tables[position]
        return len(table) == 4, table[:2].mean()

    return candidates[min(range(len(candidates)), key=likeness_to_boxes)]


def _comes_from_sigmoid(tensor: Tensor) -> bool:
    """Whether it holds a sigmoid's output, perhaps rearranged."""
    producer = tensor.inputs[0]
    if producer.op not in graphs.REARRANGING:
        return producer.op == "Sigmoid"
    earlier = graphs.reach([producer], graphs.producers, through=lambda node: node.op in graphs.REARRANGING)
    return any(node.op == "Sigmoid" for node in earlier.values())


def _find_boxes(probe: Probe, query_count: int, logits: Tensor) -> Tensor | None:
    """A table that starts with each query's box: what a postprocessor last picks from, or else an output.

    One that holds nothing but boxes is preferred.
    """
    if graphs.selects(probe.tail):
        gathers = graphs.with_op(probe.tail, "GatherElements", "GatherND", "Gather")
        tensors = [gather.inputs[0] for gather in reversed(gathers)]
    else:
        tensors = probe.graph.outputs

    wider_table = None
    for tensor in tensors:
        if tensor is logits or not is_table(tensor, query_count):
            continue
        rows = prod(tensor.shape) // query_count
        if rows == 4:
            return tensor
        if rows > 4 and wider_table is None:
            wider_table = tensor
    return wider_table


def _queries_last(make: NodeMaker, table: Tensor, query_count: int) -> Tensor:
    """(1, rows, queries)"""
    first_long_side = next(side for side in table.shape if side != 1)
    if first_long_side != query_count:
        return make("Reshape", table, ints(1, -1, query_count))
    queries_first = make("Reshape", table, ints(1, query_count, -1))
    return make("Transpose", queries_first, perm=[0, 2, 1])


def _outputs_hold_best_queries(probe: Probe, logits: np.ndarray, boxes: np.ndarray) -> bool:
    """Whether the model's outputs hold the best queries' boxes, and their scores or logits, in any order."""
    outputs = probe.values(list(probe.graph.outputs))
    returned = np.concatenate([output.ravel() for output in outputs])

    def are_returned(values: np.ndarray) -> bool:
        return all(np.isclose(returned, value, rtol=1e-4, atol=1e-6).any() for value in values.ravel())

    logit_by_query = logits.max(axis=0)
    best_queries = np.argsort(-logit_by_query)[:_QUERIES_CONFIRMED]
    best_logits = logit_by_query[best_queries]
    has_scores = are_returned(best_logits) or are_returned(scores_of(best_logits))
    return has_scores and are_returned(boxes[:, best_queries])


def _replace_infinities(graph: Graph) -> None:
    """These models mark the anchors at the image's border with infinity. Calibration and FP16 would see an overflow."""
    for tensor in graph.tensors().values():
        if not is_constant(tensor) or tensor.dtype != np.float32 or tensor.values.size <= 1:
            continue
        is_infinite = np.abs(tensor.values) > _INFINITE
        if is_infinite.any():
            tensor.values = np.where(is_infinite, np.sign(tensor.values) * _LARGE_LOGIT, tensor.values)


def _has_patch_embedding(graph: Graph) -> bool:
    convolutions = graphs.with_op(graph.nodes, "Conv")
    return any(min(layer.attrs.get("strides", [1])) >= _SMALLEST_PATCH_PX for layer in convolutions)
