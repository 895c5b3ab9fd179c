"""Images paired with their label files, for the formats that have a file for each image."""

import re
from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple

from aeroedge.core.errors import InputError
from aeroedge.core.notices import warn
from aeroedge.video.sources.folders import count_with_example
from aeroedge.video.sources.images import is_image

# A line that starts with a row of numbers, or a VOC object. A README or a list of classes has neither.
_LABEL_CONTENT = re.compile(rb"(?m)^\W*(?:[-+.\de]+[ \t,;\"]+){4}|<object")


class Pair(NamedTuple):
    image: Path
    label_file: Path | None  # None for a background image


def matching_stem(label_file: Path, image_stems: Container[str]) -> str | None:
    """The stem of its image, if that is among `image_stems`, which are case-folded.

    Some tools give the labels of a.jpg the name a.jpg.txt.
    """
    name = Path(label_file.stem.casefold())
    if name.name in image_stems:
        return name.name
    if is_image(name) and name.stem in image_stems:
        return name.stem
    return None


def check_pairs(pairs: Sequence[Pair], unpaired_files: Sequence[Path]) -> None:
    """An image whose label file is misnamed would pass for background, and teach a model to miss its objects."""
    orphans = [path for path in unpaired_files if _LABEL_CONTENT.search(path.read_bytes())]
    unlabelled = [pair.image for pair in pairs if pair.label_file is None]
    if orphans and unlabelled:
        raise InputError(
            f"No image has the name of {count_with_example(orphans, 'label file')}, and "
            f"{count_with_example(unlabelled, 'image')} would count as background. "
            "Give each label file its image's name, or remove those whose images are gone."
        )
    if orphans:
        warn(f"Skipped {count_with_example(orphans, 'label file')}, for which there is no image.")
    if len(pairs) / 2 < len(unlabelled) < len(pairs):
        images = count_with_example(unlabelled, "image")
        warn(f"Most images count as background, since they have no label file: {images}.")
