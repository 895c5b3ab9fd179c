"""Which engines a build tries, and the rule by which it keeps one. docs/engines.md states the rule for users."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from aeroedge.compiler.prepare import Preparer
from aeroedge.compiler.targets.base import Target
from aeroedge.core.prepared import Gate, GraphKind, Precision, Request

# The most of a simpler engine's latency that another may have, and still be taken.
LOSSY_SHARE, LESS_SIMPLE_SHARE = 0.9, 0.97


class Candidate(NamedTuple):
    target: Target
    kind: GraphKind

    def __str__(self) -> str:
        return self.kind.title(" on OpenVINO" * (self.target.backend == "openvino"))

    @property
    def is_lossy(self) -> bool:
        return self.kind.precision in ("int8", "bf16")

    @property
    def dense(self) -> "Candidate":
        return Candidate(self.target, self.kind._replace(sparse=False))

    def at_precision(self, precision: Precision) -> "Candidate":
        return Candidate(self.target, GraphKind(precision, batch=self.kind.batch))


def list_candidates(targets: Sequence[Target], request: Request, preparer: Preparer) -> list[Candidate]:
    """Simplest first. The others are tried only where frames have been seen, and engines can be timed."""
    kinds = [(target, kind) for target in targets for kind in _kinds(target, request, preparer)]
    heads = _heads(request, preparer)
    candidates = [
        Candidate(target, kind._replace(sparse=sparse, batch=request.batch))
        for target, kind in kinds
        for sparse in heads
    ]
    return candidates if preparer.has_seen_frames and targets[0].compares_engines else candidates[:1]


def gpu_kinds(request: Request, preparer: Preparer) -> list[GraphKind]:
    """The graphs that a later rebuild for TensorRT may want."""
    kinds = [GraphKind("fp16")]
    if preparer.evidence.table and request.precision != "fp16":
        kinds.append(GraphKind("int8", "regions"))
    heads = sorted({False, *_heads(request, preparer)})
    return [kind._replace(sparse=sparse, batch=request.batch) for kind in kinds for sparse in heads]


def _kinds(target: Target, request: Request, preparer: Preparer) -> list[GraphKind]:
    table = preparer.evidence.table
    # A tuned table has already learned to live with its layers.
    tries_every_style = table and not table.tuned and preparer.has_seen_labels
    int8 = [GraphKind("int8", style) for style in target.int8_styles[: None if tries_every_style else 1]]
    if request.precision != "auto":
        return int8 if request.precision == "int8" else [GraphKind(request.precision)]
    kinds = [GraphKind(target.usual_precision)]
    if "bf16" in target.faster_precisions:
        kinds.append(GraphKind("bf16"))
    if "int8" in target.faster_precisions and table:
        kinds += int8
    return kinds


def _heads(request: Request, preparer: Preparer) -> list[bool]:
    """For each: whether it is sparse."""
    if request.head == "auto" and request.batch == 1 and preparer.can_be_sparse:
        return [False, True]
    return [request.head == "sparse"]


def has_small_loss(gate: Gate | None) -> bool:
    """Only labels show a loss as small as 1%."""
    return gate is not None and gate.verdict == "pass" and gate.map_share is not None


def fastest(latency_ms: Mapping[Candidate, float]) -> Candidate:
    """Of candidates that come simplest first."""
    lossless = _simplest_of_the_fastest({one: ms for one, ms in latency_ms.items() if not one.is_lossy})
    limit_ms = LOSSY_SHARE * min((ms for one, ms in latency_ms.items() if not one.is_lossy), default=float("inf"))
    lossy = _simplest_of_the_fastest({one: ms for one, ms in latency_ms.items() if one.is_lossy and ms <= limit_ms})
    return lossy or lossless or next(iter(latency_ms))


def _simplest_of_the_fastest(latency_ms: Mapping[Candidate, float]) -> Candidate | None:
    best = None
    for candidate, ms in latency_ms.items():
        if best is None or ms <= LESS_SIMPLE_SHARE * latency_ms[best]:
            best = candidate
    return best
