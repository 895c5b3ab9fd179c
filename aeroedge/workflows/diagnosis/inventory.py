"""What this machine has."""

import importlib.util
import os
import platform
import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from aeroedge.benchmark.report import Reading
from aeroedge.benchmark.telemetry import identity, sysfs
from aeroedge.benchmark.telemetry.nvml import nvml_sensor
from aeroedge.core.errors import DeviceError, first_line
from aeroedge.core.version import VERSION
from aeroedge.runtime import machine
from aeroedge.runtime.backends.select import open_device
from aeroedge.runtime.backends.tensorrt_library import find_library
from aeroedge.video import gstreamer
from aeroedge.video.outputs.gstreamer_encoder import best_encoder
from aeroedge.workflows.diagnosis.finding import Checks, Finding

_OLDEST_L4T = (36, 4)  # JetPack 6.1
_ELEMENTS = ("rtspsrc", "v4l2src", "decodebin", "videoconvert", "h264parse", "mp4mux")
_JETSON_ELEMENTS = ("nvvidconv", "nvv4l2decoder", "nvarguscamerasrc")


def inventory(needs_tensorrt: bool) -> Checks:
    checks: Checks = {"Machine": _machine}
    if machine.is_jetson():
        checks |= {"JetPack": _jetpack, "Power mode": _power_mode, "Clocks": _clocks}
    checks["CUDA"] = _cuda
    if needs_tensorrt:
        checks["TensorRT"] = _tensorrt
    checks |= {"OpenCV": _opencv, "GStreamer": _gstreamer, "Cameras": _cameras}
    return checks | {"Map positions": _flight, "Serial ports": _serial_ports, "Sensors": _sensors}


def _machine() -> Finding:
    software = f"{machine.platform_name()}, Python {platform.python_version()}, NumPy {np.__version__}"
    return Finding("ok", f"{identity.board_name() or identity.cpu_name()}; {software}, aeroedge {VERSION}")


def _jetpack() -> Finding:
    if not (name := identity.jetpack()):
        return Finding(
            "missing", "its version is hidden", "In Docker, add: -v /etc/nv_tegra_release:/etc/nv_tegra_release:ro"
        )
    if identity.l4t_version() < _OLDEST_L4T:
        return Finding("failed", name, "Flash JetPack 6.1 or later, with NVIDIA's SDK Manager.")
    return Finding("ok", name)


def _power_mode() -> Finding:
    if not (mode := identity.power_mode()):
        return Finding("missing", "nvpmodel does not answer", "Outside any container, run: nvpmodel -q")
    modes = re.findall(
        r"(?m)^< *POWER_MODEL ID=(\d+) NAME=(MAXN\w*)", sysfs.text_of(sysfs.ROOT / "etc/nvpmodel.conf") or ""
    )
    faster = modes and not mode.startswith("MAXN")
    return Finding(
        "ok", mode, f"For full speed, if the supply allows: sudo nvpmodel -m {modes[-1][0]}" if faster else ""
    )


def _clocks() -> Finding:
    if clock := sysfs.floating_clock():
        return Finding("missing", clock, "Before you build or benchmark, run: sudo jetson_clocks")
    if sysfs.gpu_clock_range_mhz():
        return Finding("ok", "the GPU's clock is fixed")
    return Finding("missing", "the GPU's clock cannot be read", "Outside any container, run: sudo jetson_clocks --show")


def _cuda() -> Finding:
    if not machine.has_nvidia_gpu():
        fix = "If there is one, install its driver (sudo ubuntu-drivers install); in Docker, add --runtime nvidia."
        return Finding("missing", "no NVIDIA GPU was found, so engines run on the CPU", fix)
    device = open_device("torch-cuda")  # in the primary context
    from cuda.bindings import nvrtc

    from aeroedge.runtime.cuda.driver import current
    from aeroedge.runtime.cuda.program import Program

    with current(device.context), ExitStack() as owner:
        Program(owner, device)
    gpu, (_, major, minor) = device.gpu, nvrtc.nvrtcVersion()
    versions = f"driver for CUDA {device.cuda_major}, NVRTC {major}.{minor}"
    return Finding("ok", f"{gpu.name}, compute capability {gpu.capability}; {versions}")


def _tensorrt() -> Finding:
    try:
        return Finding("ok", find_library(machine.has_nvidia_gpu()).title)
    except DeviceError:
        if machine.has_nvidia_gpu():
            raise
        return Finding("missing", "not needed without a GPU", "With one: pip install '.[cuda13]' tensorrt")


