"""What the user gives a build to go on: frames or a table to calibrate with, and frames to gate on."""

from dataclasses import dataclass
from pathlib import Path

from aeroedge.compiler import graphs
from aeroedge.compiler.gate.frames import GateFrames
from aeroedge.compiler.importing.source import Source
from aeroedge.compiler.int8.calibration import measure_table
from aeroedge.compiler.int8.frames import CalibrationData
from aeroedge.compiler.int8.layers import between_stem_and_head
from aeroedge.compiler.int8.ranges import METHODS
from aeroedge.compiler.int8.table import CalibrationTable, is_table, read_table, size_of_table, tie_of
from aeroedge.compiler.store import Store
from aeroedge.core.errors import InputError
from aeroedge.core.manifest import CHECK_FRAMES, EngineFolder
from aeroedge.core.prepared import Request
from aeroedge.core.progress import Progress
from aeroedge.data.dataset import Dataset
from aeroedge.evaluation.classes import ClassMap
from aeroedge.runtime.tiles import Tiling
from aeroedge.video.sources.opening import FrameSource, Images, open_files


@dataclass(frozen=True)
class Evidence:
    """All that there is for one input size."""

    table: CalibrationTable | None
    table_file: str | None  # in the store
    gate_frames: GateFrames | None
    keeps_stored_graphs: bool  # it is a rebuild, and nothing new was given


class Footage:
    def __init__(
        self, calibration: Path | None, val: Dataset | None, classes: ClassMap | None, rebuilt: EngineFolder | None
    ) -> None:
        self._calibration, self.val, self._classes, self._rebuilt = calibration, val, classes, rebuilt
        val_images = Images(tuple(sample.path for sample in val.samples)) if val else None
        self._table_path = calibration if calibration and is_table(calibration) else None
        self._frames = _unseen_by(val_images, calibration) if calibration and not self._table_path else None
        self.pictures: list[FrameSource] = [one for one in (self._frames, val_images) if one]
        self.table_size_hw = size_of_table(self._table_path) if self._table_path else None

    def evidence_for(self, source: Source, request: Request, store: Store, progress: Progress) -> Evidence:
        data, tiling = None, Tiling(source.size_hw, request.overlap_px) if request.tile else None
        if self._frames and self._calibration:
            data = CalibrationData(self._frames, self._calibration, source.contract.input, request.max_frames, tiling)
        table_file = self._table_file(source, data, request, store, progress)
        table = _read(store.path_of(table_file), source) if table_file else None
        keeps_stored_graphs = bool(self._rebuilt) and not (self._calibration or self.val)
        return Evidence(table, table_file, self._gate_frames(data, tiling), keeps_stored_graphs)

    def _table_file(
        self, source: Source, data: CalibrationData | None, request: Request, store: Store, progress: Progress
    ) -> str | None:
        stored = store.tables_for(tie_of(source))
        if data:
            methods = set(METHODS if request.method == "auto" else [request.method])
            for name in stored:
                if _is_measured_from(store.path_of(name), source, data, methods):
                    store.make_latest(name)
                    return name
            return store.add_table(measure_table(source, data, request.method, progress))
        # Among several sizes, a table serves the one that it was made at.
        is_for_another_size = self.table_size_hw != source.size_hw and self.table_size_hw in request.sizes_hw
        if self._table_path and not is_for_another_size:
            return store.add_table(_read(self._table_path, source))
        return stored[0] if stored and self._rebuilt else None

    def _gate_frames(self, data: CalibrationData | None, tiling: Tiling | None) -> GateFrames | None:
        if self.val:
            described = f"{len(self.val.samples)} labelled images{', in tiles' if tiling else ''}"
            return GateFrames(described, labelled=self.val, classes=self._classes, tiling=tiling)
        if data and (held_out := data.held_out()):
            described = f"{len(held_out)} {'tiles' if tiling else 'frames'} held out of calibration"
            return GateFrames(described, unlabelled=held_out)
        if self._rebuilt and CHECK_FRAMES in self._rebuilt.manifest.sha256:
            return GateFrames.from_folder(self._rebuilt)
        return None


def _read(table: Path, source: Source) -> CalibrationTable:
    needed = [layer.inputs[0].name for layer in between_stem_and_head(graphs.to_graph(source.model))]
    return read_table(table, source, needed)


def _is_measured_from(path: Path, source: Source, data: CalibrationData, methods: set[str]) -> bool:
    try:
        table = _read(path, source)
    except InputError:  # as when it was made for other classes
        return False
    return table.data_sha256 == data.sha256 and set(table.errors) == methods and not table.tuned


def _unseen_by(val_images: Images | None, path: Path) -> FrameSource:
    """Given a dataset's root, calibration would otherwise take in its validation images too."""
    frames = open_files(path)
    if not (val_images and isinstance(frames, Images)):
        return frames
    taken = {file.resolve() for file in val_images.files}
    if files := tuple(file for file in frames.files if file.resolve() not in taken):
        return Images(files)
    raise InputError(f"All images in {path} are those of --val, which calibration must not see. Give it other frames.")
