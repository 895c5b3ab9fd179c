"""Recognising a dataset from its folder, as it was downloaded."""

from pathlib import Path

from aeroedge.core.errors import InputError
from aeroedge.data.dataset import Dataset, distinct_names
from aeroedge.data.formats import coco, visdrone, voc, yolo
from aeroedge.data.formats.tree import UNNAMED, Splits, Tree

HELD_OUT_SHARE = 0.1


def find_splits(folder: Path) -> Splits:
    """Readers for whichever of train, val and test are there, and for images that belong to none of them."""
    if not folder.is_dir() and not (folder.is_file() and folder.suffix.lower() in yolo.YAML):
        raise InputError(f"{folder} is not a folder. Give the folder of a dataset, unpacked.")
    tree = Tree(folder if folder.is_dir() else folder.parent)
    if folder.is_file():
        return yolo.from_yaml(tree, folder)
    # A converted copy often lies beside the original labels, which say more: the originals come first.
    for find in (visdrone.find, yolo.find_described, coco.find, voc.find, yolo.find_plain):
        if splits := find(tree):
            return splits
    found = f"{len(tree.images)} images but no labels" if tree.images else "no images"
    raise InputError(
        f"{folder} holds {found}. Give the folder that holds both, labelled as VisDrone, YOLO, COCO or VOC; "
        "docs/data.md shows the layouts."
    )


def read_dataset(folder: str | Path, split: str | None = None) -> Dataset:
    """By default, the split to score on: val, else test, else the only one."""
    splits = find_splits(Path(folder))
    split = split or next(name for name in ("val", "test", UNNAMED, "train") if name in splits)
    if split not in splits:
        raise InputError(f"{folder} has no {split} split. It has: {', '.join(splits)}.")
    return _checked(splits[split](), folder, split)


def read_for_training(folder: str | Path, val_folder: str | Path | None = None) -> tuple[Dataset, Dataset, str]:
    """The training and validation sets with one list of classes, and where the latter came from."""
    splits = find_splits(Path(folder))
    name = next(name for name in ("train", UNNAMED, "val", "test") if name in splits)
    train = _checked(splits.pop(name)(), folder, name)
    if val_folder:
        val, origin = read_dataset(val_folder), "the folder given"
    elif other := next((name for name in ("val", "test") if name in splits), None):
        val, origin = _checked(splits[other](), folder, other), f"the {other} split"
    else:
        # The end of the list and no random draw: neighbouring frames of a flight are nearly the same picture.
        count = max(1, round(len(train.samples) * HELD_OUT_SHARE))
        parts = train.samples[:-count], train.samples[-count:]
        train, val = (Dataset(train.format, train.class_names, part) for part in parts)
        if not (train.samples and train.object_counts.any() and val.object_counts.any()):
            raise InputError(
                f"{folder} has no validation split, and too few labelled images to hold its last {count} out. "
                "Give --val a labelled folder."
            )
        origin = "the last images by name, held out"
    names = distinct_names(train.class_names + val.class_names)
    return train.with_classes(names), val.with_classes(names), origin


def _checked(dataset: Dataset, folder: str | Path, split: str) -> Dataset:
    if not (dataset.samples and dataset.object_counts.any()):
        where = folder if split == UNNAMED else f"The {split} split of {folder}"
        raise InputError(
            f"{where} has {len(dataset.samples)} images and no labelled object. "
            "Each label file must have its image's name; docs/data.md shows the layouts."
        )
    return dataset
