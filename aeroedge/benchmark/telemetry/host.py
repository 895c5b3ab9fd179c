"""A report's account of this machine, and which of its sensors to read."""

import platform
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from aeroedge.benchmark.report import Machine, Reading
from aeroedge.benchmark.telemetry import identity, sysfs, tegrastats
from aeroedge.benchmark.telemetry.nvml import nvml_sensor
from aeroedge.core.errors import InputError
from aeroedge.core.prepared import Backend
from aeroedge.core.version import VERSION
from aeroedge.runtime import machine
from aeroedge.runtime.backends.select import open_device

if TYPE_CHECKING:
    from aeroedge.runtime.cuda.driver import Device

Sensor = Callable[[], Reading]
_LIBRARIES = ("tensorrt", "tensorrt-rtx-cu13", "onnxruntime", "onnxruntime-gpu", "openvino", "torch", "cuda-bindings")


def open_host(owner: ExitStack, gpu_backend: Backend | None, log: Path | None) -> tuple[Machine, Sensor]:
    device = open_device(gpu_backend) if gpu_backend else None
    sensor, sensor_name = _open_sensor(owner, device, log)
    name = identity.board_name()
    if not name:
        name = device.gpu.name if device else identity.cpu_name()
    return Machine(name=name, details=_details(), power_mode=identity.power_mode(), sensors=sensor_name), sensor


def _open_sensor(owner: ExitStack, device: "Device | None", log: Path | None) -> tuple[Sensor, str]:
    """The best source of readings, and what a report calls it."""
    if log:
        if tegrastats.newest_reading(log) == Reading():
            raise InputError(f"{log} has no line from the last few seconds. First start: tegrastats --logfile {log}")
        return partial(tegrastats.newest_reading, log), "a tegrastats log"

    sensor_files = sysfs.SysfsSensor()
    if machine.is_jetson():
        program = shutil.which("tegrastats")
        if program and sensor_files().watts is None:
            own_log = owner.enter_context(tegrastats.live_log(program))
            return partial(tegrastats.newest_reading, own_log), "tegrastats"
    elif device:
        card = owner.enter_context(nvml_sensor(device.pci_bus_id()))
        if card:
            return card, "NVML, for the card alone"
    return sensor_files, "the system's sensor files"


def _details() -> dict[str, str]:
    details = {
        "CPU": f"{identity.cpu_name()}, {psutil.cpu_count()} threads",
        "Memory": f"{psutil.virtual_memory().total / 2**30:.0f} GB",
        "System": machine.platform_name(),
    }
    if jetpack := identity.jetpack():
        details["JetPack"] = jetpack
    details |= {"Python": platform.python_version(), "aeroedge": VERSION}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            details[library] = metadata.version(library)
    return details
