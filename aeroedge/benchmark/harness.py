"""Taking every measurement of some engines, in order, into a Run."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from aeroedge.benchmark import loads
from aeroedge.benchmark.report import FocusResult, Result, Run, Spread
from aeroedge.benchmark.runners import FocusRunner, Runner
from aeroedge.benchmark.stages import CpuStages
from aeroedge.benchmark.startup import measure_startup
from aeroedge.benchmark.telemetry.host import Sensor
from aeroedge.benchmark.telemetry.sampler import Sampler
from aeroedge.benchmark.timing import time_interleaved
from aeroedge.core.files import as_utf8
from aeroedge.core.frame import Frame
from aeroedge.core.manifest import BLOB, MODEL, PLAN, EngineFolder
from aeroedge.core.progress import Progress
from aeroedge.core.stamp import Stamp
from aeroedge.runtime.backends.select import CPU_BACKENDS
from aeroedge.runtime.detector import DEFAULT_OPTIONS
from aeroedge.video.outputs.lines import json_line

if TYPE_CHECKING:
    from aeroedge.benchmark.gpu_stages import GpuStages

_CALLS_PER_STAGE_TIMING = 4  # the stages get a quarter as many calls as the latency
_IDLE_SHARE = 0.5  # of `seconds`: how long the sensors are read with nothing running
_SOAK_PROGRESS_UNITS = 1000


def blank_result(folder: EngineFolder) -> Result:
    manifest = folder.manifest
    contract = manifest.contract
    traits = [manifest.backend, manifest.precision.upper()]
    if contract.head.is_sparse:
        traits.append("sparse")
    if contract.batch > 1:
        traits.append(f"batch {contract.batch}")
    loaded_file = next(name for name in (PLAN, BLOB, MODEL) if name in manifest.sha256)
    return Result(
        name=as_utf8(folder.path.resolve().name),
        ran_with=", ".join(traits),
        size_hw=contract.input.size_hw,
        engine_mb=round(folder.file(loaded_file).stat().st_size / 1e6, 2),
        cpu_fallback=manifest.cpu_fallback,
    )


class _Engine(NamedTuple):
    folder: EngineFolder
    runner: Runner
    result: Result


@dataclass(frozen=True)
class Harness:
    run: Run  # it has a blank result for each folder, and is filled in as far as the measuring gets
    folders: Sequence[EngineFolder]
    frames: Sequence[Frame]
    sensor: Sensor
    progress: Progress
    tile: bool | None = None
    focus: int | None = None

    def measure(self, calls: int, seconds: float, soak_s: float | None) -> None:
        with ExitStack() as owner:
            engines = [
                _Engine(folder, self._open(owner, folder), result)
                for folder, result in zip(self.folders, self.run.results, strict=True)
            ]
            sampler = owner.enter_context(Sampler(self.sensor))
            self.run.readings = sampler.readings
            owner.callback(self._record_sampling_cost, sampler)

            with self._step("Reading the sensors at rest"):
                time.sleep(_IDLE_SHARE * seconds)
            self.run.idle = sampler.load_since(0)
            with self._step("Timing frames"):
                self._time_frames(engines, calls)
            for number, engine in enumerate(engines, 1):
                with self._step(f"Running engine {number} flat out, then paced"):
                    self._run_under_load(engine, sampler, seconds)
            with self._step("Starting new processes"):
                for folder, runner, result in engines:
                    result.startup = measure_startup(folder.path, self.sensor, runner.detector.tile)
            if soak_s:
                sampler.slow_down_for(soak_s * len(engines))
                for number, engine in enumerate(engines, 1):
                    self._soak(f"Soaking engine {number}", engine, sampler, soak_s)

    def _open(self, owner: ExitStack, folder: EngineFolder) -> Runner:
        if self.focus:
            return FocusRunner(owner, folder.path, self.frames, self.focus, self.run.camera_fps)
        return Runner(owner, folder.path, self.frames, self.tile)

    def _record_sampling_cost(self, sampler: Sampler) -> None:
        self.run.sampling_share = round(sampler.share_of_a_core, 5)

    @contextmanager
    def _step(self, title: str) -> Iterator[None]:
        self.progress(title, 0, None)
        yield
        self.progress(title, 1, 1)

    def _time_frames(self, engines: list[_Engine], calls: int) -> None:
        """All engines take turns in one loop, each with its bare network beside it."""
        with ExitStack() as owner:
            all_stages = [self._open_stages(owner, engine) for engine in engines]
            contenders: dict[str, Callable[[int], object]] = {}
            for index, (engine, stages) in enumerate(zip(engines, all_stages, strict=True)):
                contenders[f"{index}"] = engine.runner
                for name, call in stages.beside.items():
                    contenders[f"{index}/{name}"] = call
            times_ms = time_interleaved(contenders, calls)

            for index, (engine, stages) in enumerate(zip(engines, all_stages, strict=True)):
                result = engine.result
                result.times_ms = times_ms[f"{index}"].round(4).tolist()
                result.latency = Spread.of(times_ms[f"{index}"])
                result.beside_ms = {name: Spread.of(times_ms[f"{index}/{name}"]).p50_ms for name in stages.beside}
                result.stages_ms = _median_stages_ms(stages, math.ceil(calls / _CALLS_PER_STAGE_TIMING))
                self._describe_output(engine)

    def _describe_output(self, engine: _Engine) -> None:
        _, runner, result = engine
        result.passes = runner.passes
        line_bytes = []
        for number, frame in enumerate(self.frames):
            line = json_line(Stamp.of(frame), runner(number), runner.detector.class_names)
            line_bytes.append(len(line))
        result.result_bytes_per_s = round(float(np.mean(line_bytes)) * self.run.camera_fps)
        if isinstance(runner, FocusRunner):
            result.focus = FocusResult(runner.share_of_all_tiles(), round(runner.focus.longest_unseen_s, 3))

    def _open_stages(self, owner: ExitStack, engine: _Engine) -> "CpuStages | GpuStages":
        folder, runner, _ = engine
        if runner.detector.backend in CPU_BACKENDS:
            return CpuStages(folder, runner.frames_of_one_pass(), DEFAULT_OPTIONS)
        from aeroedge.benchmark.gpu_stages import GpuStages  # it needs the CUDA bindings

        return GpuStages(owner, folder, runner.detector, runner.frames_of_one_pass(), DEFAULT_OPTIONS)

    def _run_under_load(self, engine: _Engine, sampler: Sampler, seconds: float) -> None:
        _, runner, result = engine
        start_s = sampler.now_s()
        result.fps = round(runner.flat_out_fps(seconds), 2)
        result.flat_out = sampler.load_since(start_s)

        start_s = sampler.now_s()
        result.paced = loads.paced(runner, self.run.camera_fps, seconds)
        result.paced_load = sampler.load_since(start_s)

    def _soak(self, title: str, engine: _Engine, sampler: Sampler, seconds: float) -> None:
        start_s = sampler.now_s()
        try:
            for window in loads.soak(engine.runner, seconds, sampler.now_s):
                engine.result.soak.append(window)
                share_done = min((window.end_s - start_s) / seconds, 1)
                self.progress(title, int(share_done * _SOAK_PROGRESS_UNITS), _SOAK_PROGRESS_UNITS)
        finally:
            engine.result.soak_load = sampler.load_since(start_s)


def _median_stages_ms(stages: "CpuStages | GpuStages", calls: int) -> dict[str, float]:
    timings = [stages.time_ms(number) for number in range(calls)]
    return {stage: Spread.of([timing[stage] for timing in timings]).p50_ms for stage in timings[0]}
