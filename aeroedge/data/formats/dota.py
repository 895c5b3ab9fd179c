"""DOTA: NAME.txt, with four corners and a class name on each line."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from aeroedge.core.errors import InputError
from aeroedge.data.dataset import Dataset
from aeroedge.data.formats.labels import LabelledImage, NamedBox, dataset_of_named_boxes, read_header, xyxy_around
from aeroedge.data.formats.pairs import Pair
from aeroedge.data.formats.text import MAX_QUOTED_CHARACTERS, read_text
from aeroedge.data.formats.tree import Splits, Tree

_OBJECT_LINE = re.compile(
    r"(?P<corners>(?:-?\d+(?:\.\d*)?[\s,]+){8})"
    r"(?P<name>[^\W\d].*?)"  # it starts with a letter, which tells it from a YOLO outline
    r"(?:[\s,]+(?P<difficult>[012]))?"
)
_METADATA_LINE = re.compile(r"(?:imagesource|gsd|acquisition dates?):.*", re.IGNORECASE)


def find(tree: Tree) -> Splits:
    files = tree.with_suffix(".txt")
    if not _OBJECT_LINE.fullmatch(_first_label_line(tree, files)):
        return {}
    return tree.by_split(tree.pair(files), _read)


def _first_label_line(tree: Tree, files: list[Path]) -> str:
    for path in files:
        if tree.has_image_for(path):
            text = path.read_text(encoding="utf-8-sig", errors="replace")
            for _, line in _label_lines(text):
                return line
    return ""


def _label_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line that is neither blank nor metadata, after its number."""
    for number, raw_line in enumerate(text.splitlines(), start=1):
        line = raw_line.strip()
        if line and not _METADATA_LINE.fullmatch(line):
            yield number, line


def _read(pairs: Sequence[Pair]) -> Dataset:
    images = []
    for image, label_file in pairs:
        header = read_header(image)
        boxes = _read_boxes(label_file) if label_file else []
        images.append(LabelledImage(header, boxes))
    return dataset_of_named_boxes("DOTA", images)


def _read_boxes(path: Path) -> list[NamedBox]:
    boxes = []
    for number, line in _label_lines(read_text(path)):
        match = _OBJECT_LINE.fullmatch(line)
        if not match:
            raise InputError(
                f"{path}, line {number}, is {line[:MAX_QUOTED_CHARACTERS]!r}. It must be four corners as x y, "
                "a class name, and 0 or 1 for difficult."
            )
        corners = np.array(match["corners"].replace(",", " ").split(), float).reshape(4, 2)
        is_difficult = match["difficult"] in ("1", "2")
        boxes.append(NamedBox(match["name"], xyxy_around(corners), is_difficult, corners))
    return boxes