def _opencv() -> Finding:
    try:
        return Finding("ok", importlib.import_module("cv2").__version__)
    except (ImportError, AttributeError) as error:  # the second is from one that was built for another NumPy
        on_board = "Make the environment with --system-site-packages, and in it run: pip install 'numpy<2'"
        return Finding("failed", first_line(error), on_board if machine.is_jetson() else "pip install '.[opencv]'")


def _gstreamer() -> Finding:
    try:
        version = gstreamer.load().version_string()
        gstreamer.load("GstVideo")
        if lacking := [name for name in _ELEMENTS if not gstreamer.has_element(name)]:
            return Finding("missing", f"{version} lacks {', '.join(lacking)}", f"sudo apt install {gstreamer.PACKAGES}")
        if machine.is_jetson() and (lacking := [name for name in _JETSON_ELEMENTS if not gstreamer.has_element(name)]):
            fix = "sudo apt install nvidia-l4t-gstreamer && rm -rf ~/.cache/gstreamer-1.0"
            return Finding("missing", f"{version} lacks {', '.join(lacking)}, so the CPU would decode", fix)
        return Finding("ok", f"{version}, encoding with {best_encoder()}")
    except DeviceError as error:
        return Finding("missing", "only cameras and streams need it", str(error))


def _cameras() -> Finding:
    devices = sorted(sysfs.ROOT.glob("dev/video[0-9]*"))
    if not devices:
        csi = "; for CSI, run: sudo /opt/nvidia/jetson-io/jetson-io.py" * machine.is_jetson()
        return Finding(
            "missing",
            "none is attached (network cameras are not searched for)",
            f"Attach one, or give detect an rtsp:// address{csi}",
        )
    names = [sysfs.text_of(sysfs.ROOT / "sys/class/video4linux" / path.name / "name") or "unnamed" for path in devices]
    detail = ", ".join(f"/dev/{path.name} ({name})" for path, name in zip(devices, names, strict=True))
    if any(name.startswith("vi-output") for name in names) and not (sysfs.ROOT / "tmp/argus_socket").exists():
        fix = "sudo systemctl restart nvargus-daemon; in Docker, add -v /tmp/argus_socket:/tmp/argus_socket"
        return Finding("missing", f"{detail}; the CSI cameras' daemon cannot be reached", fix)
    return _if_usable(devices, detail, "video")


def _serial_ports() -> Finding:
    ports = sorted(path for kind in ("THS", "ACM", "USB") for path in sysfs.ROOT.glob(f"dev/tty{kind}*"))
    return _if_usable(ports, ", ".join(f"/dev/{port.name}" for port in ports) or "none", "dialout")


def _if_usable(devices: list[Path], detail: str, group: str) -> Finding:
    if all(os.access(path, os.R_OK | os.W_OK) for path in devices):
        return Finding("ok", detail)
    return Finding(
        "missing", f"{detail}; this user may not open them", f"sudo usermod -aG {group} $USER, and log in again"
    )


def _flight() -> Finding:
    if lacking := [name for name in ("pymavlink", "pyproj", "serial", "pyulog") if not importlib.util.find_spec(name)]:
        return Finding("missing", f"no {', '.join(lacking)}", "pip install '.[flight]'")
    return Finding("ok", "pymavlink, pyproj, pyserial and pyulog are installed")


def _sensors() -> Finding:
    reading, fix = sysfs.SysfsSensor()(), "Power is read only from a Jetson or an NVIDIA card."
    if machine.is_jetson():
        fix = "In a container, run tegrastats --logfile LOG on the host, and give benchmark --tegrastats LOG."
    elif machine.has_nvidia_gpu():
        try:
            with nvml_sensor(open_device("torch-cuda").pci_bus_id()) as sensor:
                reading, fix = sensor() if sensor else Reading(), "Check that nvidia-smi shows the card's power."
        except DeviceError as error:
            fix = str(error)
    power = "power unavailable" if reading.watts is None else f"{reading.watts:.1f} W"
    heat = f"{max(reading.temperatures_c.values()):.0f} C" if reading.temperatures_c else "heat unavailable"
    return Finding("missing", f"{power}, {heat}", fix) if reading.watts is None else Finding("ok", f"{power}, {heat}")
