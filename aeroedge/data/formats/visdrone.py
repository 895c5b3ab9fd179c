"""VisDrone-DET: annotations/NAME.txt beside images/NAME.jpg."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from aeroedge.core.boxes import share_inside
from aeroedge.core.detections import Detections
from aeroedge.core.errors import InputError
from aeroedge.data.dataset import Dataset, Sample
from aeroedge.data.formats.labels import make_sample, read_header, xyxy_of_ltwh
from aeroedge.data.formats.pairs import Pair
from aeroedge.data.formats.text import number_rows
from aeroedge.data.formats.tree import Splits, Tree

FORMAT = "VisDrone"
CLASS_NAMES = (
    "pedestrian",
    "people",
    "bicycle",
    "car",
    "van",
    "truck",
    "tricycle",
    "awning-tricycle",
    "bus",
    "motor",
)
IGNORED_SHARE = 0.5  # a box with this much of its area in ignored regions does not count

# Categories 1 to 10 are the classes, and these are the other two.
_IGNORED_REGION = 0
_OTHERS = 11

_LINE_FORMAT = "left,top,width,height,score,category,truncation,occlusion, with a category from 0 to 11"
_COLUMN_COUNT = 8
_SCORE_COLUMN = 4  # in labels, 0 marks an object that need not be found
_CATEGORY_COLUMN = 5
_MAX_QUOTED_NUMBERS = 12


def find(tree: Tree) -> Splits:
    files = [path for path in tree.with_suffix(".txt") if "annotations" in str(path.parent).lower()]
    if not _looks_like_visdrone(_first_row(tree, files)):
        return {}
    return tree.by_split(tree.pair(files), _read)


def _first_row(tree: Tree, files: list[Path]) -> list[float]:
    for path in files:
        if tree.has_image_for(path):
            for row in number_rows(path, _LINE_FORMAT):
                return row.numbers
    return []


def _looks_like_visdrone(numbers: list[float]) -> bool:
    """YOLO labels may also lie in a folder called annotations. Theirs are fractions, after the class id."""
    if len(numbers) <= _CATEGORY_COLUMN:
        return False
    has_pixels = max(numbers[:4]) > 1
    has_fractions = any(0 < number < 1 for number in numbers[1:4])
    return has_pixels and not has_fractions


def _read(pairs: Sequence[Pair]) -> Dataset:
    return Dataset(FORMAT, CLASS_NAMES, [_read_sample(pair) for pair in pairs])


def _read_sample(pair: Pair) -> Sample:
    rows = []
    for location, numbers in number_rows(pair.label_file, _LINE_FORMAT):
        if not _is_valid(numbers):
            quoted = ",".join(f"{number:g}" for number in numbers[:_MAX_QUOTED_NUMBERS])
            raise InputError(f"{location} is {quoted}. It must be {_LINE_FORMAT}.")
        rows.append(numbers)
    table = np.array(rows).reshape(-1, _COLUMN_COUNT)
    xyxy = xyxy_of_ltwh(table[:, :4])
    category = table[:, _CATEGORY_COLUMN]
    ignored_xyxy = xyxy[category == _IGNORED_REGION]
    has_class = (category != _IGNORED_REGION) & (category != _OTHERS)
    is_kept = has_class & (share_inside(xyxy, ignored_xyxy) < IGNORED_SHARE)
    return make_sample(
        read_header(pair.image),
        xyxy=xyxy[is_kept],
        class_id=category[is_kept] - 1,
        is_crowd=table[is_kept, _SCORE_COLUMN] == 0,
        ignored_xyxy=ignored_xyxy,
    )


def _is_valid(numbers: list[float]) -> bool:
    if len(numbers) != _COLUMN_COUNT:
        return False
    width, height = numbers[2:4]
    has_category = numbers[_CATEGORY_COLUMN] in range(_OTHERS + 1)
    return has_category and width >= 0 and height >= 0


def result_lines(found: Detections, class_ids: Sequence[int] | np.ndarray) -> str:
    """An image's file in a submission. `class_ids` are the detections' positions in CLASS_NAMES."""
    lines = []
    for (x1, y1, x2, y2), score, class_id in zip(found.xyxy.tolist(), found.confidence, class_ids, strict=True):
        lines.append(f"{x1:.2f},{y1:.2f},{x2 - x1:.2f},{y2 - y1:.2f},{score:.5f},{class_id + 1},-1,-1\n")
    return "".join(lines)
