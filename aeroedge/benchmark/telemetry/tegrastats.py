"""tegrastats' lines, for where the sensor files are hidden, as in a container."""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aeroedge.benchmark.report import Reading
from aeroedge.benchmark.telemetry.sysfs import OFFLINE_C, module_watts
from aeroedge.core.errors import InputError

_STALE_S = 5
_TAIL_BYTES = 4096  # several lines


def parse_line(line: str) -> Reading:
    """Its parts look like `VDD_IN 4520mW/4610mW`, `gpu@47.5C`, `GR3D_FREQ 37%@[624]` and `CPU [3%@729,off]`.

    Of the numbers after a name, the first is the present value.
    """
    rails_w = {name: int(mw) / 1000 for name, mw in re.findall(r"(\w+) (\d+)mW", line) if name != "NC"}
    heats = {name.lower(): float(heat) for name, heat in re.findall(r"(\w+)@(-?\d+\.?\d*)C", line)}
    gpu = re.search(r"GR3D_FREQ (?:(\d+)%)?(?:@\[?(\d+))?", line)
    cores = re.search(r"CPU \[(.*?)\]", line)
    return Reading(
        watts=module_watts(rails_w),
        rails_w=rails_w,
        temperatures_c={name: heat for name, heat in heats.items() if heat > OFFLINE_C},
        cpu_mhz=max(map(float, re.findall(r"@(\d+)", cores[1] if cores else "")), default=None),
        gpu_mhz=float(gpu[2]) if gpu and gpu[2] else None,
        gpu_load=int(gpu[1]) / 100 if gpu and gpu[1] else None,
    )


def read_tegrastats(path: str | Path) -> list[Reading]:
    """A reading for each line of a finished log. They carry no times: a log's clock counts whole seconds."""
    with Path(path).open(encoding="utf-8-sig", errors="replace") as lines:
        if readings := [parse_line(line) for line in lines if "RAM " in line]:
            return readings
    raise InputError(f"{path} has no line of tegrastats. Give the file that tegrastats --logfile writes.")


def newest_reading(log: Path) -> Reading:
    """From the last whole line. A log that has stopped says nothing about now."""
    try:
        with log.open("rb") as file:
            status = os.fstat(file.fileno())
            file.seek(max(status.st_size - _TAIL_BYTES, 0))
            tail = file.read().decode(errors="replace")
    except OSError:
        return Reading()
    whole_lines = [line for line in tail.split("\n")[:-1] if line.strip()]
    is_fresh = time.time() - status.st_mtime < _STALE_S
    return parse_line(whole_lines[-1]) if whole_lines and is_fresh else Reading()


@contextmanager
def live_log(program: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "tegrastats.log")
        with subprocess.Popen([program, "--interval", "200", "--logfile", log]) as process:
            try:
                yield log
            finally:
                process.terminate()
