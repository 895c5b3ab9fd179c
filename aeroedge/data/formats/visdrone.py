"""VisDrone-DET: annotations/NAME.txt beside images/NAME.jpg."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from aeroedge.core.boxes import share_inside
from aeroedge.core.detections import Detections
from aeroedge.core.errors import InputError
from aeroedge.data.dataset import Dataset, Sample
from aeroedge.data.formats.labels import Pairs, make_sample, number_rows, read_header, xyxy_of_ltwh
from aeroedge.data.formats.tree import Splits, Tree

FORMAT = "VisDrone"
CLASS_NAMES = (
    *("pedestrian", "people", "bicycle", "car", "van"),
    *("truck", "tricycle", "awning-tricycle", "bus", "motor"),
)
IGNORED_SHARE = 0.5  # a box with this much of its area in ignored regions does not count
_IGNORED_REGION, _OTHERS = 0, 11  # the categories on either side of the classes
_NEEDED = "left,top,width,height,score,category,truncation,occlusion, with a category from 0 to 11"


def find(tree: Tree) -> Splits:
    in_place = [path for path in tree.with_suffix(".txt") if "annotations" in str(path.parent).lower()]
    files = [path for path in in_place if tree.has_image_for(path)]
    first = next((row for path in files for _, row in number_rows(path, _NEEDED)), [])
    is_ours = len(first) >= 6 and max(first[:4]) > 1 and not any(0 < value < 1 for value in first[1:4])
    return tree.by_split(tree.pair(in_place), _read) if is_ours else {}


def _read(pairs: Pairs) -> Dataset:
    return Dataset(FORMAT, CLASS_NAMES, [_sample(*pair) for pair in pairs])


def _sample(image: Path, labels: Path | None) -> Sample:
    rows = []
    for place, row in number_rows(labels, _NEEDED):
        if len(row) != 8 or row[5] not in range(_OTHERS + 1) or min(row[2:4]) < 0:
            raise InputError(f"{place} is {','.join(f'{value:g}' for value in row[:12])}. It must be {_NEEDED}.")
        rows.append(row)
    table = np.array(rows).reshape(-1, 8)
    xyxy, score, category = xyxy_of_ltwh(table), table[:, 4], table[:, 5]
    ignored = xyxy[category == _IGNORED_REGION]
    kept = (category != _IGNORED_REGION) & (category != _OTHERS) & (share_inside(xyxy, ignored) < IGNORED_SHARE)
    return make_sample(read_header(image), xyxy[kept], category[kept] - 1, list(score[kept] == 0), ignored)


def result_lines(found: Detections, class_ids: Sequence[int] | np.ndarray) -> str:
    """An image's file in a submission. `class_ids` are the detections' positions in CLASS_NAMES."""
    return "".join(
        f"{x1:.2f},{y1:.2f},{x2 - x1:.2f},{y2 - y1:.2f},{score:.5f},{class_id + 1},-1,-1\n"
        for (x1, y1, x2, y2), score, class_id in zip(found.xyxy.tolist(), found.confidence, class_ids, strict=True)
    )
