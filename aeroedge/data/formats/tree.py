"""A dataset's files: which split each is in, and which image each label file describes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePath, PureWindowsPath
from typing import NamedTuple

from aeroedge.core.errors import InputError
from aeroedge.core.notices import warn
from aeroedge.data.dataset import Dataset
from aeroedge.data.formats.pairs import Pair, check_pairs, matching_stem
from aeroedge.data.formats.split_names import UNNAMED, splits_among
from aeroedge.video.sources.folders import count_with_example, files_under, images_among

Splits = dict[str, Callable[[], Dataset]]  # by name, a function that reads the split
ReadPairs = Callable[[Sequence[Pair]], Dataset]

_USUAL_IMAGE_FOLDERS = {"images", "jpegimages"}


@dataclass(frozen=True)
class Pairing:
    label_file_of: dict[Path, Path]  # by image
    unpaired_files: list[Path]  # they lie among those label files, and have no image


class _Closeness(NamedTuple):
    """How well an image fits a label file's name for it. The fields are compared in this order."""

    folders_shared_with_name: int
    in_same_split: bool
    folders_shared_with_label_file: int
    in_usual_folder: bool
    has_same_suffix: bool


class Tree:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = files_under(root)
        self._split_of_file = _splits_by_name(self.files)
        self._split_of_folder = _splits_by_name(self._folders())

    def _folders(self) -> set[Path]:
        """Those under the root that lead to a file."""
        folders: set[Path] = set()
        for path in self.files:
            folder = path.parent
            while folder != self.root and folder not in folders:
                folders.add(folder)
                folder = folder.parent
        return folders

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
        """The split of the innermost folder that names one. With `by_name`, the file's own name comes first."""
        if by_name and path in self._split_of_file:
            return self._split_of_file[path]
        for folder in path.parents:
            if folder in self._split_of_folder:
                return self._split_of_folder[folder]
        return UNNAMED

    def is_in_other_split(self, image: Path, split: str) -> bool:
        """False if either the image or `split` is unnamed."""
        return split != UNNAMED and self.split_of(image) not in (split, UNNAMED)

    def has_image_for(self, label_file: Path) -> bool:
        return matching_stem(label_file, self._images_by_stem) is not None

    def image_for(self, name: str, label_file: Path) -> Path | None:
        """The image that `label_file` calls `name`, which may be a path on another machine."""
        named = PureWindowsPath(name)  # it takes either kind of slash
        candidates = self._images_by_stem.get(named.stem.casefold())
        if not candidates:
            return None
        if len(candidates) == 1:
            return candidates[0]
        closeness = {image: self._closeness(image, named, label_file) for image in candidates}
        ranked = sorted(candidates, key=lambda image: closeness[image])
        runner_up, best = ranked[-2:]
        if closeness[runner_up] == closeness[best]:
            raise InputError(f"{label_file} could describe {runner_up} or {best}. Remove or rename one of them.")
        return best

    def _closeness(self, image: Path, named: PurePath, label_file: Path) -> _Closeness:
        image_folders = _folded_parts(image.relative_to(self.root).parent)
        # A file that is named after its image says nothing of its split by that name.
        labels_many_images = label_file.stem.casefold() != named.stem.casefold()
        label_split = self.split_of(label_file, by_name=labels_many_images)
        return _Closeness(
            folders_shared_with_name=len(image_folders & _folded_parts(named)),
            in_same_split=self.split_of(image) == label_split,
            folders_shared_with_label_file=len(image_folders & _folded_parts(label_file.relative_to(self.root))),
            in_usual_folder=bool(image_folders & _USUAL_IMAGE_FOLDERS),
            has_same_suffix=image.suffix.lower() == named.suffix.lower(),
        )

    def pair(self, label_files: Iterable[Path]) -> Pairing:
        """Each label file goes with the image of its name, and never with another split's."""
        label_file_of: dict[Path, Path] = {}
        unpaired = []
        for label_file in label_files:
            stem = matching_stem(label_file, self._images_by_stem)
            split = self.split_of(label_file)
            if stem is None or all(self.is_in_other_split(image, split) for image in self._images_by_stem[stem]):
                unpaired.append(label_file)
                continue
            image = self.image_for(stem + label_file.suffix, label_file)
            if image is None:
                continue
            if image in label_file_of:
                raise InputError(
                    f"{image} is labelled by both {label_file_of[image]} and {label_file}. Remove one of them."
                )
            label_file_of[image] = label_file
        label_folders = {label_file.parent for label_file in label_file_of.values()}
        return Pairing(label_file_of, [path for path in unpaired if path.parent in label_folders])

    def by_split(self, pairing: Pairing, read: ReadPairs) -> Splits:
        """An image with no labels is background, if it shares a folder with one that has them."""
        labelled_folders = {image.parent for image in pairing.label_file_of}
        pairs_by_split = defaultdict(list)
        skipped = []
        for image in self.images:
            split = self.split_of(image)
            if image.parent in labelled_folders:
                pairs_by_split[split].append(Pair(image, pairing.label_file_of.get(image)))
            elif split != "test":  # a test split is often published without its labels
                skipped.append(image)
        if pairs_by_split and skipped:
            warn(f"Skipped {count_with_example(skipped, 'image')} in folders where no image has a label file.")

        def read_split(split: str) -> Dataset:
            unpaired = [path for path in pairing.unpaired_files if self.split_of(path) in (split, UNNAMED)]
            check_pairs(pairs_by_split[split], unpaired)
            return read(pairs_by_split[split])

        return {split: partial(read_split, split) for split in pairs_by_split}


def _splits_by_name(paths: Iterable[Path]) -> dict[Path, str]:
    """The split of each path whose own name is a split's. A name is judged beside the others in its folder."""
    names_by_folder = defaultdict(list)
    for path in paths:
        names_by_folder[path.parent].append(path.name)
    splits = {}
    for folder, names in names_by_folder.items():
        for name, split in splits_among(names).items():
            splits[folder / name] = split
    return splits


def _folded_parts(path: PurePath) -> set[str]:
    return {part.casefold() for part in path.parts}
