"""What the commands print. Results go to standard output; progress and errors to standard error."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table

from aeroedge.core.files import to_json
from aeroedge.core.manifest import Manifest
from aeroedge.core.progress import Progress
from aeroedge.runtime.backends.tensorrt_library import TITLES

# Markup is off, since paths and class names are the user's text.
out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


class Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        err.print(record.getMessage())


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """A bar for each step in a terminal; in a log, a line as each step starts."""
    columns = bars.TextColumn("{task.description}"), bars.BarColumn(), bars.TaskProgressColumn()
    clocks = bars.TimeElapsedColumn(), bars.TimeRemainingColumn()
    tasks: dict[str, bars.TaskID] = {}
    with bars.Progress(*columns, *clocks, console=err, disable=not err.is_terminal) as display:

        def report(step: str, done: int, total: int | None) -> None:
            if step not in tasks:
                tasks[step] = display.add_task(step, total=total)
                if not err.is_terminal:
                    err.print(f"{step}...")
            display.update(tasks[step], completed=done, total=total)

        yield report


def print_json(value: object) -> None:
    out.print(to_json(value).decode(), end="")


def print_table(rows: list[list[str]], text_columns: int = 1) -> None:
    """The first row holds the headings. Columns after `text_columns` hold numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for position, heading in enumerate(rows[0]):
        table.add_column(heading, justify="left" if position < text_columns else "right", overflow="fold")
    for row in rows[1:]:
        table.add_row(*row)
    out.print(table, soft_wrap=False)


def print_manifest(manifest: Manifest) -> None:
    spec, head, plan, check = manifest.contract.input, manifest.contract.head, manifest.plan, manifest.check
    precision = manifest.precision.upper()
    if manifest.int8_convolutions:
        precision += f" in {manifest.int8_convolutions} of {manifest.convolutions} convolutions"
    if manifest.int8_share:
        precision += f", {manifest.int8_share:.0%} of the multiply-adds"
    if manifest.fp32_for_range:
        precision += f"; {len(manifest.fp32_for_range)} layers stay FP32 for their range"
    names = ", ".join(head.class_names[:8]) + (", ..." if len(head.class_names) > 8 else "")
    cells = f"strides {', '.join(map(str, head.strides))}" if head.strides else "the model's own decoding"
    if head.sparse:
        cells = f"sparse ({', '.join(map(str, head.sparse))} at {cells})"
    share = manifest.kept_by_reshaping
    kept = "" if share is None else f", which gives the float model {share:.1%} of its mAP50-95"
    was_hw, gate = manifest.reshaped_from_hw, manifest.gate
    rows = {
        "Model": manifest.name,
        "Backend": f"{TITLES[plan.library]} {plan.version}, {plan.typing} typing" if plan else manifest.backend,
        "Precision": precision,
        "Built on": ", ".join([manifest.platform, *([manifest.gpu.name] if manifest.gpu else [])]),
        "Input": f"{spec.size_hw[1]}x{spec.size_hw[0]} {spec.channel_order.upper()}, scale {spec.scale:.6g}, "
        f"mean {spec.mean}, std {spec.std}, padding {spec.pad_color}",
        "Batch": manifest.contract.batch > 1 and manifest.contract.batch,
        "Reshaped": was_hw and f"from {was_hw[1]}x{was_hw[0]}{kept}",
        "Head": f"{head.cell_count} cells, {cells}, {'needs NMS' if head.needs_nms else 'NMS-free'}",
        "Classes": f"{len(head.class_names)}: {names}",
        "Calibration": manifest.calibration_frames
        and f"{manifest.calibration_frames} frames, {manifest.calibration_method or 'entropy'}",
        "Checked": check and check.ran,
        "Against float": check
        and f"logits {check.logit_error:.1%} and distances {check.distance_error:.1%} off, on {check.frames}",
        "Accuracy": "\n".join([f"{gate.verdict}, on {gate.frames}", *map(str, gate.measures)])
        if gate
        else _ungated(manifest),
        "Files": ", ".join(manifest.sha256),
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows.items():
        if value:
            table.add_row(label, str(value))
    out.print(table, soft_wrap=False)
    if len(manifest.attempts) > 1:
        attempts = [
            [one.candidate, one.outcome, f"{one.latency_ms:.2f}" if one.latency_ms else "-"]
            for one in manifest.attempts
        ]
        print_table([["Candidate", "Outcome", "ms a frame"], *attempts], text_columns=2)


def _ungated(manifest: Manifest) -> str:
    if manifest.is_the_float_model:
        return "this engine is the float model"
    return "not measured, for want of frames: pass --val or --calibration"
