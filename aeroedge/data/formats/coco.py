"""COCO JSON."""

import json
import re
from collections import defaultdict
from functools import partial
from pathlib import Path, PureWindowsPath

import msgspec
import numpy as np

from aeroedge.core.errors import InputError
from aeroedge.data.dataset import Dataset, Sample, distinct_names, ids_by_name
from aeroedge.data.formats.labels import make_sample, read_header, to_image_pixels, xyxy_of_ltwh
from aeroedge.data.formats.split_names import split_word
from aeroedge.data.formats.text import read_text
from aeroedge.data.formats.tree import Splits, Tree

_HEAD_BYTES = 1 << 16
_COCO_KEY = re.compile(rb'"(images|annotations|categories|licenses)"\s*:\s*\[')
_OTHER_TASKS = ("captions", "person_keypoints", "image_info", "panoptic", "stuff")  # how those files' names start

_PathsBySplit = dict[str, list[Path]]


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    width: float = 0
    height: float = 0


class _Annotation(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]  # left, top, width, height
    iscrowd: int | bool | None = 0


class _Category(msgspec.Struct):
    id: int
    name: str


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def find(tree: Tree) -> Splits:
    paths_by_split = _paths_by_split(tree)
    if not tree.images:
        return {}
    return {split: partial(_read, tree, paths_by_split, split) for split in paths_by_split}


def decoding_problem(tree: Tree) -> str | None:
    """Why the tree's COCO files cannot be decoded, or None if they can."""
    try:
        for paths in _paths_by_split(tree).values():
            for path in paths:
                _decode(path)
    except InputError as error:
        return str(error)
    return None


def _paths_by_split(tree: Tree) -> _PathsBySplit:
    paths_by_split = defaultdict(list)
    for path in tree.with_suffix(".json"):
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if _COCO_KEY.search(head) and not path.name.startswith(_OTHER_TASKS):
            paths_by_split[tree.split_of(path, by_name=True)].append(path)
    return dict(paths_by_split)


def _read(tree: Tree, paths_by_split: _PathsBySplit, split: str) -> Dataset:
    files = {path: _decode(path) for path in paths_by_split[split]}
    categories = []
    for file in files.values():
        categories += file.categories
    categories.sort(key=lambda category: category.id)
    class_names = distinct_names([category.name for category in categories])

    labelled_by: dict[Path, Path] = {}
    samples = []
    for path, file in files.items():
        _refuse_images_of_other_splits(tree, path, file, paths_by_split)
        for sample in _samples(tree, path, file, class_names):
            if sample.path in labelled_by:
                raise InputError(f"{labelled_by[sample.path]} and {path} both list {sample.path}. Keep one entry.")
            labelled_by[sample.path] = path
            samples.append(sample)
    return Dataset("COCO", class_names, samples)


def _refuse_images_of_other_splits(tree: Tree, path: Path, file: _File, paths_by_split: _PathsBySplit) -> None:
    """Splits often number their images alike, so a missing image's name would find one in another split's folder.

    That folder may also be the pool from which all splits were drawn. It is taken as such if all of this file's
    images are there, and no other split lists them.
    """
    split = tree.split_of(path, by_name=True)
    in_other_splits = _images_in_other_splits(tree, path, file, split)
    if not in_other_splits:
        return
    has_own_images = len(in_other_splits) < len(file.images)
    stems_of_other_splits: set[str] = set()
    for other_split, other_paths in paths_by_split.items():
        if other_split != split:
            for other_path in other_paths:
                stems_of_other_splits |= _image_stems(_decode(other_path))
    for name, image_path in in_other_splits.items():
        if has_own_images or image_path.stem.casefold() in stems_of_other_splits:
            raise InputError(
                f"{path} lists {name}, which is not among the {split} images; {image_path} is another split's. "
                "Copy it there."
            )


def _images_in_other_splits(tree: Tree, path: Path, file: _File, split: str) -> dict[str, Path]:
    """By `file_name`. An image is left out if that name itself points into the other split, as train/a.jpg does."""
    images = {}
    for image in file.images:
        image_path = tree.image_for(image.file_name, path)
        if image_path is None or not tree.is_in_other_split(image_path, split):
            continue
        named_folders = PureWindowsPath(image.file_name).parts[:-1]
        named_splits = [split_word(folder) for folder in named_folders]
        if tree.split_of(image_path) not in named_splits:
            images[image.file_name] = image_path
    return images


def _image_stems(file: _File) -> set[str]:
    return {PureWindowsPath(image.file_name).stem.casefold() for image in file.images}


def _decode(path: Path) -> _File:
    text = read_text(path)
    try:
        return msgspec.json.decode(text, type=_File, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not COCO detection JSON: {error}. Correct that entry.") from error
    except msgspec.DecodeError as error:
        location = str(path)
        try:
            json.loads(text)  # unlike msgspec, it tells the line
        except json.JSONDecodeError as located:
            location = f"{path}, line {located.lineno},"
        raise InputError(f"{location} is not valid: {error}. Export it again.") from error


def _samples(tree: Tree, path: Path, file: _File, class_names: tuple[str, ...]) -> list[Sample]:
    class_ids = ids_by_name([category.name for category in file.categories], class_names)
    class_id_of = {category.id: class_id for category, class_id in zip(file.categories, class_ids, strict=True)}
    annotations_of = _annotations_by_image(path, file)
    samples = []
    for image in file.images:
        image_path = tree.image_for(image.file_name, path)
        if image_path is None:
            raise InputError(f"{path} lists {image.file_name}, which is not under {tree.root}. Copy it there.")
        header = read_header(image_path)
        annotations = annotations_of[str(image.id)]
        ltwh = np.array([annotation.bbox for annotation in annotations]).reshape(-1, 4)
        sample = make_sample(
            header,
            xyxy=to_image_pixels(xyxy_of_ltwh(ltwh), (image.height, image.width), header, path),
            class_id=[class_id_of[annotation.category_id] for annotation in annotations],
            is_crowd=[bool(annotation.iscrowd) for annotation in annotations],
        )
        samples.append(sample)
    return samples


def _annotations_by_image(path: Path, file: _File) -> dict[str, list[_Annotation]]:
    """The keys are the images' ids as text, since a file may write one id as both 7 and "7"."""
    by_image: dict[str, list[_Annotation]] = {str(image.id): [] for image in file.images}
    if len(by_image) < len(file.images):
        raise InputError(f"{path} gives the same id to several images. Export it again.")
    category_ids = {category.id for category in file.categories}
    for position, annotation in enumerate(file.annotations):
        image_id = str(annotation.image_id)
        has_known_ids = image_id in by_image and annotation.category_id in category_ids
        has_negative_size = min(annotation.bbox[2:]) < 0
        if has_negative_size or not has_known_ids:
            raise InputError(
                f"{path}, annotations[{position}], has image {image_id}, category {annotation.category_id} and bbox "
                f"{list(annotation.bbox)}. Both ids must be listed in the file, and bbox be left, top, width, height."
            )
        by_image[image_id].append(annotation)
    return by_image
