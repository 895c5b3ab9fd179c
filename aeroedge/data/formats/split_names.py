"""Which folders and files name a split. `train2017` does, and `train_station` does not."""

import re
from collections.abc import Iterable

UNNAMED = "unsplit"
_WORD = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")
_USUAL_ENDINGS = (
    "annotations?|challenge|coco|data|dataset|dev|images?|imgs?|json|labels?|part|set|split|txt|v|voc|xml|yolo"
)
_PLAIN_END = re.compile(rf"(?:[^a-z]|{_USUAL_ENDINGS})*")


def split_word(name: str) -> str | None:
    return word[1] if (word := _WORD.search(name.lower())) else None


def splits_among(names: Iterable[str]) -> dict[str, str]:
    """Of one folder's entries. A name that goes on after the word counts beside another split: train_day, val_day."""
    words = {name: word for name in names if (word := _WORD.search(name.lower()))}
    are_several = len({word[1] for word in words.values()}) > 1
    return {
        name: word[1] for name, word in words.items() if are_several or _PLAIN_END.fullmatch(name.lower(), word.end())
    }
