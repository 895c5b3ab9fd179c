"""`aeroedge benchmark`: from engines, or earlier reports, to a report."""

import dataclasses
import itertools
import math
import shlex
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from aeroedge.benchmark.defaults import DEFAULT_CALLS, DEFAULT_CAMERA_FPS, DEFAULT_SECONDS, DEFAULT_TILED_CALLS
from aeroedge.benchmark.harness import Harness, blank_result
from aeroedge.benchmark.pages import FILE_NAMES, JSON, write_report
from aeroedge.benchmark.report import Report, Result, Run, read_report
from aeroedge.benchmark.telemetry.host import open_host
from aeroedge.benchmark.verdicts import over_budget
from aeroedge.core.errors import InputError
from aeroedge.core.files import as_utf8, whole_file
from aeroedge.core.frame import Frame, as_frame
from aeroedge.core.manifest import MANIFEST, EngineFolder
from aeroedge.core.option_names import option
from aeroedge.core.overwriting import BENCHMARK, check_outputs
from aeroedge.core.progress import Progress, silent
from aeroedge.data.folder import read_dataset
from aeroedge.data.scenes import generate_flight
from aeroedge.evaluation.classes import Groups
from aeroedge.runtime.backends.select import CPU_BACKENDS
from aeroedge.tracking.focus.focus import check_passes
from aeroedge.video.sources.opening import Images, open_files
from aeroedge.workflows.evaluate import evaluate

_FRAME_COUNT = 20
_MAX_GENERATED_PIXELS = 70_000_000  # over all generated frames, which are held in memory
_FULL_HD_HW = (1080, 1920)
_UHD_HW = (2160, 3840)
_MAX_ENGINES = 64
_MAX_BY_OPTION = {
    "calls": 1e6,
    "camera_fps": 1000,
    "seconds": 3600,
    "duration": 7 * 86400,
    "min_fps": 1e6,
    "max_p99_ms": 1e6,
    "max_watts": 1e6,
}


@dataclasses.dataclass(frozen=True)
class _Method:
    """How the engines are to be measured. Each field is a keyword of `benchmark_engines`."""

    source: str | Path | None
    data: str | Path | None
    camera_fps: float
    calls: int
    seconds: float
    focus: int | None
    duration: float | None
    tegrastats: str | Path | None
    note: str | None
    class_map: Groups | None
    tile: bool | None


def benchmark_engines(
    engines: str | Path | Sequence[str | Path],
    output: str | Path = "aeroedge-benchmark",
    *,
    source: str | Path | None = None,
    data: str | Path | None = None,
    class_map: Groups | None = None,
    tile: bool | None = None,
    focus: int | None = None,
    camera_fps: float = DEFAULT_CAMERA_FPS,
    calls: int | None = None,
    seconds: float = DEFAULT_SECONDS,
    duration: float | None = None,
    tegrastats: str | Path | None = None,
    min_fps: float | None = None,
    max_p99_ms: float | None = None,
    max_watts: float | None = None,
    note: str | None = None,
    replace: bool = False,
    progress: Progress = silent,
) -> Report:
    """Measure engine folders side by side, and write report.html, report.md and report.json into `output`.

    Earlier reports among `engines` are merged in. After Ctrl-C, what was measured is written before it is raised.
    """
    paths = [Path(engines)] if isinstance(engines, str | Path) else [Path(engine) for engine in engines]
    _check_range("The number of engines", len(paths), _MAX_ENGINES)
    _check_ranges(calls=calls, camera_fps=camera_fps, seconds=seconds, duration=duration)
    _check_ranges(min_fps=min_fps, max_p99_ms=max_p99_ms, max_watts=max_watts)
    if class_map and not data:
        raise InputError(f"{option('class_map')} names the classes to score, so it needs {option('data')}.")
    _check_focus(focus, tile, data)
    check_outputs([(Path(output, name), BENCHMARK) for name in FILE_NAMES], [source, tegrastats], replace)

    runs = _earlier_runs(paths)
    folders = [EngineFolder.open(path) for path in paths if not _is_report(path)]
    if calls is None:
        calls = DEFAULT_TILED_CALLS if _any_is_tiled(folders, tile) and not focus else DEFAULT_CALLS
    method = _Method(source, data, camera_fps, calls, seconds, focus, duration, tegrastats, note, class_map, tile)
    with ExitStack() as owner:
        drafts = {name: owner.enter_context(whole_file(Path(output, name))) for name in FILE_NAMES}
        if folders:
            runs.append(_measure(paths, folders, method, progress))
        faults = over_budget(Report(runs=runs), min_fps, max_p99_ms, max_watts)
        report = Report(runs=runs, over_budget=faults)
        write_report(drafts, report)
    if folders and runs[-1].interrupted:
        raise KeyboardInterrupt
    return report


