"""The errors for heads that we cannot decode. Their outputs often have a detector's shape, so shape decides nothing."""

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, Tensor
from aeroedge.core.errors import ModelError
from aeroedge.core.option_names import option

_OTHER_TASKS = {
    "pose": "a pose (keypoint) model",
    "segment": "a segmentation model",
    "classify": "a classifier",
}
_DATA_DEPENDENT_OPS = {"If", "Loop", "Scan", "NonZero", "NonMaxSuppression"}


def refuse_other_tasks(graph: Graph, task: str | None) -> None:
    """`task` is the entry of that name in the model's metadata."""
    if task is not None and task not in ("detect", "obb"):
        raise _not_a_box_detector(_OTHER_TASKS.get(task, f"a model for the task {task!r}"))
    output_ranks = sorted(len(graphs.shape_of(output)) for output in graph.outputs)
    if output_ranks == [3, 4]:  # boxes, and mask prototypes
        raise _not_a_box_detector(_OTHER_TASKS["segment"])


def refuse_extra_branches(graph: Graph, sigmoids: list[Node], distances: list[Tensor]) -> None:
    """In a graph with YOLO's box decoding, every branch of the head must feed either the boxes or the class scores."""
    scoring = [sigmoid for sigmoid in sigmoids if len(sigmoid.outputs[0].shape) == 3]
    if not scoring:
        return
    distance_producers = [tensor.inputs[0] for tensor in distances]
    used = graphs.reach(scoring + distance_producers, graphs.producers)
    has_unused_branch = any(id(layer) not in used for layer in graphs.last_layers(graph))

    # Keypoints have a sigmoid of their own, over the same cells as the classes'.
    cell_count = max(distances[0].shape)
    shapes = [sigmoid.outputs[0].shape[1:] for sigmoid in scoring]
    sigmoids_over_cells = sum(cell_count in shape and 1 not in shape for shape in shapes)
    if has_unused_branch or sigmoids_over_cells > 1:
        raise _not_a_box_detector("a pose model, or another that gives more than a box and a class for each object")


def refuse_control_flow(graph: Graph) -> None:
    found = sorted({node.op for node in graph.nodes} & _DATA_DEPENDENT_OPS)
    if found:
        raise ModelError(
            f"The network has {', '.join(found)} ahead of its scores, so its work depends on the picture and cannot "
            "be captured in a CUDA graph. Export it without that step."
        )


def wrong_class_count(scored: int, named: int) -> ModelError:
    return ModelError(
        f"The model scores {scored} classes, and {named} are named. Give {scored} with {option('class_names')}."
    )


def unrecognised(graph: Graph, tail: list[Node]) -> ModelError:
    """The error for a head that no recogniser knows, with the likeliest reason."""
    shapes = [list(graphs.shape_of(output)) for output in graph.outputs]
    tail_ops = {node.op for node in tail}
    if shapes and all(len(shape) == 5 for shape in shapes):  # (batch, anchors, height, width, channels)
        return ModelError(
            f"The model returns the raw maps of a head with anchors, {shapes}, and the anchors' sizes are not in the "
            "file. Export it with its decoding: --grid for YOLOv7, and without --train for YOLOv5."
        )
    if all(len(shape) < 3 for shape in shapes):
        return ModelError(f"This is not a detector: it returns {shapes}, with no list of boxes. See docs/models.md.")
    if {"Sin", "Cos"} <= tail_ops:
        return ModelError(
            "The model gives oriented boxes, but not as YOLOv8, 11 and 26 do, which are the only ones that aeroedge "
            "reads. Export one of those."
        )
    if graphs.selects(tail):
        return ModelError(
            f"The model picks its own best boxes, {shapes}, from a head of no family that aeroedge knows. Export it "
            f"without that step (NMS or top-k). {_advice_to_state_layout()}"
        )
    if all(layer.op != "Conv" for layer in graphs.last_layers(graph)):
        return ModelError(
            f"The model returns {shapes} from queries, but does not pick them as RT-DETR does, so how to score them is "
            f"unknown. {_advice_to_add_decoding()} Add {option('needs_nms', False)}."
        )
    decodes_nothing = tail_ops <= graphs.REARRANGING | {"Sigmoid"}
    if decodes_nothing:
        return ModelError(
            f"The model returns {shapes}, and leaves decoding its boxes to its makers' code, as NanoDet does. "
            f"{_advice_to_add_decoding()}"
        )
    return ModelError(
        f"The model returns {shapes} from a head of no family that aeroedge knows, so what its channels mean is "
        f"unknown. {_advice_to_state_layout()} Keypoints and masks are not supported."
    )


def _not_a_box_detector(kind: str) -> ModelError:
    return ModelError(f"This is {kind}, and aeroedge runs box detectors. Export the detection variant instead.")


def _advice_to_state_layout() -> str:
    return (
        f"If it gives each box in pixels and then class scores, say so with {option('class_names')} and "
        f"{option('layout', 'xywh')} or xyxy (xywh-objectness if an objectness score lies between)."
    )


def _advice_to_add_decoding() -> str:
    return (
        "Add that step to the graph, so that it gives boxes in pixels and scores from 0 to 1, and build with "
        f"{option('layout')}, {option('class_names')} and its preprocessing. examples/add_decoding.py shows how."
    )
