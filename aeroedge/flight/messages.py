"""From the MAVLink of a link or a log to the readings of the one aircraft among its senders."""

from collections import Counter
from math import radians
from typing import Any

import numpy as np
from pymavlink.dialects.v20 import ardupilotmega as dialect

from aeroedge.flight.aircraft import Aircraft
from aeroedge.flight.camera import Camera
from aeroedge.flight.pose import NoPose, Pose, quaternion_of
from aeroedge.flight.readings import (
    Attitude,
    Estimator,
    Fix,
    GimbalAngles,
    Home,
    Position,
    Reading,
    autopilot_altitude,
    frame_of_gimbal,
)
from aeroedge.flight.timeline import Timeline

AUTOPILOT = 1  # its component id
POSITION, ATTITUDE, GPS, EKF, HOME = (
    "GLOBAL_POSITION_INT",
    "ATTITUDE",
    "GPS_RAW_INT",
    "EKF_STATUS_REPORT",
    "HOME_POSITION",
)
# The best first: gimbal protocol 2, then 1 as PX4 and as ArduPilot have it.
GIMBAL_MESSAGES = ("GIMBAL_DEVICE_ATTITUDE_STATUS", "MOUNT_ORIENTATION", "MOUNT_STATUS")
READ = ("HEARTBEAT", POSITION, ATTITUDE, GPS, "GPS2_RAW", EKF, "ESTIMATOR_STATUS", HOME, *GIMBAL_MESSAGES)
_NOT_AIRCRAFT = {dialect.MAV_TYPE_ANTENNA_TRACKER, dialect.MAV_TYPE_GCS}
_UNKNOWN_DOP = 65535
_FEWEST_READINGS = 3  # of position and of attitude, before a system counts as an aircraft
_SILENCE_S = 10.0  # after which it no longer does, if another is still heard


class System:
    """All that one system id has sent."""

    def __init__(self) -> None:
        self.aircraft = Aircraft((POSITION, ATTITUDE, f"{GIMBAL_MESSAGES[0]} or {GIMBAL_MESSAGES[2]}"))
        self.heartbeat: Any = None  # the autopilot's
        self.heard_s = -np.inf
        self.counts: Counter[str] = Counter()  # of the messages that were used, by name
        self.gimbal_message: str | None = None  # the best that has come
        self.gimbals: list[tuple[int, int]] = []  # component and device of each that sends it; the first is followed
        self.gimbal_components: set[int] = set()  # by their heartbeats

    @property
    def may_fly(self) -> bool:
        beat = self.heartbeat
        return not beat or (beat.type not in _NOT_AIRCRAFT and beat.autopilot != dialect.MAV_AUTOPILOT_INVALID)

    @property
    def has_poses(self) -> bool:
        return min(len(self.aircraft.position.boot_s), len(self.aircraft.attitude.boot_s)) >= _FEWEST_READINGS

    @property
    def has_several_gimbals(self) -> bool:
        passed_on = sum(component == AUTOPILOT for component, _ in self.gimbals)  # it may repeat a gimbal's reports
        return max(passed_on, len(self.gimbals) - passed_on) > 1

    def hear(self, message: Any, arrival_s: float) -> None:
        name, component = message.get_type(), message.get_srcComponent()
        if name == "HEARTBEAT" and message.type == dialect.MAV_TYPE_GIMBAL:
            self.gimbal_components.add(component)
        elif name == "HEARTBEAT" and component == AUTOPILOT:
            self.heartbeat = message
        elif name != "HEARTBEAT" and self._is_used(message):
            self.heard_s = arrival_s
            self.counts[name] += 1
            self.aircraft.take(_reading_of(message), arrival_s)

    def synced(self, message: Any, arrival_s: float) -> None:
        """The answer to a TIMESYNC of ours."""
        aircraft, component = self.aircraft, message.get_srcComponent()
        timelines = [aircraft.position, aircraft.attitude] if component == AUTOPILOT else []
        if self.gimbals and component == self.gimbals[0][0]:
            timelines.append(aircraft.gimbal)
        for timeline in timelines:
            timeline.clock.answered(message.ts1 / 1e9, message.tc1 / 1e9, arrival_s)

    def _is_used(self, message: Any) -> bool:
        """Whether it is the autopilot's, or the followed gimbal's. A better kind of gimbal message takes over."""
        name = message.get_type()
        if name not in GIMBAL_MESSAGES:
            return bool(message.get_srcComponent() == AUTOPILOT)
        if not self.gimbal_message or GIMBAL_MESSAGES.index(name) < GIMBAL_MESSAGES.index(self.gimbal_message):
            self.gimbal_message, self.gimbals = name, []
            self.aircraft.gimbal = Timeline(name)
        if name != self.gimbal_message:
            return False
        gimbal = message.get_srcComponent(), getattr(message, "gimbal_device_id", 0)
        if gimbal not in self.gimbals:
            self.gimbals.append(gimbal)
        return gimbal == self.gimbals[0]


