"""Recognising a dataset from its folder, as it was downloaded."""

from dataclasses import replace
from pathlib import Path

from aeroedge.core.errors import InputError
from aeroedge.core.notices import warn
from aeroedge.data.dataset import Dataset, distinct_names, joined
from aeroedge.data.formats import coco, cvat, dota, visdrone, voc, yolo
from aeroedge.data.formats.split_names import UNNAMED
from aeroedge.data.formats.tree import Splits, Tree
from aeroedge.data.formats.unread import unread_format
from aeroedge.video.sources.folders import no_images_error, some

HELD_OUT_SHARE = 0.1
_MOST_OUTSIDE = 0.1  # of the boxes; past this share, the labels are of other images than these
_FORMATS = "VisDrone, YOLO, COCO, VOC, CVAT or DOTA"


def find_splits(folder: Path) -> Splits:
    """Readers for whichever of train, val and test are there, and for images that belong to none of them."""
    if not folder.is_dir() and not (folder.is_file() and folder.suffix.lower() in yolo.YAML):
        raise InputError(f"{folder} is not a folder. Give the folder of a dataset, unpacked.")
    tree = Tree(folder if folder.is_dir() else folder.parent)
    if folder.is_file():
        return yolo.from_yaml(tree, folder)
    # A converted copy often lies beside the original labels, which say more: the originals come first.
    for find in (dota.find, visdrone.find, yolo.find_described, _find_coco, voc.find, cvat.find, yolo.find_plain):
        if splits := find(tree):
            return splits
    if not tree.images:
        raise no_images_error(tree.files, folder)
    if other := unread_format(tree):
        raise InputError(
            f"The labels in {folder} are {other}, which aeroedge does not read. Convert them to {_FORMATS}."
        )
    raise InputError(
        f"{folder} holds {len(tree.images)} images but no labels. Give the folder that holds both, labelled as "
        f"{_FORMATS}; docs/data.md shows the layouts."
    )


def _find_coco(tree: Tree) -> Splits:
    splits = coco.find(tree)
    has_other_labels = splits and any(map(tree.has_image_for, tree.with_suffix(".xml", ".txt")))
    if has_other_labels and (fault := coco.fault_in(tree)):
        warn(f"{fault} Reading the label files beside it instead.")
        return {}
    return splits


def read_dataset(folder: str | Path, split: str | None = None) -> Dataset:
    """By default, the split to score on: val, else test, else all there is."""
    splits = find_splits(Path(folder))
    if split is None and not splits.keys() & {"val", "test"}:
        return _for_training(splits, folder)
    split = split or ("val" if "val" in splits else "test")
    if split not in splits:
        raise InputError(f"{folder} has no {split} split. It has: {', '.join(splits)}.")
    if UNNAMED in splits and split != UNNAMED:
        warn(f"Only the {split} split of {folder} is read. It also has labelled images that are in no split.")
    return _checked(splits[split](), folder, split)


def read_for_training(folder: str | Path, val_folder: str | Path | None = None) -> tuple[Dataset, Dataset, str]:
    """Training and validation sets that share their classes and no image, and where the latter came from."""
    splits = find_splits(Path(folder))
    train, val, origin = _for_training(splits, folder), None, ""
    if val_folder:
        val, origin = read_dataset(val_folder), "the folder given"
    elif other := next((name for name in ("val", "test") if name in splits), None):
        val, origin = _checked(splits[other](), folder, other), f"the {other} split"
    if val:
        in_val = {one.path.resolve() for one in val.samples}
        unseen = [one for one in train.samples if one.path.resolve() not in in_val]
        if not unseen:
            warn(f"Every training image is also in {origin}, whose scores would say nothing of new footage.")
            val = val if val_folder else None  # as asked for by name, to see whether a model can learn at all
        elif len(unseen) < len(train.samples):
            warn(f"{len(train.samples) - len(unseen)} training image(s) are also in {origin}, and are not trained on.")
            train = replace(train, samples=unseen)
    if not val:
        (train, val), origin = _with_its_end_held_out(train, folder), "the last images by name, held out"
    names = distinct_names(train.class_names + val.class_names)
    return train.with_classes(names), val.with_classes(names), origin


def _for_training(splits: Splits, folder: str | Path) -> Dataset:
    """It takes what it reads out of `splits`."""
    name = next(name for name in ("train", UNNAMED, "val", "test") if name in splits)
    dataset = splits.pop(name)()
    if UNNAMED in splits:
        dataset = joined(dataset, splits.pop(UNNAMED)())
    return _checked(dataset, folder, name)


def _with_its_end_held_out(dataset: Dataset, folder: str | Path) -> tuple[Dataset, Dataset]:
    """The end of the list and no random draw: neighbouring frames of a flight are nearly the same picture."""
    count = max(1, round(len(dataset.samples) * HELD_OUT_SHARE))
    train, val = (replace(dataset, samples=part) for part in (dataset.samples[:-count], dataset.samples[-count:]))
    if not (train.samples and train.object_counts.any() and val.object_counts.any()):
        raise InputError(
            f"{folder} has no validation split, and too few labelled images to hold its last {count} out. "
            "Give --val a labelled folder."
        )
    return train, val


def _checked(dataset: Dataset, folder: str | Path, split: str) -> Dataset:
    where = folder if split == UNNAMED else f"The {split} split of {folder}"
    if outside := sum(one.boxes_outside for one in dataset.samples):
        images = some([one.path for one in dataset.samples if one.boxes_outside], "image")
        fault = f"{where} has {outside} label(s) that lie wholly outside their {images}"
        if outside > max(1, _MOST_OUTSIDE * (outside + dataset.object_counts.sum())):
            raise InputError(f"{fault}. Were the images resized or turned since? Restore those that were labelled.")
        warn(f"{fault}. They are dropped.")
    if not (dataset.samples and dataset.object_counts.any()):
        raise InputError(
            f"{where} has {len(dataset.samples)} images and no labelled object. "
            "Each label file must have its image's name; docs/data.md shows the layouts."
        )
    if turned := [one.path for one in dataset.samples if one.is_turned and len(one.xyxy)]:
        warn(f"EXIF turns {some(turned, 'labelled image')}. See that the boxes fit, in the pictures of evaluate -o.")
    return dataset
