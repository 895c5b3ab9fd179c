"""Writing a model as the plain ONNX that other YOLO tools read."""

from pathlib import Path

import msgspec
import numpy as np
import onnx

from aeroedge.compiler import graphs
from aeroedge.compiler.graphs import NodeMaker, Tensor
from aeroedge.compiler.importing.options import ModelOptions, copy_metadata, write_metadata
from aeroedge.compiler.importing.source import Source, load_source
from aeroedge.core.contract import Contract, Head, InputSpec
from aeroedge.core.files import whole_file
from aeroedge.core.notices import warn
from aeroedge.core.overwriting import EXPORT, check_outputs
from aeroedge.core.progress import Progress, silent

_PREFIX = "aeroedge/decode/"
_OUTPUT_NAME = "output0"  # as in Ultralytics' exports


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
    if not _has_yolo_preprocessing(source.contract.input):
        warn(f"{output} takes other input than the letterboxed RGB from 0 to 1 that YOLO tools assume. Tell them so.")
    return source.contract


def output_shape(head: Head) -> tuple[int, int, int]:
    angle_rows = 1 if head.is_oriented else 0
    return 1, 4 + len(head.class_names) + angle_rows, head.cell_count


def _has_yolo_preprocessing(spec: InputSpec) -> bool:
    """InputSpec's defaults are YOLO's. The padding's colour matters too little to warn of."""
    yolo_spec = InputSpec(spec.size_hw)
    return msgspec.structs.replace(spec, pad_color=yolo_spec.pad_color) == yolo_spec


def _with_yolo_output(source: Source) -> onnx.ModelProto:
    head = source.contract.head
    graph = graphs.to_graph(source.model)
    logits, distances = graph.outputs
    output = _decode(NodeMaker(graph, _PREFIX), logits, distances, source.contract)

    namesake = graph.tensors().get(_OUTPUT_NAME)
    if namesake is not None:
        namesake.name += "/inner"
    output.name = _OUTPUT_NAME
    output.shape = output_shape(head)
    graph.outputs = [output]

    model = graphs.to_model(graph)
    copy_metadata(source.model, model)
    write_metadata(model, source.contract, layout=None if head.is_oriented else "xywh")
    return model


def _decode(make: NodeMaker, logits: Tensor, distances: Tensor, contract: Contract) -> Tensor:
    """(1, rows, cells): xywh in pixels, the scores, and any angle."""
    cells = contract.cells()[None]
    cell_centres = cells[:, :2]
    strides = cells[:, 2:]
    left_top = make.slice(distances, 0, 2, axis=1)
    right_bottom = make.slice(distances, 2, 4, axis=1)
    scores = make("Sigmoid", logits)

    if contract.head.is_oriented:
        radians = make.slice(distances, 4, 5, axis=1)
        if contract.head.angle == "logit":  # as in core.contract.radians_of
            half_turns = make("Sub", make("Sigmoid", radians), 0.25)
            radians = make("Mul", half_turns, np.pi)
        upright_offset = make("Mul", make("Sub", right_bottom, left_top), 0.5)
        centre = make("Add", _rotate(make, upright_offset, radians), cell_centres)
        size = make("Add", left_top, right_bottom)
        after_boxes = [scores, radians]
    else:
        min_xy = make("Sub", cell_centres, left_top)
        max_xy = make("Add", cell_centres, right_bottom)
        centre = make("Mul", make("Add", min_xy, max_xy), 0.5)
        size = make("Sub", max_xy, min_xy)
        after_boxes = [scores]

    xywh_in_strides = make("Concat", centre, size, axis=1)
    xywh_px = make("Mul", xywh_in_strides, strides)
    return make("Concat", xywh_px, *after_boxes, axis=1)


def _rotate(make: NodeMaker, xy: Tensor, radians: Tensor) -> Tensor:
    x = make.slice(xy, 0, 1, axis=1)
    y = make.slice(xy, 1, 2, axis=1)
    cos = make("Cos", radians)
    sin = make("Sin", radians)
    rotated_x = make("Sub", make("Mul", x, cos), make("Mul", y, sin))
    rotated_y = make("Add", make("Mul", x, sin), make("Mul", y, cos))
    return make("Concat", rotated_x, rotated_y, axis=1)
