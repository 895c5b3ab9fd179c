"""Compiling prepared graphs on this machine: each plan is checked against its graph and timed, and the fastest is kept.

A plan that fails steps down a ladder: weak typing, the dense head, and then FP32 unless a precision was named.
"""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from aeroedge.benchmark.timing import time_engines
from aeroedge.compiler.candidates import Candidate, fastest, has_small_loss, list_candidates
from aeroedge.compiler.gate.patterns import check_inputs
from aeroedge.compiler.gate.plan import GraphReference
from aeroedge.compiler.prepare import Preparer
from aeroedge.compiler.targets.base import Target, Typing
from aeroedge.compiler.writer import sealed, write_candidate
from aeroedge.core.errors import DeviceError, EngineError, ModelError, first_line
from aeroedge.core.manifest import Attempt, EngineFolder
from aeroedge.core.notices import detail, warn
from aeroedge.core.prepared import PreparedGraph, Request
from aeroedge.core.progress import Progress

_CALLS_ON_A_CPU, _CALLS_ON_A_GPU = 16, 50
_FAILURES = (ModelError, EngineError, DeviceError, MemoryError)
_UNPROVEN = "not shown to keep its accuracy"


class BestEngine(NamedTuple):
    candidate: Candidate
    folder: EngineFolder
    latency_ms: float | None
    attempts: tuple[Attempt, ...]


