"""The demo command."""

from pathlib import Path
from shlex import quote
from typing import Annotated

import typer

import aeroedge
from aeroedge.cli.options import BuildBackend, Replace, choice
from aeroedge.cli.output import counts_in_words, out, print_table, progress_bars


def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to fill.")] = Path("aeroedge-demo"),
    backend: BuildBackend = "auto",
    replace: Replace = False,
) -> None:
    """Build the bundled detector, and count the vehicles in a generated flight. Needs no network or data."""
    from aeroedge.workflows.demo import CAVEAT  # the command line starts without the compiler

    with progress_bars() as progress:
        result = aeroedge.demo(output, backend=choice(backend), replace=replace, progress=progress)
    print_table(result.table, text_columns=2)
    out.print(f"{CAVEAT} The full report is {result.report}.\n")
    out.print(f"Tracked and counted {counts_in_words(result.counts)}.")
    out.print(f"  Watch the flight:    {result.video}")
    out.print(f"  Review each object:  {result.review}")
    out.print(f"  A row for each:      {result.objects}\n")
    engine = quote(str(output / "float"))
    out.print(f"On your own footage: aeroedge detect {engine} VIDEO --track --video out.mp4 --review review/")
