"""Labelled images, whatever format they came in."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from aeroedge.core.errors import InputError
from aeroedge.video.sources.images import read_image, unreadable

NO_BOXES = np.zeros((0, 4), np.float32)


@dataclass(frozen=True, eq=False)
class Sample:
    """Boxes are in the pixels of the upright image."""

    path: Path
    size_hw: tuple[int, int]
    xyxy: np.ndarray  # (n, 4) float32
    class_id: np.ndarray  # (n,) int32
    is_crowd: np.ndarray  # (n,) bool: COCO's crowds and VOC's difficult objects, which need not be found
    ignored_xyxy: np.ndarray = field(default_factory=NO_BOXES.copy)  # (m, 4): regions where nothing counts
    boxes_outside: int = 0  # labels that lay wholly outside the image
    is_turned: bool = False  # by its EXIF
    xyxyxyxy: np.ndarray | None = None  # (n, 4, 2) float32, if the labels are oriented. `xyxy` then encloses them.

    def keeping(self, rows: np.ndarray) -> "Sample":
        corners = None if self.xyxyxyxy is None else self.xyxyxyxy[rows]
        return replace(
            self, xyxy=self.xyxy[rows], class_id=self.class_id[rows], is_crowd=self.is_crowd[rows], xyxyxyxy=corners
        )

    def read(self) -> np.ndarray:
        """(height, width, 3) uint8 BGR."""
        if (image := read_image(self.path)) is None:
            raise unreadable([self.path])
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
        """By class."""
        class_ids = np.concatenate([sample.class_id[~sample.is_crowd] for sample in self.samples])
        return np.bincount(class_ids, minlength=len(self.class_names))

    def with_classes(self, class_names: tuple[str, ...], new_ids: np.ndarray | None = None) -> "Dataset":
        """Renumbered by `new_ids`, or else by name. Labels whose new id is -1 are dropped."""
        new_ids = ids_by_name(self.class_names, class_names) if new_ids is None else new_ids
        samples = []
        for sample in self.samples:
            class_id = new_ids[sample.class_id]
            samples.append(replace(sample, class_id=class_id).keeping(class_id >= 0))
        return Dataset(self.format, class_names, samples)


def joined(first: Dataset, second: Dataset) -> Dataset:
    names = distinct_names(first.class_names + second.class_names)
    return Dataset(first.format, names, [*first.with_classes(names).samples, *second.with_classes(names).samples])


def name_key(name: str) -> str:
    """Class names that differ only in case or separators are the same class."""
    return " ".join(name.casefold().replace("_", " ").replace("-", " ").split())


def distinct_names(names: Sequence[str]) -> tuple[str, ...]:
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(name_key(name), name)
    return tuple(spellings.values())


def ids_by_name(names: Sequence[str], among: Sequence[str]) -> np.ndarray:
    """Each name's position in `among`, or -1."""
    positions = {name_key(name): position for position, name in enumerate(among)}
    return np.array([positions.get(name_key(name), -1) for name in names], np.int32)
