"""Naming the label formats that are not read."""

import re
from pathlib import Path

from aeroedge.data.formats.tree import Tree


def unread_format(tree: Tree) -> str | None:
    """As in "MOT tracks (gt/gt.txt)"."""
    folders = {image.parent.name for image in tree.images}
    for path in tree.with_suffix(".txt", ".json", ".csv", ".tfrecord", ".record"):
        if name := _format_of(path, folders):
            return f"{name} ({path})"
    return None


def _format_of(path: Path, image_folders: set[str]) -> str | None:
    with path.open("rb") as file:
        head, suffix = file.read(4096), path.suffix.lower()
    if suffix == ".txt":  # one file for a whole sequence, with a frame's number and an object's id on each line
        is_of_a_sequence = path.name.lower() == "gt.txt" or path.stem in image_folders
        return "MOT tracks" if is_of_a_sequence and re.match(rb"\W*\d+, ?-?\d+(?:, ?-?[\d.]+){4}", head) else None
    if suffix == ".json":
        return "LabelMe JSON" if b'"shapes"' in head else "CreateML JSON" if b'"coordinates"' in head else None
    if suffix == ".csv":
        return "a CSV table" if re.search(rb"(?i)x_?min|bbox", head) else None
    return "TFRecords"
