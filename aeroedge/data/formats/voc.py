"""Pascal VOC XML, as LabelImg writes it."""

import math
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from aeroedge.core.errors import InputError
from aeroedge.data.dataset import Dataset
from aeroedge.data.formats.labels import (
    NamedBox,
    Pairs,
    check_pairs,
    read_header,
    read_lines,
    read_xml,
    upright_boxes,
    with_named_boxes,
)
from aeroedge.data.formats.split_names import UNNAMED
from aeroedge.data.formats.tree import Pairing, Splits, Tree


def find(tree: Tree) -> Splits:
    # An XML file goes with the image of its own name. The paths inside it are usually another machine's, or stale.
    paired = tree.pair(tree.with_suffix(".xml"))
    splits = tree.by_split(paired, _read)
    lists = {path.stem.lower(): path for path in tree.with_suffix(".txt") if path.parent.name.lower() == "main"}
    named = {split: lists[split] for split in ("train", "val", "test") if split in lists}
    if splits.keys() == {UNNAMED} and "train" in named:
        return {split: partial(_read_listed, tree, paired, path) for split, path in named.items() if read_lines(path)}
    return splits


def _read_listed(tree: Tree, paired: Pairing, listing: Path) -> Dataset:
    pairs = []
    for stem in read_lines(listing):
        if (image := tree.image_for(f"{stem}.jpg", listing)) is None:
            raise InputError(f"{listing} lists {stem}, and no image under {tree.root} has that name. Copy it there.")
        pairs.append((image, paired.labels_of.get(image)))
    check_pairs(pairs, paired.strays)
    return _read(pairs)


def _read(pairs: Pairs) -> Dataset:
    labelled = []
    for image, labels in pairs:
        header, (stated_hw, boxes) = read_header(image), _parse(labels) if labels else ((0.0, 0.0), [])
        labelled.append((header, upright_boxes(boxes, stated_hw, header, labels or image)))
    return with_named_boxes("VOC", labelled)


def _parse(path: Path) -> tuple[tuple[float, float], list[NamedBox]]:
    """The stated height and width, and the objects."""
    root = read_xml(path)
    if root.tag.lower() != "annotation" and root.find("object") is None:
        raise InputError(f"{path} opens with <{root.tag}>, and VOC's XML with <annotation>. Export the labels as VOC.")
    objects = []
    for position, element in enumerate(root.findall("object"), 1):
        name = element.findtext("name", "").strip()
        corners = [_number(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")]
        if not (name and all(map(math.isfinite, corners))):
            raise InputError(
                f"{path}, line {_line_of_object(path, position)}, starts an object that lacks a name, or a number "
                "for xmin, ymin, xmax or ymax in its bndbox. Mend or remove it."
            )
        objects.append(NamedBox(name, corners, _number(element, "difficult") == 1))
    height, width = np.nan_to_num([_number(root, "size/height"), _number(root, "size/width")])
    return (height, width), objects


def _number(element: ElementTree.Element, tag: str) -> float:
    try:
        return float(element.findtext(tag, ""))
    except ValueError:
        return math.nan


def _line_of_object(path: Path, position: int) -> int:
    return b"".join(path.read_bytes().split(b"<object")[:position]).count(b"\n") + 1
