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
from aeroedge.benchmark.report import Report, Run, read_report
from aeroedge.benchmark.telemetry.host import open_host
from aeroedge.benchmark.verdicts import over_budget
from aeroedge.core.errors import InputError
from aeroedge.core.files import as_utf8, whole_file
from aeroedge.core.frame import Frame, as_frame
from aeroedge.core.manifest import MANIFEST, EngineFolder
from aeroedge.core.overwriting import BENCHMARK, check_outputs
from aeroedge.core.progress import Progress, silent
from aeroedge.data.folder import read_dataset
from aeroedge.data.scenes import generate_flight
from aeroedge.evaluation.classes import Groups
from aeroedge.runtime.backends.select import CPU_BACKENDS
from aeroedge.tracking.focus.focus import check_passes
from aeroedge.video.sources.opening import Images, open_files
from aeroedge.workflows.evaluate import evaluate

_FRAMES, _MOST_GENERATED_PIXELS = 20, 70_000_000
_FULL_HD_HW, _UHD_HW = (1080, 1920), (2160, 3840)
_MOST_CALLS, _LONGEST_S, _FASTEST_CAMERA_FPS = 1_000_000, 7 * 86400, 1000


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
    replace: bool = False,
    progress: Progress = silent,
) -> Report:
    """Measure engine folders side by side, and write report.html, report.md and report.json into `output`.

    Earlier reports among `engines` are merged in. After Ctrl-C, what was measured is written before it is raised.
    """
    paths = [Path(one) for one in ([engines] if isinstance(engines, str | Path) else engines)]
    for name, value, most in [
        ("The number of engines", len(paths), 64),
        ("--calls", calls, _MOST_CALLS),
        ("--camera-fps", camera_fps, _FASTEST_CAMERA_FPS),
        ("--seconds", seconds, 3600),
        ("--duration", duration, _LONGEST_S),
        *(
            (name, x, 1e6)
            for name, x in (("--min-fps", min_fps), ("--max-p99-ms", max_p99_ms), ("--max-watts", max_watts))
        ),
    ]:
        if value is not None and not 0 < value <= most:
            raise InputError(f"{name} is {value}. It must be above 0, and at most {most:,.0f}.")
    if class_map and not data:
        raise InputError("--map names the classes to score, so it needs --data.")
    _check_focus(focus, tile, data)
    check_outputs([(Path(output, name), BENCHMARK) for name in FILE_NAMES], [source, tegrastats], replace)
    runs = [
        run for path in paths if _is_report(path) for run in read_report(path / JSON if path.is_dir() else path).runs
    ]
    folders = [EngineFolder.open(path) for path in paths if not _is_report(path)]
    run = None
    with ExitStack() as owner:
        drafts = {name: owner.enter_context(whole_file(Path(output, name))) for name in FILE_NAMES}
        if folders:
            are_tiled = bool(focus) or any(one.manifest.tiles_by_default if tile is None else tile for one in folders)
            calls = calls or (DEFAULT_TILED_CALLS if are_tiled and not focus else DEFAULT_CALLS)
            frames, described = _frames(source, data, _generated_hw(folders, are_tiled), consecutive=bool(focus))
            on_gpu = next((x.manifest.backend for x in folders if x.manifest.backend not in CPU_BACKENDS), None)
            machine, sensor = open_host(owner, on_gpu, Path(tegrastats) if tegrastats else None)
            given = {"source": source, "data": data, "camera-fps": camera_fps, "calls": calls, "seconds": seconds}
            run = Run(
                machine=machine,
                date=time.strftime("%Y-%m-%d"),
                command=_command(
                    paths, given | {"focus": focus, "duration": duration, "tegrastats": tegrastats}, class_map, tile
                ),
                frames=described,
                camera_fps=camera_fps,
                results=list(map(blank_result, folders)),
            )
            runs.append(run)
            try:
                for folder, result in zip(folders, run.results, strict=True) if data else ():
                    scores = evaluate(folder.path, data or "", class_map=class_map, tile=tile, progress=progress)
                    result.map50, result.map50_95 = scores.map50, scores.map50_95
                Harness(run, folders, frames, sensor, progress, tile, focus).measure(calls, seconds, duration)
            except KeyboardInterrupt:
                run.interrupted = True
                if not any(one.latency or one.map50 is not None for one in run.results):
                    raise  # with nothing measured, an earlier report is worth more
        report = Report(runs=runs, over_budget=over_budget(Report(runs=runs), min_fps, max_p99_ms, max_watts))
        write_report(drafts, report)
    if run and run.interrupted:
        raise KeyboardInterrupt
    return report


def _is_report(path: Path) -> bool:
    return path.suffix.lower() == ".json" or ((path / JSON).is_file() and not (path / MANIFEST).exists())


def _check_focus(focus: int | None, tile: bool | None, data: str | Path | None) -> None:
    if focus is None:
        return
    check_passes(focus, tile)
    if isinstance(focus, str):
        raise InputError("--focus auto follows a live camera. To benchmark, give a number, as in --focus 4.")
    if data:
        raise InputError("--focus is for video, and --data holds stills. Give --source a video, or use --tile.")


def _generated_hw(folders: Sequence[EngineFolder], are_tiled: bool) -> tuple[int, int]:
    """For tiles, that of the camera which an engine was built for at full size, or else 4K."""
    requests = [one.manifest.request for one in folders if one.manifest.request]
    at_full_size = [one.frame_hw for one in requests if one.overlap_px is not None and one.frame_hw]
    return max(at_full_size, default=_UHD_HW if are_tiled else _FULL_HD_HW)


def _frames(
    source: str | Path | None, data: str | Path | None, generated_hw: tuple[int, int], consecutive: bool
) -> tuple[list[Frame], str]:
    """They are held in memory, so that reading files is no part of any time."""
    if source or data:
        footage = open_files(source) if source else Images(tuple(one.path for one in read_dataset(data or "").samples))
        taken = itertools.islice(footage, _FRAMES) if consecutive else footage.sample(_FRAMES)
        frames = [dataclasses.replace(frame.copied(), source=None) for frame in taken]
        origin = f"from {as_utf8(Path(source or data or '').resolve().name)}"
    else:
        count = max(2, min(_FRAMES, _MOST_GENERATED_PIXELS // math.prod(generated_hw)))
        frames = [as_frame(scene.image) for scene in generate_flight(count, generated_hw, seed=0)]
        origin = "of a generated flight; for real ones, pass --source"
    sizes = sorted({f"{one.size_hw[1]}x{one.size_hw[0]} {one.pixel_format.upper()}" for one in frames})
    return frames, f"{len(frames)} ({', '.join(sizes)}) {origin}"


def _command(paths: list[Path], options: dict[str, object], class_map: Groups | None, tile: bool | None) -> str:
    options["map"] = ",".join(map("+".join, class_map)) if class_map else None
    flags = [word for name, value in options.items() if value is not None for word in (f"--{name}", value)]
    if tile is not None:
        flags.append("--tile" if tile else "--no-tile")
    return as_utf8(shlex.join(map(str, ["aeroedge", "benchmark", *paths, *flags])))
