"""Poses from an autopilot. Nothing is sent to it but heartbeats, time syncs, requests for rates and plain text."""

import re
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, ClassVar, get_args

from pymavlink import mavutil
from pymavlink.dialects.v20 import common as dialect

from aeroedge.core.errors import InputError, require
from aeroedge.core.frame import Frame
from aeroedge.core.results import FoundObject
from aeroedge.flight.aircraft import AUTOPILOT, Aircraft
from aeroedge.flight.camera import Camera, Mount
from aeroedge.flight.pose import NoPose, Pose

_WANTED_HZ = 20
_COUNT_FOR_S = 2.0
_TEXT_CHARACTERS = 50
_SILENCE_S = 5.0  # after which the link is opened again


class SharedLink:
    """One for each address, however many cameras use it: two sockets on a port would each get half the messages.

    A thread listens until the last user has closed it. A link that fails is opened again.
    """

    _open: ClassVar[dict[tuple[object, ...], "SharedLink"]] = {}
    _opening = threading.Lock()

    @classmethod
    def open(cls, address: str) -> "SharedLink":
        connect = _connector(address)
        key = (connect.func, *connect.args, *connect.keywords.items())  # the same for each way to write an address
        with cls._opening:
            link = cls._open.get(key) or cls._open.setdefault(key, cls(address, connect, key))
            link._users += 1
        return link

    def __init__(self, address: str, connect: Callable[[], Any], key: tuple[object, ...]) -> None:
        self.address, self._connect, self._key, self._users = address, connect, key, 0
        self._aircraft = {mount: Aircraft(mount) for mount in get_args(Mount)}
        self._mounts: set[Mount] = set()  # in use
        self._fault: str | None = f"no MAVLink has arrived on {address}"
        self._system: int | None = None
        self._heard_s = 0.0
        self._asked_ns: deque[int] = deque(maxlen=30)
        self._texts: deque[bytes] = deque()
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="aeroedge-mavlink", daemon=True)
        self._thread.start()

    def serve(self, mount: Mount) -> None:
        self._mounts = self._mounts | {mount}  # a new set, since the thread may be reading the old one

    def pose_at(self, time_s: float, mount: Mount) -> Pose:
        with self._lock:
            if self._fault:
                raise NoPose(self._fault)
            return self._aircraft[mount].pose_at(time_s)

    def show(self, text: bytes) -> bool:
        """List it in the ground station's messages. False while the aircraft is not being heard."""
        if self._fault or not self._system or time.monotonic() - self._heard_s > _SILENCE_S:
            return False
        self._texts.append(text)
        return True

    def close(self) -> None:
        with self._opening:
            self._users -= 1
            if self._users:
                return
            del self._open[self._key]
            self._closing.set()
            self._thread.join(1)  # a TCP connection may still be pending

    def _run(self) -> None:
        while not self._closing.is_set():
            try:
                with closing(self._connect()) as link:
                    self._listen(link)
            except OSError as error:
                self._fault = f"{self.address} cannot be opened or has failed ({error.strerror or error})"
                self._closing.wait(1)

    def _listen(self, link: Any) -> None:
        mav = dialect.MAVLink(link, srcComponent=dialect.MAV_COMP_ID_ONBOARD_COMPUTER)
        mav.robust_parsing = True
        heard_s = beat_s = counted_s = time.monotonic()
        while not self._closing.is_set() and (now_s := time.monotonic()) - heard_s < _SILENCE_S:
            if now_s >= beat_s:
                self._beat(mav)
                beat_s = now_s + 1
            if not self._system:
                counted_s = now_s
            elif now_s - counted_s >= _COUNT_FOR_S:
                self._ask_for_slow_messages(mav, now_s - counted_s)
                counted_s = now_s
            self._send_texts(mav)
            if not select.select([link.fd], [], [], 0.1)[0]:
                continue
            data, arrival_s = link.recv(4096), time.monotonic()
            if not data and isinstance(link, mavutil.mavtcp):
                raise ConnectionError("the other end closed it")
            for message in mav.parse_buffer(data or b"") or ():
                if message.get_type() != "BAD_DATA":
                    heard_s = arrival_s
                    self._hear(message, arrival_s)
        self._send_texts(mav)

    def _send_texts(self, mav: Any) -> None:
        mav.srcSystem = self._system or 1  # ground stations list only their own aircraft's
        while self._texts:
            mav.statustext_send(dialect.MAV_SEVERITY_INFO, self._texts.popleft())

    def _hear(self, message: Any, arrival_s: float) -> None:
        with self._lock:
            self._fault, self._heard_s = None, arrival_s
            if message.get_srcComponent() == AUTOPILOT:
                self._system = self._system or message.get_srcSystem()
            for aircraft in (self._aircraft[mount] for mount in self._mounts):
                if message.get_type() != "TIMESYNC":
                    aircraft.hear(message, arrival_s)
                elif message.tc1 and message.ts1 in self._asked_ns:
                    aircraft.synced(message, arrival_s)

    def _beat(self, mav: Any) -> None:
        # As part of the aircraft. A ground station's heartbeat would keep the link-loss failsafe from firing.
        mav.srcSystem = self._system or 1
        mav.heartbeat_send(
            dialect.MAV_TYPE_ONBOARD_CONTROLLER, dialect.MAV_AUTOPILOT_INVALID, 0, 0, dialect.MAV_STATE_ACTIVE
        )
        self._asked_ns.append(time.monotonic_ns())
        mav.timesync_send(0, self._asked_ns[-1])

    def _ask_for_slow_messages(self, mav: Any, counted_for_s: float) -> None:
        """Not for the others: another program may need their faster rate, which a request would lower."""
        timelines = {name: one for mount in self._mounts for name, one in self._aircraft[mount].timelines.items()}
        for name, timeline in timelines.items():
            count, timeline.count = timeline.count, 0
            if count < 0.8 * _WANTED_HZ * counted_for_s:
                interval = getattr(dialect, f"MAVLINK_MSG_ID_{name}"), 1e6 / _WANTED_HZ, 0, 0, 0, 0, 0
                mav.command_long_send(self._system, AUTOPILOT, dialect.MAV_CMD_SET_MESSAGE_INTERVAL, 0, *interval)


