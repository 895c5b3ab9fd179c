"""A video file's time stamps, as seconds since its first frame that never run backwards."""

from fractions import Fraction

# When a clock restarts far below its first value, FFmpeg takes it to have wrapped, and gives a huge step forwards.
_MAX_PAUSE_S = 3600
_MAX_JITTER_S = 0.5  # a smaller step backwards is one odd stamp, and not a restart


class VideoClock:
    """`may_wrap` is for formats such as MPEG-TS, whose stamps FFmpeg unwraps."""

    def __init__(self, fps: Fraction | None, may_wrap: bool) -> None:
        self.restarts_s: list[float] = []  # where the file's own clock started again, as in files that were joined
        self._frame_period_s = 1 / fps if fps else Fraction(0)
        self._may_wrap = may_wrap
        self._has_started = False
        self._time_s = Fraction(0)  # of the latest frame
        self._offset_s: Fraction | None = None  # our time minus the file's, once a stamp has been seen

    def tick(self, stamp_s: Fraction | None) -> float | None:
        """The next frame's time. It is None where the file has neither stamps nor a rate."""
        has_no_timing = stamp_s is None and self._offset_s is None and not self._frame_period_s
        if has_no_timing:
            return None
        expected_s = self._time_s + self._frame_period_s if self._has_started else Fraction(0)
        self._has_started = True
        if stamp_s is None:
            self._time_s = expected_s
            return float(self._time_s)

        if self._offset_s is None:
            self._offset_s = expected_s - stamp_s
        jump_s = stamp_s + self._offset_s - self._time_s
        has_restarted = jump_s < -_MAX_JITTER_S or (self._may_wrap and jump_s > _MAX_PAUSE_S)
        if has_restarted:
            self.restarts_s.append(float(expected_s))
            self._offset_s = expected_s - stamp_s
        self._time_s = max(self._time_s, stamp_s + self._offset_s)
        return float(self._time_s)
