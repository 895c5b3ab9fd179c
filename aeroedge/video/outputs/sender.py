"""Sending each object to the ground station, within a rate that a radio link can carry."""

import socket
import time
from typing import Protocol
from weakref import WeakKeyDictionary

import msgspec

from aeroedge.core.errors import InputError
from aeroedge.core.results import FoundObject, Result
from aeroedge.video.addresses import ANY_HOST, host_and_port
from aeroedge.video.outputs.background import Writer
from aeroedge.video.outputs.table import ObjectRow

_MAX_WAITING = 1000  # beyond this, the least confident objects are dropped
_FINISH_WITHIN_S = 2.0
_POLL_S = 0.02


class Link(Protocol):
    max_messages_per_s: float

    def send(self, obj: FoundObject, /) -> bool:
        """It never blocks. False if the link is down."""

    def close(self) -> None: ...


class UdpLink:
    """Each object is one datagram of JSON."""

    def __init__(self, address: str, max_messages_per_s: float) -> None:
        try:
            host, port = host_and_port(address)
            if host == ANY_HOST:
                raise ValueError("no host")
            family, _, _, _, socket_address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot send to {address}: {error}. Give udp://HOST:PORT.") from None
        self.max_messages_per_s = max_messages_per_s
        self._socket_address = socket_address
        self._socket = socket.socket(family, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)

    def send(self, obj: FoundObject) -> bool:
        datagram = msgspec.json.encode(ObjectRow.of(obj)._asdict()) + b"\n"
        try:
            self._socket.sendto(datagram, self._socket_address)
        except OSError:
            return False
        return True

    def close(self) -> None:
        self._socket.close()


class Sender(Writer):
    """Each object is sent once, and again if it gets its first position later. The most confident go first.

    The rate is limited by a token bucket that holds one second's messages.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._waiting: dict[int, FoundObject] = {}  # by id
        # For each object that has been queued: whether it had a position when it was last queued or sent.
        self._had_position: WeakKeyDictionary[FoundObject, bool] = WeakKeyDictionary()
        self._dropped_count = 0
        self._max_tokens = max(1, link.max_messages_per_s)
        self._tokens = self._max_tokens
        self._last_refill_s = time.monotonic()

    @property
    def unsent(self) -> int:
        return self._dropped_count + len(self._waiting)

    def write(self, result: Result) -> None:
        for obj in result.objects:
            has_position = obj.latitude is not None
            is_new_or_changed = self._had_position.get(obj) != has_position  # `get` gives None for a new one
            if is_new_or_changed:
                self._waiting[obj.id] = obj
                self._had_position[obj] = has_position
        self.sync()

    def sync(self) -> None:
        self._refill_tokens()
        if self._tokens < 1 or not self._waiting:
            return
        by_confidence = sorted(self._waiting.values(), key=lambda obj: obj.confidence, reverse=True)
        for obj in by_confidence[_MAX_WAITING:]:
            del self._waiting[obj.id]
            self._dropped_count += 1

        send_count = min(int(self._tokens), _MAX_WAITING)
        for obj in by_confidence[:send_count]:
            self._tokens -= 1
            self._had_position[obj] = obj.latitude is not None
            if self._link.send(obj):
                del self._waiting[obj.id]

    def finish(self) -> None:
        deadline_s = time.monotonic() + _FINISH_WITHIN_S
        while self._waiting and time.monotonic() < deadline_s:
            time.sleep(_POLL_S)
            self.sync()

    def _refill_tokens(self) -> None:
        now_s = time.monotonic()
        new_tokens = (now_s - self._last_refill_s) * self._link.max_messages_per_s
        self._tokens = min(self._tokens + new_tokens, self._max_tokens)
        self._last_refill_s = now_s
