"""Linux's sensor files, as a Jetson lays them out. Any of them may be missing, offline or unreadable."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from aeroedge.benchmark.report import Reading

ROOT = Path("/")
OFFLINE_C = -256  # what a thermal zone reads while its hardware is off
_AGX_RAILS = ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0")  # its fourth, VDDQ, is a part of the last


def module_watts(rails_w: Mapping[str, float]) -> float | None:
    """A Nano's or NX's VDD_IN already holds its other rails. With a rail missing there is no total."""
    if "VDD_IN" in rails_w:
        return rails_w["VDD_IN"]
    if all(name in rails_w for name in _AGX_RAILS):
        return sum(rails_w[name] for name in _AGX_RAILS)
    return None


def text_of(path: Path) -> str | None:
    try:
        content = path.read_bytes() or b""  # an offline sensor gives None, on which a text read raises TypeError
    except OSError:
        return None
    return content.decode(errors="replace").strip("\0 \n") or None


def gpu_clock_range_mhz() -> tuple[float, float] | None:
    folder = _gpu_folder()
    if not folder:
        return None
    min_mhz = _read_number(folder / "min_freq", divisor=1e6)
    max_mhz = _read_number(folder / "max_freq", divisor=1e6)
    return (min_mhz, max_mhz) if min_mhz and max_mhz else None


def floating_clock() -> str | None:
    """Words for a Jetson's GPU clock if its governor is free to move it, which makes timings unsteady."""
    min_mhz, max_mhz = gpu_clock_range_mhz() or (0, 0)
    return f"The GPU's clock floats between {min_mhz:.0f} and {max_mhz:.0f} MHz" if min_mhz < max_mhz else None


def _gpu_folder() -> Path | None:
    return next(ROOT.glob("sys/class/devfreq/17000000.g*"), None)


def _read_number(path: Path, divisor: float) -> float | None:
    text = text_of(path)
    if text and text.removeprefix("-").isdecimal():
        return int(text) / divisor
    return None


class _Rail(NamedTuple):
    millivolts_file: Path
    milliamps_file: Path


def _find_rails() -> dict[str, _Rail]:
    rails = {}
    for label_file in sorted(ROOT.glob("sys/bus/i2c/drivers/ina3221/*/hwmon/hwmon*/in[123]_label")):
        name = text_of(label_file)
        channel = label_file.name[2]
        if name and name != "NC":  # not connected
            rails[name] = _Rail(
                label_file.with_name(f"in{channel}_input"), label_file.with_name(f"curr{channel}_input")
            )
    return rails


def _find_thermal_zones() -> dict[str, Path]:
    zones = {}
    for type_file in sorted(ROOT.glob("sys/class/thermal/thermal_zone*/type")):
        if name := text_of(type_file):  # such as cpu-thermal, or CPU-therm on older boards
            zones[name.lower().split("-therm")[0]] = type_file.with_name("temp")
    return zones


class SysfsSensor:
    def __init__(self) -> None:
        self._rails = _find_rails()
        self._zones = _find_thermal_zones()
        self._core_clocks = list(ROOT.glob("sys/devices/system/cpu/cpufreq/policy*/scaling_cur_freq"))
        self._gpu = _gpu_folder()

    def __call__(self) -> Reading:
        rails_w = self._rails_w()
        cores_mhz = [_read_number(path, divisor=1000) for path in self._core_clocks]
        reading = Reading(
            watts=module_watts(rails_w),
            rails_w=rails_w,
            temperatures_c=self._temperatures_c(),
            cpu_mhz=max((mhz for mhz in cores_mhz if mhz), default=None),
        )
        if self._gpu:
            reading.gpu_mhz = _read_number(self._gpu / "cur_freq", divisor=1e6)
            reading.gpu_load = _read_number(self._gpu / "device" / "load", divisor=1000)
        return reading

    def _rails_w(self) -> dict[str, float]:
        rails_w = {}
        for name, rail in self._rails.items():
            volts = _read_number(rail.millivolts_file, divisor=1000)
            amps = _read_number(rail.milliamps_file, divisor=1000)
            if volts is not None and amps is not None:
                rails_w[name] = round(volts * amps, 3)
        return rails_w

    def _temperatures_c(self) -> dict[str, float]:
        temperatures_c = {}
        for name, path in self._zones.items():
            temperature_c = _read_number(path, divisor=1000)
            if temperature_c is not None and temperature_c > OFFLINE_C:
                temperatures_c[name] = temperature_c
        return temperatures_c
