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

_OVER_BUDGET = 3


def benchmark(
    engines: Annotated[
        list[Path], typer.Argument(metavar="ENGINE...", help="Engine folders; and earlier reports, to merge in.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The report's folder.")] = Path("aeroedge-benchmark"),
    source: Annotated[Path | None, typer.Option(help="Frames to time on: an image, a folder or a video.")] = None,
    data: Annotated[Path | None, typer.Option(help="A labelled dataset, to report accuracy too.")] = None,
    class_map: ClassMap = None,
    tile: Tile = None,
    focus: Annotated[
        str | None, typer.Option(metavar="PASSES", help="Search only this many tiles of each video frame.")
    ] = None,
    camera_fps: Annotated[float, typer.Option(help="The rate that the engine should hold.")] = DEFAULT_CAMERA_FPS,
    calls: Annotated[
        int | None,
        typer.Option(help=f"Frames timed for the latency ({DEFAULT_CALLS}; {DEFAULT_TILED_CALLS} in tiles)."),
    ] = None,
    seconds: Annotated[float, typer.Option(help="How long to run flat out, and paced.")] = DEFAULT_SECONDS,
    duration: Annotated[float | None, typer.Option(help="Then soak each engine for this many seconds.")] = None,
    tegrastats: Annotated[Path | None, typer.Option(help="Read the sensors from a log that is being written.")] = None,
    min_fps: Annotated[float | None, typer.Option(help="A budget, flat out. Over any, the exit status is 3.")] = None,
    max_p99_ms: Annotated[float | None, typer.Option(help="A budget, from frame to boxes.")] = None,
    max_watts: Annotated[float | None, typer.Option(help="A budget, flat out.")] = None,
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
            replace=replace,
            progress=progress,
        )
    print_table(figure_rows(report))
    for title, run, result in report.numbered():
        out.print(f"{title}: {' '.join(verdict.text for verdict in verdicts(run, result))}")
    out.print(f"Open {output / 'report.html'}")
    for fault in report.over_budget:
        err.print(f"Over budget. {fault}")
    if report.over_budget:
        raise typer.Exit(_OVER_BUDGET)
