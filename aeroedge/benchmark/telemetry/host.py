"""Which machine this is, and which of its sensors to read."""

import platform
import re
import shutil
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from importlib import metadata
from pathlib import Path

import psutil

from aeroedge.benchmark.report import Machine, Reading
from aeroedge.benchmark.telemetry import sysfs, tegrastats
from aeroedge.benchmark.telemetry.nvml import nvml_sensor
from aeroedge.core.errors import InputError
from aeroedge.core.manifest import Backend
from aeroedge.core.version import VERSION
from aeroedge.runtime import machine
from aeroedge.runtime.backends.select import open_device

Sensor = Callable[[], Reading]
_LIBRARIES = ("tensorrt", "tensorrt-rtx-cu13", "onnxruntime", "onnxruntime-gpu", "openvino", "torch", "cuda-bindings")
_JETPACK_OF_L4T = {"35": "5", "36": "6", "38": "7", "39": "7"}


def open_host(owner: ExitStack, gpu_backend: Backend | None, log: Path | None) -> tuple[Machine, Sensor]:
    device = open_device(gpu_backend) if gpu_backend else None
    sensor: Sensor = sysfs.SysfsSensor()
    source = "the system's sensor files"
    if log:
        sensor, source = partial(tegrastats.newest_reading, log), "a tegrastats log"
        if sensor() == Reading():
            raise InputError(f"{log} has no line from the last few seconds. First start: tegrastats --logfile {log}")
    elif machine.is_jetson():
        if sensor().watts is None and (program := shutil.which("tegrastats")):
            sensor, source = (
                partial(tegrastats.newest_reading, owner.enter_context(tegrastats.live_log(program))),
                "tegrastats",
            )
    elif device and (card := owner.enter_context(nvml_sensor(device.pci_bus_id()))):
        sensor, source = card, "NVML, for the card alone"
    board = sysfs.text_of(sysfs.ROOT / "sys/firmware/devicetree/base/model") if machine.is_jetson() else None
    return Machine(board or (device.gpu.name if device else _cpu_name()), _details(), _power_mode(), source), sensor


def _cpu_name() -> str:
    named = re.search(r"model name\s*: (.+)", sysfs.text_of(sysfs.ROOT / "proc/cpuinfo") or "")
    return named[1] if named else platform.processor() or platform.machine()


def _details() -> dict[str, str]:
    details = {
        "CPU": f"{_cpu_name()}, {psutil.cpu_count()} threads",
        "Memory": f"{psutil.virtual_memory().total / 2**30:.0f} GB",
        "System": machine.platform_name(),
    }
    release = sysfs.text_of(sysfs.ROOT / "etc/nv_tegra_release") or ""
    if l4t := re.search(r"R(\d+) \(release\), REVISION: ([\d.]+)", release):
        details["JetPack"] = f"{_JETPACK_OF_L4T.get(l4t[1], 'unknown')} (L4T {l4t[1]}.{l4t[2]})"
    details |= {"Python": platform.python_version(), "aeroedge": VERSION}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            details[library] = metadata.version(library)
    return details


def _power_mode() -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        answer = subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True, timeout=5, check=False).stdout
        return mode[1] if (mode := re.search(r"NV Power Mode: (\S+)", answer)) else None
    return None