def _measure(paths: list[Path], folders: list[EngineFolder], method: _Method, progress: Progress) -> Run:
    """After Ctrl-C it returns what it has, marked as interrupted."""
    frames, frames_description = _load_frames(folders, method)
    gpu_backends = [folder.manifest.backend for folder in folders if folder.manifest.backend not in CPU_BACKENDS]
    sensor_log = Path(method.tegrastats) if method.tegrastats else None
    with ExitStack() as owner:
        machine, sensor = open_host(owner, next(iter(gpu_backends), None), sensor_log)
        run = Run(
            machine=machine,
            date=time.strftime("%Y-%m-%d"),
            command=_command(paths, method),
            frames=frames_description,
            camera_fps=method.camera_fps,
            results=[blank_result(folder) for folder in folders],
            note=as_utf8(method.note or ""),
        )
        harness = Harness(run, folders, frames, sensor, progress, method.tile, method.focus)
        try:
            _score(folders, run.results, method, progress)
            harness.measure(method.calls, method.seconds, method.duration)
        except KeyboardInterrupt:
            run.interrupted = True
            has_figures = any(result.latency or result.map50 is not None for result in run.results)
            if not has_figures:
                raise  # an empty report must not replace an earlier one
    return run


def _score(folders: list[EngineFolder], results: list[Result], method: _Method, progress: Progress) -> None:
    if not method.data:
        return
    for folder, result in zip(folders, results, strict=True):
        scores = evaluate(folder.path, method.data, class_map=method.class_map, tile=method.tile, progress=progress)
        result.map50 = scores.map50
        result.map50_95 = scores.map50_95


def _check_ranges(**values: float | None) -> None:
    for keyword, value in values.items():
        if value is not None:
            _check_range(option(keyword), value, _MAX_BY_OPTION[keyword])


def _check_range(name: str, value: float, maximum: float) -> None:
    if not 0 < value <= maximum:  # so written, it refuses NaN too
        raise InputError(f"{name} is {value}. It must be above 0, and at most {maximum:,.0f}.")


def _earlier_runs(paths: list[Path]) -> list[Run]:
    runs = []
    for path in filter(_is_report, paths):
        report_file = path / JSON if path.is_dir() else path
        runs += read_report(report_file).runs
    return runs


def _is_report(path: Path) -> bool:
    if path.suffix.lower() == ".json":
        return True
    return (path / JSON).is_file() and not (path / MANIFEST).exists()


def _check_focus(focus: int | None, tile: bool | None, data: str | Path | None) -> None:
    if focus is None:
        return
    check_passes(focus, tile)
    if isinstance(focus, str):
        raise InputError(
            f"{option('focus', 'auto')} follows a live camera. To benchmark, give a number, as in {option('focus', 4)}."
        )
    if data:
        raise InputError(
            f"{option('focus')} is for video, and {option('data')} holds stills. "
            f"Give {option('source')} a video, or use {option('tile', True)}."
        )


def _any_is_tiled(folders: Sequence[EngineFolder], tile: bool | None) -> bool:
    if tile is not None:
        return tile
    return any(folder.manifest.tiles_by_default for folder in folders)


def _load_frames(folders: Sequence[EngineFolder], method: _Method) -> tuple[list[Frame], str]:
    """The frames, and a report's words for them. They are held in memory, so that reading them is not timed."""
    if footage_path := method.source or method.data:
        frames = _read_frames(footage_path, method)
        origin = f"from {as_utf8(Path(footage_path).resolve().name)}"
    else:
        frames = _generate_frames(folders, method)
        origin = "of a generated flight"
    sizes = {f"{frame.size_hw[1]}x{frame.size_hw[0]} {frame.pixel_format.upper()}" for frame in frames}
    return frames, f"{len(frames)} ({', '.join(sorted(sizes))}) {origin}"


def _read_frames(path: str | Path, method: _Method) -> list[Frame]:
    footage = open_files(path) if method.source else Images(tuple(sample.path for sample in read_dataset(path).samples))
    # Focus carries objects from one frame to the next, so it needs consecutive ones.
    taken = itertools.islice(footage, _FRAME_COUNT) if method.focus else footage.sample(_FRAME_COUNT)
    return [dataclasses.replace(frame.copied(), source=None) for frame in taken]


def _generate_frames(folders: Sequence[EngineFolder], method: _Method) -> list[Frame]:
    """As large as the camera's, if an engine was built at full size. If not, 4K for tiles, and otherwise 1080p."""
    requests = [folder.manifest.request for folder in folders if folder.manifest.request]
    cameras_hw = [request.frame_hw for request in requests if request.overlap_px is not None and request.frame_hw]
    is_tiled = method.focus or _any_is_tiled(folders, method.tile)
    size_hw = max(cameras_hw, default=_UHD_HW if is_tiled else _FULL_HD_HW)
    count_that_fits = _MAX_GENERATED_PIXELS // math.prod(size_hw)
    count = max(2, min(_FRAME_COUNT, count_that_fits))
    return [as_frame(scene.image) for scene in generate_flight(count, size_hw, seed=0)]


def _command(paths: list[Path], method: _Method) -> str:
    """The command that repeats this run."""
    words = ["aeroedge", "benchmark", *map(str, paths)]
    for keyword, value in vars(method).items():
        if value is not None and keyword not in ("class_map", "tile", "note"):
            words += ["--" + keyword.replace("_", "-"), str(value)]
    if method.class_map:
        words += ["--map", ",".join("+".join(group) for group in method.class_map)]
    if method.tile is not None:
        words.append("--tile" if method.tile else "--no-tile")
    return as_utf8(shlex.join(words))
