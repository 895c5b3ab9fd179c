"""Which machine this is."""

import platform
import re
import subprocess
from contextlib import suppress

from aeroedge.benchmark.telemetry import sysfs
from aeroedge.runtime import machine

_JETPACK_OF_L4T = {32: "4", 35: "5", 36: "6", 38: "7", 39: "7"}


def board_name() -> str | None:
    return sysfs.text_of(sysfs.ROOT / "sys/firmware/devicetree/base/model") if machine.is_jetson() else None


def cpu_name() -> str:
    named = re.search(r"model name\s*: (.+)", sysfs.text_of(sysfs.ROOT / "proc/cpuinfo") or "")
    if named:
        return named[1]
    return platform.processor() or platform.machine()


def l4t_version() -> tuple[int, ...]:
    """Empty where there is none, or a container hides it."""
    release = sysfs.text_of(sysfs.ROOT / "etc/nv_tegra_release") or ""
    found = re.search(r"R(\d+) \(release\), REVISION: (\d+(?:\.\d+)*)", release)
    return tuple(map(int, [found[1], *found[2].split(".")])) if found else ()


def jetpack() -> str | None:
    l4t = l4t_version()
    if not l4t:
        return None
    major = _JETPACK_OF_L4T.get(l4t[0], "unknown")
    return f"{major} (L4T {'.'.join(map(str, l4t))})"


def power_mode() -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        answer = subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True, timeout=5, check=False).stdout
        if mode := re.search(r"NV Power Mode: (\S+)", answer):
            return mode[1]
    return None
