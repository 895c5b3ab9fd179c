"""Poses from an autopilot. Nothing is sent to it but heartbeats, time syncs, requests for messages and plain text."""

import re
import select
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, ClassVar, NamedTuple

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

_NETWORK_ADDRESS = re.compile(r"(udp|udpin|udpout|tcp):(?://)?([\w.-]*):(\d{1,5})", re.IGNORECASE)
_SERIAL_ADDRESS = re.compile(r"(?:serial://)?(/dev/.+?)(?:[:,](\d+))?")
_MAX_PORT = 65535
_DEFAULT_BAUD = 57600  # that of a telemetry radio

# The link.
_SILENCE_S = 5.0  # after this long with no message, it is opened again
_RETRY_S = 1.0  # the wait after it has failed
_POLL_S = 0.1  # the longest wait for data, and so the longest that a text or a request to close waits
_READ_BYTES = 4096
_JOIN_TIMEOUT_S = 1.0  # closing waits no longer for the thread, which may be stuck in a pending TCP connection
_HEARTBEAT_PERIOD_S = 1.0  # as MAVLink expects. A time sync goes with each.
_PENDING_SYNCS = 30  # an answer counts if it is to one of so many latest time syncs
_DEFAULT_SYSTEM_ID = 1  # ours, until the aircraft's is known

# The rates that are requested.
_POSE_HZ = 20
_STATUS_HZ = 2
_RATE_CHECK_PERIOD_S = 2.0
_MIN_RATE_SHARE = 0.8  # a message is requested if it comes at less than this share of its rate

# The standard deviation of the time at which a frame was taken.
_MEASURED_DELAY_DEVIATION_S = 0.03  # if the camera file gives the video's delay
_UNKNOWN_DELAY_DEVIATION_S = 0.15

_STATUS_TEXT_CHARACTERS = 50  # MAVLink's limit
_MAX_SHOWN_ERROR_M = 999  # so that the text fits


