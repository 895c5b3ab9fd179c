"""Which folders and files name a split. `train2017` does, and `train_station` does not."""

import re
from collections.abc import Iterable

SPLIT_NAMES = ("train", "val", "test")
UNNAMED = "unsplit"  # the split of images that are in none of those

_SPLIT_WORD = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")
_USUAL_ENDINGS = (
    "annotations?|challenge|coco|data|dataset|dev|images?|imgs?|json|labels?|part|set|split|txt|v|voc|xml|yolo"
)
_USUAL_REST = re.compile(rf"(?:[^a-z]|{_USUAL_ENDINGS})*")  # what may follow the word in a split's name


def split_word(name: str) -> str | None:
    """train, val or test, if the name has it as a word."""
    match = _SPLIT_WORD.search(name.lower())
    return match[1] if match else None


def splits_among(names: Iterable[str]) -> dict[str, str]:
    """The split of each of one folder's entries that names one.

    A name with an unusual ending, such as train_day, counts only beside that of another split, such as val_day.
    """
    matches = {}
    for name in names:
        if match := _SPLIT_WORD.search(name.lower()):
            matches[name] = match
    has_several_splits = len({match[1] for match in matches.values()}) > 1
    splits = {}
    for name, match in matches.items():
        rest = name.lower()[match.end() :]
        if has_several_splits or _USUAL_REST.fullmatch(rest):
            splits[name] = match[1]
    return splits
