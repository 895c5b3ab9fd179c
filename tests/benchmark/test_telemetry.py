"""Sensors, on file trees laid out as each board's."""

import os
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from aeroedge import InputError, read_tegrastats
from aeroedge.benchmark.report import Reading
from aeroedge.benchmark.telemetry import sysfs
from aeroedge.benchmark.telemetry.host import open_host
from aeroedge.benchmark.telemetry.nvml import nvml_sensor
from aeroedge.benchmark.telemetry.sampler import summarise
from aeroedge.benchmark.telemetry.tegrastats import newest_reading, parse_line
from tests.support.boards import AGX, NANO, lay_out, program

LINE = "RAM 9/99MB CPU [3%@729,9%@1510,off] GR3D_FREQ 40%@[612,0] gpu@50.5C CV0@-256C VDD_IN 7000mW/6000mW NC 0mW/0mW"


@pytest.mark.parametrize(("chips", "watts"), [(NANO, 10), (AGX, 15.5)])
def test_each_boards_total_counts_no_rail_twice(monkeypatch, chips, watts):
    lay_out(monkeypatch, chips)
    with ExitStack() as owner:
        machine, sensor = open_host(owner, None, None)
    assert (machine.name, machine.details["JetPack"], machine.power_mode) == ("Test Orin", "6 (L4T 36.4.3)", "15W")
    reading = sensor()
    assert (reading.watts, reading.gpu_mhz, reading.gpu_load, reading.cpu_mhz) == (watts, 612, 0.455, 1510.4)
    assert reading.temperatures_c == {"gpu": 51.5, "cpu": 48} and "NC" not in reading.rails_w


def test_an_unreadable_rail_leaves_no_total_and_is_not_zero(monkeypatch):
    lay_out(monkeypatch, AGX)
    sensor = sysfs.SysfsSensor()
    next(sysfs.ROOT.rglob("1-0040/*/*/curr2_input")).unlink()
    assert sensor().watts is None and set(sensor().rails_w) == {"VDD_GPU_SOC", "VIN_SYS_5V0", "VDDQ_VDD2_1V8AO"}


def test_with_its_files_hidden_a_board_is_read_through_tegrastats(monkeypatch):
    lay_out(monkeypatch, {})
    program("tegrastats", f'echo "{LINE}" > "$4"; exec sleep 60')
    with ExitStack() as owner:
        machine, sensor = open_host(owner, None, None)
        deadline = time.monotonic() + 20
        while sensor().watts is None and time.monotonic() < deadline:
            time.sleep(0.02)
        assert (machine.sensors, sensor().watts) == ("tegrastats", 7)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (LINE, {"watts": 7, "cpu_mhz": 1510, "gpu_mhz": 612, "gpu_load": 0.4, "temperatures_c": {"gpu": 50.5}}),
        ("GR3D_FREQ 0% tj@46.8C/47C VDD_IN 4694mW/1mW/2mW", {"watts": 4.694, "gpu_mhz": None, "gpu_load": 0}),
        ("EMC_FREQ 0%@2133 GR3D_FREQ 5%@305 GR3D2_FREQ 0%@0", {"gpu_mhz": 305, "watts": None, "cpu_mhz": None}),
        (
            "GR3D_FREQ @[1000,1000,1000] Tboard@32C",
            {"gpu_mhz": 1000, "gpu_load": None, "temperatures_c": {"tboard": 32}},
        ),
        (
            "VDD_GPU_SOC 2000mW/1mW VDD_CPU_CV 500mW/1mW VIN_SYS_5V0 4000mW/1mW VDDQ_VDD2_1V8AO 300mW/1mW",
            {"watts": 6.5},
        ),
    ],
)
def test_each_form_of_tegrastats(line, expected):
    assert {name: getattr(parse_line(line), name) for name in expected} == expected


@pytest.mark.parametrize(("log", "first_watts"), [("orin_nano_8gb_jp6", 5.971), ("agx_orin_64gb_a", 6.811)])
def test_real_logs(shared, log, first_watts):
    readings = read_tegrastats(shared / "tegrastats" / f"{log}.log")
    assert readings[0].watts == pytest.approx(first_watts)
    assert all(3 < one.watts < 60 and 30 < one.temperatures_c["tj"] < 90 for one in readings)


def test_a_log_gives_its_last_whole_line_until_it_stops():
    (log := Path("log")).write_bytes(f"{LINE}\r\n\r\nRAM 9/99MB VDD_IN 1".encode())
    assert newest_reading(log).watts == 7
    os.utime(log, (0, 0))
    with pytest.raises(InputError, match="no line from the last few seconds"), ExitStack() as owner:
        open_host(owner, None, log)


def test_nvml_gives_what_the_card_supports(monkeypatch):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    with nvml_sensor("no such bus") as sensor:
        assert sensor is None
    answers = {"HandleByPciBusId": 1, "PowerUsage": 120_000, "TotalEnergyConsumption": 5000, "Temperature": 70}
    answers |= {"ClockInfo": 1800, "MemoryInfo": SimpleNamespace(used=2e9), "CurrentClocksThrottleReasons": 0x21}
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", lambda *_, answer=answer: answer)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", unsupported)
    with nvml_sensor("bus") as sensor:
        assert sensor() == Reading(
            watts=120, energy_j=5, temperatures_c={"gpu": 70}, gpu_mhz=1800, gpu_memory_mb=2000, throttled=True
        )


def test_a_known_power_trace_is_recovered_and_the_energy_counter_goes_first():
    trace = [Reading(time_s=t, watts=5 if t < 11 else 11 + t % 2, rails_w={"a": 2}) for t in range(21)]
    assert (summarise(trace, 0, 10).watts, summarise(trace, 10, 19).watts) == (5, 11.5)
    assert (summarise(trace, 0, 10).rails_w, summarise(trace, 30, 40).watts) == ({"a": 2}, None)
    assert summarise([Reading(time_s=t, watts=1, energy_j=1000 + 40 * t) for t in range(9)], 0, 8).watts == 40
