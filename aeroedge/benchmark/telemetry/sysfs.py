"""Linux's sensor files, as a Jetson lays them out. Any of them may be missing, offline or unreadable."""

from collections.abc import Mapping
from pathlib import Path

from aeroedge.benchmark.report import Reading

ROOT = Path("/")
OFFLINE_C = -256
_AGX_RAILS = ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0")  # its fourth, VDDQ, is a part of the last


def module_watts(rails_w: Mapping[str, float]) -> float | None:
    """A Nano's or NX's VDD_IN already holds its other rails. With a rail missing there is no total."""
    if "VDD_IN" in rails_w:
        return rails_w["VDD_IN"]
    return sum(rails_w[name] for name in _AGX_RAILS) if all(name in rails_w for name in _AGX_RAILS) else None


def text_of(path: Path) -> str | None:
    try:  # as bytes: a text read of an offline sensor raises TypeError
        return (path.read_bytes() or b"").decode(errors="replace").strip("\0 \n") or None
    except OSError:
        return None


def gpu_clock_range_mhz() -> tuple[float, float] | None:
    folder = _gpu_folder()
    least_mhz, most_mhz = (_number(folder and folder / name, 1e6) for name in ("min_freq", "max_freq"))
    return (least_mhz, most_mhz) if least_mhz and most_mhz else None


def floating_clock() -> str | None:
    """Words for a Jetson's GPU clock if its governor is free to move it, which makes timings unsteady."""
    least_mhz, most_mhz = gpu_clock_range_mhz() or (0, 0)
    return f"The GPU's clock floats between {least_mhz:.0f} and {most_mhz:.0f} MHz" if least_mhz < most_mhz else None


def _gpu_folder() -> Path | None:
    return next(ROOT.glob("sys/class/devfreq/17000000.g*"), None)


def _number(path: Path | None, unit: float) -> float | None:
    text = text_of(path) if path else None
    return int(text) / unit if text and text.removeprefix("-").isdecimal() else None


class SysfsSensor:
    def __init__(self) -> None:
        labels = sorted(ROOT.glob("sys/bus/i2c/drivers/ina3221/*/hwmon/hwmon*/in[123]_label"))
        self._rails = {
            name: [label.with_name(f"{kind}{label.name[2]}_input") for kind in ("in", "curr")]
            for label in labels
            if (name := text_of(label)) and name != "NC"
        }
        self._zones = {
            name.lower().split("-therm")[0]: kind.with_name("temp")
            for kind in sorted(ROOT.glob("sys/class/thermal/thermal_zone*/type"))
            if (name := text_of(kind))
        }
        self._cores = list(ROOT.glob("sys/devices/system/cpu/cpufreq/policy*/scaling_cur_freq"))
        self._gpu = _gpu_folder()

    def __call__(self) -> Reading:
        pairs = {name: [_number(path, 1000) for path in paths] for name, paths in self._rails.items()}
        rails_w = {name: round(v * a, 3) for name, (v, a) in pairs.items() if v is not None and a is not None}
        zones = {name: _number(path, 1000) for name, path in self._zones.items()}
        return Reading(
            watts=module_watts(rails_w),
            rails_w=rails_w,
            temperatures_c={name: heat for name, heat in zones.items() if heat is not None and heat > OFFLINE_C},
            cpu_mhz=max(filter(None, (_number(path, 1000) for path in self._cores)), default=None),
            gpu_mhz=_number(self._gpu and self._gpu / "cur_freq", 1e6),
            gpu_load=_number(self._gpu and self._gpu / "device" / "load", 1000),
        )