class Compiler:
    """For one input size. `patterns` gives the pictures on which plans are checked."""

    def __init__(
        self,
        preparer: Preparer,
        request: Request,
        patterns: Callable[[], list[np.ndarray]],
        scratch: Path,
        progress: Progress,
    ) -> None:
        self._preparer, self._request, self._patterns = preparer, request, patterns
        self._scratch, self._progress = scratch, progress
        self._built: dict[Candidate, EngineFolder] = {}
        self._latency_ms: dict[Candidate, float] = {}
        self._failures: dict[Candidate, Exception] = {}
        self._outcomes: dict[str, str] = {}  # by title, in the order tried
        self._unsaid: list[str] = []  # a failure is a warning once the build goes on; the last one may be the error

    def best_engine(self, targets: Sequence[Target]) -> BestEngine:
        wanted = list_candidates(targets, self._request, self._preparer)
        first = wanted[0]
        if self._request.head == "sparse":  # a model that cannot have one is refused, not stepped down
            self._preparer.graph(first.kind)
        usable = [one for one in wanted if self._is_allowed(one) and self._builds(one, is_first=one == first)]
        if not any(one.is_lossy == first.is_lossy for one in usable):
            usable = self._step_down(first) + usable
        if not usable:
            raise self._failures[first]
        self._say_failures()

        if len(usable) > 1 or (self._request.fps and first.target.can_run):
            self._time(usable)
        kept = fastest({one: self._latency_ms.get(one, np.inf) for one in usable}) if usable[1:] else usable[0]
        for one in self._built:
            self._outcomes[str(one)] = self._outcome(one, kept, usable)
        latency_ms = {str(one): ms for one, ms in self._latency_ms.items()}
        attempts = tuple(Attempt(title, latency_ms.get(title), said) for title, said in self._outcomes.items())
        return BestEngine(kept, self._built[kept], self._latency_ms.get(kept), attempts)

    def _outcome(self, candidate: Candidate, kept: Candidate, usable: list[Candidate]) -> str:
        if candidate == kept:
            return "kept"
        if candidate == kept.dense:
            return "kept for frames that overflow the sparse head"
        if candidate not in usable:
            return "built for a sparse head"
        is_faster = self._latency_ms[candidate] < self._latency_ms[kept]
        return "not clearly faster" if is_faster else "no faster"

    def _is_allowed(self, candidate: Candidate) -> bool:
        """A lossy engine that was not asked for by name is not even built, unless its loss is shown to be small."""
        was_named = self._request.precision != "auto" and candidate.kind.int8_style != "aggressive"
        if was_named or not candidate.is_lossy:
            return True
        outcome = f"{_UNPROVEN}: that takes labelled frames (--val)"
        if self._preparer.has_seen_labels:
            try:
                if all(has_small_loss(self._preparer.graph(one.kind).gate) for one in (candidate.dense, candidate)):
                    return True
                outcome = _UNPROVEN
            except ModelError as error:
                outcome = first_line(error)
        self._outcomes[str(candidate)] = outcome
        return False

    def _step_down(self, first: Candidate) -> list[Candidate]:
        steps = [first.dense, *([first.at_precision("fp32")] if self._request.precision == "auto" else [])]
        return next(([step] for step in steps if self._builds(step)), [])

    def _builds(self, candidate: Candidate, is_first: bool = False) -> bool:
        if candidate not in self._built and candidate not in self._failures:
            self._outcomes[str(candidate)] = ""
            try:
                graph = self._preparer.graph(candidate.kind)
                if candidate.kind.sparse and not self._builds(candidate.dense):
                    raise self._failures[candidate.dense]
            except _FAILURES as error:
                self._fail(candidate, str(candidate), error, is_a_warning=is_first)
            else:
                self._compile(candidate, graph)
        return candidate in self._built

    def _compile(self, candidate: Candidate, graph: PreparedGraph) -> None:
        typings = candidate.target.typings
        for typing in typings:
            self._say_failures()
            detail(f"Compiling {candidate} from {graph.file}, with {typing} typing")
            try:
                self._built[candidate] = self._checked_engine(candidate, graph, typing)
                return
            except _FAILURES as error:
                title = str(candidate) if typing == typings[-1] else f"{candidate}, {typing} typing"
                self._fail(candidate, title, error, is_a_warning=True)
                self._outcomes[str(candidate)] = self._outcomes.pop(str(candidate))  # so that it is listed last

    def _checked_engine(self, candidate: Candidate, graph: PreparedGraph, typing: Typing) -> EngineFolder:
        target, preparer = candidate.target, self._preparer
        compiled = target.compile(preparer.path_of(graph), graph, typing)
        dense = self._built[candidate.dense] if candidate.kind.sparse else None
        path = Path(tempfile.mkdtemp(dir=self._scratch))
        folder = write_candidate(path, preparer, graph, target, compiled, dense)
        if not target.needs_plan_check:
            return folder

        self._progress(f"Checking {candidate} against its graph", 0, None)
        inputs = check_inputs(preparer.source, self._patterns())
        reference = GraphReference(onnx.load(preparer.path_of(graph)), graph.contract, graph.precision, inputs)
        with target.network(folder) as network:
            folder = sealed(folder, {}, plan_check=reference.check(network, graph.contract))
        if target.gpu:  # the whole pipeline needs more memory than the network alone
            (self._latency_ms[candidate],) = self._time_together([folder])
        self._progress(f"Checking {candidate} against its graph", 1, 1)
        return folder

    def _fail(self, candidate: Candidate, title: str, error: Exception, is_a_warning: bool) -> None:
        if isinstance(error, MemoryError):
            error = DeviceError(
                "The machine ran out of memory.\nClose other programs, or use a smaller --workspace-mb."
            )
        self._failures.setdefault(candidate, error)
        self._outcomes[title] = first_line(error)
        if is_a_warning:
            self._unsaid.append(f"Gave up {title}. {first_line(error)}")
        detail(f"{title}: {error}")

    def _say_failures(self) -> None:
        while self._unsaid:
            warn(self._unsaid.pop(0))

    def _time(self, candidates: list[Candidate]) -> None:
        """On a CPU they take turns, so that other load falls on all alike.

        A Jetson has no room for all at once. There each is timed alone, once more, and its better time counts.
        """
        groups = [[one] for one in candidates] if candidates[0].target.gpu else [candidates]
        self._progress("Timing the candidates", 0, len(groups))
        for done, group in enumerate(groups, 1):
            for one, latency_ms in zip(group, self._time_together([self._built[one] for one in group]), strict=True):
                self._latency_ms[one] = min(latency_ms, self._latency_ms.get(one, np.inf))
            self._progress("Timing the candidates", done, len(groups))

    def _time_together(self, folders: list[EngineFolder]) -> list[float]:
        manifest = folders[0].manifest
        frame_hw = None if self._request.tile else self._request.frame_hw  # tiles are compared one at a time
        blank = np.full((*(frame_hw or manifest.contract.input.size_hw), 3), 128, np.uint8)
        calls, turn = (_CALLS_ON_A_GPU, _CALLS_ON_A_GPU) if manifest.gpu else (_CALLS_ON_A_CPU, 4)
        return [round(ms, 3) for ms in time_engines([one.path for one in folders], blank, calls, turn)]
