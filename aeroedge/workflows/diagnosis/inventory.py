"""The checks of what this machine has: its board, drivers, libraries, devices and sensors."""

import importlib.util
import os
import platform
import re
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
_GSTREAMER_ELEMENTS = ("rtspsrc", "v4l2src", "decodebin", "videoconvert", "h264parse", "mp4mux")
_JETSON_GSTREAMER_ELEMENTS = ("nvvidconv", "nvv4l2decoder", "nvarguscamerasrc")
_FLIGHT_MODULES = ("pymavlink", "pyproj", "serial", "pyulog")
_SERIAL_PORT_PATTERNS = ("dev/ttyTHS*", "dev/ttyACM*", "dev/ttyUSB*")  # a Jetson's own UARTs, and two kinds of USB
# The ID in a line of nvpmodel.conf such as "< POWER_MODEL ID=2 NAME=MAXN_SUPER >". MAXN modes are the fastest.
_MAXN_MODE_ID = re.compile(r"^< *POWER_MODEL ID=(\d+) NAME=MAXN", re.MULTILINE)


def inventory(needs_tensorrt: bool) -> Checks:
    checks: Checks = {"Machine": _machine}
    if machine.is_jetson():
        checks |= {"JetPack": _jetpack, "Power mode": _power_mode, "Clocks": _clocks}
    checks["CUDA"] = _cuda
    if needs_tensorrt:
        checks["TensorRT"] = _tensorrt
    checks |= {
        "OpenCV": _opencv,
        "GStreamer": _gstreamer,
        "Cameras": _cameras,
        "Map positions": _flight,
        "Serial ports": _serial_ports,
        "Sensors": _sensors,
    }
    return checks


def _machine() -> Finding:
    hardware = identity.board_name() or identity.cpu_name()
    software = f"{machine.platform_name()}, Python {platform.python_version()}, NumPy {np.__version__}"
    return Finding("ok", f"{hardware}; {software}, aeroedge {VERSION}")


def _jetpack() -> Finding:
    version = identity.jetpack()
    if not version:
        fix = "In Docker, add: -v /etc/nv_tegra_release:/etc/nv_tegra_release:ro"
        return Finding("missing", "its version is hidden", fix)
    if identity.l4t_version() < _OLDEST_L4T:
        return Finding("failed", version, "Flash JetPack 6.1 or later, with NVIDIA's SDK Manager.")
    return Finding("ok", version)


def _power_mode() -> Finding:
    mode = identity.power_mode()
    if not mode:
        return Finding("missing", "nvpmodel does not answer", "Outside any container, run: nvpmodel -q")
    config = sysfs.text_of(sysfs.ROOT / "etc/nvpmodel.conf") or ""
    maxn_ids = _MAXN_MODE_ID.findall(config)
    if maxn_ids and not mode.startswith("MAXN"):
        return Finding("ok", mode, f"For full speed, if the supply allows: sudo nvpmodel -m {maxn_ids[-1]}")
    return Finding("ok", mode)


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
    device = open_device("torch-cuda")  # any backend but TensorRT gets the primary context; torch is not loaded
    from cuda.bindings import nvrtc

    from aeroedge.runtime.cuda.program import check_kernels_load

    check_kernels_load(device)
    _, nvrtc_major, nvrtc_minor = nvrtc.nvrtcVersion()
    versions = f"driver for CUDA {device.cuda_major}, NVRTC {nvrtc_major}.{nvrtc_minor}"
    return Finding("ok", f"{device.gpu.name}, compute capability {device.gpu.capability}; {versions}")


def _tensorrt() -> Finding:
    has_gpu = machine.has_nvidia_gpu()
    try:
        library = find_library(has_gpu)
    except DeviceError:
        if has_gpu:
            raise
        return Finding("missing", "not needed without a GPU", "With one: pip install '.[cuda13]' tensorrt")
    return Finding("ok", library.title)


def _opencv() -> Finding:
    try:
        return Finding("ok", importlib.import_module("cv2").__version__)
    except (ImportError, AttributeError) as error:  # an OpenCV that was built for another NumPy raises the second
        if machine.is_jetson():
            fix = "Make the environment with --system-site-packages, and in it run: pip install 'numpy<2'"
        else:
            fix = "pip install '.[opencv]'"
        return Finding("failed", first_line(error), fix)


