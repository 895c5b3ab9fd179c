"""YOLO text labels, with a data.yaml or with a plain list of class names."""

import itertools
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from aeroedge.core.contract import names_in_order
from aeroedge.core.errors import InputError, require
from aeroedge.core.files import in_any_case, whole_file
from aeroedge.core.oriented import bounds_of
from aeroedge.data.dataset import Dataset, Sample, distinct_names
from aeroedge.data.formats.labels import (
    Pairs,
    check_pairs,
    label_stems,
    make_sample,
    number_rows,
    read_header,
    read_lines,
    read_text,
)
from aeroedge.data.formats.split_names import split_word
from aeroedge.data.formats.tree import Splits, Tree
from aeroedge.video.sources.folders import files_under, images_among
from aeroedge.video.sources.images import is_image

YAML = (".yaml", ".yml")
_NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_NEEDED = "a class id, then centre x, centre y, width and height as fractions of the image"
_ROWS_TO_JUDGE_BY = 200
_OVERHANG = 0.5  # tools let a box hang over the edge; past this, the numbers are pixels


def find_described(tree: Tree) -> Splits:
    files = [path for path in tree.with_suffix(*YAML) if re.search(rb"(?:^|[\r\n])\W{0,3}names\s*:", path.read_bytes())]
    if not (files and any(tree.has_image_for(path) for path in tree.with_suffix(".txt"))):
        return {}
    files = [path for path in files if path.stem.lower() == "data"] or files
    if len(files) > 1:
        raise InputError(f"{files[0]} and {files[1]} both describe a dataset. Give one of those files as the data.")
    return from_yaml(tree, files[0])


def from_yaml(tree: Tree, path: Path) -> Splits:
    yaml = require("yaml", "evaluate")
    try:
        described = yaml.load(read_text(path), yaml.BaseLoader)  # all text, so that a class may be called "no"
        names = names_in_order(described["names"])
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    except (TypeError, KeyError, ValueError) as error:
        raise InputError(f"{path} must have `names`: a list, or a name for each class id from 0 up.") from error
    entries = {split: described.get(split) for split in ("train", "val", "test")}
    entries["val"] = entries["val"] or described.get("valid")
    read = partial(_read, names=names, has_keypoints="kpt_shape" in described)
    splits: Splits = {
        split: partial(_read_described, path, described.get("path") or "", entry, read)
        for split, entry in entries.items()
        if entry and entry not in ("null", "~")
    }
    return splits or _paired(tree, read)


def find_plain(tree: Tree) -> Splits:
    if not any(tree.has_image_for(path) for path in tree.with_suffix(".txt")):
        return {}
    if lists := [path for path in tree.files if path.name.lower() in _NAME_LISTS]:
        if other := next((path for path in lists if read_lines(path) != read_lines(lists[0])), None):
            raise InputError(f"{lists[0]} and {other} list different classes. Number all labels by one list.")
        return _paired(tree, partial(_read, names=tuple(read_lines(lists[0]))))
    raise InputError(
        f"{tree.root} has text labels but no class names. Give the folder that holds data.yaml, "
        "or add a classes.txt with a name on each line."
    )


def _paired(tree: Tree, read: Callable[[Pairs], Dataset]) -> Splits:
    return tree.by_split(tree.pair(tree.with_suffix(".txt")), read)


def _read_described(yaml_path: Path, base: str, entry: Any, read: Callable[[Pairs], Dataset]) -> Dataset:
    images: list[Path] = []
    for written in entry if isinstance(entry, list) else [entry]:
        found = _locate(str(written), yaml_path, base)
        if found.is_dir():
            images += images_among(files_under(found), found)
        else:
            images += [_locate(line, found, base) for line in read_lines(found)]
    labels_by_folder, strays = {}, list[Path]()
    for folder in sorted({image.parent for image in images}):
        stems = {path.stem.casefold() for path in folder.iterdir() if is_image(path)}
        labels_by_folder[folder] = labels_of = dict[str, Path]()
        for labels in _label_files(folder):
            if stem := next((stem for stem in label_stems(labels) if stem in stems), None):
                labels_of[stem] = labels
            else:
                strays.append(labels)
    pairs = [(image, labels_by_folder[image.parent].get(image.stem.casefold())) for image in images]
    check_pairs(pairs, strays)
    return read(pairs)


