"""YOLO text labels, with a data.yaml or with a plain list of class names."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from aeroedge.core.contract import names_in_order
from aeroedge.core.errors import InputError, require
from aeroedge.core.files import whole_file
from aeroedge.core.oriented import bounds_of
from aeroedge.data.dataset import Dataset, Sample, distinct_names
from aeroedge.data.formats.labels import make_sample, read_header
from aeroedge.data.formats.pairs import Pair
from aeroedge.data.formats.split_names import SPLIT_NAMES
from aeroedge.data.formats.text import number_rows, read_lines, read_text
from aeroedge.data.formats.tree import ReadPairs, Splits, Tree
from aeroedge.data.formats.yolo_paths import listed_images, pair_with_labels

YAML_SUFFIXES = (".yaml", ".yml")
_YAML_NAMES_KEY = re.compile(rb"(?:^|[\r\n])\W{0,3}names\s*:")  # a byte order mark may come before it
_YAML_NULLS = ("null", "~")
_NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")

_LINE_FORMAT = "a class id, then centre x, centre y, width and height as fractions of the image"
# How many numbers follow the class id.
_BOX_NUMBERS = 4
_MIN_OUTLINE_NUMBERS = 6
_ORIENTED_BOX_NUMBERS = 8
_MAX_OVERHANG = 0.5  # tools let a box hang over the edge; past this, the numbers are pixels

_POSE_SAMPLE_ROWS = 200
_KEYPOINT_REACH = 0.6  # from a box's centre, as a share of its size: a little past its edge
_VISIBILITY_FLAGS = (0, 1, 2)


def find_with_yaml(tree: Tree) -> Splits:
    files = [path for path in tree.with_suffix(*YAML_SUFFIXES) if _YAML_NAMES_KEY.search(path.read_bytes())]
    if not files or not _has_text_labels(tree):
        return {}
    named_data = [path for path in files if path.stem.lower() == "data"]
    if named_data:
        files = named_data
    if len(files) > 1:
        raise InputError(f"{files[0]} and {files[1]} both describe a dataset. Give one of those files as the data.")
    return from_yaml(tree, files[0])


def from_yaml(tree: Tree, path: Path) -> Splits:
    yaml = require("yaml", "evaluate")
    try:
        config = yaml.load(read_text(path), yaml.BaseLoader)  # all text, so that a class may be called "no"
        names = names_in_order(config["names"])
    except yaml.YAMLError as error:
        on_one_line = " ".join(str(error).split())
        raise InputError(f"{path} is not valid YAML: {on_one_line}") from error
    except (TypeError, KeyError, ValueError) as error:
        raise InputError(f"{path} must have `names`: a list, or a name for each class id from 0 up.") from error
    read = partial(_read, names=names, has_keypoints="kpt_shape" in config)
    base = config.get("path") or ""
    splits: Splits = {}
    for split in SPLIT_NAMES:
        if entries := _entries_of(config, split):
            splits[split] = partial(_read_entries, entries, path, base, read)
    if not splits:
        return _splits_by_folder(tree, read)
    return splits


def find_with_name_list(tree: Tree) -> Splits:
    if not _has_text_labels(tree):
        return {}
    name_lists = [path for path in tree.files if path.name.lower() in _NAME_LISTS]
    if not name_lists:
        raise InputError(
            f"{tree.root} has text labels but no class names. Give the folder that holds data.yaml, "
            "or add a classes.txt with a name on each line."
        )
    names = read_lines(name_lists[0])
    for other in name_lists[1:]:
        if read_lines(other) != names:
            raise InputError(f"{name_lists[0]} and {other} list different classes. Number all labels by one list.")
    return _splits_by_folder(tree, partial(_read, names=tuple(names)))


def write_labels(path: Path, xyxy: np.ndarray, class_id: np.ndarray, size_hw: tuple[int, int]) -> None:
    height, width = size_hw
    fractions = xyxy / (width, height, width, height)
    top_left = fractions[:, :2]
    bottom_right = fractions[:, 2:]
    table = np.column_stack([class_id, (top_left + bottom_right) / 2, bottom_right - top_left])
    with whole_file(path) as draft:
        np.savetxt(draft, table, fmt="%.6g")


def _has_text_labels(tree: Tree) -> bool:
    return any(tree.has_image_for(path) for path in tree.with_suffix(".txt"))


def _splits_by_folder(tree: Tree, read: ReadPairs) -> Splits:
    pairing = tree.pair(tree.with_suffix(".txt"))
    return tree.by_split(pairing, read)


def _entries_of(config: dict[str, Any], split: str) -> list[str]:
    """The paths that a data.yaml gives for a split."""
    value = config.get(split)
    if split == "val" and not value:
        value = config.get("valid")
    if not value or value in _YAML_NULLS:
        return []
    if isinstance(value, list):
        return [str(entry) for entry in value]
    return [str(value)]


def _read_entries(entries: list[str], yaml_path: Path, base: str, read: ReadPairs) -> Dataset:
    images = listed_images(entries, yaml_path, base)
    return read(pair_with_labels(images))


def _read(pairs: Sequence[Pair], names: tuple[str, ...], has_keypoints: bool = False) -> Dataset:
    if not has_keypoints:
        has_keypoints = _look_like_poses(_first_rows(pairs, _POSE_SAMPLE_ROWS))
    samples = [_read_sample(pair, len(names), has_keypoints) for pair in pairs]
    return Dataset("YOLO", names, samples).with_classes(distinct_names(names))


def _first_rows(pairs: Sequence[Pair], count: int) -> list[list[float]]:
    """Up to `count` lines of the label files, without their class ids."""
    rows = []
    for pair in pairs:
        for row in number_rows(pair.label_file, _LINE_FORMAT):
            rows.append(row.numbers[1:])
            if len(rows) == count:
                return rows
    return rows


def _look_like_poses(rows: list[list[float]]) -> bool:
    """A pose is a box and then its keypoints, which may be as many numbers as an outline has."""
    have_one_length = len({len(row) for row in rows}) == 1
    if not have_one_length or len(rows[0]) < _MIN_OUTLINE_NUMBERS:
        return False
    table = np.array(rows)
    after_box = table[:, _BOX_NUMBERS:]
    are_triples = after_box.shape[1] % 3 == 0
    if are_triples and np.isin(after_box[:, 2::3], _VISIBILITY_FLAGS).all():
        return True
    if after_box.shape[1] % 2 != 0:
        return False

    # A pose's points lie in its box, or at zero if they are hidden.
    centre = table[:, None, :2]
    size = table[:, None, 2:4]
    reach = _KEYPOINT_REACH * size
    points = after_box.reshape(len(rows), -1, 2)
    is_inside = (np.abs(points - centre) <= reach).all(axis=2)
    is_hidden = (points == 0).all(axis=2)
    all_points_fit = (is_inside | is_hidden).all(axis=1)
    # An outline may pass that test too. But its third and fourth numbers are a point, which lies near its first.
    size_is_no_point = (np.abs(size - centre) > reach).any(axis=(1, 2))
    return bool(np.mean(all_points_fit & size_is_no_point) > 0.5)


def _read_sample(pair: Pair, class_count: int, has_keypoints: bool) -> Sample:
    rows = []  # a class id, and x and y of four corners
    is_oriented = False
    for location, numbers in number_rows(pair.label_file, _LINE_FORMAT):
        class_id, *values = numbers
        if has_keypoints:
            values = values[:_BOX_NUMBERS]
        _check_line(location, class_id, values, class_count)
        if len(values) == _ORIENTED_BOX_NUMBERS:
            is_oriented = True
        rows.append((class_id, *_four_corners(values)))
    distinct_rows = list(dict.fromkeys(rows))
    table = np.array(distinct_rows).reshape(-1, 1 + _ORIENTED_BOX_NUMBERS)

    header = read_header(pair.image)
    height, width = header.size_hw
    corners_px = table[:, 1:].reshape(-1, 4, 2) * (width, height)
    return make_sample(
        header, xyxy=bounds_of(corners_px), class_id=table[:, 0], corners=corners_px if is_oriented else None
    )


def _check_line(location: str, class_id: float, values: list[float], class_count: int) -> None:
    is_box = len(values) == _BOX_NUMBERS and min(values[2:]) >= 0
    is_outline = len(values) >= _MIN_OUTLINE_NUMBERS and len(values) % 2 == 0
    if not (is_box or is_outline):
        raise InputError(f"{location} has {len(values) + 1} numbers or a negative size. It must be {_LINE_FORMAT}.")
    if min(values) < -_MAX_OVERHANG or max(values) > 1 + _MAX_OVERHANG:
        raise InputError(f"{location} has {max(values, key=abs):g}, which is no fraction. It must be {_LINE_FORMAT}.")
    if class_id not in range(class_count):
        raise InputError(
            f"{location} has class {class_id:g}, and the names cover 0 to {class_count - 1}. "
            "Correct the line, or add the name."
        )


def _four_corners(values: list[float]) -> list[float]:
    """x and y of each corner of a box, of an oriented box, or of the box that encloses an outline."""
    if len(values) == _ORIENTED_BOX_NUMBERS:
        return values
    if len(values) == _BOX_NUMBERS:
        x, y, width, height = values
        xs = [x - width / 2, x + width / 2]
        ys = [y - height / 2, y + height / 2]
    else:
        xs = values[0::2]
        ys = values[1::2]
    x1, x2 = min(xs), max(xs)
    y1, y2 = min(ys), max(ys)
    return [x1, y1, x2, y1, x2, y2, x1, y2]
