"""A link as real ones are: other systems, gimbals of both protocols, and a GPS that comes and goes."""

import numpy as np
import pytest
from pymavlink.dialects.v20 import ardupilotmega as dialect
from pymavlink.quaternion import QuaternionBase

from aeroedge import Camera, InputError
from aeroedge.flight.mavlink import _wanted_streams
from aeroedge.flight.messages import Senders
from aeroedge.flight.pose import NoPose
from aeroedge.flight.pose_address import PoseAddress
from tests.support import aircraft
from tests.support.aircraft import turned
from tests.support.recordings import record

OURS = (1, 1)


def heard(message, sender):
    return dialect.MAVLink(None).decode(bytearray(record(message, 0, sender)[8:]))


def heartbeat(kind, autopilot=dialect.MAV_AUTOPILOT_ARDUPILOTMEGA):
    return dialect.MAVLink_heartbeat_message(kind, autopilot, 0, 0, 4, 3)


def flown(more=lambda _: [], named=None, until_s=9):
    """`more` gives other messages, each with its sender. They come before the aircraft's own."""
    senders = Senders(named)
    for time_s in np.arange(70, 10 * until_s) / 10:  # the heading passes south
        for message, sender in [*more(time_s), *((one, OURS) for one in aircraft.pose_messages(time_s, time_s))]:
            senders.receive(heard(message, sender), time_s)
    return senders


def pose_of(senders, time_s, mount="fixed", **more):
    return senders.pose_at(time_s, Camera(mount=mount, mount_pitch_deg=0, **more), 0)


def gimbal(time_s, flags, yaw, component=154):
    q = QuaternionBase([0, -np.pi / 2, yaw]).q
    status = dialect.MAVLink_gimbal_device_attitude_status_message(
        0, 0, round(time_s * 1e3) + 777, flags, q, 0, 0, 0, 0
    )
    return status, (1, component)


@pytest.mark.parametrize(("flags", "from_north"), [(0, False), (16, True), (32, False), (16 | 32, False), (64, True)])
def test_a_gimbals_yaw_is_read_in_the_frame_that_its_flags_name_also_at_5_hz(flags, from_north):
    senders = flown(lambda time_s: [gimbal(time_s, flags, 0.1 * time_s)] * (round(time_s * 10) % 2 == 0))
    for time_s in (7.55, 7.85, 8.95):
        heading = 0 if from_north else aircraft.state_at(time_s)[1][2]
        expected = turned(0, -np.pi / 2, heading + 0.1 * time_s)
        np.testing.assert_allclose(pose_of(senders, time_s, "gimbal").rotation, expected, atol=3e-3)
    np.testing.assert_allclose(pose_of(senders, 7.85, "stabilized").rotation, turned(0, 0, 0.4 * 7.85), atol=2e-3)


@pytest.mark.parametrize(
    "message",
    [
        dialect.MAVLink_mount_status_message(0, 0, -4500, 500, 3000),
        dialect.MAVLink_mount_orientation_message(0, 5, -45, 30),
    ],
)
def test_a_gimbal_of_protocol_1_is_read_and_the_camera_file_can_say_what_its_angles_are_from(message):
    senders, own = flown(lambda _: [(message, OURS)]), turned(*np.radians([5, -45, 30]))
    angles = aircraft.state_at(8)[1]
    for stated, base in {None: turned(0, 0, angles[2]), "north": np.eye(3), "airframe": turned(*angles)}.items():
        np.testing.assert_allclose(
            pose_of(senders, 8, "gimbal", gimbal_angles_from=stated).rotation, base @ own, atol=1e-3
        )


def test_protocol_2_goes_before_protocol_1_and_the_gimbal_itself_is_asked_for_more():
    old = dialect.MAVLink_mount_status_message(0, 0, 0, 0, 0), OURS
    senders = flown(lambda time_s: [old, gimbal(time_s, 64, 0), old])
    np.testing.assert_allclose(pose_of(senders, 8, "gimbal").rotation, turned(0, -np.pi / 2, 0), atol=1e-3)
    assert (154, "GIMBAL_DEVICE_ATTITUDE_STATUS", 20) in _wanted_streams(senders.systems[1], needs_gimbal=True)
    silent = flown(lambda _: [(heartbeat(dialect.MAV_TYPE_GIMBAL, dialect.MAV_AUTOPILOT_INVALID), (1, 154))])
    assert {component for component, *_ in _wanted_streams(silent.systems[1], needs_gimbal=True)} == {1, 154}


