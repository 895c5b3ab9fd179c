"""Reading label files as people and their tools save them."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from aeroedge.core.errors import InputError

MAX_QUOTED_CHARACTERS = 80  # of a bad line, in a message
_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")


class NumberRow(NamedTuple):
    location: str  # for messages, as in "a.txt, line 3,"
    numbers: list[float]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error


def read_xml(path: Path) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(path.read_bytes().strip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path} is not valid XML: {error}. Save it again from the labelling tool.") from error


def read_lines(path: Path) -> list[str]:
    """The lines that are not blank, stripped."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def number_rows(path: Path | None, line_format: str) -> Iterator[NumberRow]:
    """The lines that are not blank; none for an image with no label file. `line_format` is for the error message."""
    if path is None:
        return
    for line_number, line in enumerate(read_text(path).splitlines(), start=1):
        unquoted = line.replace('"', "").strip(",; \t")
        if not unquoted:
            continue
        location = f"{path}, line {line_number},"
        numbers = [float_or_nan(part) for part in _SEPARATOR.split(unquoted)]
        if not all(map(math.isfinite, numbers)):
            raise InputError(f"{location} is {line[:MAX_QUOTED_CHARACTERS]!r}. It must be {line_format}.")
        yield NumberRow(location, numbers)


def float_or_nan(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
