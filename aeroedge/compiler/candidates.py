"""Which engines a build tries, and the rule by which it keeps one. docs/engines.md states the rule for users."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from aeroedge.compiler.prepare import Preparer
from aeroedge.compiler.targets.base import Target
from aeroedge.core.prepared import Gate, GraphKind, Precision, Request

# An engine is taken over a simpler one only if it has at most this share of that one's latency.
_MAX_LATENCY_SHARE = 0.97
_MAX_LATENCY_SHARE_IF_LOSSY = 0.9


class Candidate(NamedTuple):
    """An engine that a build may try: one kind of graph on one backend."""

    target: Target
    kind: GraphKind

    def __str__(self) -> str:
        where = " on OpenVINO" if self.target.backend == "openvino" else ""
        return self.kind.title(where)

    @property
    def is_lossy(self) -> bool:
        return self.kind.precision in ("int8", "bf16")

    @property
    def dense(self) -> "Candidate":
        return Candidate(self.target, self.kind._replace(sparse=False))

    def dense_at(self, precision: Precision) -> "Candidate":
        return Candidate(self.target, GraphKind(precision, batch=self.kind.batch))


def list_candidates(targets: Sequence[Target], request: Request, preparer: Preparer) -> list[Candidate]:
    """Simplest first. There is more than one only if the model has been run on frames, and engines can be timed."""
    candidates = []
    for target in targets:
        for kind in _precision_kinds(target, request, preparer):
            for head in _heads(request, preparer):
                candidates.append(Candidate(target, kind._replace(sparse=head == "sparse", batch=request.batch)))
    can_compare = preparer.has_seen_frames and targets[0].compares_engines
    return candidates if can_compare else candidates[:1]


def gpu_kinds(request: Request, preparer: Preparer) -> list[GraphKind]:
    """The graphs that a later rebuild for TensorRT may want. A sparse head always needs the dense one too."""
    dense_kinds = [GraphKind("fp16", batch=request.batch)]
    if preparer.data.table and request.precision != "fp16":
        dense_kinds.append(GraphKind("int8", "regions", batch=request.batch))
    kinds = []
    for kind in dense_kinds:
        kinds.append(kind)
        if "sparse" in _heads(request, preparer):
            kinds.append(kind._replace(sparse=True))
    return kinds


def _precision_kinds(target: Target, request: Request, preparer: Preparer) -> list[GraphKind]:
    if request.precision == "int8":
        return _int8_kinds(target, preparer)
    if request.precision != "auto":
        return [GraphKind(request.precision)]
    kinds = [GraphKind(target.usual_precision)]
    if "bf16" in target.faster_precisions:
        kinds.append(GraphKind("bf16"))
    if "int8" in target.faster_precisions and preparer.data.table:
        kinds += _int8_kinds(target, preparer)
    return kinds


def _int8_kinds(target: Target, preparer: Preparer) -> list[GraphKind]:
    """Only labels can tell the styles apart, and a fine-tuned table has already settled which layers are INT8."""
    table = preparer.data.table
    tries_every_style = table is not None and not table.tuned and preparer.has_seen_labels
    styles = target.int8_styles if tries_every_style else target.int8_styles[:1]
    return [GraphKind("int8", style) for style in styles]


def _heads(request: Request, preparer: Preparer) -> list[str]:
    if request.head != "auto":
        return [request.head]
    if request.batch == 1 and preparer.can_be_sparse:
        return ["dense", "sparse"]
    return ["dense"]


def has_small_loss(gate: Gate | None) -> bool:
    """Whether it passed on labelled frames. Only labels show a loss as small as 1%."""
    return gate is not None and gate.verdict == "pass" and gate.map_share is not None


def choose_candidate(latency_ms: Mapping[Candidate, float]) -> Candidate:
    """The fastest, but for the margins by which a simpler one is preferred. They must come simplest first."""
    lossless_ms = {candidate: ms for candidate, ms in latency_ms.items() if not candidate.is_lossy}
    lossy_limit_ms = _MAX_LATENCY_SHARE_IF_LOSSY * min(lossless_ms.values(), default=math.inf)
    lossy_ms = {candidate: ms for candidate, ms in latency_ms.items() if candidate.is_lossy and ms <= lossy_limit_ms}
    return _simplest_of_the_fastest(lossy_ms if lossy_ms else lossless_ms)


def _simplest_of_the_fastest(latency_ms: Mapping[Candidate, float]) -> Candidate:
    best, *others = latency_ms
    for candidate in others:
        if latency_ms[candidate] <= _MAX_LATENCY_SHARE * latency_ms[best]:
            best = candidate
    return best
