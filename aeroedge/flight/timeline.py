"""Readings that another computer stamped, looked up by this computer's clock."""

from bisect import bisect
from collections import deque
from typing import NamedTuple

import numpy as np

from aeroedge.flight.pose import NoPose

_KEPT = 2048
_OTHER_CLOCK_S = 10.0


class Estimate(NamedTuple):
    """A value on the line through two readings. A steady acceleration puts it off by that times `sag_s2`."""

    value: np.ndarray
    rate: np.ndarray  # a second
    ends: tuple[np.ndarray, np.ndarray]
    accelerations: np.ndarray  # (0 to 2, values): at those two readings, where they have neighbours
    sag_s2: float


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
        return min(bound_s, sync[1]) if (sync := self._quickest_sync()) else bound_s

    def deviation_s(self) -> float:
        """The link's delay lies anywhere within a time sync's round trip."""
        return sync[0] / 12**0.5 if (sync := self._quickest_sync()) else 0.0

    def _quickest_sync(self) -> tuple[float, float] | None:
        """Its round trip and its offset. Some components answer by another clock than they stamp with."""
        if not self._syncs:
            return None
        bound_s = min(self._bounds_s)
        return min((sync for sync in self._syncs if abs(sync[1] - bound_s) < _OTHER_CLOCK_S), default=None)


class Timeline:
    def __init__(self, name: str) -> None:
        self.name = name
        self.boot_s: deque[float] = deque(maxlen=_KEPT)
        self.values: deque[np.ndarray] = deque(maxlen=_KEPT)
        self.clock = RemoteClock()

    def add(self, boot_s: float, arrival_s: float, value: np.ndarray) -> None:
        if self.boot_s and boot_s < self.boot_s[-1] - 1:  # the sender has restarted
            self.boot_s.clear()
            self.values.clear()
            self.clock = RemoteClock()
        if (not self.boot_s or boot_s > self.boot_s[-1]) and np.isfinite(value).all():
            self.boot_s.append(boot_s)
            self.values.append(value)
            self.clock.heard(boot_s, arrival_s)

    def seconds_past(self, time_s: float) -> float:
        """From this time to the reading before the newest. If that is above zero, more would not change `at`."""
        return self.boot_s[-2] + self.clock.offset_s() - time_s if len(self.boot_s) > 1 else -np.inf

    def at(self, time_s: float) -> Estimate:
        """From the readings on either side of this time, or else the newest two."""
        if len(self.boot_s) < 2:
            raise NoPose(f"no {self.name} has arrived")
        boot_s = time_s - self.clock.offset_s()
        if boot_s < self.boot_s[0]:
            raise NoPose(f"the frame is older than the first {self.name}")
        after = min(bisect(self.boot_s, boot_s), len(self.boot_s) - 1)
        near = range(max(after - 2, 0), min(after + 2, len(self.boot_s)))
        times_s, values = np.array([self.boot_s[i] for i in near]), np.array([self.values[i] for i in near])
        rates = np.diff(values, axis=0) / np.diff(times_s)[:, None]
        accelerations = 2 * np.diff(rates, axis=0) / (times_s[2:] - times_s[:-2])[:, None]

        start = near.index(after - 1)
        since_s, until_s = boot_s - times_s[start], times_s[start + 1] - boot_s
        ends = values[start], values[start + 1]
        return Estimate(ends[0] + rates[start] * since_s, rates[start], ends, accelerations, abs(since_s * until_s) / 2)
