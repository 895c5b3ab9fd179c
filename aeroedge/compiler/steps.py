"""A build's steps, over all of its input sizes: prepare, compile, and move the chosen engine in."""

import shutil
from functools import cache
from pathlib import Path

from aeroedge.compiler.candidates import gpu_kinds
from aeroedge.compiler.compile import BestEngine, Compiler
from aeroedge.compiler.footage import Footage
from aeroedge.compiler.gate.patterns import find_patterns
from aeroedge.compiler.importing.source import Source
from aeroedge.compiler.prepare import Preparer
from aeroedge.compiler.sizes import SizeHW, largest_that_holds, size_result
from aeroedge.compiler.store import Store
from aeroedge.compiler.targets.base import Target
from aeroedge.compiler.targets.choose import PreparingTarget
from aeroedge.core.errors import InputError, ModelError, first_line
from aeroedge.core.manifest import CHECK_FRAMES, SOURCE, TABLE, SizeResult
from aeroedge.core.notices import detail, warn
from aeroedge.core.prepared import Request
from aeroedge.core.progress import Progress


class Steps:
    def __init__(
        self,
        source: Source,
        request: Request,
        targets: list[Target],
        footage: Footage,
        store: Store,
        progress: Progress,
    ) -> None:
        self._source, self._request, self._targets = source, request, targets
        self._footage, self._store, self._progress = footage, store, progress
        self._preparers: dict[SizeHW, Preparer] = {}

    def prepare(self, named_method: str | None) -> None:
        for source in [self._source.at_size(size_hw) for size_hw in self._request.sizes_hw]:
            evidence = self._footage.evidence_for(source, self._request, self._store, self._progress)
            if not self._preparers and named_method not in (None, "auto", evidence.table and evidence.table.method):
                found = (
                    f"the table's ranges are by {evidence.table.method}"
                    if evidence.table
                    else "there is no calibration"
                )
                raise InputError(
                    f"--method is {named_method}, but {found}. Pass --calibration with a folder of images or a video."
                )
            preparer = self._preparers[source.size_hw] = Preparer(source, evidence, self._store, self._progress)
            self._prepare_for_tensorrt(preparer)

    def _prepare_for_tensorrt(self, preparer: Preparer) -> None:
        """Now, while the frames are at hand: the board that compiles these graphs will have none."""
        frames, only_prepares = preparer.evidence.gate_frames, isinstance(self._targets[0], PreparingTarget)
        may_go_to_a_board = self._request.backend in ("auto", "tensorrt") and self._request.precision != "fp32"
        if not (may_go_to_a_board and (only_prepares or (frames and frames.are_new))):
            return
        for kind in gpu_kinds(self._request, preparer):
            try:
                preparer.graph(kind)
            except ModelError as error:
                say = warn if only_prepares and not kind.sparse else detail
                say(f"TensorRT will not get {kind.title()}. {first_line(error)}")

    def compile(self, scratch: Path) -> tuple[BestEngine, tuple[SizeResult, ...]]:
        scratch.mkdir()
        request, patterns = self._request, cache(lambda: find_patterns(self._source))

        def best_at(size_hw: SizeHW) -> BestEngine:
            compiler = Compiler(self._preparers[size_hw], request, patterns, scratch, self._progress)
            return compiler.best_engine(self._targets)

        if not (request.fps and self._targets[0].compares_engines):
            return best_at(request.sizes_hw[0]), ()
        chosen, built = largest_that_holds(request.fps, request.sizes_hw, best_at)
        results = [
            size_result(size_hw, built.get(size_hw), preparer.preparation.float_map50_95)
            for size_hw, preparer in sorted(self._preparers.items())
        ]
        return chosen, tuple(results)

    def move_in(self, engine: BestEngine, draft: Path) -> dict[str, bytes]:
        """Make `draft` this engine's folder, with no trace of the other candidates. Returns the files still to add."""
        files = engine.candidate.target.finishing_files(engine.folder)
        for path in engine.folder.path.iterdir():
            path.rename(draft / path.name)
        shutil.rmtree(engine.folder.path.parent)
        self._store.drop_unrecorded()

        preparer = self._preparers[engine.folder.manifest.contract.input.size_hw]
        files[SOURCE] = self._source.imported.model.SerializeToString()
        if table_file := preparer.evidence.table_file or next(reversed(self._store.tables), None):
            files[TABLE] = self._store.path_of(table_file).read_bytes()
        if self._request.check_frames and preparer.evidence.gate_frames:
            preparer.evidence.gate_frames.save(draft / CHECK_FRAMES, preparer.source.contract.input)
        return files
