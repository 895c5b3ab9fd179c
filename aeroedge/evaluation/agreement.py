"""Whether two detectors found the same boxes."""

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.evaluation.matching import ious_of


def soft_agreement(one: Detections, other: Detections, confidence: float) -> tuple[float, int]:
    """The credit that both sides' sure detections earn, and how many there are. Give both their unsure ones too.

    Each looks for its twin on the other side, at any confidence, and earns their IoU times the lower score over the
    higher. A score that only slips across the threshold thus costs little, where plain matching would count a loss.
    """
    credit, count = 0.0, 0
    for side, twins in ((one, other), (other, one)):
        sure = side[side.confidence >= confidence]
        scores = np.broadcast_arrays(sure.confidence[:, None], twins.confidence)
        alike = ious_of(sure, twins) * np.minimum(*scores) / np.maximum(*scores)
        credit += (alike * (sure.class_id[:, None] == twins.class_id)).max(axis=1, initial=0).sum()
        count += len(sure)
    return float(credit), count


def objects_kept(reference: Detections, found: Detections, confidence: float) -> tuple[float, int]:
    """How many of the reference's sure detections have a twin in `found`, and how many there are.

    A twin is of any class, overlaps by half, and has at least half the score.
    """
    sure = reference[reference.confidence >= confidence]
    is_twin = (ious_of(sure, found) >= 0.5) & (found.confidence >= sure.confidence[:, None] / 2)
    return float(is_twin.any(axis=1).sum()), len(sure)
