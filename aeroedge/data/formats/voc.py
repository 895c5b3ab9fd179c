"""Pascal VOC XML, as LabelImg writes it."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from aeroedge.core.errors import InputError
from aeroedge.data.dataset import Dataset
from aeroedge.data.formats.labels import (
    ImageHeader,
    LabelledImage,
    NamedBox,
    dataset_of_named_boxes,
    named_boxes_to_image_pixels,
    read_header,
)
from aeroedge.data.formats.pairs import Pair, check_pairs
from aeroedge.data.formats.split_names import SPLIT_NAMES, UNNAMED
from aeroedge.data.formats.text import float_or_nan, read_lines, read_xml
from aeroedge.data.formats.tree import Pairing, Splits, Tree


def find(tree: Tree) -> Splits:
    # An XML file goes with the image of its own name. The paths inside it are usually another machine's, or stale.
    pairing = tree.pair(tree.with_suffix(".xml"))
    splits = tree.by_split(pairing, _read)
    image_sets = _image_sets(tree)
    has_no_split_folders = splits.keys() == {UNNAMED}
    if has_no_split_folders and "train" in image_sets:
        return {
            split: partial(_read_image_set, tree, pairing, path)
            for split, path in image_sets.items()
            if read_lines(path)
        }
    return splits


def _image_sets(tree: Tree) -> dict[str, Path]:
    """By split, the file that lists its images, such as ImageSets/Main/train.txt."""
    by_stem = {path.stem.lower(): path for path in tree.with_suffix(".txt") if path.parent.name.lower() == "main"}
    return {split: by_stem[split] for split in SPLIT_NAMES if split in by_stem}


def _read_image_set(tree: Tree, pairing: Pairing, image_set: Path) -> Dataset:
    pairs = []
    for stem in read_lines(image_set):
        image = tree.image_for(f"{stem}.jpg", image_set)
        if image is None:
            raise InputError(f"{image_set} lists {stem}, and no image under {tree.root} has that name. Copy it there.")
        pairs.append(Pair(image, pairing.label_file_of.get(image)))
    check_pairs(pairs, pairing.unpaired_files)
    return _read(pairs)


def _read(pairs: Sequence[Pair]) -> Dataset:
    images = []
    for image, label_file in pairs:
        header = read_header(image)
        boxes = _read_boxes(label_file, header) if label_file else []
        images.append(LabelledImage(header, boxes))
    return dataset_of_named_boxes("VOC", images)


def _read_boxes(path: Path, header: ImageHeader) -> list[NamedBox]:
    root = read_xml(path)
    if root.tag.lower() != "annotation" and root.find("object") is None:
        raise InputError(f"{path} opens with <{root.tag}>, and VOC's XML with <annotation>. Export the labels as VOC.")
    boxes = []
    for position, element in enumerate(root.findall("object"), start=1):
        name = element.findtext("name", "").strip()
        xyxy = [_number(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")]
        if not name or not all(map(math.isfinite, xyxy)):
            raise InputError(
                f"{path}, line {_line_of_object(path, position)}, starts an object that lacks a name, or a number "
                "for xmin, ymin, xmax or ymax in its bndbox. Correct or remove it."
            )
        boxes.append(NamedBox(name, xyxy, is_difficult=_number(element, "difficult") == 1))
    height, width = np.nan_to_num([_number(root, "size/height"), _number(root, "size/width")])
    return named_boxes_to_image_pixels(boxes, (height, width), header, path)


def _number(element: Element, tag: str) -> float:
    """NaN if the tag is missing, or holds no number."""
    return float_or_nan(element.findtext(tag, ""))


def _line_of_object(path: Path, position: int) -> int:
    """Both count from 1. ElementTree keeps no line numbers."""
    pieces_before = path.read_bytes().split(b"<object")[:position]
    return 1 + sum(piece.count(b"\n") for piece in pieces_before)
