"""Writing a model as the plain ONNX that other YOLO tools read."""

from pathlib import Path

import msgspec
import numpy as np
import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import add_node
from aeroedge.compiler.importing.options import ModelOptions, metadata_of, write_metadata
from aeroedge.compiler.importing.source import Source, load_source
from aeroedge.core.contract import Contract, InputSpec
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

    A PyTorch module is always checked against its export.
    """
    check_outputs([(Path(output), EXPORT)], [model, weights], replace)
    with whole_file(Path(output)) as draft:
        source = load_source(model, weights, options, progress)
        draft.write_bytes(_with_yolo_output(source).SerializeToString())
    spec = source.contract.input
    if msgspec.structs.replace(spec, pad_color=_USUAL.pad_color, size_hw=_USUAL.size_hw) != _USUAL:
        warn(f"{output} does not take RGB scaled by 1/255, as other YOLO tools assume. Give them its preprocessing.")
    return source.contract


def _with_yolo_output(source: Source) -> onnx.ModelProto:
    graph, head, cells = graphs.to_graph(source.model), source.contract.head, source.contract.cells()[None]
    logits, distances = graph.outputs

    def node(op: str, name: str, *inputs: object, **attrs: object) -> graphs.Tensor:
        return add_node(graph, op, list(inputs), _OURS + name, **attrs)

    left_top, right_bottom = (
        node("Slice", f"from_{start}", distances, *np.array([[start], [start + 2], [1]], np.int64)) for start in (0, 2)
    )
    low, high = node("Sub", "low", cells[:, :2], left_top), node("Add", "high", cells[:, :2], right_bottom)
    centre = node("Mul", "centre", node("Add", "sum", low, high), np.array(0.5, np.float32))
    boxes = node("Mul", "boxes", node("Concat", "xywh", centre, node("Sub", "size", high, low), axis=1), cells[:, 2:])
    output = add_node(graph, "Concat", [boxes, node("Sigmoid", "scores", logits)], _OURS + "output", axis=1)
    if clash := graph.tensors().get("output0"):
        clash.name += "/inner"
    output.name, output.shape = "output0", (1, 4 + len(head.class_names), head.cell_count)
    graph.outputs = [output]
    model = graphs.to_model(graph)
    onnx.helper.set_model_props(model, metadata_of(source.model))
    write_metadata(model, source.contract, layout=None if head.strides else "xywh")
    return model
