"""The time and memory that a new process needs to give its first boxes."""

import subprocess
import sys
import time
from pathlib import Path

import psutil

from aeroedge.benchmark.report import Startup
from aeroedge.benchmark.telemetry.host import Sensor
from aeroedge.core.errors import EngineError
from aeroedge.runtime import machine

_PROGRAM = """
import sys
sys.path[0] = sys.argv[2]  # in place of the current folder, which may hold a checkout called aeroedge
import numpy, aeroedge
with aeroedge.Detector(sys.argv[1], tile=sys.argv[3] == "True") as detector:
    detector(numpy.full((1080, 1920, 3), 114, numpy.uint8))
    print("ready", flush=True)
    sys.stdin.read()
"""


def measure_startup(engine: Path, sensor: Sensor, tile: bool) -> Startup:
    gpu_before_mb, available = sensor().gpu_memory_mb, psutil.virtual_memory().available
    started, pipe = time.perf_counter(), subprocess.PIPE
    command = [sys.executable, "-c", _PROGRAM, str(engine), str(Path(__file__).parents[2]), str(tile)]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True) as child:
        line = ""
        for line in child.stdout or ():
            if line == "ready\n":
                elapsed_s, gpu_mb = time.perf_counter() - started, sensor().gpu_memory_mb
                return Startup(
                    round(elapsed_s, 3),
                    round(psutil.Process(child.pid).memory_info().rss / 1e6, 1),
                    None if gpu_mb is None or gpu_before_mb is None else round(gpu_mb - gpu_before_mb, 1),
                    round((available - psutil.virtual_memory().available) / 1e6, 1) if machine.is_jetson() else None,
                )
    raise EngineError(f"{engine} does not start in a new process: {line.strip()}")
