"""Choosing where to clip a tensor so that INT8 loses the least information."""

import numpy as np

BINS, LEVELS = 2048, 128


def entropy_cut(histogram: np.ndarray) -> int:
    """How many bins of a histogram of |x| to keep: the cut with the least KL(P || Q), or the widest of equals.

    P is the kept bins, with all that is clipped added to the last. Q is the kept bins pooled into 128 levels, each
    level's count shared among its non-empty bins. Q is flat within a level, so running sums give every cut at once.
    """
    counts = histogram.astype(np.float64)
    counts[0] = counts[1]  # exact zeros survive any scale, and their spike would decide the answer
    total = counts.sum()
    if not total:
        return len(counts)
    below, filled_below, entropy_below = (
        np.concatenate([[0], np.cumsum(values)]) for values in (counts, counts > 0, _x_log_x(counts))
    )
    cuts = np.arange(LEVELS, len(counts) + 1)
    edges = -(-cuts[:, None] * np.arange(LEVELS + 1) // LEVELS)  # (cuts, levels + 1)
    level_counts = np.diff(below[edges])
    kept, last = below[cuts], counts[cuts - 1]
    clipped = total - kept
    log_q = np.log(np.where(level_counts > 0, level_counts, 1) / np.maximum(np.diff(filled_below[edges]), 1))
    p_log_p = entropy_below[cuts - 1] + _x_log_x(last + clipped)
    p_log_q = (level_counts * log_q).sum(axis=1) + clipped * log_q[:, -1]
    divergence = (p_log_p - p_log_q) / total + np.log(np.where(kept > 0, kept, total) / total)
    divergence[(last == 0) & (clipped > 0)] = np.inf  # P has weight where Q has none
    return int(cuts[np.flatnonzero(divergence <= divergence.min() + 1e-12)[-1]])


def _x_log_x(values: np.ndarray) -> np.ndarray:
    return values * np.log(np.where(values > 0, values, 1))
