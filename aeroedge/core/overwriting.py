"""The one rule for outputs: aeroedge replaces only a file of the same kind that it wrote, unless it is told to.

Each kind is known by its own bytes, so the rule holds for files that were copied or moved.
"""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from aeroedge.core.errors import InputError
from aeroedge.core.manifest import FILE_NAMES, MANIFEST, PREPARED
from aeroedge.core.option_names import option
from aeroedge.core.redaction import is_address, shown

DRAWN_MARK = b"\nDrawn by aeroedge\n"  # after a picture's last byte, where viewers ignore it and editors drop it
LIVE_MARK = b"\nLive"  # just before DRAWN_MARK, on a live camera's frame
VIDEO_MARK = "Drawn by aeroedge"  # a video's comment


class Kind(NamedTuple):
    """A kind of file that aeroedge writes, and how to recognise one."""

    title: str
    mark: bytes  # a regular expression
    head_bytes: int = 4096  # it is looked for in this much of the file's start, and in this much of its end
    tail_bytes: int = 0

    def matches(self, path: Path) -> bool:
        try:
            with path.open("rb") as file:
                head = file.read(self.head_bytes)
                size_bytes = file.seek(0, os.SEEK_END)
                file.seek(max(0, size_bytes - self.tail_bytes))
                tail = file.read()
        except OSError:
            return False
        return bool(re.search(self.mark, head) or re.search(self.mark, tail))


# A live camera's results match none of these: a flight cannot be run again.
JSON_LINES = Kind("JSON lines", rb'\A\{"frame":\d+,"source":.*,"time_s":[^,]*,"truncated"', head_bytes=1 << 16)
MAP = Kind("a map", rb'(?s)\A\{"type":"FeatureCollection","format_version"(?!.*"unix_time_s":\d)')
_NOT_LIVE = rb"(?!.*,\"?\d{4}-\d\d-\d\dT[\d:]{8}Z)"  # only a live camera's objects have a date and time
OBJECTS = Kind("a table of objects", rb"(?s)\A\xef\xbb\xbfid,class_name,confidence,source,frame," + _NOT_LIVE)
REVIEW = Kind("a review page", rb'(?s)<meta name="generator" content="aeroedge review \d+">' + _NOT_LIVE)
VIDEO = Kind("an annotated video", VIDEO_MARK.encode(), tail_bytes=4096)
PICTURE = Kind(
    "a picture", rb"(?<!%s)%s\Z" % (LIVE_MARK, DRAWN_MARK), head_bytes=0, tail_bytes=len(LIVE_MARK + DRAWN_MARK)
)
_DRAWN = Kind("a picture, live or not", DRAWN_MARK + rb"\Z", head_bytes=0, tail_bytes=len(DRAWN_MARK))
EXPORT = Kind("an exported model", rb"(?s)\n\x08aeroedge\x12", head_bytes=0, tail_bytes=1 << 20)
TABLE = Kind("a calibration table", rb'\A\{\s*"format_version": \d+,\s*"method"|\naeroedge-\w{64}', tail_bytes=256)
EVALUATION = Kind("an evaluation", rb'\A\{\s*"map50": \S+,\s*"map50_95": \S+,\s*"precision"')
SUBMISSION = Kind("VisDrone's results", rb"\A(?:-?\d+\.\d\d,){4}[01]\.\d{5},\d+,-1,-1\n")
BENCHMARK = Kind(
    "a benchmark report",
    rb'\A# aeroedge benchmark\n|<title>aeroedge benchmark</title>|\A\{\s*"format_version": \d+,\s*"runs"',
)
DIAGNOSIS = Kind("a doctor's report", rb"\A[\w ]+: (?:ok|missing|failed): ")
DEMO_TABLE = Kind("the demo's table", rb"\A\| Engine \| Runs on \|")

Output = tuple[Path, Kind]


def is_drawn(picture: Path) -> bool:
    return _DRAWN.matches(picture)


def check_outputs(
    outputs: Sequence[Output], inputs: Iterable[str | Path | None], replace: bool, folders: Sequence[Path] = ()
) -> None:
    """Call it before any work. `replace` frees other people's files, but never the job's own inputs."""
    paths = [path for path, _ in outputs]
    check_places(paths, folders)
    read = {_identity(Path(path)) for path in inputs if path and os.path.isfile(path)}  # noqa: PTH113 (never raises)
    for path, kind in outputs:
        if not path.exists():
            continue
        if not path.is_file():
            raise InputError(f"{path} is a folder or a device, and a file is needed. Give a file name.")
        if _identity(path) in read:
            raise InputError(f"Writing {path} would overwrite an input of this same job. Choose another name.")
        if _is_part_of_an_engine(path.resolve()):
            raise InputError(f"{path} is part of an engine folder, which writing it would break. Choose another name.")
        may_be_replaced = replace or path.stat().st_size == 0 or kind.matches(path)
        if not may_be_replaced:
            raise InputError(
                f"{path} exists, and is not {kind.title} that aeroedge made and can make again. "
                f"Choose another name, or pass {option('replace', True)}."
            )


def check_places(files: Sequence[Path], folders: Sequence[Path] = ()) -> None:
    """Check that each can be written, and that none is in another's way."""
    for path in (*files, *folders):
        if is_address(str(path)):
            raise InputError(f"{shown(str(path))} is an address, and a name on disk is needed. Give a path.")
    taken: set[Path] = set()
    for file in files:
        place = file.resolve()
        if place in taken:
            raise InputError(f"Two outputs of this job are both {file}. Give each a name of its own.")
        taken.add(place)
    needed_folders = {place.parent for place in taken} | {folder.resolve() for folder in folders}
    for folder in needed_folders:
        chain = (folder, *folder.parents)
        if clash := taken.intersection(chain):
            raise InputError(f"This job would write {clash.pop()} as a file and as a folder. Give each its own name.")
        nearest = next(filter(os.path.exists, chain))
        if not nearest.is_dir():
            raise InputError(f"{nearest} is a file, and a folder is needed. Choose another name.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"Cannot write into {nearest}. Choose a place that you can write to.")


def _identity(path: Path) -> tuple[int, int]:
    """A file's device and inode, which are the same through links, and under another letter case on an SD card."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _is_part_of_an_engine(path: Path) -> bool:
    if path.parent.name == PREPARED:
        return (path.parent.parent / MANIFEST).is_file()
    return path.name in FILE_NAMES and (path.parent / MANIFEST).is_file()
