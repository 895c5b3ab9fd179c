"""From the MAVLink messages of a link or a log to the readings of the one aircraft among their senders."""

from collections import Counter
from math import radians
from typing import Any, NamedTuple

import numpy as np
from pymavlink.dialects.v20 import ardupilotmega as dialect

from aeroedge.core.option_names import option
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

HEARTBEAT = "HEARTBEAT"
POSITION = "GLOBAL_POSITION_INT"
ATTITUDE = "ATTITUDE"
HOME = "HOME_POSITION"
GPS = "GPS_RAW_INT"
SECOND_GPS = "GPS2_RAW"
ARDUPILOT_ESTIMATOR = "EKF_STATUS_REPORT"
PX4_ESTIMATOR = "ESTIMATOR_STATUS"
GIMBAL_V2 = "GIMBAL_DEVICE_ATTITUDE_STATUS"
PX4_GIMBAL_V1 = "MOUNT_ORIENTATION"
ARDUPILOT_GIMBAL_V1 = "MOUNT_STATUS"
GIMBAL_MESSAGES = (GIMBAL_V2, PX4_GIMBAL_V1, ARDUPILOT_GIMBAL_V1)  # the best first
USED_MESSAGES = (
    HEARTBEAT,
    POSITION,
    ATTITUDE,
    HOME,
    GPS,
    SECOND_GPS,
    ARDUPILOT_ESTIMATOR,
    PX4_ESTIMATOR,
    *GIMBAL_MESSAGES,
)

_GROUND_TYPES = {dialect.MAV_TYPE_ANTENNA_TRACKER, dialect.MAV_TYPE_GCS}
_UNKNOWN_DOP = 65535
_MIN_READINGS = 3  # of position and of attitude, so that a stray message does not make a system an aircraft
_SILENCE_S = 10.0  # an aircraft that is silent for this long, while another is heard, has left


class GimbalId(NamedTuple):
    component: int
    device: int


class System:
    """All that one MAVLink system id has sent."""

    def __init__(self) -> None:
        self.aircraft = Aircraft((POSITION, ATTITUDE, f"{GIMBAL_V2} or {ARDUPILOT_GIMBAL_V1}"))
        self.heartbeat: Any = None  # the autopilot's latest
        self.last_reading_s = -np.inf
        self.message_counts: Counter[str] = Counter()  # of those that were used, by name
        self.gimbal_message: str | None = None  # the best of GIMBAL_MESSAGES that has come
        self.gimbals: list[GimbalId] = []  # each that sends that message. Only the first is used.
        self.gimbal_components: set[int] = set()  # known from their heartbeats

    @property
    def may_be_aircraft(self) -> bool:
        if self.heartbeat is None:
            return True
        has_autopilot = self.heartbeat.autopilot != dialect.MAV_AUTOPILOT_INVALID
        return has_autopilot and self.heartbeat.type not in _GROUND_TYPES

    @property
    def has_sent_anything(self) -> bool:
        """Of the messages that are used."""
        return self.heartbeat is not None or bool(self.message_counts)

    @property
    def has_poses(self) -> bool:
        return min(len(self.aircraft.position), len(self.aircraft.attitude)) >= _MIN_READINGS

    @property
    def has_several_gimbals(self) -> bool:
        """An autopilot may repeat a gimbal's own reports, so the two kinds of sender are counted apart."""
        through_autopilot = sum(gimbal.component == AUTOPILOT for gimbal in self.gimbals)
        direct = len(self.gimbals) - through_autopilot
        return max(through_autopilot, direct) > 1

    def receive(self, message: Any, arrival_s: float) -> None:
        name = message.get_type()
        component = message.get_srcComponent()
        if name == HEARTBEAT:
            if message.type == dialect.MAV_TYPE_GIMBAL:
                self.gimbal_components.add(component)
            elif component == AUTOPILOT:
                self.heartbeat = message
            return

        is_used = self._accept_gimbal_message(message) if name in GIMBAL_MESSAGES else component == AUTOPILOT
        if is_used:
            self.last_reading_s = arrival_s
            self.message_counts[name] += 1
            self.aircraft.take(_reading_of(message), arrival_s)

    def receive_timesync(self, message: Any, arrival_s: float) -> None:
        """The answer to a TIMESYNC of ours. It sets the clocks of the timelines that its component stamps."""
        component = message.get_srcComponent()
        timelines = []
        if component == AUTOPILOT:
            timelines += [self.aircraft.position, self.aircraft.attitude]
        if self.gimbals and component == self.gimbals[0].component:
            timelines.append(self.aircraft.gimbal)
        for timeline in timelines:
            timeline.clock.add_sync(asked_s=message.ts1 / 1e9, boot_s=message.tc1 / 1e9, arrival_s=arrival_s)

    def _accept_gimbal_message(self, message: Any) -> bool:
        """Note its sender, and return whether it is to be used. A better kind of message replaces a worse."""
        name = message.get_type()
        best = self.gimbal_message
        if best is None or GIMBAL_MESSAGES.index(name) < GIMBAL_MESSAGES.index(best):
            self.gimbal_message = name
            self.gimbals = []
            self.aircraft.gimbal = Timeline(name)
        if name != self.gimbal_message:
            return False
        gimbal = GimbalId(component=message.get_srcComponent(), device=getattr(message, "gimbal_device_id", 0))
        if gimbal not in self.gimbals:
            self.gimbals.append(gimbal)
        return gimbal == self.gimbals[0]


