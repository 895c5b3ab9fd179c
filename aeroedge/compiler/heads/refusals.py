"""Naming the heads that we cannot decode. Their outputs often have a detector's shape, so shape decides nothing."""

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, Tensor
from aeroedge.core.errors import ModelError

_TASKS = {
    "pose": "a pose (keypoint) model",
    "segment": "a segmentation model",
    "classify": "a classifier",
}
_STATE_THE_LAYOUT = (
    "If it gives each box in pixels and then class scores, say so with --class-names and --layout xywh or xyxy "
    "(xywh-objectness if an objectness score lies between)."
)
_DECODE_IT = (
    "Add that step to the graph, so that it gives boxes in pixels and scores from 0 to 1, and build with --layout, "
    "--class-names and its preprocessing. examples/add_decoding.py shows how."
)


def _other_task(kind: str) -> ModelError:
    return ModelError(f"This is {kind}, and aeroedge runs box detectors. Export the detection variant instead.")


def refuse_other_tasks(graph: Graph, task: str | None) -> None:
    if task not in (None, "detect", "obb"):
        raise _other_task(_TASKS.get(str(task), f"a model for the task {task!r}"))
    if sorted(len(output.shape or ()) for output in graph.outputs) == [3, 4]:  # boxes, and mask prototypes
        raise _other_task(_TASKS["segment"])


def refuse_extra_branches(graph: Graph, sigmoids: list[Node], distances: list[Tensor]) -> None:
    """In a graph with YOLO's box decoding, every branch of the head must feed either the boxes or the class scores."""
    scoring = [node for node in sigmoids if len(node.outputs[0].shape) == 3]
    if not scoring:
        return
    used = graphs.reach([*scoring, *(tensor.inputs[0] for tensor in distances)], graphs.producers)
    # Keypoints have a sigmoid of their own, over the same cells as the classes'.
    shapes = [node.outputs[0].shape[1:] for node in scoring]
    scored_twice = sum(max(distances[0].shape) in shape and 1 not in shape for shape in shapes) > 1
    if scored_twice or any(id(layer) not in used for layer in graphs.last_layers(graph)):
        raise _other_task("a pose model, or another that gives more than a box and a class for each object")


def refuse_control_flow(graph: Graph) -> None:
    if found := sorted({node.op for node in graph.nodes} & {"If", "Loop", "Scan", "NonZero", "NonMaxSuppression"}):
        raise ModelError(
            f"The network has {', '.join(found)} ahead of its scores, so its work depends on the picture and cannot "
            "be captured in a CUDA graph. Export it without that step."
        )


def wrong_class_count(scored: int, named: int) -> ModelError:
    return ModelError(f"The model scores {scored} classes, and {named} are named. Give {scored} with --class-names.")


def unrecognised(graph: Graph, tail: list[Node]) -> ModelError:
    shapes = [list(output.shape or ()) for output in graph.outputs]
    ops, layers = {node.op for node in tail}, graphs.last_layers(graph)
    if shapes and all(len(shape) == 5 for shape in shapes):
        return ModelError(
            f"The model returns the raw maps of a head with anchors, {shapes}, and the anchors' sizes are not in the "
            "file. Export it with its decoding: --grid for YOLOv7, and without --train for YOLOv5."
        )
    if not any(len(shape) >= 3 for shape in shapes):
        return ModelError(f"This is not a detector: it returns {shapes}, with no list of boxes. See docs/models.md.")
    if {"Sin", "Cos"} <= ops:
        return ModelError(
            "The model gives oriented boxes, but not as YOLOv8, 11 and 26 do, which are the only ones that aeroedge "
            "reads. Export one of those."
        )
    if graphs.selects(tail):
        return ModelError(
            f"The model picks its own best boxes, {shapes}, from a head of no family that aeroedge knows. Export it "
            f"without that step (NMS or top-k). {_STATE_THE_LAYOUT}"
        )
    if all(layer.op != "Conv" for layer in layers):
        return ModelError(
            f"The model returns {shapes} from queries, but does not pick them as RT-DETR does, so how to score them is "
            f"unknown. {_DECODE_IT} Add --no-nms."
        )
    if ops <= graphs.REARRANGING | {"Sigmoid"}:
        return ModelError(
            f"The model returns {shapes}, and leaves decoding its boxes to its makers' code, as NanoDet does. "
            f"{_DECODE_IT}"
        )
    return ModelError(
        f"The model returns {shapes} from a head of no family that aeroedge knows, so what its channels mean is "
        f"unknown. {_STATE_THE_LAYOUT} Keypoints and masks are not supported."
    )
