"""Building a few engines, timing them here, and keeping the fastest that keeps its accuracy."""

import operator
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from aeroedge.benchmark.timing import time_engines
from aeroedge.compiler.evidence import Evidence
from aeroedge.compiler.targets.choose import Target
from aeroedge.core.errors import InputError, ModelError, first_line
from aeroedge.core.manifest import Attempt, Backend, EngineFolder, Gate, Precision
from aeroedge.core.progress import Progress

_CALLS_ON_A_CPU, _CALLS_ON_A_GPU = 12, 100
_LEAST_GAIN = 1.03  # what each way in which a candidate departs from the simplest must gain

HeadChoice = Literal["auto", "dense", "sparse"]


class Candidate(NamedTuple):
    backend: Backend
    precision: Precision
    sparse: bool
    aggressive: bool = False  # INT8 with fewer layers returned to float

    def __str__(self) -> str:
        on = " on OpenVINO" * (self.backend == "openvino")
        return f"{'aggressive ' * self.aggressive}{self.precision.upper()}{on}, {'sparse' if self.sparse else 'dense'}"


def list_candidates(target: Target, head: HeadChoice, evidence: Evidence, sized: bool) -> list[Candidate]:
    """Simplest first. What the user has not asked for is tried only where it can be both timed and gated."""
    table, gate_frames = evidence.table, evidence.gate_frames
    if target.precision == "int8" and not table:
        raise InputError(
            "INT8 needs calibration at this input size. Pass --calibration with a folder of images, a video, "
            "or a table from aeroedge calibrate."
        )
    if head == "sparse" and not sized:
        raise InputError(
            "A sparse head is sized from real frames, and needs a model with strides. Pass --calibration or --val."
        )
    explores = bool(gate_frames) and bool(target.gpu or not target.library)
    kinds = [(target.backend, target.precision), *(target.alternatives if explores else ())]
    heads = [False, True] if head == "auto" and explores and sized else [head == "sparse"]
    labelled = bool(gate_frames and gate_frames.labelled)  # only labels show a loss as small as 1%
    candidates = []
    for backend, precision in kinds:
        if precision != "int8" or (table and (labelled or target.precision == "int8")):
            # A TensorRT build takes minutes on a Jetson, so it gets no second INT8.
            tries_aggressive = precision == "int8" and backend == "openvino" and labelled and table and not table.tuned
            candidates += [
                Candidate(backend, precision, x, aggressive)
                for aggressive in {False, bool(tries_aggressive)}
                for x in heads
            ]
    return candidates


def choose_engine(
    candidates: Sequence[Candidate],
    build: Callable[[Candidate], EngineFolder],
    vet: Callable[[EngineFolder, Candidate], EngineFolder],
    image: np.ndarray | None,
    progress: Progress,
) -> EngineFolder:
    """`candidates` come simplest first. `vet` adds the checks' results to a manifest, and raises if they fail.

    Vetting is the slow part, so it goes from the fastest down, and stops at the first that is shown to be good. If
    none is, the simplest that did not fail is kept.
    """
    built, vetted, failures = {}, {}, {}
    for candidate in candidates:
        try:
            built[candidate] = build(candidate)
        except ModelError as error:
            failures[candidate] = error
    latency_ms = _time(built, image, progress) if len(built) > 1 and image is not None else {}
    departures = {one: sum(map(operator.ne, one, candidates[0])) for one in built}
    chosen = None
    for candidate in sorted(built, key=lambda one: latency_ms.get(one, 0) * _LEAST_GAIN ** departures[one]):
        try:
            vetted[candidate] = vet(built[candidate], candidate)
        except ModelError as error:
            failures[candidate] = error
            continue
        if candidate == candidates[0] or _looks_good(vetted[candidate].manifest.gate):
            chosen = candidate
            break
    if not vetted:
        raise failures[candidates[0]]
    chosen = chosen or min(vetted, key=candidates.index)

    def outcome(candidate: Candidate) -> str:
        if candidate in failures:
            return first_line(failures[candidate])
        return (
            "kept" if candidate == chosen else "not shown to keep its accuracy" if candidate in vetted else "no faster"
        )

    attempts = tuple(Attempt(str(one), latency_ms.get(one), outcome(one)) for one in candidates)
    return EngineFolder(vetted[chosen].path, msgspec.structs.replace(vetted[chosen].manifest, attempts=attempts))


def _looks_good(gate: Gate | None) -> bool:
    return bool(gate and gate.measures and all(one.share >= one.limit for one in gate.measures))


def _time(built: dict[Candidate, EngineFolder], image: np.ndarray, progress: Progress) -> dict[Candidate, float]:
    progress("Timing the candidates", 0, None)
    calls = _CALLS_ON_A_GPU if next(iter(built.values())).manifest.gpu else _CALLS_ON_A_CPU
    latency_ms = time_engines([folder.path for folder in built.values()], image, calls, turn=4)
    progress("Timing the candidates", 1, 1)
    return {one: round(ms, 3) for one, ms in zip(built, latency_ms, strict=True)}
