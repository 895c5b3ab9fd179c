"""How many passes fit into a live camera's frame period."""

from collections import deque
from statistics import median

_INITIAL_PASSES = 2  # few, since nothing has been timed yet
_TIMED_FRAMES = 7  # the medians over so many frames are used, so that one stall changes nothing
_MIN_PASS_S = 1e-6  # it is divided by

# The load is the share of the frame period that may be used. It falls fast and recovers slowly.
_MAX_LOAD = 0.85  # leaves time for what the program does between frames
_MIN_LOAD = 0.3  # so that drops with another cause do not take away all passes
_LOAD_KEPT_AFTER_DROP = 0.95  # a factor, for each frame that follows dropped ones
_LOAD_REGAINED_PER_FRAME = 0.002  # from the least load to the most in about 9 s, at 30 FPS


class Budget:
    """It follows what passes cost now, so it falls when the board throttles and rises when the board has cooled.

    What the program does between frames cannot be timed from here. It shows as dropped frames, which lower the load.
    """

    def __init__(self) -> None:
        self.passes = _INITIAL_PASSES
        self._load = _MAX_LOAD
        self._periods_s: deque[float] = deque(maxlen=_TIMED_FRAMES)
        self._pass_times_s: deque[float] = deque(maxlen=_TIMED_FRAMES)
        self._other_times_s: deque[float] = deque(maxlen=_TIMED_FRAMES)

    def update(self, step_s: float, dropped: int, pass_s: float, other_s: float) -> None:
        """After a frame that came `step_s` after the last. Each pass took `pass_s`, and all else `other_s`."""
        self._periods_s.append(step_s / (dropped + 1))
        self._pass_times_s.append(pass_s)
        self._other_times_s.append(other_s)

        if dropped:
            self._load = max(self._load * _LOAD_KEPT_AFTER_DROP, _MIN_LOAD)
        else:
            self._load = min(self._load + _LOAD_REGAINED_PER_FRAME, _MAX_LOAD)

        available_s = self._load * median(self._periods_s) - median(self._other_times_s)
        usual_pass_s = max(median(self._pass_times_s), _MIN_PASS_S)
        self.passes = max(1, int(available_s / usual_pass_s))
