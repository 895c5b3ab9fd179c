"""two_cameras.py RGB_ENGINE RGB_SOURCE THERMAL_ENGINE THERMAL_SOURCE POSE CAMERA_FILE udp://GROUND:PORT"""

import signal
import sys

from aeroedge import Pipeline

rgb_engine, rgb, thermal_engine, thermal, pose, camera, ground = sys.argv[1:]
pipeline = Pipeline(pose=pose, csv="finds.csv", geojson="finds.geojson", review="review", send=[ground, "mavlink"])
pipeline.add(rgb_engine, rgb, name="rgb", camera=camera, video="rgb.mp4")
pipeline.add(thermal_engine, thermal, name="thermal", camera=camera, video="thermal.mp4?kbps=1000")


@pipeline.on_object
def announce(found):
    print(f"{found.source_name} sees {found.class_name} #{found.id} at {found.latitude}, {found.longitude}", flush=True)


signal.signal(signal.SIGTERM, lambda *_: pipeline.stop.set())
print(pipeline.run().by_source)
