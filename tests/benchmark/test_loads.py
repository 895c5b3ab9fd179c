"""Known answers, on a clock that only the test moves."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from aeroedge.benchmark import loads
from aeroedge.benchmark.report import Load, Machine, Reading, Result, Run, Window
from aeroedge.benchmark.startup import measure_startup
from aeroedge.benchmark.verdicts import verdicts


@pytest.fixture
def clock(monkeypatch):
    now_s = [0.0]
    fake = SimpleNamespace(perf_counter=lambda: now_s[0], sleep=lambda s: now_s.__setitem__(0, now_s[0] + s))
    monkeypatch.setattr(loads, "time", fake)
    return fake


def test_a_stall_drops_the_frames_that_it_covers_and_ages_the_next(clock):
    paced = loads.paced(lambda number: clock.sleep(0.39 if number == 10 else 0.02), 10, 5)
    assert (paced.frames, paced.dropped, paced.late) == (50, 2, 2)  # frame 13 waited 90 ms, and then took 20
    assert (paced.age.p50_ms, paced.age.worst_ms) == (20, 390)


def test_a_slow_detector_drops_what_it_cannot_take(clock):
    paced = loads.paced(lambda _: clock.sleep(0.1001), 30, 10)
    assert (paced.dropped, paced.late) == (200, 100)


def test_flat_out_and_the_soak_recover_an_injected_delay(clock):
    detector = SimpleNamespace(stream=lambda frames: (clock.sleep(0.008) for _ in frames))
    assert loads.flat_out_fps(detector, [0, 1], 2) == pytest.approx(125)
    started_s = clock.perf_counter()
    windows = list(loads.soak(lambda n: clock.sleep(0.01 if n < 500 else 0.02), 10, clock.perf_counter))
    assert (windows[0].p50_ms, windows[-1].p50_ms) == (10, 20) and 10 <= windows[-1].end_s - started_s < 10.3


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ({}, []),
        ({"drift": 0.05}, ["Latency drifts"]),
        ({"leak": 0.5}, ["Process memory grows"]),
        ({"slowing": 5}, ["It throttles"]),
        ({"flag": True}, ["It throttles"]),
    ],
)
def test_a_soak_names_its_fault(fault, said):
    drift, leak, slowing, flag = (fault.get(name, 0) for name in ("drift", "leak", "slowing", "flag"))
    readings = [
        Reading(time_s=t, process_mb=300 + leak * t + t % 3, cpu_mhz=1500 - slowing * t, throttled=flag and t == 7)
        for t in range(60)
    ]
    result = Result(name="", ran_with="", size_hw=(1, 1), engine_mb=1, soak_load=Load(0, 60, None, {}, *[None] * 3))
    result.soak = [Window(t, 30 if t == 58 else 10 + drift * t) for t in range(60)]
    run = Run(machine=Machine("", {}, None, ""), date="", command="", frames="", camera_fps=30, results=[result])
    run.readings = readings
    found = verdicts(run, result)
    assert len(found) == 4 and [one.text.split(":")[0] for one in found if one.is_good is False] == said


@pytest.mark.parametrize(
    ("cpu_fallback", "is_good", "said"), [(False, False, "Does not hold"), (True, None, "8.0 FPS")]
)
def test_a_slow_engine_fails_unless_it_is_on_the_cpu_for_lack_of_a_gpu(clock, cpu_fallback, is_good, said):
    result = Result(name="", ran_with="", size_hw=(1, 1), engine_mb=1, cpu_fallback=cpu_fallback, fps=8)
    result.paced = loads.paced(lambda _: clock.sleep(0.125), 30, 1)
    run = Run(machine=Machine("", {}, None, ""), date="", command="", frames="", camera_fps=30, results=[result])
    (verdict,) = verdicts(run, result)
    assert verdict.is_good is is_good and said in verdict.text


def test_a_new_process_starts_beside_a_checkout_called_aeroedge(cpu_engine):
    Path("aeroedge").mkdir()
    assert measure_startup(cpu_engine, lambda: SimpleNamespace(gpu_memory_mb=None), tile=False) is not None
