"""What a build has to go on: an input shaped like the user's frames, a calibration table, and frames to try."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from aeroedge.compiler import graphs
from aeroedge.compiler.gate.frames import GateFrames
from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.compiler.importing.source import Source
from aeroedge.compiler.int8.calibration import measure_table
from aeroedge.compiler.int8.frames import CalibrationData
from aeroedge.compiler.int8.layers import between_stem_and_head
from aeroedge.compiler.int8.ranges import METHODS
from aeroedge.compiler.int8.table import CalibrationTable, is_table, read_table, size_of_table
from aeroedge.core.errors import InputError
from aeroedge.core.manifest import CHECK_FRAMES, TABLE, EngineFolder
from aeroedge.core.progress import Progress
from aeroedge.data.dataset import Dataset
from aeroedge.video.sources import FrameSource, Images, open_files


@dataclass(frozen=True)
class Evidence:
    source: Source
    table: CalibrationTable | None
    data: CalibrationData | None
    gate_frames: GateFrames | None
    busiest_cells: list[tuple[int, ...]]  # as earlier frames had them: calibration's, or the last build's


def gather_evidence(
    source: Source,
    options: ModelOptions,
    calibration: Path | None,
    val: Dataset | None,
    rebuilt: EngineFolder | None,
    max_frames: int,
    method: str,
    earlier_table: Path,
    progress: Progress,
) -> Evidence:
    val_images = Images(tuple(sample.path for sample in val.samples)) if val else None
    frames = _unseen_by(val_images, calibration) if calibration and not is_table(calibration) else None
    if calibration and not frames:  # a table holds for the size that it was made at
        source = source if options.asks_for_size else source.at_size(size_of_table(calibration) or _size_hw(source))
    elif not rebuilt:
        source = source.shaped_like(filter(None, [frames, val_images]), options)
    same_size = rebuilt if rebuilt and rebuilt.manifest.contract.input.size_hw == _size_hw(source) else None
    if not calibration and same_size and TABLE in same_size.manifest.sha256:
        calibration = same_size.file(TABLE)

    table, data, gate_frames = None, None, None
    needed = [x.inputs[0].name for x in between_stem_and_head(graphs.to_graph(source.model))] if calibration else []
    if calibration and frames:
        data = CalibrationData(frames, calibration, source.contract.input, max_frames)
        with suppress(InputError, OSError):  # the last build's table serves only for the same model, frames and method
            earlier, methods = read_table(earlier_table, source, needed), METHODS if method == "auto" else [method]
            if (earlier.data_sha256, set(earlier.errors), earlier.tuned) == (data.sha256, set(methods), {}):
                table = earlier
        table = table or measure_table(source, data, method, progress)
    elif calibration:
        table = read_table(calibration, source, needed)
    if method not in ("auto", table and table.method):
        found = f"the table's ranges are by {table.method}" if table else "there is no calibration"
        raise InputError(f"--method is {method}, but {found}. Pass --calibration with a folder of images or a video.")
    if val:
        gate_frames = GateFrames(f"{len(val.samples)} labelled images", labelled=val)
    elif data and (held_out := data.held_out()):
        gate_frames = GateFrames(f"{len(held_out)} frames held out of calibration", unlabelled=held_out)
    elif rebuilt and CHECK_FRAMES in rebuilt.manifest.sha256:
        gate_frames = GateFrames.from_folder(rebuilt, source.contract)
    busiest = [table and table.busiest_cells, same_size and same_size.manifest.busiest_cells]
    return Evidence(source, table, data, gate_frames, [counts for counts in busiest if counts])


def _size_hw(source: Source) -> tuple[int, int]:
    return source.contract.input.size_hw


def _unseen_by(val_images: Images | None, path: Path) -> FrameSource:
    """Given a dataset's root, calibration would otherwise take in its validation images too."""
    frames = open_files(path)
    if not (val_images and isinstance(frames, Images)):
        return frames
    taken = {file.resolve() for file in val_images.files}
    if files := tuple(file for file in frames.files if file.resolve() not in taken):
        return Images(files)
    raise InputError(f"All images in {path} are those of --val, which calibration must not see. Give it other frames.")
