"""Say where each new object is: onboard.py engines/starter csi://0 /dev/ttyTHS1:921600 camera.toml"""

import signal
import sys

from aeroedge import Pipeline

engine, source, pose, camera = sys.argv[1:]
pipeline = Pipeline(pose=pose, geojson="finds.geojson", send="mavlink")
pipeline.add(engine, source, camera=camera)


@pipeline.on_object
def announce(found):
    print(f"{found.class_name} #{found.id} at {found.latitude}, {found.longitude}", flush=True)


signal.signal(signal.SIGTERM, lambda *_: pipeline.stop.set())
pipeline.run()
