"""The detect command."""

import signal
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

import aeroedge
from aeroedge.cli.options import Replace, RunBackend, Tile, choice, passes_of
from aeroedge.cli.output import counts_in_words, err, out, progress_bars
from aeroedge.core.errors import InputError
from aeroedge.runtime.detector import DEFAULT_MAX_DETECTIONS
from aeroedge.video.addresses import is_camera
from aeroedge.video.outputs.lines import STANDARD_OUTPUT

if TYPE_CHECKING:
    from aeroedge.workflows.pipeline.summary import Summary

_SOURCE = "An image, a folder, a video file, csi://0, /dev/video0, rtsp://HOST/PATH, udp://:5600 or gst:PIPELINE."


def detect(
    engine: Annotated[str, typer.Argument(metavar="ENGINE", help="An engine folder, a checkpoint, or a starter.")],
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE", help=_SOURCE)],
    jsonl: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Write a line of JSON for each frame; - is standard output."),
    ] = None,
    video: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE",
            help="Write annotated video: .mp4, .mov, .mkv or rtp://HOST:PORT. Add ?kbps=N to set its bit rate. "
            "It may be repeated.",
        ),
    ] = None,
    images: Annotated[Path | None, typer.Option(help="Write annotated images into this folder.")] = None,
    csv: Annotated[Path | None, typer.Option(help="Write a table with a row for each object.")] = None,
    review: Annotated[
        Path | None, typer.Option(help="Write a web page into this folder, on which to keep or reject each object.")
    ] = None,
    send: Annotated[
        list[str] | None,
        typer.Option(metavar="TO", help="Send an alert for each new object: udp://HOST:PORT or mavlink."),
    ] = None,
    geojson: Annotated[Path | None, typer.Option(help="Write a map: a point for each object.")] = None,
    replace: Replace = False,
    classes: Annotated[str | None, typer.Option(metavar="A,B", help="Report only these classes.")] = None,
    confidence: Annotated[
        str | None,
        typer.Option(
            metavar="X|NAME=X,...",
            help="The lowest score to report, as in 0.3 or 0.4,person=0.15. Default: the model's own, or 0.25.",
        ),
    ] = None,
    iou: Annotated[
        float | None,
        typer.Option(help="NMS drops boxes that overlap by more than this. Default: the model's own, or 0.7."),
    ] = None,
    max_detections: Annotated[
        int, typer.Option(help="The most boxes in a frame. One with more is marked as truncated.")
    ] = DEFAULT_MAX_DETECTIONS,
    backend: RunBackend = None,
    tile: Tile = None,
    focus: Annotated[
        str | None,
        typer.Option(metavar="PASSES", help="Search only this many tiles of each video frame; or auto, when live."),
    ] = None,
    track: Annotated[bool, typer.Option("--track", help="Give each object an id that follows it.")] = False,
    pose: Annotated[
        str | None,
        typer.Option(
            help="Where the aircraft's position and attitude come from: a MAVLink address "
            "(udpin:0.0.0.0:14540, /dev/ttyTHS1:921600), or a .tlog, .bin, .ulg or .srt file."
        ),
    ] = None,
    camera: Annotated[Path | None, typer.Option(help="A TOML file of the lens, its mounting and its delay.")] = None,
    terrain: Annotated[str | None, typer.Option(metavar="DEM", help="A GeoTIFF of the ground's heights.")] = None,
    ground_height: Annotated[
        float | None, typer.Option(metavar="METRES", help="The height of the ground in view, above the take-off point.")
    ] = None,
    ground_error: Annotated[
        float | None, typer.Option(metavar="METRES", help="How far off the ground's height may be.")
    ] = None,
    video_start: Annotated[
        str | None, typer.Option(help="With a log: the first frame's time, in seconds into the log or as ISO 8601.")
    ] = None,
    duration: Annotated[float | None, typer.Option(metavar="SECONDS", help="Stop after this much video.")] = None,
) -> None:
    """Find objects in images, video or a live camera."""
    stop = threading.Event()
    if any(map(is_camera, sources)):  # a camera never ends, so Ctrl-C is a normal stop and no error
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
    with progress_bars() as progress:
        summary = aeroedge.detect(
            engine,
            sources,
            jsonl=jsonl,
            video=video,
            images=images,
            csv=csv,
            review=review,
            send=send,
            geojson=geojson,
            classes=None if classes is None else _parts(classes),
            replace=replace,
            confidence=None if confidence is None else _thresholds(confidence),
            iou=iou,
            max_detections=max_detections,
            backend=choice(backend),
            tile=tile,
            focus=passes_of(focus),
            track=track,
            pose=pose,
            camera=camera,
            ground_height_m=ground_height,
            ground_error_m=ground_error,
            terrain=terrain,
            video_start=video_start,
            duration_s=duration,
            stop=stop,
            progress=progress,
        )
    is_piping_json = any(name in STANDARD_OUTPUT for name in jsonl or ())
    console = err if is_piping_json else out
    _print_summary(summary, console)
    if summary.written:
        console.print(f"Wrote {', '.join(summary.written)}.")
    elif not (video or jsonl or send):
        console.print("To keep the results, add --video, --csv, --review or --jsonl.")


def _parts(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _thresholds(text: str) -> dict[str, float]:
    """A number with no name is for all other classes."""
    pairs = [part.rpartition("=") for part in _parts(text)]
    with suppress(ValueError):
        thresholds = {name.strip() or "*": float(value) for name, _, value in pairs}
        names_are_unique = len(thresholds) == len(pairs)
        if thresholds and names_are_unique:
            return thresholds
    raise InputError(f"--confidence is {text!r}. Give a number such as 0.3, or some by class, as in 0.4,person=0.15.")


def _print_summary(summary: "Summary", console: Console) -> None:
    rate = summary.frames / summary.elapsed_s
    console.print(f"{summary.frames} frame(s) with {summary.backend}, {rate:.1f} a second in all.")
    console.print(f"Found {counts_in_words(summary.by_class)}.")
    if len(summary.by_source) > 1:
        for name, by_class in summary.by_source.items():
            console.print(f"In {name}, {counts_in_words(by_class)}.")
    if summary.passes:
        console.print(
            f"{summary.passes / summary.frames:.1f} passes a frame. "
            f"No spot in view waited more than {summary.longest_unseen_s:.2f} s for a look."
        )
    if summary.unsent:
        console.print(f"{summary.unsent} object(s) were not sent: the link was down, or its ?rate= was too low.")
    if summary.dropped_frames or summary.gaps:
        console.print(
            f"{summary.dropped_frames} frame(s) were skipped for newer ones. The stream had {summary.gaps} gap(s)."
        )
    if summary.located:
        console.print(f"{summary.located} of {summary.detections} detections have a position.")
    for cause, count in summary.unlocated_frames.most_common():
        console.print(f"{count} frame(s) have no positions: {cause}.")
    for name, count in summary.left_out.items():
        console.print(f"{name} could not keep up, and lacks {count} frame(s).")
    if summary.truncated_frames:
        console.print(
            f"{summary.truncated_frames} frame(s) held more objects than were returned. Raise --max-detections."
        )