def _gstreamer() -> Finding:
    try:
        version = gstreamer.load().version_string()
        gstreamer.load("GstVideo")
        if missing := _missing_elements(_GSTREAMER_ELEMENTS):
            return Finding("missing", f"{version} lacks {', '.join(missing)}", f"sudo apt install {gstreamer.PACKAGES}")
        missing = _missing_elements(_JETSON_GSTREAMER_ELEMENTS) if machine.is_jetson() else []
        if missing:
            fix = "sudo apt install nvidia-l4t-gstreamer && rm -rf ~/.cache/gstreamer-1.0"
            return Finding("missing", f"{version} lacks {', '.join(missing)}, so the CPU would decode", fix)
        return Finding("ok", f"{version}, encoding with {best_encoder()}")
    except DeviceError as error:
        return Finding("missing", "only cameras and streams need it", str(error))


def _missing_elements(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if not gstreamer.has_element(name)]


def _cameras() -> Finding:
    devices = sorted(sysfs.ROOT.glob("dev/video[0-9]*"))
    if not devices:
        fix = "Attach one, or give detect an rtsp:// address"
        if machine.is_jetson():
            fix += "; for CSI, run: sudo /opt/nvidia/jetson-io/jetson-io.py"
        return Finding("missing", "none is attached (network cameras are not searched for)", fix)
    names = [_camera_name(device) for device in devices]
    detail = ", ".join(f"/dev/{device.name} ({name})" for device, name in zip(devices, names, strict=True))
    has_csi_camera = any(name.startswith("vi-output") for name in names)
    has_argus_daemon = (sysfs.ROOT / "tmp/argus_socket").exists()
    if has_csi_camera and not has_argus_daemon:
        fix = "sudo systemctl restart nvargus-daemon; in Docker, add -v /tmp/argus_socket:/tmp/argus_socket"
        return Finding("missing", f"{detail}; the CSI cameras' daemon cannot be reached", fix)
    return _check_permissions(devices, detail, group="video")


def _camera_name(device: Path) -> str:
    return sysfs.text_of(sysfs.ROOT / "sys/class/video4linux" / device.name / "name") or "unnamed"


def _serial_ports() -> Finding:
    ports: list[Path] = []
    for pattern in _SERIAL_PORT_PATTERNS:
        ports += sysfs.ROOT.glob(pattern)
    if not ports:
        return Finding("ok", "none")
    detail = ", ".join(f"/dev/{port.name}" for port in sorted(ports))
    return _check_permissions(ports, detail, group="dialout")


def _check_permissions(devices: list[Path], detail: str, group: str) -> Finding:
    """`group` is the Unix group whose members may open such devices."""
    if all(os.access(device, os.R_OK | os.W_OK) for device in devices):
        return Finding("ok", detail)
    fix = f"sudo usermod -aG {group} $USER, and log in again"
    return Finding("missing", f"{detail}; this user may not open them", fix)


def _flight() -> Finding:
    missing = [name for name in _FLIGHT_MODULES if not importlib.util.find_spec(name)]
    if missing:
        return Finding("missing", f"no {', '.join(missing)}", "pip install '.[flight]'")
    return Finding("ok", "pymavlink, pyproj, pyserial and pyulog are installed")


def _sensors() -> Finding:
    read_sysfs = sysfs.SysfsSensor()
    reading = read_sysfs()
    if machine.is_jetson():
        fix = (
            "In a container, run tegrastats --logfile LOG on the host. "
            "Then run: aeroedge benchmark ENGINE --tegrastats LOG"
        )
    elif machine.has_nvidia_gpu():
        fix = "Check that nvidia-smi shows the card's power."
        try:
            reading = _read_nvml()
        except DeviceError as error:
            fix = str(error)
    else:
        fix = "Power is read only from a Jetson or an NVIDIA card."

    temperature = "temperature unavailable"
    if reading.temperatures_c:
        temperature = f"{max(reading.temperatures_c.values()):.0f} C"
    if reading.watts is None:
        return Finding("missing", f"power unavailable, {temperature}", fix)
    return Finding("ok", f"{reading.watts:.1f} W, {temperature}")


def _read_nvml() -> Reading:
    bus_id = open_device("torch-cuda").pci_bus_id()
    with nvml_sensor(bus_id) as read_sensor:
        return read_sensor() if read_sensor else Reading()
