"""Say where each new object is: onboard.py engines/starter csi://0 /dev/ttyTHS1:921600 camera.toml"""

import math
import signal
import sys

from aeroedge import Detector, LiveSource, Locator, Tracker

engine, address, pose, camera_file = sys.argv[1:]
camera, tracker, announced = LiveSource(address), Tracker(), set()
signal.signal(signal.SIGTERM, lambda *_: camera.stop.set())

with Detector(engine) as detector, Locator(pose, camera_file) as locator:
    for frame, found in detector.stream(camera):
        found = locator(frame, tracker(found, frame.time_s))
        for tracker_id, class_id, latitude, longitude in zip(
            found.tracker_id, found.class_id, found.latitude, found.longitude, strict=True
        ):
            if tracker_id not in announced and not math.isnan(latitude):
                announced.add(tracker_id)
                print(f"{detector.class_names[class_id]} #{tracker_id} at {latitude:.6f}, {longitude:.6f}", flush=True)
