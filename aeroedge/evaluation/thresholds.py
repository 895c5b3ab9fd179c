"""The confidence at which a wanted share of the objects is found, and what that costs in false positives."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from aeroedge.evaluation.matching import ALL_AREAS, FALSE_POSITIVE, IOU_50, TRUE_POSITIVE, Matches
from aeroedge.evaluation.scores import Ranking

_THRESHOLD_STEPS = 1e4  # a threshold is given to four decimals


class AtRecall(msgspec.Struct, frozen=True):
    """At IoU 0.5. If the recall is out of reach, `confidence` is None, and the rest is for the highest recall."""

    name: str | None  # None for all classes under one threshold
    confidence: float | None
    recall: float
    precision: float
    false_per_image: float


def at_recall(matches: Sequence[Matches], class_names: Sequence[str], recall: float) -> list[AtRecall]:
    """For each class that has labels, and then for all together."""
    ranking = Ranking(matches, len(class_names))

    def for_rows(rows: Sequence[int], name: str | None) -> AtRecall:
        """For some of the ranking's classes under one threshold."""
        confidence = np.concatenate([ranking.detections[row].confidence for row in rows])
        outcome = np.concatenate([ranking.detections[row].outcome[ALL_AREAS, IOU_50] for row in rows])
        object_count = int(ranking.object_counts[rows, ALL_AREAS].sum())
        true_scores = np.sort(confidence[outcome == TRUE_POSITIVE])[::-1]
        false_scores = confidence[outcome == FALSE_POSITIVE]

        needed = math.ceil(recall * object_count - 1e-9)  # the product may come out a hair above a whole number
        threshold = _threshold_below(float(true_scores[:needed].min(initial=1)))
        true_positives = int((true_scores > threshold).sum())
        false_positives = int((false_scores > threshold).sum())
        return AtRecall(
            name=name,
            confidence=threshold if needed <= len(true_scores) else None,
            recall=true_positives / object_count,
            precision=true_positives / max(true_positives + false_positives, 1),
            false_per_image=false_positives / len(matches),
        )

    class_ids = ranking.class_ids.tolist()
    results = [for_rows([row], class_names[class_id]) for row, class_id in enumerate(class_ids)]
    results.append(for_rows(range(len(class_ids)), name=None))
    return results


def _threshold_below(score: float) -> float:
    """The highest threshold that keeps `score`. A detector keeps only scores above it, so it must not be equal."""
    return math.floor(score * _THRESHOLD_STEPS - 0.01) / _THRESHOLD_STEPS
