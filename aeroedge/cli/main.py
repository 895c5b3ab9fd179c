"""The list of commands, and how errors reach the user."""

import logging
import os
import signal
import sys
from typing import Annotated

import typer

import aeroedge
from aeroedge.cli import benchmark, demo, detect, doctor, engines, evaluate, training
from aeroedge.cli.output import Notices, err, out
from aeroedge.cli.parsing import Command, Commands, without_typed_secrets

app = typer.Typer(
    cls=Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    demo.demo,
    doctor.doctor,
    engines.build_engine,
    detect.detect,
    evaluate.evaluate,
    benchmark.benchmark,
    engines.inspect,
    engines.calibrate,
    engines.fine_tune,
    engines.export,
    training.train,
    training.models,
):
    app.command(cls=Command)(command)


def _print_version(asked: bool) -> None:
    if asked:
        out.print(f"aeroedge {aeroedge.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Small-object detectors on drones: build an engine, then detect with it."""


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    os.environ.setdefault("OPENCV_LOG_LEVEL", "ERROR")  # it would warn of every maker's tag in a TIFF
    logging.getLogger("aeroedge").handlers = [Notices()]
    logging.getLogger("aeroedge").setLevel(logging.INFO)
    try:
        app(prog_name="aeroedge")
    except (aeroedge.AeroEdgeError, OSError) as error:
        err.print(without_typed_secrets(f"Error: {error}", sys.argv[1:]))
        sys.exit(1)