class LivePoses:
    """One camera's poses."""

    def __init__(self, address: str, camera: Camera) -> None:
        self._link: SharedLink | None = SharedLink.open(address)
        self._address, self._camera = address, camera
        self._link.serve(camera.mount)

    def pose_of(self, frame: Frame) -> Pose:
        if frame.clock_s is None:
            raise InputError(
                f"{self._address} gives poses of this moment, and the frames are from no live camera. "
                "For a recording, give its .tlog. For a Frame of your own, set clock_s to time.monotonic()."
            )
        if not self._link:
            raise NoPose("the locator is closed")
        return self._link.pose_at(frame.clock_s - self._camera.video_delay_s, self._camera.mount)

    def close(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()


class StatusTexts:
    """Objects as lines in the ground station's messages. Unlike ADSB_VEHICLE, text cannot make an aircraft move."""

    def __init__(self, address: str, per_s: float) -> None:
        self._link, self.per_s = SharedLink.open(address), per_s

    def send(self, one: FoundObject) -> bool:
        place = "" if one.latitude is None else f" {one.latitude:.6f},{one.longitude:.6f}"
        facts = f" {one.id} {one.confidence:.0%}{place}"
        name = re.sub(r"[^A-Za-z0-9 _-]", "?", one.class_name)[: _TEXT_CHARACTERS - len(facts)]
        return self._link.show((name + facts).encode())

    def close(self) -> None:
        self._link.close()


def _connector(address: str) -> partial[Any]:
    """Not mavutil.mavlink_connection, which runs its argument as a program if it looks like one."""
    if network := re.fullmatch(r"(udp|udpin|udpout|tcp):(?://)?([\w.-]*):(\d{1,5})", address, re.IGNORECASE):
        kind, host, port = network[1].lower(), network[2] or "0.0.0.0", int(network[3])
        if port < 65536 and kind == "tcp":
            return partial(mavutil.mavtcp, f"{host}:{port}", retries=1)
        if port < 65536:
            return partial(mavutil.mavudp, f"{host}:{port}", input=kind != "udpout")
    if serial := re.fullmatch(r"(?:serial://)?(/dev/.+?)(?:[:,](\d+))?", address):
        require("serial", "flight")
        return partial(mavutil.mavserial, serial[1], int(serial[2] or 57600))
    raise InputError(
        f"{address} is no source of poses. Give udpin:0.0.0.0:14540, udpout:HOST:PORT, tcp:HOST:PORT, "
        "/dev/ttyTHS1:921600 or a .tlog file."
    )
