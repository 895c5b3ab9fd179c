"""Making a calibration table from real frames."""

from pathlib import Path

import msgspec

from aeroedge.compiler import graphs
from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.compiler.importing.source import Source, load_source
from aeroedge.compiler.int8.activations import measure_activations
from aeroedge.compiler.int8.entropy import BINS
from aeroedge.compiler.int8.frames import CalibrationData
from aeroedge.compiler.int8.layers import describe, quantizable
from aeroedge.compiler.int8.ranges import METHODS
from aeroedge.compiler.int8.sensitivity import ErrorMeter
from aeroedge.compiler.int8.table import CACHE_SUFFIX, CalibrationTable, table_bytes, tie_of
from aeroedge.core.errors import InputError
from aeroedge.core.files import whole_file
from aeroedge.core.overwriting import TABLE, check_outputs
from aeroedge.core.prepared import DEFAULT_MAX_FRAMES
from aeroedge.core.progress import Progress, silent
from aeroedge.video.sources.folders import files_under
from aeroedge.video.sources.images import is_image
from aeroedge.video.sources.opening import open_files

_FEWEST_OBJECTS = 50  # over the busiest frames
_CELLS_OF_AN_OBJECT = 4.5  # that a head which needs NMS fires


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
        source, frames = source_and_frames(model, data, weights, options, max_frames, progress)
        table = measure_table(source, frames, method, progress, as_cache)
        draft.write_bytes(table_bytes(table, as_cache))
    return table


def check_table_output(
    output: Path, model: str | Path, data: str | Path, weights: str | Path | None, replace: bool
) -> None:
    pictures = files_under(Path(data)) if output.exists() and Path(data).is_dir() else []
    check_outputs([(output, TABLE)], [model, data, weights, *filter(is_image, pictures)], replace)


def check_method(method: str) -> None:
    if method not in ("auto", *METHODS):
        raise InputError(f"Unknown method {method!r}. Use auto, {', '.join(METHODS)}.")


def source_and_frames(
    model: str | Path,
    data: str | Path,
    weights: str | Path | None,
    options: ModelOptions | None,
    max_frames: int,
    progress: Progress,
) -> tuple[Source, CalibrationData]:
    source, footage = load_source(model, weights, options, progress), open_files(data)
    has_shape = options and (options.size_hw or options.frame_hw)
    if not (has_shape or Path(model).is_dir()):
        source = source.shaped_like(source.common_frame_hw([footage]))
    return source, CalibrationData(footage, Path(data), source.contract.input, max_frames)


def measure_table(
    source: Source, data: CalibrationData, method: str, progress: Progress, as_cache: bool = False
) -> CalibrationTable:
    """A cache has room for ranges alone, and TensorRT's own calibration wants one for every tensor."""
    graph = graphs.to_graph(source.model)
    wanted = graphs.activations(graph) if as_cache else [node.inputs[0] for node in quantizable(graph)]
    seen = measure_activations(graph, source.contract, wanted, data, progress)
    tables = {
        name: CalibrationTable(
            method=name,
            model_sha256=tie_of(source),
            data_sha256=data.sha256,
            frames=seen.frames,
            ranges={key: seen.peaks[key] * cut(counts) / BINS for key, counts in seen.histograms.items()},
            lows=seen.lows,
            means={key: means.astype("<f4").tobytes() for key, means in seen.means.items()},
            peaks=seen.peaks,
            size_hw=source.contract.input.size_hw,
            busiest_cells=seen.busiest_cells,
        )
        for name, cut in METHODS.items()
        if method in ("auto", name)
    }
    meter = ErrorMeter(source, seen.busiest_frames)
    nodes = [node for node in quantizable(meter.graph) if node.inputs[0].name in seen.histograms]
    errors = {name: meter.error(describe(nodes, table)) for name, table in tables.items()}
    # Frames with few objects cannot show what clipping or a layer costs: clip least, and leave the layers unranked.
    is_telling = seen.active_cells_in_them >= _FEWEST_OBJECTS * (
        _CELLS_OF_AN_OBJECT if source.contract.head.needs_nms else 1
    )
    table = tables[min(errors, key=lambda name: errors[name] if is_telling else name != "percentile")]
    ranks = is_telling and not as_cache
    sensitivity = meter.rank(describe(nodes, table), errors[table.method], progress) if ranks else {}
    return msgspec.structs.replace(table, errors=errors, sensitivity=sensitivity)
