"""A dataset's files, and how they belong together."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePath, PureWindowsPath

from aeroedge.core.errors import InputError
from aeroedge.core.notices import warn
from aeroedge.data.dataset import Dataset
from aeroedge.data.formats.labels import Pairs, check_pairs, label_stems
from aeroedge.data.formats.split_names import UNNAMED, splits_among
from aeroedge.video.sources.folders import files_under, images_among, some

Splits = dict[str, Callable[[], Dataset]]


@dataclass(frozen=True)
class Pairing:
    labels_of: dict[Path, Path]  # by image
    strays: list[Path]  # files that lie among those labels, and have no image


class Tree:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = files_under(root)
        self._entries: dict[Path, set[str]] = defaultdict(set)  # by folder
        for path in self.files:
            while path != root and path.name not in self._entries[path.parent]:
                self._entries[path.parent].add(path.name)
                path = path.parent
        self._splits_in: dict[tuple[Path, bool], dict[str, str]] = {}

    @cached_property
    def images(self) -> list[Path]:
        return images_among(self.files, self.root)

    @cached_property
    def _images_by_stem(self) -> dict[str, list[Path]]:
        by_stem = defaultdict(list)
        for image in self.images:
            by_stem[image.stem.casefold()].append(image)
        return dict(by_stem)

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() in suffixes]

    def split_of(self, path: Path, by_name: bool = False) -> str:
        """From the innermost folder that names one; from the file's own name first, if `by_name`."""
        if by_name and (split := self._split_named(path, is_folder=False)):
            return split
        for folder in path.parents[: len(path.parts) - len(self.root.parts) - 1]:
            if split := self._split_named(folder, is_folder=True):
                return split
        return UNNAMED

    def _split_named(self, path: Path, is_folder: bool) -> str | None:
        if (key := (path.parent, is_folder)) not in self._splits_in:
            names = (name for name in self._entries[path.parent] if (path.parent / name in self._entries) == is_folder)
            self._splits_in[key] = splits_among(names)
        return self._splits_in[key].get(path.name)

    def has_image_for(self, labels: Path) -> bool:
        return any(stem in self._images_by_stem for stem in label_stems(labels))

    def are_of_different_splits(self, image: Path, split: str) -> bool:
        return split != UNNAMED and self.split_of(image) not in (split, UNNAMED)

    def image_for(self, name: str, labels: Path) -> Path | None:
        """The image that `labels` calls `name`, which may be a path on another machine.

        Among images of one name, it is the one whose folders have most in common with the name's and the label file's.
        """
        wanted = PureWindowsPath(name)  # which takes either slash
        candidates = self._images_by_stem.get(wanted.stem.casefold(), [])
        if len(candidates) < 2:
            return next(iter(candidates), None)
        beside = set(_folded(PurePath(*labels.parts[len(self.root.parts) :])))
        split = self.split_of(labels, by_name=labels.stem.casefold() != wanted.stem.casefold())

        def closeness(image: Path) -> tuple[int, ...]:
            parts = _folded(image.relative_to(self.root))
            named = len(set(parts[:-1]) & set(_folded(wanted)))
            in_usual_folder = bool({"images", "jpegimages"} & set(parts))
            same_suffix = image.suffix.lower() == wanted.suffix.lower()
            return named, self.split_of(image) == split, len(set(parts[:-1]) & beside), in_usual_folder, same_suffix

        second, best = sorted(candidates, key=closeness)[-2:]
        if closeness(second) == closeness(best):
            raise InputError(f"{labels} could describe {second} or {best}. Remove or rename one of them.")
        return best

    def pair(self, label_files: Iterable[Path]) -> Pairing:
        """Each label file goes with the image of its name, and never with another split's."""
        labels_of: dict[Path, Path] = {}
        strays = []
        for labels in label_files:
            stem = next((stem for stem in label_stems(labels) if stem in self._images_by_stem), "")
            split, namesakes = self.split_of(labels), self._images_by_stem.get(stem, [])
            if all(self.are_of_different_splits(image, split) for image in namesakes):
                strays.append(labels)
            elif (image := self.image_for(stem + labels.suffix, labels)) and labels_of.setdefault(
                image, labels
            ) != labels:
                raise InputError(f"{image} is labelled by both {labels_of[image]} and {labels}. Remove one of them.")
        folders = {labels.parent for labels in labels_of.values()}
        return Pairing(labels_of, [labels for labels in strays if labels.parent in folders])

    def by_split(self, pairing: Pairing, read: Callable[[Pairs], Dataset]) -> Splits:
        """An image with no labels is background, if it shares a folder with one that has them."""
        folders = {image.parent for image in pairing.labels_of}
        pairs, unlabelled = defaultdict(list), []
        for image in self.images:
            if image.parent in folders:
                pairs[self.split_of(image)].append((image, pairing.labels_of.get(image)))
            elif self.split_of(image) != "test":  # which is often published without its labels
                unlabelled.append(image)
        if pairs and unlabelled:
            warn(f"Passed over {some(unlabelled, 'image')} in folders where no image has a label file.")

        def read_split(split: str) -> Dataset:
            check_pairs(pairs[split], [path for path in pairing.strays if self.split_of(path) in (split, UNNAMED)])
            return read(pairs[split])

        return {split: partial(read_split, split) for split in pairs}


def _folded(path: PurePath) -> list[str]:
    return [part.casefold() for part in path.parts]