class Senders:
    """The systems on one link, which may include a ground station, an antenna tracker and other aircraft."""

    def __init__(self, named_id: int | None = None) -> None:
        self.named_id = named_id  # the system that the user asked for
        self.systems: dict[int, System] = {}

    def receive(self, message: Any, arrival_s: float) -> None:
        if message.get_type() not in USED_MESSAGES:
            return
        system_id = message.get_srcSystem()
        if system_id not in self.systems:
            self.systems[system_id] = System()
        self.systems[system_id].receive(message, arrival_s)

    def candidate_ids(self) -> list[int]:
        """The systems that may be the aircraft.

        That is the named one; or else those that are sending poses; or else those with an autopilot's heartbeat.
        """
        if self.named_id:
            return [self.named_id] if self.named_id in self.systems else []
        possible = {
            system_id: system
            for system_id, system in self.systems.items()
            if system.may_be_aircraft and system.has_sent_anything
        }
        last_heard_s = {system_id: system.last_reading_s for system_id, system in possible.items() if system.has_poses}
        if last_heard_s:
            cutoff_s = max(last_heard_s.values()) - _SILENCE_S
            return [system_id for system_id, heard_s in last_heard_s.items() if heard_s > cutoff_s]
        with_heartbeat = [system_id for system_id, system in possible.items() if system.heartbeat]
        return with_heartbeat if with_heartbeat else list(possible)

    def candidate_aircraft(self) -> list[Aircraft]:
        return [self.systems[system_id].aircraft for system_id in self.candidate_ids()]

    def pose_at(self, time_s: float, camera: Camera, time_deviation_s: float) -> Pose:
        candidate_ids = sorted(self.candidate_ids())
        if not candidate_ids:
            wanted = f"system {self.named_id}" if self.named_id else "an aircraft"
            raise NoPose(f"nothing has come from {wanted}; the systems heard are {sorted(self.systems)}")
        if len(candidate_ids) > 1:
            raise NoPose(
                f"several aircraft report (systems {candidate_ids}); "
                f"end {option('pose')} with ?system={candidate_ids[0]}"
            )
        system = self.systems[candidate_ids[0]]
        if camera.mount == "gimbal" and system.has_several_gimbals:
            raise NoPose("several gimbals report, and which holds the camera is unknown; route one alone to this link")
        return system.aircraft.pose_at(time_s, camera, time_deviation_s)


def _reading_of(message: Any) -> Reading:
    """MAVLink's integers are in milliseconds, millimetres and units of 1e-7 degrees."""
    name = message.get_type()
    if name == POSITION:
        return Position(
            boot_s=message.time_boot_ms / 1e3,
            latitude=message.lat / 1e7,
            longitude=message.lon / 1e7,
            height_m=message.relative_alt / 1e3,
            altitude=autopilot_altitude(message.alt / 1e3),
        )
    if name == ATTITUDE:
        return Attitude(message.time_boot_ms / 1e3, quaternion_of(message.roll, message.pitch, message.yaw))
    if name in (GPS, SECOND_GPS):
        return Fix.of(
            message.fix_type,
            hdop=1.0 if message.eph == _UNKNOWN_DOP else message.eph / 100,
            accuracy_m=message.h_acc / 1e3,
            receiver=0 if name == GPS else 1,
        )
    if name in (ARDUPILOT_ESTIMATOR, PX4_ESTIMATOR):
        return Estimator.of(message.flags)
    if name == HOME:
        return Home(message.latitude / 1e7, message.longitude / 1e7)
    return _gimbal_angles_of(message)


def _gimbal_angles_of(message: Any) -> GimbalAngles:
    name = message.get_type()
    if name == ARDUPILOT_GIMBAL_V1:  # it has no time, and its angles are in hundredths of a degree
        wxyz = quaternion_of(
            roll_rad=radians(message.pointing_b / 100),
            pitch_rad=radians(message.pointing_a / 100),
            yaw_rad=radians(message.pointing_c / 100),
        )
        return GimbalAngles(None, wxyz, "heading")

    boot_s = message.time_boot_ms / 1e3 if message.time_boot_ms else None  # a gimbal with no clock sends 0
    if name == PX4_GIMBAL_V1:
        wxyz = quaternion_of(radians(message.roll), radians(message.pitch), radians(message.yaw))
        return GimbalAngles(boot_s, wxyz, "heading")
    return GimbalAngles(boot_s, np.array(message.q), frame_of_gimbal(message.flags))
