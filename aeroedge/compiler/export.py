"""Writing a model as the plain ONNX that other YOLO tools read."""

from pathlib import Path

import msgspec
import numpy as np
import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import NodeMaker, Tensor
from aeroedge.compiler.importing.options import ModelOptions, metadata_of, write_metadata
from aeroedge.compiler.importing.source import Source, load_source
from aeroedge.core.contract import Contract, Head, InputSpec
from aeroedge.core.files import whole_file
from aeroedge.core.notices import warn
from aeroedge.core.overwriting import EXPORT, check_outputs
from aeroedge.core.progress import Progress, silent

_OURS = "aeroedge/decode/"
_USUAL = InputSpec((640, 640))


def export(
    model: str | Path,
    output: str | Path,
    *,
    weights: str | Path | None = None,
    options: ModelOptions | None = None,
    replace: bool = False,
    progress: Progress = silent,
) -> Contract:
    """Write `model` with one output, (1, 4 + classes, cells): centre x, centre y, width and height, then scores.
    An oriented model has one row more, its angle in radians.

    A PyTorch module is always checked against its export.
    """
    check_outputs([(Path(output), EXPORT)], [model, weights], replace)
    with whole_file(Path(output)) as draft:
        source = load_source(model, weights, options, progress)
        draft.write_bytes(_with_yolo_output(source).SerializeToString())
    spec = source.contract.input
    if msgspec.structs.replace(spec, pad_color=_USUAL.pad_color, size_hw=_USUAL.size_hw) != _USUAL:
        warn(f"{output} takes other input than the letterboxed RGB from 0 to 1 that YOLO tools assume. Tell them so.")
    return source.contract


def _with_yolo_output(source: Source) -> onnx.ModelProto:
    graph, head, cells = graphs.to_graph(source.model), source.contract.head, source.contract.cells()[None]
    (logits, distances), node = graph.outputs, NodeMaker(graph, _OURS)
    left_top, right_bottom = node.slice(distances, 0, 2, axis=1), node.slice(distances, 2, 4, axis=1)
    last_rows = [node("Sigmoid", logits)]
    if head.angle:
        radians = node.slice(distances, 4, 5, axis=1)
        if head.angle == "logit":
            radians = node("Mul", node("Sub", node("Sigmoid", radians), 0.25), np.pi)
        offset = _turned(node, node("Mul", node("Sub", right_bottom, left_top), 0.5), radians)
        centre, size = node("Add", offset, cells[:, :2]), node("Add", left_top, right_bottom)
        last_rows.append(radians)
    else:
        low, high = node("Sub", cells[:, :2], left_top), node("Add", cells[:, :2], right_bottom)
        centre, size = node("Mul", node("Add", low, high), 0.5), node("Sub", high, low)
    boxes = node("Mul", node("Concat", centre, size, axis=1), cells[:, 2:])
    output = node("Concat", boxes, *last_rows, axis=1)
    if clash := graph.tensors().get("output0"):
        clash.name += "/inner"
    output.name, output.shape = "output0", output_shape(head)
    graph.outputs = [output]
    model = graphs.to_model(graph)
    onnx.helper.set_model_props(model, metadata_of(source.model))
    write_metadata(model, source.contract, layout=None if head.is_oriented else "xywh")
    return model


def output_shape(head: Head) -> tuple[int, int, int]:
    return 1, 4 + len(head.class_names) + head.is_oriented, head.cell_count


def _turned(node: NodeMaker, xy: Tensor, radians: Tensor) -> Tensor:
    x, y = node.slice(xy, 0, 1, axis=1), node.slice(xy, 1, 2, axis=1)
    cos, sin = node("Cos", radians), node("Sin", radians)
    turned_x = node("Sub", node("Mul", x, cos), node("Mul", y, sin))
    turned_y = node("Add", node("Mul", x, sin), node("Mul", y, cos))
    return node("Concat", turned_x, turned_y, axis=1)
