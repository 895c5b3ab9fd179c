"""CVAT for images: one XML file for many images. Each shape becomes the upright box that encloses it."""

import re
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from aeroedge.core.errors import InputError
from aeroedge.core.notices import warn
from aeroedge.data.dataset import Dataset
from aeroedge.data.formats.labels import (
    LabelledImage,
    NamedBox,
    dataset_of_named_boxes,
    named_boxes_to_image_pixels,
    read_header,
    xyxy_around,
)
from aeroedge.data.formats.split_names import UNNAMED, split_word
from aeroedge.data.formats.text import read_xml
from aeroedge.data.formats.tree import Splits, Tree

_HEAD_BYTES = 1024
_CVAT_OPENING = re.compile(rb"<annotations>\s*<(?:version|meta|image|track)\b")


class _Entry(NamedTuple):
    xml_file: Path
    element: Element  # an <image> in that file
    image: Path


def find(tree: Tree) -> Splits:
    if not tree.images:
        return {}
    entries_by_split = defaultdict(list)
    for path in tree.with_suffix(".xml"):
        if not _is_cvat(path):
            continue
        root = read_xml(path)
        if root.find("track") is not None:
            raise InputError(f"{path} holds tracks, as CVAT for video. Export it as CVAT for images, or as COCO.")
        for element in root.findall("image"):
            name = element.get("name", "")
            subset = element.get("subset", ".")
            split = split_word(subset)
            if split is None:
                split = tree.split_of(path, by_name=True)
            image = tree.image_for(f"{subset}/{name}", path)
            if image is None or tree.is_in_other_split(image, split):
                raise InputError(f"{path} lists {name}, which is not under {tree.root}. Copy it there.")
            if split == UNNAMED:
                split = tree.split_of(image)
            entries_by_split[split].append(_Entry(path, element, image))
    return {split: partial(_read, entries) for split, entries in entries_by_split.items()}


def _is_cvat(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_CVAT_OPENING.search(file.read(_HEAD_BYTES)))


def _read(entries: list[_Entry]) -> Dataset:
    skipped_by_tag: Counter[str] = Counter()
    images = [_read_entry(entry, skipped_by_tag) for entry in entries]
    if skipped_by_tag:
        counts = ", ".join(f"{count} {tag}" for tag, count in skipped_by_tag.items())
        warn(f"In {entries[0].xml_file}, skipped shapes that give no box: {counts}.")
    return dataset_of_named_boxes("CVAT", images)


def _read_entry(entry: _Entry, skipped_by_tag: Counter[str]) -> LabelledImage:
    """Shapes that give no box are counted in `skipped_by_tag`."""
    boxes = []
    try:
        stated_hw = (float(entry.element.get("height", 0)), float(entry.element.get("width", 0)))
        for shape in entry.element:
            points = _extreme_points(shape)
            if points is None:
                skipped_by_tag[shape.tag] += 1
            else:
                boxes.append(NamedBox(shape.attrib["label"].strip(), xyxy_around(points)))
        are_boxes_finite = np.isfinite([box.xyxy for box in boxes]).all()
        if not (are_boxes_finite and np.isfinite(stated_hw).all()):
            raise ValueError("it is not finite")
    except (KeyError, ValueError) as error:
        raise InputError(
            f"{entry.xml_file} has a shape for {entry.image.name} that lacks a label or a number ({error})."
        ) from error
    header = read_header(entry.image)
    return LabelledImage(header, named_boxes_to_image_pixels(boxes, stated_hw, header, entry.xml_file))


def _extreme_points(shape: Element) -> np.ndarray | None:
    """(n, 2) points that have the same enclosing box as the shape. None for a shape with no area, such as a line."""

    def numbers(*attributes: str) -> np.ndarray:
        return np.array([shape.attrib[attribute] for attribute in attributes], float)

    if shape.tag == "polygon":
        return np.array(re.split("[,;]", shape.attrib["points"]), float).reshape(-1, 2)
    if shape.tag == "mask":
        top_left = numbers("left", "top")
        return np.array([top_left, top_left + numbers("width", "height")])

    angle = np.radians(float(shape.get("rotation", 0)))
    # How much of the shape's own x and y axes falls along each of the image's.
    projection = np.abs([[np.cos(angle), np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    if shape.tag == "box":
        top_left = numbers("xtl", "ytl")
        bottom_right = numbers("xbr", "ybr")
        centre = (top_left + bottom_right) / 2
        half_size = projection @ np.abs(bottom_right - top_left) / 2
    elif shape.tag == "ellipse":
        centre = numbers("cx", "cy")
        half_size = np.linalg.norm(projection * numbers("rx", "ry"), axis=1)
    else:
        return None
    return np.array([centre - half_size, centre + half_size])
