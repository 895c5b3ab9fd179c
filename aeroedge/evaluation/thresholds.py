"""The confidence at which a wanted share of the objects is found, and what that costs in false finds."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from aeroedge.evaluation.matching import FALSE, HIT, Matches
from aeroedge.evaluation.scores import Ranking


class AtRecall(msgspec.Struct, frozen=True):
    """At IoU 0.5. Where the recall is out of reach, `confidence` is None and the rest is of the most that is found."""

    name: str | None  # None for all classes under one threshold
    confidence: float | None
    recall: float
    precision: float
    false_per_image: float


def at_recall(matches: Sequence[Matches], class_names: Sequence[str], recall: float) -> list[AtRecall]:
    """For each class that has labels, and then for all together."""
    ranking = Ranking(matches, len(class_names))
    finds = [ranking.finds(row) for row in range(len(ranking.class_ids))]
    finds.append((np.concatenate([one[0] for one in finds]), np.concatenate([one[1] for one in finds])))
    names = [*(class_names[class_id] for class_id in ranking.class_ids.tolist()), None]
    objects = [*ranking.objects[:, 0].tolist(), int(ranking.objects[:, 0].sum())]
    rows = []
    for name, (confidence, outcome), count in zip(names, finds, objects, strict=True):
        of_hits, needed = np.sort(confidence[outcome == HIT])[::-1], math.ceil(recall * count - 1e-9)
        is_in_reach = needed <= len(of_hits)
        # A detector keeps scores above its threshold, so this lies just under the last hit that is needed.
        threshold = math.floor(float(of_hits[:needed].min(initial=1)) * 1e4 - 0.01) / 1e4
        hits, false = (int(((outcome == kind) & (confidence > threshold)).sum()) for kind in (HIT, FALSE))
        rates = hits / count, hits / max(hits + false, 1), false / len(matches)
        rows.append(AtRecall(name, threshold if is_in_reach else None, *rates))
    return rows
