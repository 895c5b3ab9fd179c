"""Matching the queries of two runs of one DETR-style model.

The slightest rounding changes their order, and swaps a few for others, so they cannot be compared by position.
"""

import numpy as np

_MIN_BOX_SIZE_PX = 8
_LOGIT_WEIGHT = 0.2  # a difference of 1 in the logit costs as much as a shift of this share of the box's size


def nearest_queries(
    logits: np.ndarray, distances: np.ndarray, expected_logits: np.ndarray, expected_distances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each expected query: the index of the most similar one, and the cost of that match.

    Logits are (classes, queries), and distances (4, queries).
    """
    box_sizes = np.maximum(expected_distances.sum(axis=0) / 2, _MIN_BOX_SIZE_PX)
    with np.errstate(invalid="ignore"):  # the caller reports what is not finite
        # All three are (expected queries, queries).
        shifts = np.abs(expected_distances[:, :, None] - distances[:, None]).sum(axis=0)
        logit_gaps = np.abs(expected_logits.max(axis=0)[:, None] - logits.max(axis=0))
        costs = shifts / box_sizes[:, None] + _LOGIT_WEIGHT * logit_gaps
    return costs.argmin(axis=1), costs.min(axis=1)
