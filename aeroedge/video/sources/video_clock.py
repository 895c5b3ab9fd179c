"""A video file's time stamps, as seconds since its first frame that never run back."""

from fractions import Fraction

_LONGEST_PAUSE_S = 3600  # a clock that starts again far below its first value looks to FFmpeg like one that wrapped
_LONGEST_STUMBLE_S = 0.5  # a step back that is shorter than this is one odd stamp, and no new clock


class VideoClock:
    def __init__(self, fps: Fraction | None, may_wrap: bool) -> None:
        self.restarts_s: list[float] = []  # where the file's own clock started again, as in files that were joined
        self.time_s: float | None = None  # of the latest frame
        self._step_s, self._may_wrap = 1 / fps if fps else None, may_wrap
        self._latest_s = Fraction(0)
        self._offset_s: Fraction | None = None

    def tick(self, stamp_s: Fraction | None) -> float | None:
        """The next frame's time. It is None where the file has neither stamps nor a rate."""
        if stamp_s is None and self._step_s is None and self._offset_s is None:
            return None
        next_s = Fraction(0) if self.time_s is None else self._latest_s + (self._step_s or 0)
        if stamp_s is None:
            self._latest_s = next_s
        else:
            if self._offset_s is None:
                self._offset_s = next_s - stamp_s
            jump_s = stamp_s + self._offset_s - self._latest_s
            if jump_s < -_LONGEST_STUMBLE_S or (self._may_wrap and jump_s > _LONGEST_PAUSE_S):
                self.restarts_s.append(float(next_s))
                self._offset_s = next_s - stamp_s
            self._latest_s = max(self._latest_s, stamp_s + self._offset_s)
        self.time_s = float(self._latest_s)
        return self.time_s
