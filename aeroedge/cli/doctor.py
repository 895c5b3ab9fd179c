"""The doctor command."""

import os
import tempfile
import textwrap
from pathlib import Path
from typing import Annotated

import typer

import aeroedge
from aeroedge.cli.options import BACKENDS, Replace, choice
from aeroedge.cli.output import out
from aeroedge.workflows.diagnosis.finding import Finding

_REPORT = "aeroedge-doctor.txt"
_STATE_WIDTH = 9
_NAME_WIDTH = 16
_STATE_COLORS = {"failed": "red", "missing": "yellow"}


def doctor(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help=f"The report to write. Default: {_REPORT}.")
    ] = None,
    backend: Annotated[str | None, typer.Option(help=f"The backend to test: {BACKENDS}.")] = None,
    replace: Replace = False,
) -> None:
    """Say what this machine has and lacks, and test a tiny engine on it."""
    if output is None:
        folder = "." if os.access(".", os.W_OK) else tempfile.gettempdir()
        output = Path(folder, _REPORT)
    findings = aeroedge.doctor(output, backend=choice(backend), replace=replace, on_finding=_print)
    if failed := [name for name, finding in findings.items() if finding.state == "failed"]:
        out.print(f"Failed: {', '.join(failed)}. When asking for help, attach {output}.")
        raise typer.Exit(1)
    out.print(f"Nothing failed. Wrote {output}.")


def _print(name: str, finding: Finding) -> None:
    text = f"{finding.detail}\n{finding.fix}".strip()
    hanging = textwrap.indent(text, " " * (_STATE_WIDTH + _NAME_WIDTH)).lstrip()
    out.print(f"{finding.state:{_STATE_WIDTH}}{name:{_NAME_WIDTH}}{hanging}", style=_STATE_COLORS.get(finding.state))