class SharedLink:
    """One for each address, however many cameras use it: two sockets on a port would each get half the messages.

    A thread listens until the last user has closed it. A link that fails is opened again.
    """

    _open_links: ClassVar[dict[tuple[object, ...], "SharedLink"]] = {}
    _open_links_lock = threading.Lock()

    @classmethod
    def open(cls, address: PoseAddress) -> "SharedLink":
        connect = _connector(address.target)
        key = (connect.func, connect.args, tuple(connect.keywords.items()))  # the same for each way to write an address
        with cls._open_links_lock:
            if key not in cls._open_links:
                cls._open_links[key] = cls(address.target, connect, key)
            link = cls._open_links[key]
            if address.system_id:
                named_id = link._senders.named_id
                if named_id not in (None, address.system_id):
                    raise InputError(f"{address.target} is open for system {named_id}. A link serves one aircraft.")
                link._senders.named_id = address.system_id
            link._user_count += 1
        return link

    def __init__(self, address: str, connect: Callable[[], Any], key: tuple[object, ...]) -> None:
        self.address = address
        self.needs_poses = False
        self.needs_gimbal = False
        self._connect = connect
        self._key = key
        self._user_count = 0
        self._senders = Senders()
        self._senders_lock = threading.Lock()
        self._fault: str | None = f"no MAVLink has arrived on {address}"
        self._aircraft_id: int | None = None  # its system id, once that is known
        self._last_message_s = 0.0
        self._sync_requests_ns: deque[int] = deque(maxlen=_PENDING_SYNCS)
        self._texts_to_send: deque[bytes] = deque()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="aeroedge-mavlink", daemon=True)
        self._thread.start()

    def pose_at(self, time_s: float, camera: Camera, time_deviation_s: float) -> Pose:
        with self._senders_lock:
            if self._fault:
                raise NoPose(self._fault)
            return self._senders.pose_at(time_s, camera, time_deviation_s)

    def queue_text(self, text: bytes) -> bool:
        """For the ground station's list of messages. False, and not queued, while the aircraft is not being heard."""
        is_silent = time.monotonic() - self._last_message_s > _SILENCE_S
        if self._fault or not self._aircraft_id or is_silent:
            return False
        self._texts_to_send.append(text)
        return True

    def close(self) -> None:
        with self._open_links_lock:
            self._user_count -= 1
            if self._user_count:
                return
            del self._open_links[self._key]
            self._closing.set()
            self._thread.join(_JOIN_TIMEOUT_S)

    @property
    def _own_system_id(self) -> int:
        """We send as a component of the aircraft. Ground stations list only their own aircraft's texts."""
        aircraft_id = self._aircraft_id
        return aircraft_id if aircraft_id else _DEFAULT_SYSTEM_ID

    def _run(self) -> None:
        while not self._closing.is_set():
            try:
                with closing(self._connect()) as connection:
                    self._serve(connection)
            except OSError as error:
                reason = error.strerror if error.strerror else error
                self._fault = f"{self.address} cannot be opened or has failed ({reason})"
                self._closing.wait(_RETRY_S)

    def _serve(self, connection: Any) -> None:
        """Until the link is closed, falls silent or fails."""
        mav = dialect.MAVLink(connection, srcComponent=dialect.MAV_COMP_ID_ONBOARD_COMPUTER)
        mav.robust_parsing = True
        opened_s = time.monotonic()
        next_heartbeat_s = opened_s
        counting_since_s = opened_s
        while not self._closing.is_set():
            now_s = time.monotonic()
            if now_s - max(opened_s, self._last_message_s) >= _SILENCE_S:
                break
            if now_s >= next_heartbeat_s:
                self._send_heartbeat_and_sync(mav)
                next_heartbeat_s = now_s + _HEARTBEAT_PERIOD_S
            if not self._aircraft_id:
                counting_since_s = now_s
            elif now_s - counting_since_s >= _RATE_CHECK_PERIOD_S:
                self._request_slow_messages(mav, self._aircraft_id, counted_for_s=now_s - counting_since_s)
                counting_since_s = now_s
            self._send_texts(mav)
            self._poll(connection, mav)
        self._send_texts(mav)

    def _poll(self, connection: Any, mav: Any) -> None:
        readable, _, _ = select.select([connection.fd], [], [], _POLL_S)
        if not readable:
            return
        data = connection.recv(_READ_BYTES)
        arrival_s = time.monotonic()
        if not data:
            if isinstance(connection, mavutil.mavtcp):
                raise ConnectionError("the other end closed it")
            return
        parsed = mav.parse_buffer(data)
        if parsed is None:  # no message is complete yet
            return
        for message in parsed:
            if message.get_type() != "BAD_DATA":
                self._receive(message, arrival_s)

    def _receive(self, message: Any, arrival_s: float) -> None:
        with self._senders_lock:
            self._fault = None
            self._last_message_s = arrival_s
            self._senders.receive(message, arrival_s)
            system = self._senders.systems.get(message.get_srcSystem())
            if system and self._answers_our_sync(message):
                system.receive_timesync(message, arrival_s)
            candidate_ids = self._senders.candidate_ids()
            self._aircraft_id = candidate_ids[0] if len(candidate_ids) == 1 else None

    def _answers_our_sync(self, message: Any) -> bool:
        """A TIMESYNC request has a `tc1` of zero. An answer repeats the request's `ts1`."""
        return message.get_type() == "TIMESYNC" and message.tc1 != 0 and message.ts1 in self._sync_requests_ns

    def _send_texts(self, mav: Any) -> None:
        mav.srcSystem = self._own_system_id
        while self._texts_to_send:
            mav.statustext_send(dialect.MAV_SEVERITY_INFO, self._texts_to_send.popleft())

    def _send_heartbeat_and_sync(self, mav: Any) -> None:
        mav.srcSystem = self._own_system_id
        # As an onboard computer. A ground station's heartbeat would keep the link-loss failsafe from triggering.
        mav.heartbeat_send(
            type=dialect.MAV_TYPE_ONBOARD_CONTROLLER,
            autopilot=dialect.MAV_AUTOPILOT_INVALID,
            base_mode=0,
            custom_mode=0,
            system_status=dialect.MAV_STATE_ACTIVE,
        )
        now_ns = time.monotonic_ns()
        self._sync_requests_ns.append(now_ns)
        mav.timesync_send(tc1=0, ts1=now_ns)

    def _request_slow_messages(self, mav: Any, system_id: int, counted_for_s: float) -> None:
        """Only those that come too slowly: another program may need a faster rate, which a request would lower."""
        if not self.needs_poses:
            return
        system = self._senders.systems[system_id]

        def send_command(component: int, command: int, message_name: str, interval_us: float = 0) -> None:
            message_id = getattr(dialect, f"MAVLINK_MSG_ID_{message_name}")
            confirmation = 0
            parameters = (message_id, interval_us, 0, 0, 0, 0, 0)
            mav.command_long_send(system_id, component, command, confirmation, *parameters)

        for component, name, rate_hz in _wanted_streams(system, self.needs_gimbal):
            if system.message_counts[name] < _MIN_RATE_SHARE * rate_hz * counted_for_s:
                send_command(component, dialect.MAV_CMD_SET_MESSAGE_INTERVAL, name, interval_us=1e6 / rate_hz)
        if not system.aircraft.home:
            send_command(AUTOPILOT, dialect.MAV_CMD_REQUEST_MESSAGE, messages.HOME)
        # The names stay, since they show that the system has sent something.
        system.message_counts = Counter(dict.fromkeys(system.message_counts, 0))


