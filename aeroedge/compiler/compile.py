"""Compiling prepared graphs on this machine: each plan is checked against its graph and timed, and the fastest is kept.

A plan that fails falls back to weak typing, then to the dense head, and then to FP32 unless a precision was named.
"""

import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from aeroedge.benchmark.timing import time_engines
from aeroedge.compiler.candidates import Candidate, choose_candidate, has_small_loss, list_candidates
from aeroedge.compiler.gate.patterns import check_inputs
from aeroedge.compiler.gate.plan import GraphReference
from aeroedge.compiler.prepare import Preparer
from aeroedge.compiler.targets.base import Target, Typing
from aeroedge.compiler.writer import write_candidate, write_manifest
from aeroedge.core.errors import DeviceError, EngineError, ModelError, first_line
from aeroedge.core.manifest import Attempt, EngineFolder
from aeroedge.core.notices import detail, warn
from aeroedge.core.option_names import option
from aeroedge.core.prepared import PreparedGraph, Request
from aeroedge.core.progress import Progress

# How many times each candidate is timed.
_GPU_TIMING_CALLS = 50
_CPU_TIMING_CALLS = 16
_CALLS_PER_CPU_TURN = 4
_BLANK_GREY = 128

_RECOVERABLE_ERRORS = (ModelError, EngineError, DeviceError, MemoryError)  # the build goes on with another candidate
_UNPROVEN = "not shown to keep its accuracy"


class BestEngine(NamedTuple):
    candidate: Candidate
    folder: EngineFolder
    latency_ms: float | None  # None if it was not timed
    attempts: tuple[Attempt, ...]


