"""Raw 16-bit and float pictures, as thermal cameras give them, to 8 bits.

A scene fills a few hundred of a sensor's 65,536 levels, so those levels are spread over most of 256. Training,
calibration and detection all come through here.
"""

import math

import numpy as np

_OUTLYING_PERCENT = 0.01  # at either end: dead pixels, but not the small warm objects that are looked for
_SCENE_LEVELS = 32, 240  # as thermal cameras set their own 8-bit pictures, which leaves room for a hotter object
_MOST_SAMPLES = 100_000
_LEAST_SPAN = 64  # of whole numbers: a blank wall's noise is not blown up to fill the picture
_SETTLING_FRAMES = 30


class Stretcher:
    """One for each video. Its range drifts after the scene's, so a hot object that comes into view causes no flash."""

    def __init__(self) -> None:
        self._range: np.ndarray | None = None

    def __call__(self, raw: np.ndarray) -> np.ndarray:
        """uint8 of the same shape. NaN becomes black."""
        with np.errstate(over="ignore"):  # a float64 past float32's range counts as infinite
            return self._stretched(raw)

    def _stretched(self, raw: np.ndarray) -> np.ndarray:
        low, middle, high = _levels_in(raw)
        # A median outside the range means that the sensor has changed its gain, so the range starts afresh.
        if self._range is None or not self._range[0] <= middle <= self._range[1]:
            self._range = np.array([low, high])
        else:
            self._range += ((low, high) - self._range) / _SETTLING_FRAMES
        black, white = _black_and_white(*self._range.tolist())
        if raw.dtype == np.uint16:  # a picture that already fills its 16 bits is only scaled
            lookup_table = _scaled(np.arange(1 << 16), max(black, 0), min(white, 65535))
            return lookup_table.take(raw)
        return _scaled(raw, black, white)


def _levels_in(raw: np.ndarray) -> tuple[float, float, float]:
    """The low end, the median and the high end."""
    pixel_count = raw.shape[0] * raw.shape[1]
    step = max(1, math.ceil(math.sqrt(pixel_count / _MOST_SAMPLES)))
    values = raw[::step, ::step].astype(np.float32).ravel()
    values = np.sort(values[np.isfinite(values)])
    if not len(values):
        return 0, 0, 1
    # A mosaic's empty border holds one value, far from the rest: 0, -9999 or the like.
    inner = values[(values > values[0]) & (values < values[-1])]
    if len(inner) > len(values) / 100:
        values = inner
    clipped = round(len(values) * _OUTLYING_PERCENT / 100)
    low, middle, high = values[[clipped, len(values) // 2, -1 - clipped]].tolist()
    least_span = _LEAST_SPAN if raw.dtype.kind in "iu" else 1e-5 * max(abs(middle), 1e-6)
    widening = max(0, least_span - (high - low)) / 2
    return low - widening, middle, high + widening


def _black_and_white(low: float, high: float) -> tuple[float, float]:
    darkest, brightest = _SCENE_LEVELS
    level = (high - low) / (brightest - darkest)
    return low - darkest * level, high + (255 - brightest) * level


def _scaled(values: np.ndarray, black: float, white: float) -> np.ndarray:
    levels = (values.astype(np.float32) - black) * (255 / (white - black)) + 0.5
    return np.fmin(np.fmax(levels, 0), 255).astype(np.uint8)  # unlike clip, fmax turns NaN into 0
