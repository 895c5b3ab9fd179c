"""The whole pipeline on the starter checkpoint, with no network and no data."""

from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Literal

from aeroedge.benchmark.pages import FILE_NAMES, PAGE
from aeroedge.benchmark.report import Run
from aeroedge.compiler.build import build_engine
from aeroedge.compiler.export import export
from aeroedge.core.errors import InputError, require
from aeroedge.core.files import whole_file
from aeroedge.core.manifest import EngineFolder
from aeroedge.core.overwriting import BENCHMARK, DEMO_TABLE, EXPORT, JSON_LINES, VIDEO, check_outputs
from aeroedge.core.prepared import Backend
from aeroedge.core.progress import Progress, silent
from aeroedge.data.scenes import generate_flight, write_scenes
from aeroedge.models.catalog import STARTER
from aeroedge.video.outputs.ffmpeg_encoder import write_video
from aeroedge.workflows.benchmarking import benchmark_engines
from aeroedge.workflows.detect import detect

FLIGHT_HW, FLIGHT_FRAMES, FLIGHT_SEED = (576, 1024), 60, 0
CAVEAT = "Measured on generated scenes, which are far easier than real footage."
_SCENES, _TIMED_CALLS = 12, 10
_RESULTS = "results.md"
_FILES = ("starter.onnx", "flight.mp4", "detected.mp4", "detected.jsonl")


@dataclass(frozen=True)
class DemoResult:
    video: Path
    results: Path  # the table, as Markdown
    table: list[list[str]]  # with its headings first
    report: Path


def demo(
    output: str | Path = "aeroedge-demo",
    *,
    backend: Backend | Literal["auto"] = "auto",
    replace: bool = False,
    progress: Progress = silent,
) -> DemoResult:
    """Export the starter, build it in float and INT8, score and time both, and annotate a generated flight."""
    folder = Path(output)
    scenes = folder / "generated-scenes"
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir()) and not scenes.is_dir()):
        raise InputError(f"{folder} holds other files, which the demo might replace. Give -o a new or empty folder.")
    model, flight, video, lines_file = (folder / name for name in _FILES)
    files = [
        (model, EXPORT),
        (flight, VIDEO),
        (video, VIDEO),
        (lines_file, JSON_LINES),
        (folder / _RESULTS, DEMO_TABLE),
    ]
    check_outputs([*files, *((folder / name, BENCHMARK) for name in FILE_NAMES)], (), replace)
    for module in ("torch", "PIL"):
        require(module, "train")
    for name, first_seed in (("calibration", 100), ("val", 200)):
        write_scenes(scenes / name, _SCENES, FLIGHT_HW, first_seed)
    export(STARTER, model, replace=replace, progress=_under("Exporting", progress))
    engines = [
        build_engine(model, folder / "float", backend=backend, replace=replace, progress=_under("Float", progress)),
        build_engine(
            model,
            folder / "int8",
            precision="int8",
            replace=replace,
            backend=backend,
            head="dense",  # a sparse one would be sized for these scenes, and not for the user's footage
            calibration=scenes / "calibration",
            progress=_under("INT8", progress),
        ),
    ]
    write_video(flight, (one.image for one in generate_flight(FLIGHT_FRAMES, FLIGHT_HW, FLIGHT_SEED)), Fraction(30))
    detect(engines[0].path, flight, video=video, jsonl=lines_file, replace=replace, progress=progress)
    report = benchmark_engines(
        [engine.path for engine in engines],
        folder,
        data=scenes / "val",
        calls=_TIMED_CALLS,
        seconds=1,
        replace=replace,
        progress=progress,
    )
    table = _table(report.runs[0], engines)
    lines = [f"| {' | '.join(row)} |" for row in (table[0], ["---"] * len(table[0]), *table[1:])]
    with whole_file(folder / _RESULTS) as draft:
        draft.write_text("\n".join([*lines, "", CAVEAT, ""]), encoding="utf-8")
    return DemoResult(video, folder / _RESULTS, table, folder / PAGE)


def _under(title: str, progress: Progress) -> Progress:
    return lambda step, done, total: progress(f"{title}: {step[0].lower()}{step[1:]}", done, total)


def _table(run: Run, engines: list[EngineFolder]) -> list[list[str]]:
    table = [["Engine", "Runs on", "mAP50", "mAP50-95", "ms a frame"]]
    for engine, result in zip(engines, run.results, strict=True):
        assert result.latency
        manifest, scores = engine.manifest, (f"{result.map50:.1%}", f"{result.map50_95:.1%}")
        where = f"{manifest.backend}, {manifest.gpu.name if manifest.gpu else 'CPU'}"
        table.append([manifest.precision.upper(), where, *scores, f"{result.latency.p50_ms:.1f}"])
    return table