class Compiler:
    """Compiles the candidates of one input size. `patterns` gives the pictures on which plans are checked.

    The first line of each failure is stored in the manifest. So an error that names an option does so on a later line.
    """

    def __init__(
        self,
        preparer: Preparer,
        request: Request,
        patterns: Callable[[], list[np.ndarray]],
        scratch: Path,
        progress: Progress,
    ) -> None:
        self._preparer = preparer
        self._request = request
        self._patterns = patterns
        self._scratch = scratch
        self._progress = progress
        self._built: dict[Candidate, EngineFolder] = {}
        self._latency_ms: dict[Candidate, float] = {}
        self._failures: dict[Candidate, Exception] = {}  # each one's first
        self._outcomes: dict[str, str] = {}  # by title, in the order tried
        # A failure is shown as a warning only once the build goes on, since the last one may be raised instead.
        self._pending_warnings: list[str] = []

    def best_engine(self, targets: Sequence[Target]) -> BestEngine:
        candidates = list_candidates(targets, self._request, self._preparer)
        usable = self._build_all(candidates)
        self._flush_warnings()

        must_meet_a_rate = bool(self._request.fps) and candidates[0].target.can_run
        if len(usable) > 1 or must_meet_a_rate:
            self._time(usable)
        kept = choose_candidate({candidate: self._latency_ms.get(candidate, math.inf) for candidate in usable})
        return BestEngine(kept, self._built[kept], self._latency_ms.get(kept), self._attempts(kept, usable))

    def _build_all(self, candidates: list[Candidate]) -> list[Candidate]:
        """Those that work, after a fallback if one is needed. If none works, the first one's error is raised."""
        first = candidates[0]
        if self._request.head == "sparse":
            self._preparer.graph(first.kind)  # raises for a model that cannot have one, where a fallback would hide it
        usable = []
        for candidate in candidates:
            if self._is_allowed(candidate) and self._try_build(candidate, warn_if_refused=candidate == first):
                usable.append(candidate)

        # A lossy engine cannot stand in for a lossless one: it is kept only if it is clearly the faster.
        has_one_like_the_first = any(candidate.is_lossy == first.is_lossy for candidate in usable)
        if not has_one_like_the_first:
            fallback = self._build_fallback(first)
            if fallback:
                usable.insert(0, fallback)
        if not usable:
            raise self._failures[first]
        return usable

    def _is_allowed(self, candidate: Candidate) -> bool:
        """A lossy engine that was not asked for by name is not even built, unless its loss is shown to be small."""
        was_named = self._request.precision != "auto" and candidate.kind.int8_style != "aggressive"
        if was_named or not candidate.is_lossy:
            return True
        objection = self._accuracy_objection(candidate)
        if objection:
            self._outcomes[str(candidate)] = objection
        return objection is None

    def _accuracy_objection(self, candidate: Candidate) -> str | None:
        if not self._preparer.has_seen_labels:
            return f"{_UNPROVEN}: that takes a labelled validation set"
        try:
            for kind in (candidate.dense.kind, candidate.kind):
                if not has_small_loss(self._preparer.graph(kind).gate):
                    return _UNPROVEN
        except ModelError as error:
            return first_line(error)
        return None

    def _build_fallback(self, failed: Candidate) -> Candidate | None:
        fallbacks = [failed.dense]
        if self._request.precision == "auto":
            fallbacks.append(failed.dense_at("fp32"))
        for fallback in fallbacks:
            if self._try_build(fallback):
                return fallback
        return None

    def _try_build(self, candidate: Candidate, warn_if_refused: bool = False) -> bool:
        """Whether it has a working engine. Each candidate is tried only once."""
        was_tried = candidate in self._built or candidate in self._failures
        if not was_tried:
            self._outcomes[str(candidate)] = ""  # holds its place in the order
            try:
                graph = self._preparer.graph(candidate.kind)
                if candidate.kind.sparse and not self._try_build(candidate.dense):  # it needs that for busy frames
                    raise self._failures[candidate.dense]
            except _RECOVERABLE_ERRORS as error:
                self._record_failure(candidate, str(candidate), error, should_warn=warn_if_refused)
            else:
                self._compile(candidate, graph)
        return candidate in self._built

    def _compile(self, candidate: Candidate, graph: PreparedGraph) -> None:
        """Try each typing until one works."""
        typings = candidate.target.typings
        for typing in typings:
            self._flush_warnings()
            detail(f"Compiling {candidate} from {graph.file}, with {typing} typing")
            try:
                self._built[candidate] = self._compile_and_check(candidate, graph, typing)
                return
            except _RECOVERABLE_ERRORS as error:
                title = str(candidate) if typing == typings[-1] else f"{candidate}, {typing} typing"
                self._record_failure(candidate, title, error, should_warn=True)
                self._outcomes[str(candidate)] = self._outcomes.pop(str(candidate))  # so that it is listed last

    def _compile_and_check(self, candidate: Candidate, graph: PreparedGraph, typing: Typing) -> EngineFolder:
        target = candidate.target
        graph_path = self._preparer.path_of(graph)
        compiled = target.compile(graph_path, graph, typing)
        folder = write_candidate(
            Path(tempfile.mkdtemp(dir=self._scratch)),
            preparer=self._preparer,
            graph=graph,
            target=target,
            compiled=compiled,
            dense=self._built[candidate.dense] if candidate.kind.sparse else None,
        )
        if not target.needs_plan_check:
            return folder

        step = f"Checking {candidate} against its graph"
        self._progress(step, 0, None)
        inputs = check_inputs(self._preparer.source, self._patterns())
        reference = GraphReference(onnx.load(graph_path), graph.contract, graph.precision, inputs)
        with target.network(folder) as network:
            plan_check = reference.check(network, graph.contract)
        folder = write_manifest(folder, new_files={}, plan_check=plan_check)
        if target.gpu:  # timing runs the whole pipeline, which may run out of memory where the network alone did not
            self._latency_ms[candidate] = self._time_together([folder])[0]
        self._progress(step, 1, 1)
        return folder

    def _record_failure(self, candidate: Candidate, title: str, error: Exception, should_warn: bool) -> None:
        if isinstance(error, MemoryError):
            error = DeviceError(
                f"The machine ran out of memory.\nClose other programs, or use a smaller {option('workspace_mb')}."
            )
        self._failures.setdefault(candidate, error)
        self._outcomes[title] = first_line(error)
        if should_warn:
            self._pending_warnings.append(f"Gave up {title}. {first_line(error)}")
        detail(f"{title}: {error}")

    def _flush_warnings(self) -> None:
        while self._pending_warnings:
            warn(self._pending_warnings.pop(0))

    def _time(self, candidates: list[Candidate]) -> None:
        """On a CPU the candidates take turns, so that other load falls on all alike.

        A Jetson has no room for all at once. So on a GPU each is timed alone, once more, and its better time counts.
        """
        on_gpu = candidates[0].target.gpu is not None
        groups = [[candidate] for candidate in candidates] if on_gpu else [candidates]
        step = "Timing the candidates"
        self._progress(step, 0, len(groups))
        for done, group in enumerate(groups, 1):
            latencies_ms = self._time_together([self._built[candidate] for candidate in group])
            for candidate, latency_ms in zip(group, latencies_ms, strict=True):
                self._latency_ms[candidate] = min(latency_ms, self._latency_ms.get(candidate, math.inf))
            self._progress(step, done, len(groups))

    def _time_together(self, folders: list[EngineFolder]) -> list[float]:
        """Each engine's latency in ms, from a blank frame to boxes."""
        manifest = folders[0].manifest
        frame_hw = manifest.contract.input.size_hw
        if self._request.frame_hw and not self._request.tile:  # an engine for tiles is timed on one tile
            frame_hw = self._request.frame_hw
        blank = np.full((*frame_hw, 3), _BLANK_GREY, np.uint8)
        calls = _GPU_TIMING_CALLS if manifest.gpu else _CPU_TIMING_CALLS
        calls_per_turn = calls if manifest.gpu else _CALLS_PER_CPU_TURN
        latencies_ms = time_engines([folder.path for folder in folders], blank, calls, calls_per_turn)
        return [round(latency_ms, 3) for latency_ms in latencies_ms]

    def _attempts(self, kept: Candidate, usable: list[Candidate]) -> tuple[Attempt, ...]:
        """For the manifest: what became of everything that was tried."""
        outcomes = dict(self._outcomes)
        for candidate in self._built:
            outcomes[str(candidate)] = self._outcome(candidate, kept, usable)
        latency_ms = {str(candidate): ms for candidate, ms in self._latency_ms.items()}
        return tuple(Attempt(title, latency_ms.get(title), outcome) for title, outcome in outcomes.items())

    def _outcome(self, candidate: Candidate, kept: Candidate, usable: list[Candidate]) -> str:
        if candidate == kept:
            return "kept"
        if candidate == kept.dense:
            return "kept for frames that overflow the sparse head"
        if candidate not in usable:
            return "built for a sparse head"
        is_faster = self._latency_ms[candidate] < self._latency_ms[kept]
        return "not clearly faster" if is_faster else "no faster"
