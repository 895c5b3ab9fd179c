"""Recognising a dataset from its folder, as it was downloaded."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from aeroedge.core.errors import InputError
from aeroedge.core.notices import warn
from aeroedge.core.option_names import option
from aeroedge.data.dataset import Dataset, concatenate, distinct_names
from aeroedge.data.formats import coco, cvat, dota, visdrone, voc, yolo
from aeroedge.data.formats.split_names import UNNAMED
from aeroedge.data.formats.tree import Splits, Tree
from aeroedge.data.formats.unsupported import unsupported_format
from aeroedge.video.sources.folders import count_with_example, no_images_error

HELD_OUT_SHARE = 0.1
_MAX_SHARE_OUTSIDE = 0.1  # with more of the boxes outside their images, the labels belong to other images
_FORMATS = "VisDrone, YOLO, COCO, VOC, CVAT or DOTA"


class TrainingData(NamedTuple):
    train: Dataset
    val: Dataset  # it has the same classes
    val_origin: str  # for messages, as in "the test split"


def find_splits(folder: Path) -> Splits:
    """Readers for whichever of train, val and test are there, and for images that belong to none of them."""
    if folder.is_file() and folder.suffix.lower() in yolo.YAML_SUFFIXES:
        return yolo.from_yaml(Tree(folder.parent), folder)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the folder of a dataset, unpacked.")
    tree = Tree(folder)
    # A converted copy often lies beside the original labels, which hold more. So the usual originals come first.
    finders = (dota.find, visdrone.find, yolo.find_with_yaml, _find_coco, voc.find, cvat.find, yolo.find_with_name_list)
    for find in finders:
        if splits := find(tree):
            return splits
    if not tree.images:
        raise no_images_error(tree.files, folder)
    if other_format := unsupported_format(tree):
        raise InputError(
            f"The labels in {folder} are {other_format}, which aeroedge does not read. Convert them to {_FORMATS}."
        )
    raise InputError(
        f"{folder} holds {len(tree.images)} images but no labels. Give the folder that holds both, labelled as "
        f"{_FORMATS}; docs/data.md shows the layouts."
    )


def _find_coco(tree: Tree) -> Splits:
    """As `coco.find`, but JSON that cannot be decoded gives way to any label files beside it."""
    splits = coco.find(tree)
    if not splits:
        return {}
    has_other_labels = any(tree.has_image_for(path) for path in tree.with_suffix(".xml", ".txt"))
    if has_other_labels:
        problem = coco.decoding_problem(tree)
        if problem:
            warn(f"{problem} Reading the label files beside it instead.")
            return {}
    return splits


def read_dataset(folder: str | Path, split: str | None = None) -> Dataset:
    """By default, the split to score on: val, else test, else all there is."""
    splits = find_splits(Path(folder))
    if not split:
        split = _first_present(splits, "val", "test")
    if split is None:
        return _take_training_set(splits, folder)
    if split not in splits:
        raise InputError(f"{folder} has no {split} split. It has: {', '.join(splits)}.")
    if UNNAMED in splits and split != UNNAMED:
        warn(f"Only the {split} split of {folder} is read. It also has labelled images that are in no split.")
    return _read_split(splits, split, folder)


def read_for_training(folder: str | Path, val_folder: str | Path | None = None) -> TrainingData:
    """Training and validation sets that share their classes and no image."""
    splits = find_splits(Path(folder))
    train = _take_training_set(splits, folder)
    val_split = _first_present(splits, "val", "test")

    val = None
    if val_folder:
        val = read_dataset(val_folder)
        origin = "the folder given"
    elif val_split:
        val = _read_split(splits, val_split, folder)
        origin = f"the {val_split} split"

    if val is not None:
        val_paths = {sample.path.resolve() for sample in val.samples}
        train_only = [sample for sample in train.samples if sample.path.resolve() not in val_paths]
        shared_count = len(train.samples) - len(train_only)
        if not train_only:
            warn(f"Every training image is also in {origin}, whose scores would say nothing of new footage.")
            if not val_folder:  # one that was asked for is kept: it shows whether a model can learn at all
                val = None
        elif shared_count:
            warn(f"{shared_count} training image(s) are also in {origin}, and are not trained on.")
            train = replace(train, samples=train_only)

    if val is None:
        train, val = _hold_out_last_images(train, folder)
        origin = "the last images by name, held out"
    names = distinct_names(train.class_names + val.class_names)
    return TrainingData(train.with_classes(names), val.with_classes(names), origin)


def _first_present(splits: Splits, *names: str) -> str | None:
    return next((name for name in names if name in splits), None)


def _read_split(splits: Splits, name: str, folder: str | Path) -> Dataset:
    dataset = splits[name]()
    _check_labels(dataset, folder, name)
    return dataset


def _take_training_set(splits: Splits, folder: str | Path) -> Dataset:
    """Read the best split to train on, with any images that are in no split, and remove both from `splits`."""
    name = next(name for name in ("train", UNNAMED, "val", "test") if name in splits)
    read = splits.pop(name)
    dataset = read()
    if UNNAMED in splits:
        read_unnamed = splits.pop(UNNAMED)
        dataset = concatenate(dataset, read_unnamed())
    _check_labels(dataset, folder, name)
    return dataset


def _hold_out_last_images(dataset: Dataset, folder: str | Path) -> tuple[Dataset, Dataset]:
    """Training and validation sets. A random draw would leak: neighbouring frames of a flight are nearly the same."""
    count = max(1, round(len(dataset.samples) * HELD_OUT_SHARE))
    train = replace(dataset, samples=dataset.samples[:-count])
    val = replace(dataset, samples=dataset.samples[-count:])
    if not (_has_objects(train) and _has_objects(val)):
        raise InputError(
            f"{folder} has no validation split, and too few labelled images to hold its last {count} out. "
            f"Give {option('val')} a labelled folder."
        )
    return train, val


def _has_objects(dataset: Dataset) -> bool:
    return len(dataset.samples) > 0 and bool(dataset.object_counts.any())


def _check_labels(dataset: Dataset, folder: str | Path, split: str) -> None:
    where = str(folder) if split == UNNAMED else f"The {split} split of {folder}"
    _check_boxes_outside(dataset, where)
    if not _has_objects(dataset):
        raise InputError(
            f"{where} has {len(dataset.samples)} images and no labelled object. "
            "Each label file must have its image's name; docs/data.md shows the layouts."
        )
    rotated = [sample.path for sample in dataset.samples if sample.has_exif_rotation and len(sample.xyxy)]
    if rotated:
        warn(
            f"EXIF rotates {count_with_example(rotated, 'labelled image')}. "
            f"Check that the boxes fit, in the pictures that evaluate writes to its {option('output')} folder."
        )


def _check_boxes_outside(dataset: Dataset, where: str) -> None:
    outside_count = sum(sample.boxes_outside for sample in dataset.samples)
    if not outside_count:
        return
    images = count_with_example([sample.path for sample in dataset.samples if sample.boxes_outside], "image")
    problem = f"{where} has {outside_count} label(s) that lie wholly outside their {images}"
    label_count = outside_count + dataset.object_counts.sum()
    if outside_count > max(1, _MAX_SHARE_OUTSIDE * label_count):
        raise InputError(f"{problem}. Were the images resized or rotated since? Restore those that were labelled.")
    warn(f"{problem}. They are dropped.")
