"""A Jetson's sensor files, under the current folder."""

import os
from pathlib import Path

from aeroedge.benchmark.telemetry import sysfs
from aeroedge.runtime import machine

NANO = {"1-0040": {"VDD_IN": 10, "VDD_CPU_GPU_CV": 4, "VDD_SOC": 2}}
AGX = {"1-0040": {"VDD_GPU_SOC": 8, "VDD_CPU_CV": 2.5, "VIN_SYS_5V0": 5}, "1-0041": {"NC": 0, "VDDQ_VDD2_1V8AO": 1}}


def lay_out(monkeypatch, chips):
    files = {
        "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 1",
        "sys/firmware/devicetree/base/model": "Test Orin\0",
        "sys/class/devfreq/17000000.gpu/cur_freq": 612_000_000,
        "sys/class/devfreq/17000000.gpu/device/load": 455,
        "sys/devices/system/cpu/cpufreq/policy0/scaling_cur_freq": 729_600,
        "sys/devices/system/cpu/cpufreq/policy4/scaling_cur_freq": 1_510_400,
        "sys/class/thermal/thermal_zone9/type": "soc0-thermal",
        "sys/class/thermal/thermal_zone9/temp/unreadable": "",
    }
    for zone, (kind, heat) in enumerate({"gpu-thermal": 51_500, "CPU-therm": 48_000, "cv0-thermal": -256_000}.items()):
        files |= {f"sys/class/thermal/thermal_zone{zone}/{name}": x for name, x in (("type", kind), ("temp", heat))}
    for chip, rails in chips.items():
        for at, (rail, watts) in [*enumerate(rails.items(), 1), (7, ("Sum of shunt voltages", 1))]:
            values = {f"in{at}_label": rail, f"in{at}_input": 5000, f"curr{at}_input": int(watts * 200)}
            files |= {f"sys/bus/i2c/drivers/ina3221/{chip}/hwmon/hwmon1/{name}": x for name, x in values.items()}
    root = Path("board").resolve()
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{value}\n")
    program("nvpmodel", "echo 'NV Power Mode: 15W'; echo 0")
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:{os.environ['PATH']}")
    monkeypatch.setattr(sysfs, "ROOT", root)
    monkeypatch.setattr(machine, "JETSON_MARKS", [root / "etc/nv_tegra_release"])


def program(name, script):
    Path("bin").mkdir(exist_ok=True)
    Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
    Path("bin", name).chmod(0o755)
