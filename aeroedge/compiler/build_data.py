"""The data that a user gives a build: frames or a table to calibrate with, and frames to measure accuracy on."""

from dataclasses import dataclass
from pathlib import Path

from aeroedge.compiler import graphs
from aeroedge.compiler.gate.frames import GateFrames
from aeroedge.compiler.importing.source import Source
from aeroedge.compiler.int8.calibration import measure_table
from aeroedge.compiler.int8.frames import CalibrationData
from aeroedge.compiler.int8.layers import between_stem_and_head
from aeroedge.compiler.int8.ranges import METHODS
from aeroedge.compiler.int8.table import CalibrationTable, is_table, model_fingerprint, read_table, size_of_table
from aeroedge.compiler.store import PreparedStore
from aeroedge.core.errors import InputError
from aeroedge.core.manifest import CHECK_FRAMES, EngineFolder
from aeroedge.core.option_names import option
from aeroedge.core.prepared import Request
from aeroedge.core.progress import Progress
from aeroedge.data.dataset import Dataset
from aeroedge.evaluation.classes import ClassMap
from aeroedge.runtime.tiles import Tiling
from aeroedge.video.sources.opening import FrameSource, Images, open_files


@dataclass(frozen=True)
class SizeData:
    """The calibration table and the accuracy gate's frames for one input size."""

    table: CalibrationTable | None
    table_file: str | None  # its name in the store
    gate_frames: GateFrames | None
    reuses_stored_graphs: bool  # it is a rebuild, and no new data was given


class BuildData:
    """`calibration` is an image folder, a video or a table. `rebuilt` is the engine folder, if the model is one."""

    def __init__(
        self, calibration: Path | None, val: Dataset | None, classes: ClassMap | None, rebuilt: EngineFolder | None
    ) -> None:
        self.val = val
        self._calibration = calibration
        self._classes = classes
        self._rebuilt = rebuilt

        val_images = Images(tuple(sample.path for sample in val.samples)) if val else None
        self._table_path: Path | None = None
        self.table_size_hw: tuple[int, int] | None = None
        self._calibration_frames: FrameSource | None = None
        if calibration and is_table(calibration):
            self._table_path = calibration
            self.table_size_hw = size_of_table(calibration)
        elif calibration:
            self._calibration_frames = _open_without_val_images(calibration, val_images)
        self.frame_sources: list[FrameSource] = [frames for frames in (self._calibration_frames, val_images) if frames]

    def for_size(self, source: Source, request: Request, store: PreparedStore, progress: Progress) -> SizeData:
        """The data for `source` at its input size. This calibrates, unless the store has a table of these frames."""
        tiling = Tiling(source.size_hw, request.overlap_px) if request.tile else None
        frames = None
        if self._calibration_frames and self._calibration:
            frames = CalibrationData(
                self._calibration_frames,
                path=self._calibration,
                spec=source.contract.input,
                max_frames=request.max_frames,
                tiling=tiling,
            )
            table_file: str | None = _calibrate(source, frames, request.method, store, progress)
        else:
            table_file = self._existing_table(source, request, store)
        has_new_data = self._calibration is not None or self.val is not None
        return SizeData(
            table=_read_table_for(source, store.path_of(table_file)) if table_file else None,
            table_file=table_file,
            gate_frames=self._gate_frames(frames, tiling),
            reuses_stored_graphs=self._rebuilt is not None and not has_new_data,
        )

    def _existing_table(self, source: Source, request: Request, store: PreparedStore) -> str | None:
        """The name in the store of the table that was given, or else of a rebuilt folder's latest for this size."""
        # Among several sizes, a table serves the one that it was made at.
        is_for_another_size = self.table_size_hw != source.size_hw and self.table_size_hw in request.sizes_hw
        if self._table_path and not is_for_another_size:
            return store.add_table(_read_table_for(source, self._table_path))
        stored = store.tables_for(model_fingerprint(source))
        return stored[0] if stored and self._rebuilt else None

    def _gate_frames(self, calibration: CalibrationData | None, tiling: Tiling | None) -> GateFrames | None:
        """The best at hand: labelled images, frames held out of calibration, or a rebuilt folder's check frames."""
        if self.val:
            description = f"{len(self.val.samples)} labelled images"
            if tiling:
                description += ", in tiles"
            return GateFrames(description, labelled=self.val, classes=self._classes, tiling=tiling)
        held_out = calibration.held_out() if calibration else []
        if held_out:
            unit = "tiles" if tiling else "frames"
            return GateFrames(f"{len(held_out)} {unit} held out of calibration", unlabelled=held_out)
        if self._rebuilt and CHECK_FRAMES in self._rebuilt.manifest.sha256:
            return GateFrames.from_folder(self._rebuilt)
        return None


def _calibrate(source: Source, frames: CalibrationData, method: str, store: PreparedStore, progress: Progress) -> str:
    """The name in the store of a table that was measured on these frames by this method, now or earlier."""
    for table_file in store.tables_for(model_fingerprint(source)):
        if _was_measured_from(store.path_of(table_file), source, frames, method):
            store.make_latest(table_file)
            return table_file
    return store.add_table(measure_table(source, frames, method, progress))


def _was_measured_from(table_path: Path, source: Source, frames: CalibrationData, method: str) -> bool:
    try:
        table = _read_table_for(source, table_path)
    except InputError:  # as when it was made for other classes
        return False
    methods = set(METHODS) if method == "auto" else {method}
    methods_tried = set(table.errors)
    return table.data_sha256 == frames.sha256 and methods_tried == methods and not table.tuned


def _read_table_for(source: Source, table_path: Path) -> CalibrationTable:
    layers = between_stem_and_head(graphs.to_graph(source.model))
    return read_table(table_path, source, needed=[layer.inputs[0].name for layer in layers])


def _open_without_val_images(path: Path, val_images: Images | None) -> FrameSource:
    """Given a dataset's root, calibration would otherwise take in its validation images too."""
    frames = open_files(path)
    if not (val_images and isinstance(frames, Images)):
        return frames
    val_files = {file.resolve() for file in val_images.files}
    other_files = tuple(file for file in frames.files if file.resolve() not in val_files)
    if not other_files:
        raise InputError(
            f"All images in {path} are those of {option('val')}, which calibration must not see. Give it other frames."
        )
    return Images(other_files)
