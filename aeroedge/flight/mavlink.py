"""Poses from an autopilot. Nothing is sent to it but heartbeats, time syncs, requests for messages and plain text."""

import re
import select
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, ClassVar

from pymavlink import mavutil
from pymavlink.dialects.v20 import ardupilotmega as dialect

from aeroedge.core.errors import InputError, require
from aeroedge.core.frame import Frame
from aeroedge.core.results import FoundObject
from aeroedge.flight import messages
from aeroedge.flight.camera import Camera
from aeroedge.flight.messages import AUTOPILOT, GIMBAL_MESSAGES, Senders, System
from aeroedge.flight.pose import NoPose, Pose
from aeroedge.flight.pose_address import PoseAddress

_POSE_HZ, _STATUS_HZ = 20, 2
_COUNT_FOR_S = 2.0
_TEXT_CHARACTERS = 50
_SILENCE_S = 5.0  # after which the link is opened again
# Of the time at which a frame was taken: with a delay that the camera file gives, and with none.
_MEASURED_DELAY_DEVIATION_S, _UNKNOWN_DELAY_DEVIATION_S = 0.03, 0.15


class SharedLink:
    """One for each address, however many cameras use it: two sockets on a port would each get half the messages.

    A thread listens until the last user has closed it. A link that fails is opened again.
    """

    _open: ClassVar[dict[tuple[object, ...], "SharedLink"]] = {}
    _opening = threading.Lock()

    @classmethod
    def open(cls, pose: PoseAddress) -> "SharedLink":
        address, named = pose
        connect = _connector(address)
        key = (connect.func, *connect.args, *connect.keywords.items())  # the same for each way to write an address
        with cls._opening:
            link = cls._open.get(key) or cls._open.setdefault(key, cls(address, connect, key))
            if named and link._senders.named not in (None, named):
                raise InputError(f"{address} is open for system {link._senders.named}. A link serves one aircraft.")
            link._senders.named = named or link._senders.named
            link._users += 1
        return link

    def __init__(self, address: str, connect: Callable[[], Any], key: tuple[object, ...]) -> None:
        self.address, self._connect, self._key, self._users = address, connect, key, 0
        self._senders = Senders()
        self.needs_poses = self.needs_gimbal = False
        self._fault: str | None = f"no MAVLink has arrived on {address}"
        self._system: int | None = None  # the aircraft's id, once it is known
        self._heard_s = 0.0
        self._asked_ns: deque[int] = deque(maxlen=30)
        self._texts: deque[bytes] = deque()
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="aeroedge-mavlink", daemon=True)
        self._thread.start()

    def pose_at(self, time_s: float, camera: Camera, time_deviation_s: float) -> Pose:
        with self._lock:
            if self._fault:
                raise NoPose(self._fault)
            return self._senders.pose_at(time_s, camera, time_deviation_s)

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
                self._ask_for_slow_messages(mav, self._system, now_s - counted_s)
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
            self._senders.hear(message, arrival_s)
            is_an_answer = message.get_type() == "TIMESYNC" and message.tc1 and message.ts1 in self._asked_ns
            if is_an_answer and (system := self._senders.systems.get(message.get_srcSystem())):
                system.synced(message, arrival_s)
            candidates = self._senders.candidates()
            self._system = candidates[0] if len(candidates) == 1 else None

    def _beat(self, mav: Any) -> None:
        # As part of the aircraft. A ground station's heartbeat would keep the link-loss failsafe from firing.
        mav.srcSystem = self._system or 1
        mav.heartbeat_send(
            dialect.MAV_TYPE_ONBOARD_CONTROLLER, dialect.MAV_AUTOPILOT_INVALID, 0, 0, dialect.MAV_STATE_ACTIVE
        )
        self._asked_ns.append(time.monotonic_ns())
        mav.timesync_send(0, self._asked_ns[-1])

    def _ask_for_slow_messages(self, mav: Any, system_id: int, counted_for_s: float) -> None:
        """Not for the others: another program may need their faster rate, which a request would lower."""
        system = self._senders.systems[system_id]

        def ask(component: int, command: int, name: str, interval_us: float = 0) -> None:
            message_id = getattr(dialect, f"MAVLINK_MSG_ID_{name}")
            mav.command_long_send(system_id, component, command, 0, message_id, interval_us, 0, 0, 0, 0, 0)

        if not self.needs_poses:
            return
        for component, name, rate_hz in _wanted_from(system, self.needs_gimbal):
            if system.counts[name] < 0.8 * rate_hz * counted_for_s:
                ask(component, dialect.MAV_CMD_SET_MESSAGE_INTERVAL, name, 1e6 / rate_hz)
        if not system.aircraft.home:
            ask(AUTOPILOT, dialect.MAV_CMD_REQUEST_MESSAGE, messages.HOME)
        system.counts = Counter(dict.fromkeys(system.counts, 0))


def _wanted_from(system: System, needs_gimbal: bool) -> list[tuple[int, str, int]]:
    """Each message, with the component to ask and its rate."""
    wanted = [(AUTOPILOT, messages.POSITION, _POSE_HZ), (AUTOPILOT, messages.ATTITUDE, _POSE_HZ)]
    wanted.append((AUTOPILOT, messages.GPS, _STATUS_HZ))
    if system.heartbeat and system.heartbeat.autopilot == dialect.MAV_AUTOPILOT_ARDUPILOTMEGA:
        wanted.append((AUTOPILOT, messages.EKF, _STATUS_HZ))  # PX4 needs none: it sends no position that it lacks
    if needs_gimbal and system.gimbal_message:  # an autopilot cannot speed up what a gimbal sends itself
        wanted.append((system.gimbals[0][0], system.gimbal_message, _POSE_HZ))
    elif needs_gimbal:
        components = sorted({AUTOPILOT, *system.gimbal_components})
        wanted += [(component, name, _POSE_HZ) for component in components for name in GIMBAL_MESSAGES]
    return wanted


class LivePoses:
    """One camera's poses."""

    def __init__(self, address: PoseAddress, camera: Camera) -> None:
        self._link: SharedLink | None = SharedLink.open(address)
        self._address, self._camera = address.place, camera
        self._link.needs_poses = True
        self._link.needs_gimbal |= camera.mount == "gimbal"

    def pose_of(self, frame: Frame) -> Pose:
        if frame.clock_s is None:
            raise InputError(
                f"{self._address} gives poses of this moment, and the frames are from no live camera. "
                "For a recording, give its log. For a Frame of your own, set clock_s to time.monotonic()."
            )
        if not self._link:
            raise NoPose("the locator is closed")
        camera = self._camera
        usual_s = _MEASURED_DELAY_DEVIATION_S if camera.video_delay_s else _UNKNOWN_DELAY_DEVIATION_S
        return self._link.pose_at(frame.clock_s - camera.video_delay_s, camera, camera.time_deviation_s(usual_s))

    def close(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()


class StatusTexts:
    """Objects as lines in the ground station's messages. Unlike ADSB_VEHICLE, text cannot make an aircraft move."""

    def __init__(self, address: PoseAddress, per_s: float) -> None:
        self._link, self.per_s = SharedLink.open(address), per_s

    def send(self, one: FoundObject) -> bool:
        place = "" if one.latitude is None else f" {one.latitude:.6f},{one.longitude:.6f}"
        error = "" if one.error_m is None else f" +-{min(one.error_m, 999):.0f}m"
        facts = f" {one.id} {one.confidence:.0%}{place}{error}"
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
        "/dev/ttyTHS1:921600, or a .tlog, .bin, .ulg or .srt file that exists."
    )
