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
    package_parent = Path(__file__).parents[2]
    command = [sys.executable, "-c", _PROGRAM, str(engine), str(package_parent), str(tile)]
    gpu_before_mb = sensor().gpu_memory_mb
    available_before_mb = _available_mb()
    started_s = time.perf_counter()
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as child:
        _wait_until_ready(child, engine)
        elapsed_s = time.perf_counter() - started_s
        gpu_after_mb = sensor().gpu_memory_mb
        process_mb = psutil.Process(child.pid).memory_info().rss / 1e6
        shared_pool_mb = available_before_mb - _available_mb()

    gpu_mb = None
    if gpu_before_mb is not None and gpu_after_mb is not None:
        gpu_mb = round(gpu_after_mb - gpu_before_mb, 1)
    return Startup(
        first_boxes_s=round(elapsed_s, 3),
        process_mb=round(process_mb, 1),
        gpu_mb=gpu_mb,
        shared_pool_mb=round(shared_pool_mb, 1) if machine.is_jetson() else None,
    )


def _available_mb() -> float:
    return psutil.virtual_memory().available / 1e6


def _wait_until_ready(child: subprocess.Popen[str], engine: Path) -> None:
    assert child.stdout
    line = ""
    for line in child.stdout:
        if line == "ready\n":
            return
    raise EngineError(f"{engine} does not start in a new process: {line.strip()}")
