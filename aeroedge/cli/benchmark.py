"""The benchmark command."""

from pathlib import Path
from typing import Annotated

import typer

import aeroedge
from aeroedge.benchmark.defaults import DEFAULT_CALLS, DEFAULT_CAMERA_FPS, DEFAULT_SECONDS, DEFAULT_TILED_CALLS
from aeroedge.benchmark.tables import figure_rows
from aeroedge.benchmark.verdicts import verdicts
from aeroedge.cli.options import ClassMap, Replace, Tile, groups_of, passes_of
from aeroedge.cli.output import err, out, print_table, progress_bars

_OVER_BUDGET_STATUS = 3


def benchmark(
    engines: Annotated[
        list[Path], typer.Argument(metavar="ENGINE", help="Engine folders; and earlier reports, to merge in.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The report's folder.")] = Path("aeroedge-benchmark"),
    source: Annotated[
        Path | None, typer.Option(help="Frames to time on: an image, a folder or a video. Default: generated frames.")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="A labelled dataset, to report accuracy too.")] = None,
    class_map: ClassMap = None,
    tile: Tile = None,
    focus: Annotated[
        str | None, typer.Option(metavar="PASSES", help="Search only this many tiles of each video frame.")
    ] = None,
    camera_fps: Annotated[float, typer.Option(help="The rate that the engine should hold.")] = DEFAULT_CAMERA_FPS,
    calls: Annotated[
        int | None,
        typer.Option(
            help=f"Frames timed for the latency. Default: {DEFAULT_CALLS}, or {DEFAULT_TILED_CALLS} in tiles."
        ),
    ] = None,
    seconds: Annotated[
        float, typer.Option(help="How long to run at full speed, and then at the camera's rate.")
    ] = DEFAULT_SECONDS,
    duration: Annotated[
        float | None,
        typer.Option(help="Then run each engine for this many seconds, to show drift, leaks and throttling."),
    ] = None,
    tegrastats: Annotated[
        Path | None, typer.Option(help="Read the sensors from a log that tegrastats is writing, as in a container.")
    ] = None,
    min_fps: Annotated[float | None, typer.Option(help="Exit with status 3 if an engine's FPS is below this.")] = None,
    max_p99_ms: Annotated[float | None, typer.Option(help="Exit with status 3 if p99 latency is above this.")] = None,
    max_watts: Annotated[
        float | None, typer.Option(help="Exit with status 3 if full-speed power is above this.")
    ] = None,
    note: Annotated[str | None, typer.Option(help="A sentence to show at the top of the report.")] = None,
    replace: Replace = False,
) -> None:
    """Measure latency, FPS, memory, power and heat, and write a report."""
    with progress_bars() as progress:
        report = aeroedge.benchmark_engines(
            engines,
            output,
            source=source,
            data=data,
            class_map=groups_of(class_map),
            tile=tile,
            focus=passes_of(focus),
            camera_fps=camera_fps,
            calls=calls,
            seconds=seconds,
            duration=duration,
            tegrastats=tegrastats,
            min_fps=min_fps,
            max_p99_ms=max_p99_ms,
            max_watts=max_watts,
            note=note,
            replace=replace,
            progress=progress,
        )
    print_table(figure_rows(report))
    for title, run, result in report.numbered():
        sentences = [verdict.text for verdict in verdicts(run, result)]
        out.print(f"{title}: {' '.join(sentences)}")
    out.print(f"Open {output / 'report.html'}")
    for fault in report.over_budget:
        err.print(f"Over budget. {fault}")
    if report.over_budget:
        raise typer.Exit(_OVER_BUDGET_STATUS)
