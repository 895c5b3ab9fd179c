"""From a tensor's histogram to the range that INT8 covers, by each calibration method."""

from collections.abc import Callable

import numpy as np

from aeroedge.compiler.int8.entropy import BINS, LEVELS, entropy_cut
from aeroedge.core.errors import require

_FP16_PATTERNS = 1 << 16  # the top bit is the sign, and the patterns of one sign are in the order of their values
_FP16_INFINITY = 0x7C00  # so the patterns below this one are the finite values
_PERCENTILE = 99.999
_MIN_ENTROPY_PERCENTILE = 99.99


class Histogram:
    """Counts |value| by FP16 bit pattern. That needs no peak beforehand, and is as fine as 2048 even bins or finer."""

    def __init__(self) -> None:
        self._counts = np.zeros(_FP16_PATTERNS // 2)

    def add(self, fp16_values: np.ndarray) -> None:
        cv2 = require("cv2", "opencv")
        patterns = fp16_values.view(np.uint16).reshape(1, -1)
        counts = cv2.calcHist(
            [patterns], channels=[0], mask=None, histSize=[_FP16_PATTERNS], ranges=[0, _FP16_PATTERNS]
        )
        counts_by_sign = counts.reshape(2, -1)
        self._counts += counts_by_sign.sum(axis=0)

    def binned(self, peak: float) -> np.ndarray:
        """Counts of |value| in BINS even bins from 0 to `peak`."""
        values = np.arange(_FP16_INFINITY, dtype=np.uint16).view(np.float16).astype(np.float64)
        midpoints = (values[:-1] + values[1:]) / 2
        upper_edges = np.append(midpoints, values[-1])  # of what rounds to each pattern
        cumulative_counts = self._counts[:_FP16_INFINITY].cumsum()
        inner_bin_edges = np.arange(1, BINS) * peak / BINS
        counts_below = np.interp(inner_bin_edges, upper_edges, cumulative_counts)
        return np.diff(counts_below, prepend=0, append=self._counts.sum())


def percentile_cut(histogram: np.ndarray, percentile: float = _PERCENTILE) -> int:
    cumulative_counts = histogram.cumsum()
    count_to_keep = cumulative_counts[-1] * percentile / 100
    return int(cumulative_counts.searchsorted(count_to_keep)) + 1


def widened_entropy_cut(histogram: np.ndarray) -> int:
    """The entropy cut, widened if it would clip more than one value in 10,000.

    SiLU piles values up at its minimum, and padding at one level. KL then picks whichever cut lines its levels up
    with those spikes, and may clip the rare large values that small objects make.
    """
    return max(entropy_cut(histogram), percentile_cut(histogram, _MIN_ENTROPY_PERCENTILE))


def least_squares_cut(histogram: np.ndarray) -> int:
    """Rounding costs a kept value a twelfth of a step squared, and clipping its distance from the cut squared."""
    centres = np.arange(BINS) + 0.5
    cuts = np.arange(1, BINS + 1)
    clipped_count = _sums_above(histogram)
    clipped_sum = _sums_above(histogram * centres)
    clipped_squares = _sums_above(histogram * centres**2)
    clipping_error = clipped_squares - 2 * cuts * clipped_sum + cuts**2 * clipped_count  # (centre - cut)², expanded

    kept_count = histogram.sum() - clipped_count
    steps = cuts / (LEVELS - 1)
    rounding_error = kept_count * steps**2 / 12
    return int(cuts[np.argmin(clipping_error + rounding_error)])


def _sums_above(values: np.ndarray) -> np.ndarray:
    """Element i is the sum of values[i + 1 :]."""
    return values.sum() - values.cumsum()


# Each gives the number of bins to keep.
METHODS: dict[str, Callable[[np.ndarray], int]] = {
    "mse": least_squares_cut,
    "percentile": percentile_cut,
    "entropy": widened_entropy_cut,
}
