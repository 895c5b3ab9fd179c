"""Naming the heads that we cannot decode. Their outputs often have a detector's shape, so shape decides nothing."""

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import Graph, Node, Tensor
from aeroedge.core.errors import ModelError

_TASKS = {
    "pose": "a pose (keypoint) model",
    "obb": "an oriented-box model",
    "segment": "a segmentation model",
    "classify": "a classifier",
}


def _other_task(kind: str) -> ModelError:
    return ModelError(f"This is {kind}, and aeroedge runs plain box detectors. Export the detection variant instead.")


def _objectness(evidence: str) -> ModelError:
    return ModelError(
        f"This looks like an objectness head, as in YOLOv5, v7 and YOLOX: {evidence}. If each row of its output is "
        "x, y, width and height in pixels, objectness, then class scores, pass --layout xywh-objectness."
    )


def refuse_other_tasks(graph: Graph, tail: list[Node], task: str | None) -> None:
    if task not in (None, "detect"):
        raise _other_task(_TASKS.get(str(task), f"a model for the task {task!r}"))
    if {"Sin", "Cos"} <= {node.op for node in tail}:
        raise _other_task(_TASKS["obb"])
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
    # Scores that are multiplied by scores are not the final ones.
    carried = graphs.reach(scoring, graphs.consumers, lambda node: node.op in graphs.REARRANGING)
    carried |= {id(node): node for node in scoring}
    for node in carried.values():
        if node.op == "Mul" and all(tensor.inputs and id(tensor.inputs[0]) in carried for tensor in node.inputs):
            raise _objectness("it multiplies one score by another")


def refuse_control_flow(graph: Graph) -> None:
    if found := sorted({node.op for node in graph.nodes} & {"If", "Loop", "Scan", "NonZero", "NonMaxSuppression"}):
        raise ModelError(
            f"The network has {', '.join(found)} ahead of its scores, so its work depends on the picture and cannot "
            "be captured in a CUDA graph. Export it without that step."
        )


def wrong_class_count(scored: int, named: int) -> ModelError:
    if scored == named + 1:
        return _objectness(f"it has {scored} scores for {named} class names (or else one name is missing)")
    return ModelError(f"The model scores {scored} classes, and {named} are named. Give {scored} with --class-names.")


def unrecognised(graph: Graph, tail: list[Node], class_names: tuple[str, ...] | None) -> ModelError:
    shapes = [list(output.shape or ()) for output in graph.outputs]
    if not any(len(shape) == 3 for shape in shapes):
        return ModelError(
            f"This is not a detector that aeroedge can read: it returns {shapes}, with no list of boxes. "
            "It needs a YOLO-style output such as [1, 4 + classes, cells]; see docs/models.md."
        )
    if graphs.selects(tail):
        return ModelError(
            f"The model picks its own best boxes, {shapes}, from a head that is not YOLO's anchor-free one. "
            "Export it without that step (NMS or top-k), so that it returns every cell's box and scores."
        )
    if any(node.op == "Sigmoid" and len(node.outputs[0].shape or ()) == 5 for node in tail):
        return _objectness("it scores several anchor boxes in each cell")
    if sum(node.op == "Sigmoid" for node in tail) > 1 and any(
        node.op == "Sigmoid" and 1 in node.outputs[0].shape[1:] for node in tail
    ):
        return _objectness("it has a one-channel score beside its class scores")
    if class_names and any(5 + len(class_names) in shape[1:] for shape in shapes):
        return _objectness(f"it returns {shapes} for {len(class_names)} classes")
    return ModelError(
        f"The model returns {shapes}, but not through YOLO's anchor-free decoding, so what its channels mean is "
        "unknown. If they are a box in pixels and then class scores, say so with --class-names and --layout xywh or "
        "xyxy (xywh-objectness for an objectness head). Pose, oriented-box and segmentation heads are not supported."
    )
