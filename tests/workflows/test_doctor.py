from pathlib import Path

import pytest

from aeroedge import doctor
from aeroedge.workflows.diagnosis import inventory
from tests.support import boards


def states(findings):
    return {name: one.state for name, one in findings.items()}


def test_a_machine_with_no_gpu_fails_nothing_and_builds_for_its_cpu():
    findings = doctor("report.txt")
    assert (findings["CUDA"].state, findings["CPU engine"].state) == ("missing", "ok")
    assert "failed" not in states(findings).values() and "CPU engine: ok" in Path("report.txt").read_text()


def test_a_jetson_is_described_and_each_lack_has_its_command(monkeypatch):
    boards.lay_out(monkeypatch, boards.NANO)
    for name, text in {
        "etc/nvpmodel.conf": "# < POWER_MODEL ID=9 NAME=MAXN >\n< POWER_MODEL ID=0 NAME=15W >\n"
        "< POWER_MODEL ID=2 NAME=MAXN_SUPER >",
        "dev/video0": "",
        "dev/ttyTHS1": "",
        "sys/class/video4linux/video0/name": "vi-output, imx219 9-0010",
    }.items():
        Path("board", name).parent.mkdir(parents=True, exist_ok=True)
        Path("board", name).write_text(text)
    monkeypatch.setattr(inventory.os, "access", lambda *_: False)
    checks = inventory.inventory(needs_tensorrt=False)
    found = {
        name: checks[name]() for name in ("Machine", "JetPack", "Power mode", "Cameras", "Serial ports", "Sensors")
    }
    assert found["Machine"].detail.startswith("Test Orin;") and found["JetPack"].detail == "6 (L4T 36.4.3)"
    assert found["Power mode"].detail == "15W" and found["Power mode"].fix.endswith("sudo nvpmodel -m 2")
    assert "imx219" in found["Cameras"].detail and "restart nvargus-daemon" in found["Cameras"].fix
    assert "usermod -aG dialout" in found["Serial ports"].fix and found["Sensors"].detail == "10.0 W, 52 C"
    assert "cannot be read" in checks["Clocks"]().detail
    for least_hz, state in [(306_000_000, "missing"), (612_000_000, "ok")]:
        Path("board/sys/class/devfreq/17000000.gpu/min_freq").write_text(str(least_hz))
        Path("board/sys/class/devfreq/17000000.gpu/max_freq").write_text("612000000")
        assert checks["Clocks"]().state == state and ("jetson_clocks" in checks["Clocks"]().fix) == (state != "ok")
    Path("board/etc/nv_tegra_release").write_text("# R36 (release), REVISION: 3.0, GCID: 1")
    assert checks["JetPack"]().state == "failed"


def test_a_check_that_brings_python_down_is_named_in_the_report(monkeypatch):
    def crash():
        raise KeyboardInterrupt

    monkeypatch.setattr(inventory, "_opencv", crash)
    with pytest.raises(KeyboardInterrupt):
        doctor("report.txt")
    assert Path("report.txt").read_text().splitlines()[-1].startswith("OpenCV: failed: this check did not finish")
