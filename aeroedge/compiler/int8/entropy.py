"""Entropy calibration: choosing where to clip a tensor so that INT8 loses the least information."""

import numpy as np

BINS = 2048  # of a histogram of |x|
LEVELS = 128  # that INT8 has for |x|
_TIE_TOLERANCE = 1e-12  # divergences closer than this differ only by rounding


def entropy_cut(histogram: np.ndarray) -> int:
    """How many bins of a histogram of |x| to keep: the cut with the least KL(P || Q), or the widest of equals."""
    counts = histogram.astype(np.float64)
    counts[0] = counts[1]  # exact zeros survive any scale, and their spike would decide the answer
    if not counts.sum():
        return len(counts)
    cuts = np.arange(LEVELS, len(counts) + 1)
    divergence = _kl_divergence(counts, cuts)
    best_cuts = cuts[divergence <= divergence.min() + _TIE_TOLERANCE]
    return int(best_cuts[-1])


def _kl_divergence(counts: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """KL(P || Q) for each cut.

    P is the kept bins, with all that is clipped added to the last. Q is the kept bins pooled into 128 levels, each
    level's count shared among its non-empty bins. Q is flat within a level, so prefix sums give every cut at once.
    """
    total = counts.sum()
    counts_below = _prefix_sums(counts)
    kept = counts_below[cuts]
    clipped = total - kept
    last_kept_bin = counts[cuts - 1]
    p_log_p = _prefix_sums(_x_log_x(counts))[cuts - 1] + _x_log_x(last_kept_bin + clipped)

    level_edges = np.ceil(cuts[:, None] * np.arange(LEVELS + 1) / LEVELS).astype(int)  # (cuts, LEVELS + 1), in bins
    level_counts = np.diff(counts_below[level_edges])
    non_empty_bins = np.diff(_prefix_sums(counts > 0)[level_edges])
    log_q = np.log(np.where(level_counts > 0, level_counts, 1) / np.maximum(non_empty_bins, 1))
    p_log_q = (level_counts * log_q).sum(axis=1) + clipped * log_q[:, -1]

    # Both are still counts: P sums to `total`, and Q to `kept`.
    log_kept_share = np.log(np.where(kept > 0, kept, total) / total)
    divergence = (p_log_p - p_log_q) / total + log_kept_share
    divergence[(last_kept_bin == 0) & (clipped > 0)] = np.inf  # P has weight where Q has none
    return divergence


def _prefix_sums(values: np.ndarray) -> np.ndarray:
    """Element i is the sum of values[:i]."""
    return np.concatenate([[0], np.cumsum(values)])


def _x_log_x(values: np.ndarray) -> np.ndarray:
    return values * np.log(np.where(values > 0, values, 1))
