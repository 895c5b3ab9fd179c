"""The evaluate command."""

from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Annotated

import typer

import aeroedge
from aeroedge.cli.options import ClassMap, Data, Device, Replace, RunBackend, Tile, choice, groups_of, size_hw_of
from aeroedge.cli.output import out, print_json, print_table, progress_bars
from aeroedge.core.errors import InputError
from aeroedge.runtime.detector import DEFAULT_CONFIDENCE

if TYPE_CHECKING:
    from aeroedge.evaluation.thresholds import AtRecall
    from aeroedge.workflows.evaluate import Evaluation

_SIZES = {"small": "under 32x32", "medium": "up to 96x96", "large": "larger"}


def evaluate(
    model: Annotated[str, typer.Argument(metavar="ENGINE", help="An engine folder, a checkpoint, or a starter.")],
    data: Data,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A folder for the report and pictures.")] = None,
    split: Annotated[str | None, typer.Option(help="train, val or test (val, else test).")] = None,
    class_map: ClassMap = None,
    confidence: Annotated[float, typer.Option(help="For precision, recall, F1 and the pictures.")] = DEFAULT_CONFIDENCE,
    recall: Annotated[
        float | None, typer.Option(help="Give the confidence that finds this share of the objects, and its cost.")
    ] = None,
    robustness: Annotated[
        bool, typer.Option("--robustness", help="Also score in low light, glare, motion blur, rain and fog.")
    ] = False,
    submission: Annotated[
        Path | None, typer.Option(help="In place of scoring, write VisDrone's result files into this folder.")
    ] = None,
    size: Annotated[str | None, typer.Option(metavar="WxH", help="Run a checkpoint at another input size.")] = None,
    device: Device = "auto",
    backend: RunBackend = None,
    tile: Tile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every figure as JSON, from 0 to 1.")] = False,
    replace: Replace = False,
) -> None:
    """Measure accuracy on labelled images."""
    shared = {"split": choice(split), "class_map": groups_of(class_map), "size_hw": size_hw_of(size)}
    shared |= {"device": choice(device), "backend": choice(backend), "tile": tile}
    if submission:
        if output or recall or robustness or as_json or replace:
            raise InputError(
                "--submission scores nothing, and takes no -o, --recall, --robustness, --json or --replace."
            )
        with progress_bars() as progress:
            count = aeroedge.write_submission(model, data, submission, progress=progress, **shared)
        out.print(f"Wrote {count} result files into {submission}.")
        return
    with progress_bars() as progress:
        evaluation = aeroedge.evaluate(
            model,
            data,
            output,
            confidence=confidence,
            recall=recall,
            robustness=robustness,
            replace=replace,
            progress=progress,
            **shared,
        )
    if as_json:
        print_json(evaluation)
    else:
        _print_evaluation(evaluation)
        out.print(
            f"The report and pictures are in {output}." if output else "For curves and the worst frames, add -o DIR."
        )


def _percent(*values: float | None) -> list[str]:
    return ["-" if value is None else f"{100 * value:.1f}" for value in values]


def _print_thresholds(at_recall: tuple["AtRecall", ...]) -> None:
    rows = [["Class", "Confidence", "Recall", "Precision", "False finds an image"]]
    for one in at_recall:
        confidence = "out of reach" if one.confidence is None else f"{one.confidence:g}"
        rows.append([one.name or "All", confidence, *_percent(one.recall, one.precision), f"{one.false_per_image:.1f}"])
    print_table(rows)
    if any(one.confidence is None for one in at_recall):
        out.print("Where the recall is out of reach, the row shows the most that is found.")
    if reached := [f"{one.name}={one.confidence:g}" for one in at_recall if one.name and one.confidence is not None]:
        out.print(f"For aeroedge detect: --confidence {quote(','.join(reached))}")


def _print_evaluation(e: "Evaluation") -> None:
    size = f"{'in tiles of' if e.tile else 'at'} {e.size_hw[1]}x{e.size_hw[0]}"
    out.print(f"{e.model} {size} ({e.ran_with}) on {e.images} {e.data_format} images.")
    rows = [["Class", "Objects", "AP50", "AP50-95", "Precision", "Recall", "F1"]]
    for one in e.by_class:
        rows.append([one.name, str(one.objects), *_percent(one.ap50, one.ap50_95, one.precision, one.recall, one.f1)])
    print_table([*rows, ["Mean", str(e.objects), *_percent(e.map50, e.map50_95, e.precision, e.recall, e.f1)]])
    out.print(
        f"In percent. Precision, recall and F1 are at confidence {e.confidence:g}; "
        f"F1 is best, {100 * e.best_f1:.1f}, at {e.best_f1_confidence:g}."
    )
    if renamed := [f"{name} as {to}" for name, to in e.scored_as.items() if to and to != name]:
        out.print(f"Scored {', '.join(renamed)}.")
    if left_out := [name for name, to in e.scored_as.items() if to is None]:
        out.print(f"Not scored: {', '.join(left_out)}.")
    rows = [[_SIZES[name], str(one.objects), *_percent(one.map50, one.map50_95)] for name, one in e.by_size.items()]
    print_table([["Object size, pixels", "Objects", "mAP50", "mAP50-95"], *rows])
    if e.at_recall:
        _print_thresholds(e.at_recall)
    if e.robustness:
        rows = [
            [
                name.replace("_", " "),
                *_percent(one.map50, one.map50_95, one.map50_95 / e.map50_95 if e.map50_95 else None),
            ]
            for name, one in {"as_taken": e, **e.robustness}.items()
        ]
        print_table([["Simulated condition", "mAP50", "mAP50-95", "Share kept"], *rows])
