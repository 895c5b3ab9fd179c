"""Finding the images that a YOLO data.yaml names, and their label files."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from aeroedge.core.errors import InputError
from aeroedge.core.files import in_any_case
from aeroedge.data.formats.pairs import Pair, check_pairs, matching_stem
from aeroedge.data.formats.split_names import split_word
from aeroedge.data.formats.text import read_lines
from aeroedge.video.sources.folders import files_under, images_among
from aeroedge.video.sources.images import is_image


def listed_images(entries: Sequence[str], yaml_path: Path, base: str) -> list[Path]:
    """Each entry is a folder of images, or a text file that lists some. `base` is the YAML file's `path`."""
    images = []
    for entry in entries:
        path = _locate(entry, yaml_path, base)
        if path.is_dir():
            images += images_among(files_under(path), path)
        else:
            images += [_locate(line, path, base) for line in read_lines(path)]
    return images


def pair_with_labels(images: Sequence[Path]) -> list[Pair]:
    label_file_of: dict[tuple[Path, str], Path] = {}  # by an image's folder and its case-folded stem
    unpaired = []
    for folder in sorted({image.parent for image in images}):
        image_stems = {path.stem.casefold() for path in folder.iterdir() if is_image(path)}
        for label_file in _label_files(folder):
            stem = matching_stem(label_file, image_stems)
            if stem is None:
                unpaired.append(label_file)
            else:
                label_file_of[folder, stem] = label_file
    pairs = [Pair(image, label_file_of.get((image.parent, image.stem.casefold()))) for image in images]
    check_pairs(pairs, unpaired)
    return pairs


def _locate(written: str, written_in: Path, base: str) -> Path:
    """Paths are often those of the machine that made the dataset, so leading folders are dropped until one exists.

    A split's own folder is never dropped: what is left of valid/images would be the training images.
    """
    folder = written_in.parent
    parts = [part for part in PureWindowsPath(written).parts if not _leaves_the_folder(part)]
    tails = [folder.joinpath(*parts[start:]) for start in range(len(parts))]  # the longest first
    split = _split_named_by(parts[:-1] if is_image(Path(written)) else parts)
    if split:
        tails = [path for path in tails if _ends_in_split(path, split)]
    under_base = Path(os.path.normpath(folder / base / written))
    as_written = Path(os.path.normpath(folder / written))
    exact_candidates = [*tails[:1], under_base, as_written, *tails[1:]]
    # Another letter case takes a search of the disk, so it is tried last, and lazily.
    for path in itertools.chain(exact_candidates, map(in_any_case, tails)):
        if path.exists():
            return path
    raise InputError(f"{written_in} names {written}, which does not exist. Make it a path from {folder}.")


def _leaves_the_folder(part: str) -> bool:
    is_root_or_drive = part.endswith("\\")
    return is_root_or_drive or part == ".."


def _split_named_by(parts: Sequence[str]) -> str | None:
    """The last two parts may name one, as in images/val and val/images."""
    for part in reversed(parts[-2:]):
        if split := split_word(part):
            return split
    return None


def _ends_in_split(path: Path, split: str) -> bool:
    """The split's name may be as far back as in val/images/a.jpg."""
    return any(split_word(part) == split for part in path.absolute().parts[-3:])


def _label_files(image_folder: Path) -> list[Path]:
    """Each is beside its image, or at the same place under labels/ in place of images/."""
    folders = [image_folder]
    images_roots = [folder for folder in (image_folder, *image_folder.parents) if folder.name.lower() == "images"]
    if images_roots:
        innermost = images_roots[0]
        for sibling in innermost.parent.iterdir():
            if sibling.name.lower() == "labels":
                folders.append(sibling / image_folder.relative_to(innermost))
    files = []
    for folder in folders:
        files += sorted(folder.glob("*.[tT][xX][tT]"))
    return files
