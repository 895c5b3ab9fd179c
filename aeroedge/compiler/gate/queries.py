"""Pairing the queries of two runs of one model. The least rounding changes their order, and swaps a few for others."""

import numpy as np

_LEAST_SIDE_PX = 8
_LOGIT_WEIGHT = 0.2  # beside a box's shift, in its own sides


def nearest_queries(
    logits: np.ndarray, distances: np.ndarray, wanted_logits: np.ndarray, wanted_distances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each wanted query: the position of the one most like it, and how unlike they are. All are (rows, queries)."""
    sides = np.maximum(wanted_distances.sum(axis=0) / 2, _LEAST_SIDE_PX)
    with np.errstate(invalid="ignore"):  # the caller reports what is not finite
        shift = np.abs(wanted_distances[:, :, None] - distances[:, None]).sum(axis=0) / sides[:, None]
        unlikeness = shift + _LOGIT_WEIGHT * np.abs(wanted_logits.max(axis=0)[:, None] - logits.max(axis=0))
    return unlikeness.argmin(axis=1), unlikeness.min(axis=1)
