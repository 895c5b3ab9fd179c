"""Poses from an autopilot. Nothing is sent to it but heartbeats, time syncs and requests for message rates."""

import re
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from pymavlink import mavutil
from pymavlink.dialects.v20 import common as dialect

from aeroedge.core.errors import InputError, require
from aeroedge.core.frame import Frame
from aeroedge.flight.aircraft import AUTOPILOT, Aircraft
from aeroedge.flight.camera import Camera
from aeroedge.flight.pose import NoPose, Pose

_WANTED_HZ = 20
_COUNT_FOR_S = 2.0
_SILENCE_S = 5.0  # after which the link is opened again


class LivePoses:
    """A thread listens until `close`. A link that fails is opened again."""

    def __init__(self, address: str, camera: Camera) -> None:
        self._address, self._connect = address, _connector(address)
        self._aircraft, self._delay_s = Aircraft(camera.mount), camera.video_delay_s
        self._fault: str | None = f"no MAVLink has arrived on {address}"
        self._system: int | None = None
        self._asked_ns: deque[int] = deque(maxlen=30)
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="aeroedge-mavlink", daemon=True)
        self._thread.start()

    def pose_of(self, frame: Frame) -> Pose:
        if frame.clock_s is None:
            raise InputError(
                f"{self._address} gives poses of this moment, and the frames are from no live camera. "
                "For a recording, give its .tlog. For a Frame of your own, set clock_s to time.monotonic()."
            )
        with self._lock:
            if self._fault:
                raise NoPose(self._fault)
            return self._aircraft.pose_at(frame.clock_s - self._delay_s)

    def close(self) -> None:
        self._closing.set()
        self._thread.join(1)  # a TCP connection may still be pending

    def _run(self) -> None:
        while not self._closing.is_set():
            try:
                with closing(self._connect()) as link:
                    self._listen(link)
            except OSError as error:
                self._fault = f"{self._address} cannot be opened or has failed ({error.strerror or error})"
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
            if not select.select([link.fd], [], [], 0.1)[0]:
                continue
            data, arrival_s = link.recv(4096), time.monotonic()
            if not data and isinstance(link, mavutil.mavtcp):
                raise ConnectionError("the other end closed it")
            for message in mav.parse_buffer(data or b"") or ():
                if message.get_type() != "BAD_DATA":
                    heard_s = arrival_s
                    self._hear(message, arrival_s)

    def _hear(self, message: Any, arrival_s: float) -> None:
        with self._lock:
            self._fault = None
            if message.get_srcComponent() == AUTOPILOT:
                self._system = self._system or message.get_srcSystem()
            if message.get_type() != "TIMESYNC":
                self._aircraft.hear(message, arrival_s)
            elif message.tc1 and message.ts1 in self._asked_ns:
                self._aircraft.synced(message, arrival_s)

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
        for name, timeline in self._aircraft.timelines.items():
            count, timeline.count = timeline.count, 0
            if count < 0.8 * _WANTED_HZ * counted_for_s:
                interval = getattr(dialect, f"MAVLINK_MSG_ID_{name}"), 1e6 / _WANTED_HZ, 0, 0, 0, 0, 0
                mav.command_long_send(self._system, AUTOPILOT, dialect.MAV_CMD_SET_MESSAGE_INTERVAL, 0, *interval)


def _connector(address: str) -> Callable[[], Any]:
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
