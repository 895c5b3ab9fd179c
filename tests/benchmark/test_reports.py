import json
import mmap
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from aeroedge import Detector, InputError, benchmark_engines, evaluate
from aeroedge.benchmark import harness
from aeroedge.benchmark.report import read_report
from aeroedge.benchmark.verdicts import verdicts
from aeroedge.video.outputs.ffmpeg_encoder import write_video
from tests.support.boards import NANO, lay_out
from tests.support.pictures import scene

QUICK = {"calls": 4, "seconds": 0.05}


def test_a_boards_report_has_its_watts_and_accuracy_and_names_stay_text(cpu_engine, val, monkeypatch):
    lay_out(monkeypatch, NANO)
    monkeypatch.setattr(harness, "measure_startup", lambda *_: None)
    engine = shutil.copytree(cpu_engine, "<img src=x>|$\\a$")
    run = benchmark_engines(engine, "out", data=val, calls=4, seconds=1, camera_fps=1).runs[0]
    (result,) = run.results
    assert (run.idle.watts, result.watts, result.flat_out.hottest_c) == (10, 10, 51.5)
    assert result.map50_95 == evaluate(cpu_engine, val).map50_95
    assert list(result.stages_ms) == ["preprocess", "network", "decode"]
    page, markdown = (Path("out", name).read_text() for name in ("report.html", "report.md"))
    assert "<img src=x>" not in page and "&lt;img src=x&gt;" in page and r"\<img src=x\>\|" in markdown
    for text in ("Holds 1 FPS at 10.0 W.", "The power mode 15W caps", "Power over the run", "VDD_SOC"):
        assert text in page
    assert "://" not in page, "it is not self-contained"


def test_budgets_set_the_exit_status_and_reports_merge(cpu_engine, frames_folder):
    def status(*words):
        command = [sys.executable, "-m", "aeroedge", "benchmark", *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    first = status(cpu_engine, "-o", "a", "--source", frames_folder, "--calls", 4, "--seconds", 0.05, "--min-fps", 0.01)
    assert first.returncode == 0 and read_report(Path("a/report.json")).runs[0].results[0].startup.process_mb > 20
    other = json.loads(Path("a/report.json").read_text())
    other["runs"][0]["machine"]["name"], other["runs"][0]["results"][0]["flat_out"]["watts"] = "Orin", None
    Path("other.json").write_text(json.dumps(other))
    merged = status("a", "other.json", "-o", "both", "--max-watts", 15, "--max-p99-ms", 1e-6)
    assert merged.returncode == 3 and "2. engine on Orin: power in watts is unavailable" in merged.stderr
    assert len(read_report(Path("both/report.json")).over_budget) == 4


def test_an_injected_delay_and_leak_are_found_and_an_interrupted_soak_is_kept(cpu_engine, frames_folder, monkeypatch):
    call, leaked, soaking = Detector.__call__, [], []

    def faulty(detector, image):
        time.sleep(0.02)
        if soaking:  # new pages, since a leak on the heap would first fill what earlier tests have freed
            leaked.append(mmap.mmap(-1, 500_000, mmap.MAP_PRIVATE))
            leaked[-1].write(b"x" * 500_000)
        return call(detector, image)

    def progress(step, done, total):
        soaking.extend([done] * step.startswith("Soaking"))
        if len(leaked) > 150:
            raise KeyboardInterrupt

    monkeypatch.setattr(Detector, "__call__", faulty)
    with pytest.raises(KeyboardInterrupt):
        benchmark_engines(cpu_engine, "out", source=frames_folder, duration=12, progress=progress, **QUICK)
    (run,) = read_report(Path("out/report.json")).runs
    assert run.interrupted and min(run.results[0].times_ms) >= 20
    assert any(one.text.startswith("Process memory grows") for one in verdicts(run, run.results[0]))


@pytest.mark.parametrize("given", [{"calls": 0}, {"camera_fps": float("nan")}, {"duration": -1}, {"max_watts": 0}])
def test_bad_numbers(cpu_engine, given):
    with pytest.raises(InputError, match="must be above 0"):
        benchmark_engines(cpu_engine, "out", **given)
    assert not Path("out").exists()


def test_tiles_and_focus_are_timed_with_their_passes(cpu_engine, val, monkeypatch):
    monkeypatch.setattr(harness, "measure_startup", lambda *_: None)
    (tiled,) = benchmark_engines(cpu_engine, "tiled", data=val, tile=True, **QUICK).runs[0].results
    assert tiled.passes == 10 and tiled.map50_95 == evaluate(cpu_engine, val, tile=True).map50_95
    write_video(Path("clip.mp4"), [scene()] * 3)
    run = benchmark_engines(cpu_engine, "focused", source="clip.mp4", focus=3, **QUICK).runs[0]
    (focused,) = read_report(Path("focused/report.json")).runs[0].results
    assert "--focus 3" in run.command and focused.passes == 3 and 0.3 < focused.focus.share_of_all_tiles <= 1
    assert "One pass's network" in Path("focused/report.md").read_text().replace("\\", "")
    for wrong, message in [({"focus": "auto"}, "give a number"), ({"focus": 3, "data": val}, "holds stills")]:
        with pytest.raises(InputError, match=message):
            benchmark_engines(cpu_engine, **wrong)
