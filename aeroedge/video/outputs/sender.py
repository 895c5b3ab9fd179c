"""Telling the ground of each object, within a rate that a radio link can bear."""

import socket
import time
from typing import Protocol
from weakref import WeakKeyDictionary

import msgspec

from aeroedge.core.errors import InputError
from aeroedge.core.results import FoundObject, Result
from aeroedge.video.addresses import host_and_port
from aeroedge.video.outputs.background import Writer
from aeroedge.video.outputs.table import Row

_MOST_WAITING = 1000
_FINISH_WITHIN_S = 2.0


class Link(Protocol):
    per_s: float  # the most messages

    def send(self, one: FoundObject) -> bool:
        """It never waits. False if the link is down."""

    def close(self) -> None: ...


class UdpLink:
    def __init__(self, address: str, per_s: float) -> None:
        try:
            host, port = host_and_port(address)
            if host == "0.0.0.0":
                raise ValueError("no host")
            family, *_, place = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot send to {address}: {error}. Give udp://HOST:PORT.") from None
        self.per_s, self._place, self._socket = per_s, place, socket.socket(family, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)

    def send(self, one: FoundObject) -> bool:
        try:
            self._socket.sendto(msgspec.json.encode(Row.of(one)._asdict()) + b"\n", self._place)
        except OSError:
            return False
        return True

    def close(self) -> None:
        self._socket.close()


class Sender(Writer):
    """Each object goes once, and again if its first position comes later. Of those that wait, the surest goes first."""

    def __init__(self, link: Link) -> None:
        self._link, self._burst = link, max(1, link.per_s)
        self._waiting: dict[int, FoundObject] = {}
        self._was_placed: WeakKeyDictionary[FoundObject, bool] = WeakKeyDictionary()  # when it was last queued or sent
        self._allowance, self._counted_s = self._burst, time.monotonic()
        self._given_up = 0

    @property
    def unsent(self) -> int:
        return self._given_up + len(self._waiting)

    def write(self, result: Result) -> None:
        for one in result.objects:
            if self._was_placed.get(one) != (is_placed := one.latitude is not None):
                self._waiting[one.id], self._was_placed[one] = one, is_placed
        self.sync()

    def sync(self) -> None:
        now_s = time.monotonic()
        self._allowance = min(self._allowance + (now_s - self._counted_s) * self._link.per_s, self._burst)
        self._counted_s = now_s
        if self._allowance < 1 or not self._waiting:
            return
        surest_first = sorted(self._waiting.values(), key=lambda one: -one.confidence)
        for one in surest_first[_MOST_WAITING:]:
            del self._waiting[one.id]
            self._given_up += 1
        for one in surest_first[: min(int(self._allowance), _MOST_WAITING)]:
            self._allowance -= 1
            self._was_placed[one] = one.latitude is not None
            if self._link.send(one):
                del self._waiting[one.id]

    def finish(self) -> None:
        deadline_s = time.monotonic() + _FINISH_WITHIN_S
        while self._waiting and time.monotonic() < deadline_s:
            time.sleep(0.02)
            self.sync()
