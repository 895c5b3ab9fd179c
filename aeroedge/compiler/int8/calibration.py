"""Making a calibration table from real frames."""

from pathlib import Path

import msgspec

from aeroedge.compiler import graphs
from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.compiler.importing.source import Source, load_source
from aeroedge.compiler.int8.activations import Activations, measure_activations
from aeroedge.compiler.int8.entropy import BINS
from aeroedge.compiler.int8.frames import CalibrationData
from aeroedge.compiler.int8.layers import layer_quantization, quantizable
from aeroedge.compiler.int8.ranges import METHODS
from aeroedge.compiler.int8.sensitivity import ErrorMeter
from aeroedge.compiler.int8.table import CACHE_SUFFIX, CalibrationTable, model_fingerprint, table_bytes
from aeroedge.core.errors import InputError
from aeroedge.core.files import whole_file
from aeroedge.core.overwriting import TABLE, check_outputs
from aeroedge.core.prepared import DEFAULT_MAX_FRAMES
from aeroedge.core.progress import Progress, silent
from aeroedge.video.sources.folders import files_under
from aeroedge.video.sources.images import is_image
from aeroedge.video.sources.opening import open_files

_MIN_OBJECTS = 50  # in the busiest frames together. Fewer cannot show what clipping or a layer costs.
_CELLS_PER_OBJECT = 4.5  # that are active, in a head that needs NMS
_MILDEST_METHOD = "percentile"  # it clips least


def calibrate(
    model: str | Path,
    data: str | Path,
    output: str | Path,
    *,
    method: str = "auto",
    weights: str | Path | None = None,
    options: ModelOptions | None = None,
    max_frames: int = DEFAULT_MAX_FRAMES,
    replace: bool = False,
    progress: Progress = silent,
) -> CalibrationTable:
    """Write a calibration table for `model` from an image folder or a video. `.cache` gives TensorRT's format."""
    output = Path(output)
    check_table_output(output, model, data, weights, replace)
    check_method(method)
    as_cache = output.suffix.lower() == CACHE_SUFFIX
    with whole_file(output) as draft:
        source, frames = load_model_and_frames(model, data, weights, options, max_frames, progress)
        table = measure_table(source, frames, method, progress, as_cache)
        draft.write_bytes(table_bytes(table, as_cache))
    return table


def check_table_output(
    output: Path, model: str | Path, data: str | Path, weights: str | Path | None, replace: bool
) -> None:
    """Refuse an `output` that is one of the inputs, or a file of the user's unless `replace` allows that."""
    inputs = [model, data, weights]
    if output.exists() and Path(data).is_dir():
        inputs += [path for path in files_under(Path(data)) if is_image(path)]
    check_outputs([(output, TABLE)], inputs, replace)


def check_method(method: str) -> None:
    if method not in ("auto", *METHODS):
        raise InputError(f"Unknown method {method!r}. Use auto, {', '.join(METHODS)}.")


def load_model_and_frames(
    model: str | Path,
    data: str | Path,
    weights: str | Path | None,
    options: ModelOptions | None,
    max_frames: int,
    progress: Progress,
) -> tuple[Source, CalibrationData]:
    """Load the model and open the frames. Unless its shape is already settled, the input takes that of the frames."""
    source = load_source(model, weights, options, progress)
    frames = open_files(data)
    shape_is_given = options is not None and bool(options.size_hw or options.frame_hw)
    is_engine_folder = Path(model).is_dir()
    if not (shape_is_given or is_engine_folder):
        source = source.shaped_like(source.common_frame_hw([frames]))
    return source, CalibrationData(frames, Path(data), source.contract.input, max_frames)


def measure_table(
    source: Source, data: CalibrationData, method: str, progress: Progress, as_cache: bool = False
) -> CalibrationTable:
    """Measure the ranges, and each layer's sensitivity. The method "auto" takes the one with the least output error.

    TensorRT's cache format needs a range for every tensor, and has no room for sensitivities.
    """
    graph = graphs.to_graph(source.model)
    tensors = graphs.activations(graph) if as_cache else [node.inputs[0] for node in quantizable(graph)]
    activations = measure_activations(graph, source.contract, tensors, data, progress)
    methods = list(METHODS) if method == "auto" else [method]
    tables = {name: _table_by_method(name, source, data, activations) for name in methods}

    meter = ErrorMeter(source, activations.busiest_inputs)
    nodes = [node for node in quantizable(meter.graph) if node.inputs[0].name in activations.histograms]
    errors = {name: meter.error(layer_quantization(nodes, table)) for name, table in tables.items()}

    has_enough_objects = _has_enough_objects(source, activations)
    if method == "auto":
        method = min(errors, key=lambda name: errors[name]) if has_enough_objects else _MILDEST_METHOD
    table = tables[method]
    sensitivity = {}
    if has_enough_objects and not as_cache:
        sensitivity = meter.error_by_layer(layer_quantization(nodes, table), errors[method], progress)
    return msgspec.structs.replace(table, errors=errors, sensitivity=sensitivity)


def _table_by_method(method: str, source: Source, data: CalibrationData, activations: Activations) -> CalibrationTable:
    ranges = {}
    for name, histogram in activations.histograms.items():
        kept_bins = METHODS[method](histogram)
        ranges[name] = activations.peaks[name] * kept_bins / BINS
    return CalibrationTable(
        method=method,
        model_sha256=model_fingerprint(source),
        data_sha256=data.sha256,
        frames=activations.frame_count,
        ranges=ranges,
        lows=activations.lows,
        means={name: means.astype("<f4").tobytes() for name, means in activations.means.items()},
        peaks=activations.peaks,
        size_hw=source.contract.input.size_hw,
        busiest_cells=activations.busiest_cells,
    )


def _has_enough_objects(source: Source, activations: Activations) -> bool:
    cells_per_object = _CELLS_PER_OBJECT if source.contract.head.needs_nms else 1
    return activations.active_cells_in_busiest >= _MIN_OBJECTS * cells_per_object