class Senders:
    """A link may carry a ground station, an antenna tracker and other aircraft too."""

    def __init__(self, named: int | None = None) -> None:
        self.named = named
        self.systems: dict[int, System] = {}

    def hear(self, message: Any, arrival_s: float) -> None:
        if message.get_type() in READ:
            system_id = message.get_srcSystem()
            if system_id not in self.systems:
                self.systems[system_id] = System()
            self.systems[system_id].hear(message, arrival_s)

    def candidates(self) -> list[int]:
        """The ids of those that may be the aircraft: the one that was named, or those with the best claim."""
        if self.named:
            return [self.named] if self.named in self.systems else []
        flying = {key: one for key, one in self.systems.items() if one.may_fly and (one.heartbeat or one.counts)}
        latest_s = max((one.heard_s for one in flying.values() if one.has_poses), default=None)
        if latest_s is None:
            return [key for key, one in flying.items() if one.heartbeat] or list(flying)
        return [key for key, one in flying.items() if one.has_poses and one.heard_s > latest_s - _SILENCE_S]

    def possible_aircraft(self) -> list[Aircraft]:
        return [self.systems[key].aircraft for key in self.candidates()]

    def pose_at(self, time_s: float, camera: Camera, time_deviation_s: float) -> Pose:
        candidates = sorted(self.candidates())
        if not candidates:
            wanted = f"system {self.named}" if self.named else "an aircraft"
            raise NoPose(f"nothing has come from {wanted}; the systems heard are {sorted(self.systems)}")
        if len(candidates) > 1:
            raise NoPose(f"several aircraft report (systems {candidates}); end --pose with ?system={candidates[0]}")
        system = self.systems[candidates[0]]
        if camera.mount == "gimbal" and system.has_several_gimbals:
            raise NoPose("several gimbals report, and which holds the camera is unknown; route one alone to this link")
        return system.aircraft.pose_at(time_s, camera, time_deviation_s)


def _reading_of(message: Any) -> Reading:
    name = message.get_type()
    if name == POSITION:
        altitude = autopilot_altitude(message.alt / 1e3)
        place = message.lat / 1e7, message.lon / 1e7, message.relative_alt / 1e3
        return Position(message.time_boot_ms / 1e3, *place, altitude)
    if name == ATTITUDE:
        return Attitude(message.time_boot_ms / 1e3, quaternion_of(message.roll, message.pitch, message.yaw))
    if name in (GPS, "GPS2_RAW"):
        hdop = 1.0 if message.eph == _UNKNOWN_DOP else message.eph / 100
        return Fix.of(message.fix_type, hdop, message.h_acc / 1e3, receiver=int(name != GPS))
    if name in (EKF, "ESTIMATOR_STATUS"):
        return Estimator.of(message.flags)
    if name == HOME:
        return Home(message.latitude / 1e7, message.longitude / 1e7)
    if name == "MOUNT_STATUS":  # pitch, roll and yaw, in hundredths of a degree
        angles_deg = message.pointing_b / 100, message.pointing_a / 100, message.pointing_c / 100
        return GimbalAngles(None, quaternion_of(*map(radians, angles_deg)), "heading")
    boot_s = message.time_boot_ms / 1e3 or None
    if name == "MOUNT_ORIENTATION":
        return GimbalAngles(boot_s, quaternion_of(*map(radians, (message.roll, message.pitch, message.yaw))), "heading")
    return GimbalAngles(boot_s, np.array(message.q), frame_of_gimbal(message.flags))