def test_the_aircraft_is_found_among_a_tracker_and_a_stray_message_and_can_be_named():
    def other(time_s, system=2):
        return [(one, (system, 1)) for one in aircraft.messages_of((10, 20, 0), (0, 0, 0), time_s)]

    def tracker_and_stray(time_s):
        stray = other(time_s, system=3)[1:] if time_s == 7.5 else []
        return [(heartbeat(dialect.MAV_TYPE_ANTENNA_TRACKER), (2, 1)), *other(time_s), *stray]

    assert pose_of(flown(tracker_and_stray), 8).latitude == pytest.approx(aircraft.state_at(8)[0][0])
    with pytest.raises(NoPose, match=r"several aircraft report \(systems \[1, 2\]\).*system=1"):
        pose_of(flown(other), 8)
    assert pose_of(flown(other, named=2), 8).latitude == 10
    with pytest.raises(NoPose, match="nothing has come from system 9"):
        pose_of(flown(named=9), 8)
    assert pose_of(flown(lambda time_s: other(time_s) if time_s < 8 else [], until_s=20), 19).latitude > 40, (
        "it has left"
    )
    assert PoseAddress.of("udpin:0.0.0.0:14540?System=2") == ("udpin:0.0.0.0:14540", 2)
    with pytest.raises(InputError, match="from 1 to 255"):
        PoseAddress.of("flight.tlog?system=two")


def with_status(**while_bad):
    def more(time_s):
        return [(one, OURS) for one in aircraft.status_messages(**while_bad if 9 < time_s < 15 else {})]

    return flown(more, until_s=17)


def test_there_is_no_position_while_both_the_gps_and_the_estimator_have_none():
    senders = with_status(has_gps=False, has_estimate=False)
    for time_s in (9.15, 14):
        with pytest.raises(NoPose, match="no position fix"):
            pose_of(senders, time_s)
    assert max(pose_of(senders, time_s).deviations.horizontal_m for time_s in (8.9, 15.15)) < 2


def test_either_alone_only_widens_the_error_or_changes_nothing():
    coasting = with_status(has_gps=False)
    before_m, early_m, late_m = (pose_of(coasting, time_s).deviations.horizontal_m for time_s in (8, 10, 14))
    assert before_m < early_m < late_m / 2
    assert pose_of(with_status(has_estimate=False), 14).deviations.horizontal_m == pytest.approx(before_m)


def test_missing_or_ambiguous_readings_give_no_pose():
    for more, cause in [
        (lambda _: [], "no GIMBAL_DEVICE_ATTITUDE_STATUS or MOUNT_STATUS has arrived"),
        (lambda t: [gimbal(t, 0, 0), gimbal(t, 0, 1, component=171)], "several gimbals"),
        (lambda t: [gimbal(t, 16 * (t > 8.05), 0)], "changing its yaw mode"),
    ]:
        with pytest.raises(NoPose, match=cause):
            pose_of(flown(more), 8.05, "gimbal")
    nowhere = flown(lambda time_s: [(aircraft.messages_of((0, 0, 0), (0, 0, 0), time_s)[0], OURS)])
    for senders, time_s, cause in [(flown(), 6.9, "older than"), (flown(), 15, "too old"), (nowhere, 8, "no position")]:
        with pytest.raises(NoPose, match=cause):
            pose_of(senders, time_s)


def test_an_old_pose_and_a_slow_link_widen_the_error():
    senders = flown()
    fresh, old = (pose_of(senders, time_s).deviations for time_s in (8.9, 10))
    assert old.horizontal_m > 1.2 * fresh.horizontal_m and old.tilt_rad > 2 * fresh.tilt_rad and fresh.time_s == 0
    senders.systems[1].receive_timesync(heard(dialect.MAVLink_timesync_message(round(8e9), round(7.5e9)), OURS), 8.5)
    assert pose_of(senders, 8).deviations.time_s == pytest.approx(0.29, abs=0.01)
