"""Labelled images, whatever format they came in."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from aeroedge.core.errors import InputError
from aeroedge.video.sources.images import read_image, unreadable_error

NO_BOXES = np.zeros((0, 4), np.float32)


@dataclass(frozen=True, eq=False)
class Sample:
    """An image and its labels. Sizes and boxes are in pixels, after any EXIF rotation has been applied."""

    path: Path
    size_hw: tuple[int, int]
    xyxy: np.ndarray  # (n, 4) float32
    class_id: np.ndarray  # (n,) int32
    is_crowd: np.ndarray  # (n,) bool: COCO's crowds and VOC's difficult objects, which need not be found
    ignored_xyxy: np.ndarray = field(default_factory=NO_BOXES.copy)  # (m, 4): regions where nothing counts
    boxes_outside: int = 0  # how many labels were dropped because they lay wholly outside the image
    has_exif_rotation: bool = False  # mirroring counts too
    xyxyxyxy: np.ndarray | None = None  # (n, 4, 2) float32, if the labels are oriented. `xyxy` then encloses them.

    def select(self, rows: np.ndarray) -> "Sample":
        """The same image with only these labels. `rows` is a mask or indices."""
        return replace(
            self,
            xyxy=self.xyxy[rows],
            class_id=self.class_id[rows],
            is_crowd=self.is_crowd[rows],
            xyxyxyxy=None if self.xyxyxyxy is None else self.xyxyxyxy[rows],
        )

    def read(self) -> np.ndarray:
        """(height, width, 3) uint8 BGR."""
        image = read_image(self.path)
        if image is None:
            raise unreadable_error([self.path])
        if image.shape[:2] != self.size_hw:
            raise InputError(
                f"{self.path} decodes to {image.shape[1]}x{image.shape[0]}, and its header said "
                f"{self.size_hw[1]}x{self.size_hw[0]}. Save it again, upright."
            )
        return image


@dataclass(frozen=True, eq=False)
class Dataset:
    format: str
    class_names: tuple[str, ...]
    samples: Sequence[Sample]

    @property
    def object_counts(self) -> np.ndarray:
        """(classes,). Crowds are not counted."""
        class_ids = np.concatenate([sample.class_id[~sample.is_crowd] for sample in self.samples])
        return np.bincount(class_ids, minlength=len(self.class_names))

    def with_classes(self, class_names: tuple[str, ...], new_ids: np.ndarray | None = None) -> "Dataset":
        """Renumbered by `new_ids`, or else by name. Labels whose new id is -1 are dropped."""
        if new_ids is None:
            new_ids = ids_by_name(self.class_names, class_names)
        samples = []
        for sample in self.samples:
            renumbered = replace(sample, class_id=new_ids[sample.class_id])
            samples.append(renumbered.select(renumbered.class_id >= 0))
        return Dataset(self.format, class_names, samples)


def concatenate(first: Dataset, second: Dataset) -> Dataset:
    """The samples of both, with their classes merged by name."""
    names = distinct_names(first.class_names + second.class_names)
    samples = [*first.with_classes(names).samples, *second.with_classes(names).samples]
    return Dataset(first.format, names, samples)


def name_key(name: str) -> str:
    """Class names that differ only in case or separators are the same class."""
    words = name.casefold().replace("_", " ").replace("-", " ").split()
    return " ".join(words)


def distinct_names(names: Sequence[str]) -> tuple[str, ...]:
    """Each class once, in its first spelling."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(name_key(name), name)
    return tuple(spellings.values())


def ids_by_name(names: Sequence[str], among: Sequence[str]) -> np.ndarray:
    """Each name's position in `among`, or -1."""
    positions = {name_key(name): position for position, name in enumerate(among)}
    return np.array([positions.get(name_key(name), -1) for name in names], np.int32)