def _locate(written: str, within: Path, base: str) -> Path:
    """Paths are often those of the machine that made the dataset, so leading folders are dropped until one exists.

    A split's own folder is never dropped: what is left of valid/images would be the training images.
    """
    parts = [part for part in PureWindowsPath(written).parts if part != ".." and not part.endswith("\\")]
    here = [within.parent.joinpath(*parts[start:]) for start in range(len(parts))]
    own_parts = parts[-3:-1] if is_image(Path(written)) else parts[-2:]
    if split := next(filter(None, map(split_word, reversed(own_parts))), None):
        here = [path for path in here if split in map(split_word, path.absolute().parts[-3:])]
    elsewhere = [Path(os.path.normpath(within.parent / prefix / written)) for prefix in (base, "")]
    candidates = (*here[:1], *elsewhere, *here[1:])
    for path in itertools.chain(candidates, map(in_any_case, here)):
        if path.exists():
            return path
    raise InputError(f"{within} names {written}, which does not exist. Make it a path from {within.parent}.")


def _label_files(image_folder: Path) -> list[Path]:
    """Each is beside its image, or at the same place under labels/ in place of images/."""
    folders = [image_folder]
    if images := next((one for one in (image_folder, *image_folder.parents) if one.name.lower() == "images"), None):
        beside = [one for one in images.parent.iterdir() if one.name.lower() == "labels"]
        folders += [labels / image_folder.relative_to(images) for labels in beside]
    return [path for folder in folders for path in sorted(folder.glob("*.[tT][xX][tT]"))]


def _read(pairs: Pairs, names: tuple[str, ...], has_keypoints: bool = False) -> Dataset:
    has_keypoints = has_keypoints or _look_like_poses(pairs)
    dataset = Dataset("YOLO", names, [_sample(*pair, len(names), has_keypoints) for pair in pairs])
    return dataset.with_classes(distinct_names(names))


def _look_like_poses(pairs: Pairs) -> bool:
    """A pose is a box and then its keypoints, which may be as many numbers as an outline has."""
    lines = (row[1:] for _, labels in pairs for _, row in number_rows(labels, _NEEDED))
    rows = list(itertools.islice(lines, _ROWS_TO_JUDGE_BY))
    if len({len(row) for row in rows}) != 1 or len(rows[0]) < 6:
        return False
    table = np.array(rows)
    centre, size, rest = table[:, None, :2], table[:, None, 2:4], table[:, 4:]
    if rest.shape[1] % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all():  # each point's visibility
        return True
    if rest.shape[1] % 2:
        return False
    # A pose's points lie in its box, or at zero if they are unseen. Taken as a point, its size lies elsewhere.
    points = rest.reshape(len(rows), -1, 2)
    are_inside = (np.abs(points - centre) <= 0.6 * size).all(axis=2) | (points == 0).all(axis=2)
    size_is_outside = (np.abs(size - centre) > 0.6 * size).any(axis=(1, 2))
    return bool(np.mean(are_inside.all(axis=1) & size_is_outside) > 0.5)


def _sample(image: Path, labels: Path | None, class_count: int, has_keypoints: bool) -> Sample:
    rows: dict[tuple[float, ...], None] = {}  # class id, then four corners. A line that is repeated counts once.
    is_oriented = False
    for place, (class_id, *values) in number_rows(labels, _NEEDED):
        values = values[:4] if has_keypoints else values
        if len(values) == 4 and min(values[2:]) >= 0:
            x, y, width, height = values
            x1, y1, x2, y2 = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        elif len(values) >= 6 and len(values) % 2 == 0:  # an outline, or the corners of a turned box
            x1, y1, x2, y2 = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
        else:
            raise InputError(f"{place} has {len(values) + 1} numbers or a negative size. It must be {_NEEDED}.")
        if not -_OVERHANG <= min(values) <= max(values) <= 1 + _OVERHANG:
            raise InputError(f"{place} has {max(values, key=abs):g}, which is no fraction. It must be {_NEEDED}.")
        if class_id not in range(class_count):
            raise InputError(
                f"{place} has class {class_id:g}, and the names cover 0 to {class_count - 1}. Mend either."
            )
        is_oriented |= len(values) == 8
        corners = values if len(values) == 8 else (x1, y1, x2, y1, x2, y2, x1, y2)
        rows[(class_id, *corners)] = None
    header, table = read_header(image), np.array(list(rows)).reshape(-1, 9)
    corners_px = table[:, 1:].reshape(-1, 4, 2) * header.size_hw[::-1]
    return make_sample(header, bounds_of(corners_px), table[:, 0], corners=corners_px if is_oriented else None)


def write_labels(path: Path, xyxy: np.ndarray, class_id: np.ndarray, size_hw: tuple[int, int]) -> None:
    low, high = np.split(xyxy / (size_hw[::-1] * 2), 2, axis=1)
    with whole_file(path) as draft:
        np.savetxt(draft, np.column_stack([class_id, (low + high) / 2, high - low]), "%.6g")
