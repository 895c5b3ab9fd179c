"""Pascal VOC XML, as LabelImg writes it."""

import math
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from aeroedge.core.errors import InputError
from aeroedge.data.dataset import Dataset, distinct_names, ids_by_name
from aeroedge.data.formats.labels import make_sample, read_header, read_lines, to_upright
from aeroedge.data.formats.tree import UNNAMED, Pairs, Splits, Tree


def find(tree: Tree) -> Splits:
    # An XML file goes with the image of its own name. The paths inside it are usually another machine's, or stale.
    paired = tree.pair(tree.with_suffix(".xml"))
    splits = tree.by_split(paired, _read)
    lists = {path.stem.lower(): path for path in tree.with_suffix(".txt") if path.parent.name.lower() == "main"}
    named = {split: lists[split] for split in ("train", "val", "test") if split in lists}
    if splits.keys() == {UNNAMED} and "train" in named:
        return {split: partial(_read_listed, tree, paired, path) for split, path in named.items() if read_lines(path)}
    return splits


def _read_listed(tree: Tree, paired: dict[Path, Path], listing: Path) -> Dataset:
    pairs = []
    for stem in read_lines(listing):
        if (image := tree.image_for(f"{stem}.jpg", listing)) is None:
            raise InputError(f"{listing} lists {stem}, and no image under {tree.root} has that name. Copy it there.")
        pairs.append((image, paired.get(image)))
    return _read(pairs)


def _read(pairs: Pairs) -> Dataset:
    parsed = [_parse(labels) if labels else ((0.0, 0.0), []) for _, labels in pairs]
    class_names = distinct_names(sorted({name for _, objects in parsed for name, _, _ in objects}, key=_by_letters))
    samples = []
    for (image, labels), (stated_hw, objects) in zip(pairs, parsed, strict=True):
        header, (names, boxes, difficult) = read_header(image), zip(*objects, strict=True) if objects else ((), (), ())
        xyxy = to_upright(np.array(boxes).reshape(-1, 4), stated_hw, header, labels or image)
        samples.append(make_sample(header, xyxy, ids_by_name(names, class_names), difficult))
    return Dataset("VOC", class_names, samples)


def _by_letters(name: str) -> tuple[str, str]:
    return name.casefold(), name.swapcase()  # of two spellings, the one in lower case comes first, and is kept


def _parse(path: Path) -> tuple[tuple[float, float], list[tuple[str, list[float], bool]]]:
    """The stated height and width, and each object's name, corners and whether it is difficult."""
    try:
        root = ElementTree.fromstring(path.read_bytes().strip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path} is not valid XML: {error}. Save it again from the labelling tool.") from error
    objects = []
    for position, element in enumerate(root.findall("object"), 1):
        name = element.findtext("name", "").strip()
        corners = [_number(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")]
        if not (name and all(map(math.isfinite, corners))):
            raise InputError(
                f"{path}, line {_line_of_object(path, position)}, starts an object that lacks a name, or a number "
                "for xmin, ymin, xmax or ymax in its bndbox. Mend or remove it."
            )
        objects.append((name, corners, _number(element, "difficult") == 1))
    height, width = np.nan_to_num([_number(root, "size/height"), _number(root, "size/width")])
    return (height, width), objects


def _number(element: ElementTree.Element, tag: str) -> float:
    try:
        return float(element.findtext(tag, ""))
    except ValueError:
        return math.nan


def _line_of_object(path: Path, position: int) -> int:
    return b"".join(path.read_bytes().split(b"<object")[:position]).count(b"\n") + 1