class _Stream(NamedTuple):
    """A message to ask a component for."""

    component: int
    name: str
    rate_hz: int


def _wanted_streams(system: System, needs_gimbal: bool) -> list[_Stream]:
    streams = [
        _Stream(AUTOPILOT, messages.POSITION, _POSE_HZ),
        _Stream(AUTOPILOT, messages.ATTITUDE, _POSE_HZ),
        _Stream(AUTOPILOT, messages.GPS, _STATUS_HZ),
    ]
    # PX4's estimator need not report, since PX4 sends no position while it has none.
    if system.heartbeat and system.heartbeat.autopilot == dialect.MAV_AUTOPILOT_ARDUPILOTMEGA:
        streams.append(_Stream(AUTOPILOT, messages.ARDUPILOT_ESTIMATOR, _STATUS_HZ))
    if not needs_gimbal:
        return streams

    if system.gimbal_message:  # ask its sender, since an autopilot cannot speed up what a gimbal sends itself
        streams.append(_Stream(system.gimbals[0].component, system.gimbal_message, _POSE_HZ))
    else:
        for component in sorted(system.gimbal_components | {AUTOPILOT}):
            streams += [_Stream(component, name, _POSE_HZ) for name in GIMBAL_MESSAGES]
    return streams


class LivePoses:
    """One live camera's poses."""

    def __init__(self, address: PoseAddress, camera: Camera) -> None:
        self._link: SharedLink | None = SharedLink.open(address)
        self._address = address.target
        self._camera = camera
        self._link.needs_poses = True
        if camera.mount == "gimbal":
            self._link.needs_gimbal = True

    def pose_of(self, frame: Frame) -> Pose:
        if frame.clock_s is None:
            raise InputError(
                f"{self._address} gives poses of this moment, and the frames are from no live camera. "
                "For a recording, give its log. For a Frame of your own, set clock_s to time.monotonic()."
            )
        if not self._link:
            raise NoPose("the locator is closed")
        camera = self._camera
        default_deviation_s = _MEASURED_DELAY_DEVIATION_S if camera.video_delay_s else _UNKNOWN_DELAY_DEVIATION_S
        exposure_s = frame.clock_s - camera.video_delay_s
        return self._link.pose_at(exposure_s, camera, camera.time_deviation_s(default_deviation_s))

    def close(self) -> None:
        link = self._link
        self._link = None  # so that a second call does not count as another user's
        if link:
            link.close()


class StatusTexts:
    """Objects as lines in the ground station's messages. Unlike ADSB_VEHICLE, text cannot make an aircraft move."""

    def __init__(self, address: PoseAddress, max_messages_per_s: float) -> None:
        self.max_messages_per_s = max_messages_per_s  # the caller keeps to it
        self._link = SharedLink.open(address)

    def send(self, found: FoundObject) -> bool:
        """As in "car 12 87% 47.397742,8.545594 +-6m". Returns False if the link is down."""
        details = f" {found.id} {found.confidence:.0%}"
        if found.latitude is not None:
            details += f" {found.latitude:.6f},{found.longitude:.6f}"
        if found.error_m is not None:
            details += f" +-{min(found.error_m, _MAX_SHOWN_ERROR_M):.0f}m"
        ascii_name = re.sub(r"[^A-Za-z0-9 _-]", "?", found.class_name)
        text = ascii_name[: _STATUS_TEXT_CHARACTERS - len(details)] + details
        return self._link.queue_text(text.encode())

    def close(self) -> None:
        self._link.close()


def _connector(address: str) -> partial[Any]:
    """A function that opens this address.

    It avoids mavutil.mavlink_connection, which runs its argument as a program if it looks like one.
    """
    network = _NETWORK_ADDRESS.fullmatch(address)
    if network and int(network[3]) <= _MAX_PORT:
        protocol = network[1].lower()
        host = network[2] if network[2] else "0.0.0.0"
        endpoint = f"{host}:{int(network[3])}"
        if protocol == "tcp":
            return partial(mavutil.mavtcp, endpoint, retries=1)
        return partial(mavutil.mavudp, endpoint, input=protocol != "udpout")

    serial = _SERIAL_ADDRESS.fullmatch(address)
    if serial:
        require("serial", "flight")
        baud = int(serial[2]) if serial[2] else _DEFAULT_BAUD
        return partial(mavutil.mavserial, serial[1], baud)

    raise InputError(
        f"{address} is no source of poses. Give udpin:0.0.0.0:14540, udpout:HOST:PORT, tcp:HOST:PORT, "
        "/dev/ttyTHS1:921600, or a .tlog, .bin, .ulg or .srt file that exists."
    )
