"""Say where each new object is: onboard.py engines/starter csi://0 /dev/ttyTHS1:921600 camera.toml"""

import signal
import sys

from aeroedge import Pipeline

engine, source, pose, camera = sys.argv[1:]
pipeline = Pipeline(pose=pose, geojson="finds.geojson", send="mavlink")
pipeline.add(engine, source, camera=camera)
pipeline.on_object(lambda one: print(f"{one.class_name} #{one.id} at {one.latitude}, {one.longitude}", flush=True))
signal.signal(signal.SIGTERM, lambda *_: pipeline.stop.set())
pipeline.run()
