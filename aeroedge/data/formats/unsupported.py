"""Recognising label formats that aeroedge does not read, so that an error can name them."""

import re
from pathlib import Path

from aeroedge.data.formats.tree import Tree

_HEAD_BYTES = 4096
_MOT_LINE = re.compile(rb"\W*\d+, ?-?\d+(?:, ?-?[\d.]+){4}")  # a frame's number, an object's id and a box
_CSV_BOX_COLUMN = re.compile(rb"x_?min|bbox", re.IGNORECASE)


def unsupported_format(tree: Tree) -> str | None:
    """As in "MOT tracks (gt/gt.txt)"."""
    image_folders = {image.parent.name for image in tree.images}
    for path in tree.with_suffix(".txt", ".json", ".csv", ".tfrecord", ".record"):
        if name := _format_of(path, image_folders):
            return f"{name} ({path})"
    return None


def _format_of(path: Path, image_folders: set[str]) -> str | None:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    suffix = path.suffix.lower()
    labels_a_sequence = path.name.lower() == "gt.txt" or path.stem in image_folders
    if suffix == ".txt" and labels_a_sequence and _MOT_LINE.match(head):
        return "MOT tracks"
    if suffix == ".json" and b'"shapes"' in head:
        return "LabelMe JSON"
    if suffix == ".json" and b'"coordinates"' in head:
        return "CreateML JSON"
    if suffix == ".csv" and _CSV_BOX_COLUMN.search(head):
        return "a CSV table"
    if suffix in (".tfrecord", ".record"):
        return "TFRecords"
    return None
