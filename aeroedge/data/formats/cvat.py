"""CVAT for images: one XML file for many images. A turned box or an outline becomes its bounds."""

import re
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from aeroedge.core.errors import InputError
from aeroedge.core.notices import warn
from aeroedge.data.dataset import Dataset
from aeroedge.data.formats.labels import NamedBox, read_header, read_xml, upright_boxes, with_named_boxes
from aeroedge.data.formats.split_names import UNNAMED, split_word
from aeroedge.data.formats.tree import Splits, Tree

_OPENING = re.compile(rb"<annotations>\s*<(?:version|meta|image|track)\b")
_Entry = tuple[Path, Element, Path]  # the XML file, an image's element in it, and that image


def find(tree: Tree) -> Splits:
    entries: dict[str, list[_Entry]] = defaultdict(list)
    for path in filter(_is_cvat, tree.with_suffix(".xml") if tree.images else ()):
        root = read_xml(path)
        if root.find("track") is not None:
            raise InputError(f"{path} holds tracks, as CVAT for video. Export it as CVAT for images, or as COCO.")
        for element in root.findall("image"):
            name, split = element.get("name", ""), split_word(element.get("subset", ""))
            split = split or tree.split_of(path, by_name=True)
            image = tree.image_for(f"{element.get('subset', '.')}/{name}", path)
            if image is None or tree.are_of_different_splits(image, split):
                raise InputError(f"{path} lists {name}, which is not under {tree.root}. Copy it there.")
            entries[tree.split_of(image) if split == UNNAMED else split].append((path, element, image))
    return {split: partial(_read, members) for split, members in entries.items()}


def _is_cvat(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_OPENING.search(file.read(1024)))


def _read(entries: list[_Entry]) -> Dataset:
    labelled, without_area = [], Counter[str]()
    for path, element, image in entries:
        boxes = []
        try:
            stated_hw = float(element.get("height", 0)), float(element.get("width", 0))
            for shape in element:
                if (points := _outline(shape)) is None:
                    without_area[shape.tag] += 1
                else:
                    boxes.append(NamedBox(shape.attrib["label"].strip(), [*points.min(axis=0), *points.max(axis=0)]))
            if not np.isfinite([*stated_hw, *(side for box in boxes for side in box.xyxy)]).all():
                raise ValueError("it is not finite")
        except (KeyError, ValueError) as error:
            raise InputError(
                f"{path} has a shape for {image.name} that lacks a label or a number ({error})."
            ) from error
        header = read_header(image)
        labelled.append((header, upright_boxes(boxes, stated_hw, header, path)))
    if without_area:
        counts = ", ".join(f"{count} {tag}" for tag, count in without_area.items())
        warn(f"In {entries[0][0]}, passed over shapes that give no box: {counts}.")
    return with_named_boxes("CVAT", labelled)


def _outline(shape: Element) -> np.ndarray | None:
    """(n, 2) points whose bounds are the shape's."""

    def numbers(*names: str) -> np.ndarray:
        return np.array([shape.attrib[name] for name in names], float)

    if shape.tag == "polygon":
        return np.array(re.split("[,;]", shape.attrib["points"]), float).reshape(-1, 2)
    if shape.tag == "mask":
        return np.array([numbers("left", "top"), numbers("left", "top") + numbers("width", "height")])
    turn = np.radians(float(shape.get("rotation", 0)))
    reach = np.abs([[np.cos(turn), np.sin(turn)], [np.sin(turn), np.cos(turn)]])
    if shape.tag == "box":
        low, high = numbers("xtl", "ytl"), numbers("xbr", "ybr")
        centre, half = (low + high) / 2, reach @ np.abs(high - low) / 2
    elif shape.tag == "ellipse":
        centre, half = numbers("cx", "cy"), np.linalg.norm(reach * numbers("rx", "ry"), axis=1)
    else:
        return None
    return np.array([centre - half, centre + half])
