"""What the commands print. Results go to standard output; progress and errors to standard error."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table

from aeroedge.core.files import to_json
from aeroedge.core.progress import Progress

# Markup is off, since paths and class names are the user's text.
out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


class Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        err.print(record.getMessage())


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """A bar for each step in a terminal; in a log, a line as each step starts."""
    columns = [
        bars.TextColumn("{task.description}"),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(),
    ]
    tasks: dict[str, bars.TaskID] = {}
    with bars.Progress(*columns, console=err, disable=not err.is_terminal, redirect_stdout=False) as display:

        def report(step: str, done: int, total: int | None) -> None:
            if step not in tasks:
                tasks[step] = display.add_task(step, total=total)
                if not err.is_terminal:
                    err.print(f"{step}...")
            display.update(tasks[step], completed=done, total=total)

        yield report


def counts_in_words(by_class: Counter[str]) -> str:
    if not by_class:
        return "nothing"
    counts = ", ".join(f"{count} {name}" for name, count in by_class.most_common())
    return f"{by_class.total()} object(s): {counts}"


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
