"""Taking every measurement of some engines, in order, into a Run."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from aeroedge.benchmark import loads
from aeroedge.benchmark.report import FocusResult, Result, Run, Spread
from aeroedge.benchmark.search import FocusedSearch, Search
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

_SIDE_CALLS = 4  # the stages get a quarter as many calls as the latency
_IDLE = 0.5  # of `seconds`


def blank_result(folder: EngineFolder) -> Result:
    manifest = folder.manifest
    contract, loaded = manifest.contract, next(name for name in (PLAN, BLOB, MODEL) if name in manifest.sha256)
    traits = [manifest.backend, manifest.precision.upper(), *["sparse"] * contract.head.is_sparse]
    return Result(
        name=as_utf8(folder.path.resolve().name),
        ran_with=", ".join(traits + [f"batch {contract.batch}"] * (contract.batch > 1)),
        size_hw=contract.input.size_hw,
        engine_mb=round(folder.file(loaded).stat().st_size / 1e6, 2),
    )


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
            searches = [self._open(owner, folder) for folder in self.folders]
            sampler = owner.enter_context(Sampler(self.sensor))
            self.run.readings = sampler.readings
            owner.callback(lambda: setattr(self.run, "sampling_share", round(sampler.share_of_a_core, 5)))
            self._step("Reading the sensors at rest", partial(time.sleep, _IDLE * seconds))
            self.run.idle = sampler.load_since(0)
            self._step("Timing frames", partial(self._time_frames, searches, calls))
            for number, (result, search) in enumerate(zip(self.run.results, searches, strict=True), 1):
                self._step(f"Loading engine {number}", partial(self._load, result, search, sampler, seconds))
            self._step("Starting new processes", partial(self._start_each, searches))
            for number, (result, search) in enumerate(zip(self.run.results, searches, strict=True), 1):
                if soak_s:
                    sampler.slow_down_for(soak_s * len(searches))
                    self._soak(f"Soaking engine {number}", result, search, sampler, soak_s)

    def _open(self, owner: ExitStack, folder: EngineFolder) -> Search:
        if self.focus:
            return FocusedSearch(owner, folder.path, self.frames, self.focus, self.run.camera_fps)
        return Search(owner, folder.path, self.frames, self.tile)

    def _step(self, title: str, work: Callable[[], None]) -> None:
        self.progress(title, 0, None)
        work()
        self.progress(title, 1, 1)

    def _time_frames(self, searches: list[Search], calls: int) -> None:
        with ExitStack() as owner:
            stages = [self._stages(owner, *pair) for pair in zip(self.folders, searches, strict=True)]
            contenders: dict[str, Callable[[int], object]] = {}
            for at, (search, staged) in enumerate(zip(searches, stages, strict=True)):
                contenders[f"{at}"] = search
                contenders |= {f"{at}/{name}": call for name, call in staged.beside.items()}
            times_ms = time_interleaved(contenders, calls)
            for at, (result, search, staged) in enumerate(zip(self.run.results, searches, stages, strict=True)):
                result.times_ms, result.latency = times_ms[f"{at}"].round(4).tolist(), Spread.of(times_ms[f"{at}"])
                result.beside_ms = {name: Spread.of(times_ms[f"{at}/{name}"]).p50_ms for name in staged.beside}
                splits = [staged.time_ms(number) for number in range(-(-calls // _SIDE_CALLS))]
                result.stages_ms = {name: Spread.of([one[name] for one in splits]).p50_ms for name in splits[0]}
                self._describe_results(result, search)

    def _describe_results(self, result: Result, search: Search) -> None:
        names, result.passes = search.detector.class_names, search.passes
        sizes = [len(json_line(Stamp.of(one), search(number), names)) for number, one in enumerate(self.frames)]
        result.result_bytes_per_s = round(float(np.mean(sizes)) * self.run.camera_fps)
        if isinstance(search, FocusedSearch):
            result.focus = FocusResult(search.share_of_all_tiles(), round(search.focus.longest_unseen_s, 3))

    def _stages(self, owner: ExitStack, folder: EngineFolder, search: Search) -> "CpuStages | GpuStages":
        if search.detector.backend in CPU_BACKENDS:
            return CpuStages(folder, search.what_a_pass_sees(), DEFAULT_OPTIONS)
        from aeroedge.benchmark.gpu_stages import GpuStages

        return GpuStages(owner, folder, search.detector, search.what_a_pass_sees(), DEFAULT_OPTIONS)

    def _load(self, result: Result, search: Search, sampler: Sampler, seconds: float) -> None:
        start_s = sampler.now_s()
        result.fps = round(search.flat_out_fps(seconds), 2)
        result.flat_out, start_s = sampler.load_since(start_s), sampler.now_s()
        result.paced = loads.paced(search, self.run.camera_fps, seconds)
        result.paced_load = sampler.load_since(start_s)

    def _start_each(self, searches: list[Search]) -> None:
        for result, folder, search in zip(self.run.results, self.folders, searches, strict=True):
            result.startup = measure_startup(folder.path, self.sensor, search.detector.tile)

    def _soak(self, title: str, result: Result, search: Search, sampler: Sampler, seconds: float) -> None:
        start_s = sampler.now_s()
        try:
            for window in loads.soak(search, seconds, sampler.now_s):
                result.soak.append(window)
                self.progress(title, min(int(1000 * (window.end_s - start_s) / seconds), 1000), 1000)
        finally:
            result.soak_load = sampler.load_since(start_s)
