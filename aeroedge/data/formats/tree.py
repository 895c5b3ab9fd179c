"""A dataset's files, and how they belong together."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path, PurePath, PureWindowsPath

from aeroedge.core.errors import InputError
from aeroedge.data.dataset import Dataset
from aeroedge.video.sources.images import files_under, is_image

Splits = dict[str, Callable[[], Dataset]]
Pairs = Sequence[tuple[Path, Path | None]]  # each image, with its label file if it has one
UNNAMED = "unsplit"
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")


class Tree:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = files_under(root)
        self.images = list(filter(is_image, self.files))
        self._images_by_stem = defaultdict(list)
        for image in self.images:
            self._images_by_stem[image.stem.casefold()].append(image)

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() in suffixes]

    def split_of(self, path: Path, by_name: bool = False) -> str:
        """From the innermost folder that names one; from the file's own name first, if `by_name`."""
        parts = path.relative_to(self.root).parts
        for part in reversed(parts if by_name else parts[:-1]):
            if word := _SPLIT_WORD.search(part.lower()):
                return word[1]
        return UNNAMED

    def is_image_name(self, stem: str) -> bool:
        return stem.casefold() in self._images_by_stem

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

    def pair(self, label_files: Iterable[Path]) -> dict[Path, Path]:
        """Images to the label files that have their names."""
        paired: dict[Path, Path] = {}
        for labels in label_files:
            if (image := self.image_for(labels.name, labels)) and paired.setdefault(image, labels) != labels:
                raise InputError(f"{image} is labelled by both {paired[image]} and {labels}. Remove one of them.")
        return paired

    def by_split(self, paired: dict[Path, Path], read: Callable[[Pairs], Dataset]) -> Splits:
        """An image with no labels is background, if it shares a folder with one that has them."""
        folders = {image.parent for image in paired}
        pairs = defaultdict(list)
        for image in self.images:
            if image.parent in folders:
                pairs[self.split_of(image)].append((image, paired.get(image)))
        return {split: partial(read, members) for split, members in pairs.items()}


def _folded(path: PurePath) -> list[str]:
    return [part.casefold() for part in path.parts]
