"""An aircraft's recent poses, gathered from its MAVLink messages. Live links and logs both feed it."""

from typing import Any

import numpy as np

from aeroedge.flight.camera import Mount
from aeroedge.flight.pose import NoPose, Pose, from_angles, from_quaternion, heading_only, nearest_rotation
from aeroedge.flight.timeline import Timeline

POSITION, ATTITUDE, GIMBAL = "GLOBAL_POSITION_INT", "ATTITUDE", "GIMBAL_DEVICE_ATTITUDE_STATUS"
AUTOPILOT = 1  # its component id
_YAW_LOCK, _YAW_IN_VEHICLE_FRAME, _YAW_IN_EARTH_FRAME = 16, 32, 64  # GIMBAL_DEVICE_FLAGS


class Aircraft:
    def __init__(self, mount: Mount) -> None:
        self._mount = mount
        self.timelines = {name: Timeline(name) for name in (POSITION, ATTITUDE, GIMBAL)[: 2 + (mount == "gimbal")]}
        self.systems: set[int] = set()
        self._gimbals: list[tuple[int, int]] = []  # component and device; the first is followed
        self._lacks_fix = False

    def hear(self, message: Any, arrival_s: float) -> None:
        name, component = message.get_type(), message.get_srcComponent()
        if name not in self.timelines or (name != GIMBAL and component != AUTOPILOT):
            return
        timeline = self.timelines[name]
        if name == GIMBAL:
            if (gimbal := (component, message.gimbal_device_id)) not in self._gimbals:
                self._gimbals.append(gimbal)
            if gimbal != self._gimbals[0] or not any(message.q):
                return
            stated = message.flags & (_YAW_IN_VEHICLE_FRAME | _YAW_IN_EARTH_FRAME)
            from_heading = stated == _YAW_IN_VEHICLE_FRAME if stated else not message.flags & _YAW_LOCK
            value = np.append(from_quaternion(message.q), from_heading)
        elif name == ATTITUDE:
            self.systems.add(message.get_srcSystem())
            value = from_angles(message.roll, message.pitch, message.yaw)
        else:
            self._lacks_fix = message.lat == message.lon == 0
            if self._lacks_fix:
                return
            value = np.array([message.lat / 1e7, message.lon / 1e7, message.relative_alt / 1e3])
            if timeline.values:  # no jump at the 180th meridian
                value[1] += 360 * round((timeline.values[-1][1] - value[1]) / 360)
        timeline.add(message.time_boot_ms / 1e3 or arrival_s, arrival_s, value)  # some gimbals have no clock

    def synced(self, message: Any, arrival_s: float) -> None:
        """The answer to a TIMESYNC of ours."""
        component = message.get_srcComponent()
        for name, timeline in self.timelines.items():
            if component == (self._gimbals[0][0] if name == GIMBAL and self._gimbals else AUTOPILOT):
                timeline.clock.answered(message.ts1 / 1e9, message.tc1 / 1e9, arrival_s)

    def pose_at(self, time_s: float) -> Pose:
        if len(self.systems) > 1:
            raise NoPose(f"several aircraft share the link (systems {sorted(self.systems)}); route one alone to it")
        if self._lacks_fix:
            raise NoPose("the autopilot has no position fix")
        if missing := [name for name, timeline in self.timelines.items() if not timeline.boot_s]:
            raise NoPose(f"no {' or '.join(missing)} has arrived; enable it on this port of the autopilot")
        latitude, longitude, height_m = self.timelines[POSITION].at(time_s).tolist()
        rotation = nearest_rotation(self.timelines[ATTITUDE].at(time_s))
        if self._mount != "fixed":
            rotation = heading_only(rotation)
        if self._mount == "gimbal":
            rotation = self._gimbal_at(time_s, rotation)
        return Pose(latitude, longitude, height_m, rotation)

    def _gimbal_at(self, time_s: float, heading: np.ndarray) -> np.ndarray:
        passed_on = sum(component == AUTOPILOT for component, _ in self._gimbals)  # it may repeat a gimbal's reports
        if max(passed_on, len(self._gimbals) - passed_on) > 1:
            raise NoPose("several gimbals report, and which holds the camera is unknown; route one alone to this link")
        value = self.timelines[GIMBAL].at(time_s)
        if abs(value[-1] - round(value[-1])) > 1e-6:
            raise NoPose("the gimbal was changing its yaw mode")
        rotation = nearest_rotation(value[:-1])
        return heading @ rotation if round(value[-1]) else rotation
