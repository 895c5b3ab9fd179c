"""From a tensor's histogram to the range that INT8 covers, by each method."""

from collections.abc import Callable

import numpy as np

from aeroedge.compiler.int8.entropy import BINS, LEVELS, entropy_cut
from aeroedge.core.errors import require

_PATTERNS, _FINITE_PATTERNS = 1 << 16, 0x7C00  # of FP16; those of one sign are in the order of their values
_PERCENTILE, _LEAST_ENTROPY_PERCENTILE = 99.999, 99.99


class Histogram:
    """Counts FP16 bit patterns. That needs no peak beforehand, and is as fine as 2048 even bins or finer."""

    def __init__(self) -> None:
        self._counts = np.zeros(_PATTERNS // 2)

    def add(self, halves: np.ndarray) -> None:
        patterns = halves.view(np.uint16).reshape(1, -1)
        counts = require("cv2", "opencv").calcHist([patterns], [0], None, [_PATTERNS], [0, _PATTERNS])
        self._counts += counts.reshape(2, -1).sum(axis=0)

    def binned(self, peak: float) -> np.ndarray:
        """Counts of |value| in BINS even bins from 0 to `peak`."""
        values = np.arange(_FINITE_PATTERNS, dtype=np.uint16).view(np.float16).astype(np.float64)
        upper_edges = np.append((values[:-1] + values[1:]) / 2, values[-1])
        below = np.interp(np.arange(1, BINS) * peak / BINS, upper_edges, self._counts[:_FINITE_PATTERNS].cumsum())
        return np.diff(below, prepend=0, append=self._counts.sum())


def percentile_cut(histogram: np.ndarray, percentile: float = _PERCENTILE) -> int:
    below = histogram.cumsum()
    return int(below.searchsorted(below[-1] * percentile / 100)) + 1


def widened_entropy_cut(histogram: np.ndarray) -> int:
    """The entropy cut, widened if it would clip more than one value in 10,000.

    SiLU piles values up at its minimum, and padding at one level. KL then picks whichever cut lines its levels up
    with those spikes, and may clip the rare large values that small objects make.
    """
    return max(entropy_cut(histogram), percentile_cut(histogram, _LEAST_ENTROPY_PERCENTILE))


def least_squares_cut(histogram: np.ndarray) -> int:
    """Rounding costs each value a twelfth of a step squared; clipping, its distance from the cut squared."""
    centres, cuts = np.arange(BINS) + 0.5, np.arange(1, BINS + 1)
    count, first, second = ((moment.sum() - moment.cumsum()) for moment in (histogram * centres**n for n in range(3)))
    clipping = second - 2 * cuts * first + cuts**2 * count
    return int(cuts[np.argmin(clipping + (histogram.sum() - count) * (cuts / (LEVELS - 1)) ** 2 / 12)])


# Each gives the number of bins to keep.
METHODS: dict[str, Callable[[np.ndarray], int]] = {
    "mse": least_squares_cut,
    "percentile": percentile_cut,
    "entropy": widened_entropy_cut,
}
