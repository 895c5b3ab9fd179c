"""Fitting the passes of a frame into a live camera's period."""

from collections import deque
from statistics import median

FIRST_PASSES = 2
_RECENT_FRAMES = 7  # their medians count, so that one stall changes nothing
_MOST_SHARE, _LEAST_SHARE = 0.85, 0.3  # of a period
_SHARE_KEPT_AFTER_A_DROP, _SHARE_REGAINED = 0.95, 0.002


class Budget:
    """It follows what passes cost now, so it falls when the board throttles and rises when it has cooled.

    What the program does between frames cannot be timed from here. It shows as dropped frames, which lower the share.
    """

    def __init__(self) -> None:
        self.passes = FIRST_PASSES
        self._share = _MOST_SHARE
        self._periods_s: deque[float] = deque(maxlen=_RECENT_FRAMES)
        self._pass_times_s: deque[float] = deque(maxlen=_RECENT_FRAMES)
        self._other_times_s: deque[float] = deque(maxlen=_RECENT_FRAMES)

    def note(self, step_s: float, dropped: int, pass_s: float, other_s: float) -> None:
        """After a frame that came `step_s` after the last. Each pass took `pass_s`, and all else `other_s`."""
        self._periods_s.append(step_s / (dropped + 1))
        self._pass_times_s.append(pass_s)
        self._other_times_s.append(other_s)
        share = self._share * _SHARE_KEPT_AFTER_A_DROP if dropped else self._share + _SHARE_REGAINED
        self._share = min(max(share, _LEAST_SHARE), _MOST_SHARE)
        for_passes_s = self._share * median(self._periods_s) - median(self._other_times_s)
        self.passes = max(1, int(for_passes_s / max(median(self._pass_times_s), 1e-6)))
