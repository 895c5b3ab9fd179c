"""A report's account of this machine, and which of its sensors to read."""

import platform
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from importlib import metadata
from pathlib import Path

import psutil

from aeroedge.benchmark.report import Machine, Reading
from aeroedge.benchmark.telemetry import identity, sysfs, tegrastats
from aeroedge.benchmark.telemetry.nvml import nvml_sensor
from aeroedge.core.errors import InputError
from aeroedge.core.prepared import Backend
from aeroedge.core.version import VERSION
from aeroedge.runtime import machine
from aeroedge.runtime.backends.select import open_device

Sensor = Callable[[], Reading]
_LIBRARIES = ("tensorrt", "tensorrt-rtx-cu13", "onnxruntime", "onnxruntime-gpu", "openvino", "torch", "cuda-bindings")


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
    name = identity.board_name() or (device.gpu.name if device else identity.cpu_name())
    return Machine(name, _details(), identity.power_mode(), source), sensor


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
