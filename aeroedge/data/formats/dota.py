"""DOTA: NAME.txt, with four corners and a class name on each line."""

import re
from pathlib import Path

import numpy as np

from aeroedge.core.errors import InputError
from aeroedge.data.dataset import Dataset
from aeroedge.data.formats.labels import NamedBox, Pairs, read_header, read_text, with_named_boxes
from aeroedge.data.formats.tree import Splits, Tree

_LINE = re.compile(r"((?:-?\d+(?:\.\d*)?[\s,]+){8})([^\W\d].*?)(?:[\s,]+([012]))?")
_HEADING = re.compile(r"(?:imagesource|gsd|acquisition dates?):.*", re.I)


def find(tree: Tree) -> Splits:
    files = tree.with_suffix(".txt")
    texts = (path.read_text(encoding="utf-8-sig", errors="replace") for path in files if tree.has_image_for(path))
    first = next((line for text in texts for _, line in _lines(text)), "")
    return tree.by_split(tree.pair(files), _read) if _LINE.fullmatch(first) else {}


def _lines(text: str) -> list[tuple[int, str]]:
    lines = enumerate(map(str.strip, text.splitlines()), 1)
    return [(number, line) for number, line in lines if line and not _HEADING.fullmatch(line)]


def _read(pairs: Pairs) -> Dataset:
    return with_named_boxes("DOTA", [(read_header(image), _boxes(labels) if labels else []) for image, labels in pairs])


def _boxes(path: Path) -> list[NamedBox]:
    boxes = []
    for number, line in _lines(read_text(path)):
        if not (match := _LINE.fullmatch(line)):
            raise InputError(
                f"{path}, line {number}, is {line[:80]!r}. It must be four corners as x y, a class name, "
                "and 0 or 1 for difficult."
            )
        corners = np.array(match[1].replace(",", " ").split(), float).reshape(4, 2)
        bounds = [*corners.min(axis=0), *corners.max(axis=0)]
        boxes.append(NamedBox(match[2], bounds, match[3] in ("1", "2"), corners))
    return boxes
