"""Arguments and options that several commands share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from aeroedge.core.errors import InputError

BACKENDS = "tensorrt, onnxruntime, onnxruntime-cuda, openvino, torch or torch-cuda"
Engine = Annotated[Path, typer.Argument(metavar="ENGINE", help="An engine folder.")]
BuildBackend = Annotated[str, typer.Option(help=f"{BACKENDS}; auto is tensorrt where there is a GPU.")]
RunBackend = Annotated[str | None, typer.Option(help=f"{BACKENDS}. Default: the engine's own.")]
ClassMap = Annotated[
    str | None,
    typer.Option(
        "--map", metavar="GROUPS", help="Classes to score. A + joins names that mean the same: person+pedestrian,bus"
    ),
]
Data = Annotated[Path, typer.Option(help="A dataset's folder: VisDrone, YOLO, COCO, VOC, CVAT or DOTA.")]
Replace = Annotated[bool, typer.Option("--replace", help="Write over files that aeroedge did not make.")]
Tile = Annotated[
    bool | None, typer.Option(help="Search large frames at full resolution, in tiles. Default: as it was built.")
]
Device = Annotated[str, typer.Option(help="For PyTorch: cpu, cuda, or auto for a GPU if there is one.")]


def choice(text: str | None) -> Any:
    """A name from a fixed set. The Python API checks it, and lists the set if it is wrong."""
    return None if text is None else text.lower()


def passes_of(text: str | None) -> Any:
    """A number, or a word such as auto. The Python API checks it."""
    is_a_small_number = text is not None and text.strip().isdecimal() and len(text) < 10
    return int(text) if text and is_a_small_number else choice(text)


def groups_of(text: str | None) -> list[list[str]] | None:
    """`person+pedestrian,bus` gives [["person", "pedestrian"], ["bus"]]."""
    if not text:
        return None
    groups = text.strip(", ").split(",")
    return [[name.strip() for name in group.split("+")] for group in groups]


def size_hw_of(text: str | None) -> Any:
    return None if text is None else numbers("--size", text, 2, int)[::-1]


def numbers(flag: str, text: str, count: int, convert: Callable[[str], Any]) -> tuple[Any, ...]:
    """`count` numbers; one alone stands for them all."""
    try:
        values = tuple(map(convert, re.split(r"\s*[,xX]\s*|\s+", text.strip("()[] "))))
    except (ValueError, ZeroDivisionError):
        values = ()
    if len(values) not in (1, count):
        needed = "one number" if count == 1 else f"one number or {count}"
        raise InputError(f"{flag} is {text!r}, and takes {needed}. See --help for an example.")
    return values * (count // len(values))
