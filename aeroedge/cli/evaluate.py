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
    split: Annotated[
        str | None, typer.Option(help="train, val or test. Default: val, or test if there is no val.")
    ] = None,
    class_map: ClassMap = None,
    confidence: Annotated[
        float, typer.Option(help="The threshold for precision, recall, F1 and the pictures.")
    ] = DEFAULT_CONFIDENCE,
    recall: Annotated[
        float | None,
        typer.Option(
            help="Show the confidence that finds this share of the objects, such as 0.9, and its false finds."
        ),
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
    shared = {
        "split": choice(split),
        "class_map": groups_of(class_map),
        "size_hw": size_hw_of(size),
        "device": choice(device),
        "backend": choice(backend),
        "tile": tile,
    }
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
    reached = []
    for row in at_recall:
        confidence = "out of reach" if row.confidence is None else f"{row.confidence:g}"
        rows.append([row.name or "All", confidence, *_percent(row.recall, row.precision), f"{row.false_per_image:.1f}"])
        if row.name and row.confidence is not None:
            reached.append(f"{row.name}={row.confidence:g}")
    print_table(rows)
    if any(row.confidence is None for row in at_recall):
        out.print("Where the recall is out of reach, the row shows the most that is found.")
    if reached:
        out.print(f"For aeroedge detect: --confidence {quote(','.join(reached))}")


def _print_evaluation(result: "Evaluation") -> None:
    height, width = result.size_hw
    size = f"in tiles of {width}x{height}" if result.tile else f"at {width}x{height}"
    out.print(f"{result.model} {size} ({result.ran_with}) on {result.images} {result.data_format} images.")
    _print_classes(result)
    _print_class_map(result.scored_as)
    _print_sizes(result)
    if result.at_recall:
        _print_thresholds(result.at_recall)
    if result.robustness:
        _print_robustness(result)


def _print_classes(result: "Evaluation") -> None:
    rows = [["Class", "Objects", "AP50", "AP50-95", "Precision", "Recall", "F1"]]
    for row in result.by_class:
        rows.append([row.name, str(row.objects), *_percent(row.ap50, row.ap50_95, row.precision, row.recall, row.f1)])
    means = _percent(result.map50, result.map50_95, result.precision, result.recall, result.f1)
    rows.append(["Mean", str(result.objects), *means])
    print_table(rows)
    out.print(
        f"In percent. Precision, recall and F1 are at confidence {result.confidence:g}; "
        f"F1 is best, {100 * result.best_f1:.1f}, at {result.best_f1_confidence:g}."
    )


def _print_class_map(scored_as: dict[str, str | None]) -> None:
    renamed = [f"{name} as {new_name}" for name, new_name in scored_as.items() if new_name not in (name, None)]
    left_out = [name for name, new_name in scored_as.items() if new_name is None]
    if renamed:
        out.print(f"Scored {', '.join(renamed)}.")
    if left_out:
        out.print(f"Not scored: {', '.join(left_out)}.")


def _print_sizes(result: "Evaluation") -> None:
    rows = [["Object size, pixels", "Objects", "mAP50", "mAP50-95"]]
    for name, scores in result.by_size.items():
        rows.append([_SIZES[name], str(scores.objects), *_percent(scores.map50, scores.map50_95)])
    print_table(rows)


def _print_robustness(result: "Evaluation") -> None:
    rows = [["Simulated condition", "mAP50", "mAP50-95", "Share kept"]]
    for condition, scores in {"as_taken": result, **result.robustness}.items():
        share_kept = scores.map50_95 / result.map50_95 if result.map50_95 else None
        rows.append([condition.replace("_", " "), *_percent(scores.map50, scores.map50_95, share_kept)])
    print_table(rows)
