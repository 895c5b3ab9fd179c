"""The models and train commands."""

from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Annotated, Any

import typer

import aeroedge
from aeroedge.cli.options import Data, Device, choice, size_hw_of
from aeroedge.cli.output import err, out, print_json, print_table, progress_bars
from aeroedge.core.errors import InputError

if TYPE_CHECKING:
    from aeroedge.training.run_folder import HistoryPoint
    from aeroedge.training.train import TrainingRun


def models(as_json: Annotated[bool, typer.Option("--json", help="Print them as JSON.")] = False) -> None:
    """List the architectures that can be trained."""
    sizes = aeroedge.list_models()
    if as_json:
        print_json(sizes)
        return
    rows = [["Model", "Parameters", "GFLOPs", "NMS", "Switches"]]
    for size in sizes:
        parameters = f"{size.parameters / 1e6:.2f} M ({size.published_parameters / 1e6:.2f})"
        gflops = f"{size.gflops:.1f} ({size.published_gflops})"
        rows.append([size.name, parameters, gflops, "yes" if size.needs_nms else "no", ", ".join(size.switches)])
    print_table(rows, text_columns=5)
    out.print("With ten classes at 640x640; the papers' figures are in brackets.")
    out.print("`starter` is a trained aerolight, and `starter-thermal` an aero-yolo26n for thermal cameras.")


def train(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A name from `models`; or, to fine-tune, starter or a checkpoint.")
    ],
    data: Data,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The run's folder. Default: runs/NAME.")] = None,
    val: Annotated[
        Path | None, typer.Option(help="A dataset to validate on, in place of the data's own split.")
    ] = None,
    epochs: Annotated[
        int | None, typer.Option(help="Passes over the images. Default: 300, unless --minutes is given.")
    ] = None,
    minutes: Annotated[float | None, typer.Option(help="A time budget. The whole schedule is fitted into it.")] = None,
    size: Annotated[
        str | None, typer.Option(metavar="WxH", help="Input size: 640 or 1024x576. Default: 640, or a checkpoint's.")
    ] = None,
    crop: Annotated[int | None, typer.Option(help="Train on squares of this side, and finish on whole frames.")] = None,
    batch: Annotated[
        int | None, typer.Option(help="Pictures a step, over all processes. Default: the recipe's.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(help="Decides the first weights, the order and the augmentation. Default: 0.")
    ] = None,
    without: Annotated[str | None, typer.Option(metavar="SWITCHES", help="For an ablation: ghost,eeca,...")] = None,
    changes: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Any other setting; see docs/training.md.")
    ] = None,
    device: Device = "auto",
) -> None:
    """Train or fine-tune a model. Run the same command again to resume."""
    with_own_flags = {
        "epochs": epochs,
        "minutes": minutes,
        "size_hw": size_hw_of(size),
        "crop": crop,
        "batch": batch,
        "seed": seed,
        "without": _switches(without) if without else None,
    }
    settings = with_own_flags | dict(_setting(text, with_own_flags) for text in changes or ())
    with progress_bars() as progress:
        run = aeroedge.train(
            model,
            data,
            output,
            val=val,
            device=choice(device),
            progress=progress,
            on_note=err.print,
            on_point=_print_point,
            settings=settings,
        )
    _print_outcome(run)


def _print_outcome(run: "TrainingRun") -> None:
    validations = [point for point in run.history if point.map50_95 is not None]
    if not validations:  # of several processes, only the first has them
        return
    best = max(reversed(validations), key=lambda point: point.map50_95 or 0)  # the later of equals
    _, start_map50_95 = run.start_scores or (0, 0)
    if start_map50_95 > (best.map50_95 or 0):
        out.print(
            f"Training did not help: mAP50-95 began at {start_map50_95:.1%}, and was {best.map50_95:.1%} at best. "
            f"So {run.best.name} holds the starting weights. Train for longer, or lower the learning_rate."
        )
    else:
        out.print(f"Best: mAP50 {best.map50:.1%}, mAP50-95 {best.map50_95:.1%}, at epoch {best.epoch:g}.")
    out.print(f"The curves are in {run.best.parent}. Next: aeroedge build-engine {quote(str(run.best))}")


def _switches(text: str) -> list[str]:
    return [name.strip().replace("-", "_") for name in text.lower().split(",")]


def _setting(text: str, with_own_flags: dict[str, Any]) -> tuple[str, str]:
    name, equals, value = (part.strip() for part in text.lower().partition("="))
    name = name.replace("-", "_")
    if not equals or name in with_own_flags:
        raise InputError(f"--set is {text!r}. It takes NAME=VALUE, such as mixup=0.2, for settings with no option.")
    return name, value


def _print_point(point: "HistoryPoint") -> None:
    """In a terminal the bar shows that the run is alive, so only validations are printed."""
    scores = "" if point.map50 is None else f"; mAP50 {point.map50:.1%}, mAP50-95 {point.map50_95:.1%}"
    if scores or not err.is_terminal:
        losses = f"box {point.box_loss:.3f}, class {point.class_loss:.3f}, distance {point.distance_loss:.3f}"
        err.print(f"Epoch {point.epoch:g}, {point.elapsed_s / 60:.1f} min: {losses}{scores}")
