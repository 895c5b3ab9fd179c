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
from aeroedge.data.formats.labels import make_sample, read_header, read_text, to_upright, xyxy_of_ltwh
from aeroedge.data.formats.split_names import split_word
from aeroedge.data.formats.tree import Splits, Tree

_OPENING = re.compile(rb'"(images|annotations|categories|licenses)"\s*:\s*\[')
_OTHER_TASKS = ("captions", "person_keypoints", "image_info", "panoptic", "stuff")


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    width: float = 0
    height: float = 0


class _Annotation(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: int | bool | None = 0


class _Category(msgspec.Struct):
    id: int
    name: str


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def find(tree: Tree) -> Splits:
    files = _files_by_split(tree)
    return {split: partial(_read, tree, files, split) for split in files} if tree.images else {}


def fault_in(tree: Tree) -> str | None:
    """Why its JSON files cannot be decoded, if they cannot."""
    try:
        for paths in _files_by_split(tree).values():
            list(map(_decode, paths))
    except InputError as error:
        return str(error)
    return None


def _files_by_split(tree: Tree) -> dict[str, list[Path]]:
    files = defaultdict(list)
    for path in tree.with_suffix(".json"):
        with path.open("rb") as file:
            if _OPENING.search(file.read(1 << 16)) and not path.name.startswith(_OTHER_TASKS):
                files[tree.split_of(path, by_name=True)].append(path)
    return dict(files)


def _read(tree: Tree, files_by_split: dict[str, list[Path]], split: str) -> Dataset:
    files = {path: _decode(path) for path in files_by_split[split]}
    categories = sorted((one for file in files.values() for one in file.categories), key=lambda one: one.id)
    names = distinct_names([one.name for one in categories])
    labelled_by: dict[Path, Path] = {}
    samples = []
    for path, file in files.items():
        _refuse_stand_ins(tree, path, file, files_by_split)
        for sample in _samples(tree, path, file, names):
            if sample.path in labelled_by:
                raise InputError(f"{labelled_by[sample.path]} and {path} both list {sample.path}. Keep one entry.")
            labelled_by[sample.path] = path
            samples.append(sample)
    return Dataset("COCO", names, samples)


def _refuse_stand_ins(tree: Tree, path: Path, file: _File, files_by_split: dict[str, list[Path]]) -> None:
    """Splits often number their images alike, so one that is missing has a namesake in another split's folder.

    Such a folder may also be the pool from which all splits were drawn. Then no other split lists the image.
    """
    split = tree.split_of(path, by_name=True)
    borrowed = {
        image.file_name: found
        for image in file.images
        if (found := tree.image_for(image.file_name, path))
        and tree.are_of_different_splits(found, split)
        and tree.split_of(found) not in map(split_word, PureWindowsPath(image.file_name).parts[:-1])
    }
    if not borrowed:
        return
    has_its_own = len(borrowed) < len(file.images)
    others = (_decode(one) for other, paths in files_by_split.items() if other != split for one in paths)
    listed_elsewhere = {PureWindowsPath(image.file_name).stem.casefold() for other in others for image in other.images}
    for name, found in borrowed.items():
        if has_its_own or found.stem.casefold() in listed_elsewhere:
            raise InputError(
                f"{path} lists {name}, which is not among the {split} images; {found} is another split's. "
                "Copy it there."
            )


def _decode(path: Path) -> _File:
    text = read_text(path)
    try:
        return msgspec.json.decode(text, type=_File, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not COCO detection JSON: {error}. Mend that entry.") from error
    except msgspec.DecodeError as error:
        place = ""
        try:
            json.loads(text)  # which, unlike msgspec, tells the line
        except json.JSONDecodeError as located:
            place = f", line {located.lineno},"
        raise InputError(f"{path}{place} is not valid: {error}. Export it again.") from error


def _samples(tree: Tree, path: Path, file: _File, names: tuple[str, ...]) -> list[Sample]:
    ids = ids_by_name([one.name for one in file.categories], names)
    class_ids = {one.id: class_id for one, class_id in zip(file.categories, ids, strict=True)}
    by_image: dict[str, list[_Annotation]] = {str(image.id): [] for image in file.images}
    if len(by_image) < len(file.images):
        raise InputError(f"{path} gives the same id to several images. Export it again.")
    for position, one in enumerate(file.annotations):
        if str(one.image_id) not in by_image or one.category_id not in class_ids or min(one.bbox[2:]) < 0:
            raise InputError(
                f"{path}, annotations[{position}], has image {one.image_id}, category {one.category_id} and bbox "
                f"{list(one.bbox)}. Both ids must be listed in the file, and bbox be left, top, width, height."
            )
        by_image[str(one.image_id)].append(one)
    samples = []
    for image in file.images:
        if (found := tree.image_for(image.file_name, path)) is None:
            raise InputError(f"{path} lists {image.file_name}, which is not under {tree.root}. Copy it there.")
        header, labels = read_header(found), by_image[str(image.id)]
        xyxy = xyxy_of_ltwh(np.array([one.bbox for one in labels]).reshape(-1, 4))
        xyxy = to_upright(xyxy, (image.height, image.width), header, path)
        is_crowd = [bool(one.iscrowd) for one in labels]
        samples.append(make_sample(header, xyxy, [class_ids[one.category_id] for one in labels], is_crowd))
    return samples
