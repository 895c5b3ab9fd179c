"""Whether two detectors found the same boxes."""

from typing import NamedTuple

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.evaluation.matching import ious_of

_KEPT_MIN_IOU = 0.5
_KEPT_MIN_SCORE_RATIO = 0.5


class Agreement(NamedTuple):
    """The two parts of a ratio, so that each can be summed over frames."""

    agreed: float
    total: int


def soft_agreement(first: Detections, second: Detections, confidence: float) -> Agreement:
    """How well each side matches the other's detections at `confidence` or above. Give both with their low scores.

    Each such detection takes its best match of the same class, at any confidence. It counts for their IoU times the
    lower score over the higher. A score that only slips across the threshold thus costs little, where plain matching
    would count a miss.
    """
    forward = _one_way_agreement(first, second, confidence)
    backward = _one_way_agreement(second, first, confidence)
    return Agreement(forward.agreed + backward.agreed, forward.total + backward.total)


def _one_way_agreement(found: Detections, candidates: Detections, confidence: float) -> Agreement:
    confident = found[found.confidence >= confidence]
    lower_score = np.minimum(confident.confidence[:, None], candidates.confidence)
    higher_score = np.maximum(confident.confidence[:, None], candidates.confidence)
    similarity = ious_of(confident, candidates) * lower_score / higher_score  # (confident, candidates)
    is_same_class = confident.class_id[:, None] == candidates.class_id
    best = (similarity * is_same_class).max(axis=1, initial=0)
    return Agreement(float(best.sum()), len(confident))


def objects_kept(reference: Detections, found: Detections, confidence: float) -> Agreement:
    """How many of the reference's detections at `confidence` or above have a match in `found`.

    A match is of any class, has an IoU of 0.5 or more, and has at least half the score.
    """
    confident = reference[reference.confidence >= confidence]
    overlaps = ious_of(confident, found) >= _KEPT_MIN_IOU
    scores_enough = found.confidence >= _KEPT_MIN_SCORE_RATIO * confident.confidence[:, None]
    is_kept = (overlaps & scores_enough).any(axis=1)
    return Agreement(float(is_kept.sum()), len(confident))
