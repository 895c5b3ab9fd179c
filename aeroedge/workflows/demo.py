"""The whole pipeline on the starter checkpoint, with no network and no data."""

from collections import Counter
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
from aeroedge.core.option_names import option
from aeroedge.core.overwriting import BENCHMARK, DEMO_TABLE, EXPORT, JSON_LINES, OBJECTS, VIDEO, check_outputs
from aeroedge.core.prepared import Backend
from aeroedge.core.progress import Progress, silent
from aeroedge.data.scenes import generate_flight, write_scenes
from aeroedge.models.catalog import STARTER
from aeroedge.video.outputs.ffmpeg_encoder import write_video
from aeroedge.video.outputs.review.writer import PAGE_FILE as REVIEW_PAGE
from aeroedge.workflows.benchmarking import benchmark_engines
from aeroedge.workflows.detect import detect

FLIGHT_HW = (576, 1024)
FLIGHT_FRAMES = 60
FLIGHT_SEED = 0
CAVEAT = "Measured on generated scenes, which are far easier than real footage."
_FLIGHT_FPS = Fraction(30)
_SCENE_COUNT = 12  # for calibration, and as many again for scoring
_TIMED_CALLS = 10

# In the demo's folder:
_SCENES = "generated-scenes"
_MODEL = "starter.onnx"
_FLIGHT = "flight.mp4"
_VIDEO = "detected.mp4"
_LINES = "detected.jsonl"
_OBJECTS = "objects.csv"
_REVIEW = "review"
_RESULTS = "results.md"


@dataclass(frozen=True)
class DemoResult:
    video: Path  # the flight, with its tracks and counts drawn in
    results: Path  # the table, as Markdown
    table: list[list[str]]  # with its headings first
    report: Path
    review: Path  # the page on which to keep or reject each object
    objects: Path  # a CSV file with a row for each
    counts: Counter[str]  # of the objects, by class


def demo(
    output: str | Path = "aeroedge-demo",
    *,
    backend: Backend | Literal["auto"] = "auto",
    replace: bool = False,
    progress: Progress = silent,
) -> DemoResult:
    """Build the starter in float and INT8, and score and time both. Then count the vehicles in a generated flight."""
    folder = Path(output)
    _check_folder(folder, replace)
    require("torch", "train")
    write_scenes(folder / _SCENES / "calibration", _SCENE_COUNT, FLIGHT_HW, 100)
    write_scenes(folder / _SCENES / "val", _SCENE_COUNT, FLIGHT_HW, 200)
    engines = _build_engines(folder, backend, replace, progress)

    report = benchmark_engines(
        [engine.path for engine in engines],
        folder,
        data=folder / _SCENES / "val",
        calls=_TIMED_CALLS,
        seconds=1,
        note=CAVEAT,
        replace=replace,
        progress=progress,
    )
    table = _table(report.runs[0], engines)
    _write_table(folder / _RESULTS, table)

    flight = generate_flight(FLIGHT_FRAMES, FLIGHT_HW, FLIGHT_SEED)
    write_video(folder / _FLIGHT, (scene.image for scene in flight), _FLIGHT_FPS)
    summary = detect(
        engines[0].path,
        folder / _FLIGHT,
        track=True,
        video=folder / _VIDEO,
        jsonl=folder / _LINES,
        csv=folder / _OBJECTS,
        review=folder / _REVIEW,
        replace=replace,
        progress=progress,
    )
    return DemoResult(
        video=folder / _VIDEO,
        results=folder / _RESULTS,
        table=table,
        report=folder / PAGE,
        review=folder / _REVIEW / REVIEW_PAGE,
        objects=folder / _OBJECTS,
        counts=summary.by_class,
    )


def _check_folder(folder: Path, replace: bool) -> None:
    """Before the builds, which take minutes."""
    is_in_use = folder.is_file() or (folder.is_dir() and any(folder.iterdir()))
    is_an_earlier_demo = (folder / _SCENES).is_dir()
    if is_in_use and not is_an_earlier_demo:
        raise InputError(
            f"{folder} holds other files, which the demo might replace. Give {option('output')} a new or empty folder."
        )
    kinds = {_MODEL: EXPORT, _FLIGHT: VIDEO, _VIDEO: VIDEO, _LINES: JSON_LINES, _OBJECTS: OBJECTS, _RESULTS: DEMO_TABLE}
    kinds |= dict.fromkeys(FILE_NAMES, BENCHMARK)
    check_outputs([(folder / name, kind) for name, kind in kinds.items()], (), replace)


def _build_engines(
    folder: Path, backend: Backend | Literal["auto"], replace: bool, progress: Progress
) -> list[EngineFolder]:
    """In float, then in INT8."""
    model = folder / _MODEL
    export(STARTER, model, replace=replace, progress=_titled("Exporting", progress))
    in_float = build_engine(
        model, folder / "float", backend=backend, replace=replace, progress=_titled("Float", progress)
    )
    in_int8 = build_engine(
        model,
        folder / "int8",
        precision="int8",
        backend=backend,
        head="dense",  # a sparse one would be sized for these scenes, and not for the user's footage
        calibration=folder / _SCENES / "calibration",
        replace=replace,
        progress=_titled("INT8", progress),
    )
    return [in_float, in_int8]


def _titled(title: str, progress: Progress) -> Progress:
    """Puts a title before each step's name, so that the two builds can be told apart."""
    return lambda step, done, total: progress(f"{title}: {step[0].lower()}{step[1:]}", done, total)


def _table(run: Run, engines: list[EngineFolder]) -> list[list[str]]:
    table = [["Engine", "Runs on", "mAP50", "mAP50-95", "ms a frame"]]
    for engine, result in zip(engines, run.results, strict=True):
        assert result.latency
        manifest = engine.manifest
        processor = manifest.gpu.name if manifest.gpu else "CPU"
        figures = [f"{result.map50:.1%}", f"{result.map50_95:.1%}", f"{result.latency.p50_ms:.1f}"]
        table.append([manifest.precision.upper(), f"{manifest.backend}, {processor}", *figures])
    return table


def _write_table(path: Path, table: list[list[str]]) -> None:
    headings, *rows = table
    rule = ["---"] * len(headings)
    lines = [f"| {' | '.join(row)} |" for row in (headings, rule, *rows)]
    with whole_file(path) as draft:
        draft.write_text("\n".join([*lines, "", CAVEAT, ""]), encoding="utf-8")
