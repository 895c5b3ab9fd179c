"""A build's steps, over all of its input sizes: prepare, compile, and install the chosen engine."""

import shutil
from functools import cache
from pathlib import Path

from aeroedge.compiler.build_data import BuildData
from aeroedge.compiler.candidates import gpu_kinds
from aeroedge.compiler.compile import BestEngine, Compiler
from aeroedge.compiler.full_size import SizeHW
from aeroedge.compiler.gate.patterns import find_patterns
from aeroedge.compiler.importing.source import Source
from aeroedge.compiler.int8.table import CalibrationTable
from aeroedge.compiler.prepare import Preparer
from aeroedge.compiler.sizes import largest_at_frame_rate, size_result
from aeroedge.compiler.store import PreparedStore
from aeroedge.compiler.targets.base import Target
from aeroedge.compiler.targets.choose import PreparingTarget
from aeroedge.core.errors import InputError, ModelError, first_line
from aeroedge.core.manifest import CHECK_FRAMES, SOURCE, TABLE, SizeResult
from aeroedge.core.notices import detail, warn
from aeroedge.core.option_names import option
from aeroedge.core.prepared import Request
from aeroedge.core.progress import Progress


class BuildSteps:
    """Call `prepare`, `compile` and `install`, in that order."""

    def __init__(
        self,
        source: Source,
        request: Request,
        targets: list[Target],
        data: BuildData,
        store: PreparedStore,
        progress: Progress,
    ) -> None:
        self._source = source
        self._request = request
        self._targets = targets
        self._data = data
        self._store = store
        self._progress = progress
        self._preparers: dict[SizeHW, Preparer] = {}

    def prepare(self, named_method: str | None) -> None:
        """Calibrate at each size. `named_method` is the method that this build names, not one that a folder stored."""
        # All are resized first, so that a size which the model cannot take is refused before any calibration.
        sources = [self._source.at_size(size_hw) for size_hw in self._request.sizes_hw]
        for index, source in enumerate(sources):
            size_data = self._data.for_size(source, self._request, self._store, self._progress)
            if index == 0:
                _check_table_has_method(size_data.table, named_method)
            preparer = Preparer(source, size_data, self._store, self._progress)
            self._preparers[source.size_hw] = preparer
            self._prepare_for_tensorrt(preparer)

    def _prepare_for_tensorrt(self, preparer: Preparer) -> None:
        """Make a GPU's graphs now, while the frames are at hand: the board that compiles them will have none."""
        may_go_to_a_board = self._request.backend in ("auto", "tensorrt") and self._request.precision != "fp32"
        only_prepares = isinstance(self._targets[0], PreparingTarget)
        frames = preparer.data.gate_frames
        has_new_frames = bool(frames and frames.are_new)
        if not (may_go_to_a_board and (only_prepares or has_new_frames)):
            return
        for kind in gpu_kinds(self._request, preparer):
            try:
                preparer.graph(kind)
            except ModelError as error:
                message = f"TensorRT will not get {kind.title()}. {first_line(error)}"
                if only_prepares and not kind.sparse:
                    warn(message)
                else:
                    detail(message)

    def compile(self, scratch: Path) -> tuple[BestEngine, tuple[SizeResult, ...]]:
        """The engine to keep; and each size's result, if a frame rate chose among them. `scratch` is a new folder."""
        scratch.mkdir()
        request = self._request
        patterns = cache(lambda: find_patterns(self._source))  # that takes seconds, and not every backend needs them

        def best_engine_at(size_hw: SizeHW) -> BestEngine:
            compiler = Compiler(self._preparers[size_hw], request, patterns, scratch, self._progress)
            return compiler.best_engine(self._targets)

        if not (request.fps and self._targets[0].compares_engines):
            return best_engine_at(request.sizes_hw[0]), ()
        chosen, built = largest_at_frame_rate(request.fps, request.sizes_hw, best_engine_at)
        results = [
            size_result(size_hw, built.get(size_hw), preparer.preparation.float_map50_95)
            for size_hw, preparer in sorted(self._preparers.items())
        ]
        return chosen, tuple(results)

    def install(self, engine: BestEngine, draft: Path) -> dict[str, bytes]:
        """Move this engine into `draft`, and delete the other candidates. Returns the files still to write, by name."""
        files = engine.candidate.target.final_files(engine.folder)
        for path in engine.folder.path.iterdir():
            path.rename(draft / path.name)
        scratch = engine.folder.path.parent
        shutil.rmtree(scratch)
        self._store.delete_unrecorded_files()

        files[SOURCE] = self._source.imported.model.SerializeToString()
        preparer = self._preparers[engine.folder.manifest.contract.input.size_hw]
        table_file = preparer.data.table_file
        if not table_file and self._store.tables:
            table_file = self._store.tables[-1]
        if table_file:
            files[TABLE] = self._store.path_of(table_file).read_bytes()
        if self._request.check_frames and preparer.data.gate_frames:
            preparer.data.gate_frames.save(draft / CHECK_FRAMES, preparer.source.contract.input)
        return files


def _check_table_has_method(table: CalibrationTable | None, method: str | None) -> None:
    if method is None or method == "auto":
        return
    if table and table.method == method:
        return
    found = f"the table's ranges are by {table.method}" if table else "there is no calibration"
    raise InputError(
        f"{option('method')} is {method}, but {found}. Pass {option('calibration')} with a folder of images or a video."
    )
