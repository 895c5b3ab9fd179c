"""Readings that another computer stamped, looked up by this computer's clock."""

from bisect import bisect
from collections import deque

import numpy as np

from aeroedge.flight.pose import NoPose

MAX_GAP_S = 0.35  # between two readings that are blended; ArduPilot's usual 4 Hz fits
MAX_AHEAD_S = 0.12  # past the newest reading; one period at 10 Hz
_KEPT = 2048
_MAX_ROUND_TRIP_S = 0.5
_OTHER_CLOCK_S = 10.0


class RemoteClock:
    """Our time minus a sender's time since boot."""

    def __init__(self) -> None:
        self._bounds_s: deque[float] = deque(maxlen=300)  # recent ones only, since clocks drift
        self._syncs: deque[tuple[float, float]] = deque(maxlen=10)

    def heard(self, boot_s: float, arrival_s: float) -> None:
        self._bounds_s.append(arrival_s - boot_s)

    def answered(self, asked_s: float, boot_s: float, arrival_s: float) -> None:
        self._syncs.append((arrival_s - asked_s, (asked_s + arrival_s) / 2 - boot_s))

    def offset_s(self) -> float:
        """The quickest message bounds it. The quickest time sync, if any, also takes out the link's own delay."""
        bound_s = min(self._bounds_s)
        if not (syncs := [sync for sync in self._syncs if abs(sync[1] - bound_s) < _OTHER_CLOCK_S]):
            return bound_s
        round_trip_s, offset_s = min(syncs)
        if round_trip_s > _MAX_ROUND_TRIP_S:
            raise NoPose("the MAVLink link lags by over half a second; lower its message rates or raise its baud rate")
        return min(bound_s, offset_s)


class Timeline:
    def __init__(self, name: str) -> None:
        self.name = name
        self.boot_s: deque[float] = deque(maxlen=_KEPT)
        self.values: deque[np.ndarray] = deque(maxlen=_KEPT)
        self.clock = RemoteClock()
        self.count = 0

    def add(self, boot_s: float, arrival_s: float, value: np.ndarray) -> None:
        self.count += 1
        if self.boot_s and boot_s < self.boot_s[-1] - 1:  # the sender has restarted
            self.boot_s.clear()
            self.values.clear()
            self.clock = RemoteClock()
        if (not self.boot_s or boot_s > self.boot_s[-1]) and np.isfinite(value).all():
            self.boot_s.append(boot_s)
            self.values.append(value)
            self.clock.heard(boot_s, arrival_s)

    def at(self, time_s: float) -> np.ndarray:
        """On the line through the two nearest readings."""
        if len(self.boot_s) < 2:
            raise NoPose(f"no {self.name} has arrived")
        boot_s = time_s - self.clock.offset_s()
        after = min(max(bisect(self.boot_s, boot_s), 1), len(self.boot_s) - 1)
        start_s, end_s = self.boot_s[after - 1], self.boot_s[after]
        if boot_s < start_s:
            raise NoPose(f"the frame is older than the first {self.name}")
        if end_s - start_s > MAX_GAP_S or boot_s > end_s + MAX_AHEAD_S:
            raise NoPose(f"{self.name} is stale; it is needed 10 times a second or more")
        share = (boot_s - start_s) / (end_s - start_s)
        return self.values[after - 1] * (1 - share) + self.values[after] * share
