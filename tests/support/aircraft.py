"""An aircraft that circles and rocks over marks on the ground, and the MAVLink that it sends.

Its geometry shares nothing with the product's: it goes forwards, from the map to the picture, through earth-centred
coordinates, pymavlink's rotations and OpenCV's projection.
"""

import socket
import threading
import time
from contextlib import contextmanager

import cv2
import numpy as np
from pymavlink.dialects.v20 import ardupilotmega as dialect
from pymavlink.rotmat import Matrix3
from pyproj import Geod, Transformer

from aeroedge import Detections

HOME, HOME_M = (47.397742, 8.545594), 488
SIZE_HW, FOCAL_PX, DELAY_S = (360, 640), 420.0, 0.2
LENS = (-0.268, 0.113, 4e-5, 2e-5, -0.034)  # as strong as a survey camera's
CAMERA_FILE = f"""mount = "fixed"
mount_pitch_deg = -80
size_wh = [640, 360]
focal_xy_px = [{FOCAL_PX}, {FOCAL_PX}]
video_delay_s = {DELAY_S}
"""
_TO_ECEF = Transformer.from_crs("EPSG:4979", "EPSG:4978")


def moved(north_m, east_m, start=HOME):
    longitude, latitude, _ = Geod(ellps="WGS84").fwd(
        start[1], start[0], np.degrees(np.arctan2(east_m, north_m)), np.hypot(north_m, east_m)
    )
    return latitude, longitude


MARKS = np.array([moved(north, east) for north in (-30, 0, 30) for east in (-30, 0, 30)])


def state_at(time_s):
    """(latitude, longitude, height) and (roll, pitch, yaw): 8 m/s, turning 23 degrees a second."""
    turn = 0.4 * time_s
    place = *moved(20 * np.sin(turn), -20 * np.cos(turn)), 100 + 2 * np.sin(time_s / 2)
    return place, (0.2 + 0.08 * np.sin(1.5 * time_s), 0.1 * np.sin(time_s), (turn + np.pi) % (2 * np.pi) - np.pi)


def turned(roll, pitch, yaw):
    (matrix := Matrix3()).from_euler(roll, pitch, yaw)
    return np.array([[row.x, row.y, row.z] for row in (matrix.a, matrix.b, matrix.c)])


def pixels_of(marks, place, camera_turn, ground_m=0.0, focal_px=FOCAL_PX, size_hw=SIZE_HW, distortion=(0,) * 5):
    """Where (latitude, longitude) marks appear, with the picture's corner at (0, 0)."""
    offsets = np.transpose(_TO_ECEF.transform(*marks.T, np.full(len(marks), ground_m))) - _TO_ECEF.transform(*place)
    latitude, longitude = np.radians(place[:2])
    up = np.array([np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)])
    east = np.array([-np.sin(longitude), np.cos(longitude), 0])
    forward_right_down = offsets @ np.column_stack([np.cross(up, east), east, -up]) @ camera_turn
    lens = np.array([[focal_px, 0, size_hw[1] / 2], [0, focal_px, size_hw[0] / 2], [0, 0, 1]])
    points = np.ascontiguousarray(forward_right_down[:, [1, 2, 0]])
    return cv2.projectPoints(points, np.zeros(3), np.zeros(3), lens, np.array(distortion, float))[0][:, 0]


def marks_seen_at(time_s):
    place, angles = state_at(time_s)
    return pixels_of(MARKS, place, turned(*angles) @ turned(0, np.radians(-80), 0))


def boxes_at(points_xy):
    points = np.array(points_xy, float)
    return Detections(np.hstack([points - 2, points + 2]), np.ones(len(points)), np.zeros(len(points), int))


def misses_m(found, marks):
    """From each detection to the mark in the same row."""
    return np.array(Geod(ellps="WGS84").inv(found.longitude, found.latitude, marks[:, 1], marks[:, 0])[2])


def pose_messages(time_s, boot_s):
    return messages_of(*state_at(time_s), boot_s)


def messages_of(place, angles, boot_s):
    latitude, longitude, height_m = place
    position = round(latitude * 1e7), round(longitude * 1e7), round((height_m + HOME_M) * 1e3), round(height_m * 1e3)
    return [
        dialect.MAVLink_global_position_int_message(round(boot_s * 1e3), *position, 0, 0, 0, 0),
        dialect.MAVLink_attitude_message(round(boot_s * 1e3), *angles, 0, 0, 0),
    ]


def status_messages(has_gps=True, has_estimate=True):
    """As ArduPilot's are in a real log."""
    fix_type, hdop = (3, 120) if has_gps else (1, 9999)
    return [
        dialect.MAVLink_gps_raw_int_message(0, fix_type, 0, 0, 0, hdop, 65535, 0, 0, 9),
        dialect.MAVLink_ekf_status_report_message(831 if has_estimate else 167, 0, 0, 0, 0, 0),
    ]


def free_port(kind=socket.SOCK_DGRAM):
    with socket.socket(type=kind) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def autopilot(port, link_delay_s=0.0, sends_poses=True):
    """Sends poses to a loopback port 10 times a second, and answers time syncs. Yields the messages that it gets."""
    got, stop, booted_s = [], threading.Event(), time.monotonic() - 1234.5
    mav, outbox = dialect.MAVLink(None, 7, 1), []

    def fly(link):
        next_s = time.monotonic()
        while not stop.is_set():
            if (now_s := time.monotonic()) >= next_s:
                next_s += 0.1
                messages = pose_messages(now_s, now_s - booted_s) * sends_poses
                outbox.extend((now_s, one) for one in [dialect.MAVLink_heartbeat_message(2, 12, 0, 0, 4, 3), *messages])
            try:
                got.extend(heard := mav.parse_buffer(link.recv(4096)) or [])
            except (TimeoutError, ConnectionRefusedError):
                heard = []
            for asking in (one for one in heard if one.get_type() == "TIMESYNC"):
                there_s = time.monotonic() + link_delay_s  # when the question would have got here
                outbox.append(
                    (there_s, dialect.MAVLink_timesync_message(round((there_s - booted_s) * 1e9), asking.ts1))
                )
            for due in [one for one in outbox if one[0] + link_delay_s <= time.monotonic()]:
                outbox.remove(due)
                link.sendto(due[1].pack(mav), ("127.0.0.1", port))

    with socket.socket(type=socket.SOCK_DGRAM) as link:
        link.bind(("127.0.0.1", 0))
        link.settimeout(0.004)
        (thread := threading.Thread(target=fly, args=(link,))).start()
        try:
            yield got
        finally:
            stop.set()
            thread.join()
