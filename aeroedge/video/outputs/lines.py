"""Results as JSON lines, to a file or to another program."""

import os
from collections.abc import Sequence
from math import isnan
from pathlib import Path
from typing import Any

import msgspec

from aeroedge.core.detections import Detections
from aeroedge.core.files import append_whole
from aeroedge.core.results import Result
from aeroedge.core.stamp import Stamp
from aeroedge.video.outputs.background import Writer
from aeroedge.video.outputs.growing import GrowingFile

STANDARD_OUTPUT = ("-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")
_STDOUT_DESCRIPTOR = 1
# The columns that Detections may lack, each with the decimals that it is written to. A NaN is left out.
_OPTIONAL_COLUMNS = {"tracker_id": 0, "latitude": 7, "longitude": 7, "error_m": 1}


def json_line(stamp: Stamp, found: Detections, class_names: Sequence[str]) -> bytes:
    """The keys' order matters: `overwriting.JSON_LINES` knows our files by it."""
    line: dict[str, object] = {"frame": stamp.frame, "source": stamp.source, "time_s": stamp.time_s}
    is_live = stamp.unix_time_s is not None
    if is_live:
        line["unix_time_s"] = stamp.unix_time_s
        line["dropped"] = stamp.dropped
        line["gap_s"] = stamp.gap_s
    line["truncated"] = found.truncated
    line["detections"] = _detection_records(found, class_names)
    return msgspec.json.encode(line) + b"\n"


def _detection_records(found: Detections, class_names: Sequence[str]) -> list[dict[str, Any]]:
    # Rounding is done in float64, since a rounded float32 would print with stray digits.
    boxes = found.xyxy.astype(float).round(2).tolist()
    confidences = found.confidence.astype(float).round(4).tolist()
    class_ids = found.class_id.tolist()
    records = [
        {"xyxy": xyxy, "confidence": confidence, "class_id": class_id, "class_name": class_names[class_id]}
        for xyxy, confidence, class_id in zip(boxes, confidences, class_ids, strict=True)
    ]

    if found.xyxyxyxy is not None:
        oriented_boxes = found.xyxyxyxy.astype(float).round(2).tolist()
        for record, corners in zip(records, oriented_boxes, strict=True):
            record["xyxyxyxy"] = corners
    for name, decimals in _OPTIONAL_COLUMNS.items():
        column = getattr(found, name)
        if column is None:
            continue
        for record, value in zip(records, column.round(decimals).tolist(), strict=True):
            if not isnan(value):
                record[name] = value
    if found.carried is not None:
        for row in found.carried.nonzero()[0]:
            records[row]["carried"] = True
    return records


class LinesFile(GrowingFile):
    def write(self, result: Result) -> None:
        append_whole(self.file, json_line(result.stamp, result.found, result.class_names))


def is_pipe(target: str) -> bool:
    """Such a target is appended to and never replaced, even where the shell has sent it to a file."""
    is_standard_stream = target in STANDARD_OUTPUT or target == "/dev/stderr"
    is_descriptor = target.startswith(("/dev/fd/", "/proc/self/fd/"))
    path = Path(target)
    return is_standard_stream or is_descriptor or path.is_fifo() or path.is_char_device()


class LinesPipe(Writer):
    def __init__(self, target: str) -> None:
        if target in STANDARD_OUTPUT:
            self._pipe = os.fdopen(os.dup(_STDOUT_DESCRIPTOR), "wb")  # a duplicate, so that `close` leaves it open
        else:
            self._pipe = Path(target).open("ab")  # noqa: SIM115

    def write(self, result: Result) -> None:
        self._pipe.write(json_line(result.stamp, result.found, result.class_names))
        self._pipe.flush()

    def close(self) -> None:
        self._pipe.close()
