"""Results as JSON lines, to a file or to another program."""

import os
from collections.abc import Sequence
from math import isnan
from pathlib import Path

import msgspec

from aeroedge.core.detections import Detections
from aeroedge.core.files import append_whole
from aeroedge.core.results import Result
from aeroedge.core.stamp import Stamp
from aeroedge.video.outputs.background import Writer
from aeroedge.video.outputs.growing import GrowingFile

STANDARD_OUTPUT = ("-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")


def json_line(stamp: Stamp, found: Detections, class_names: Sequence[str]) -> bytes:
    columns = found.xyxy.astype(float).round(2), found.confidence.astype(float).round(4), found.class_id
    detections = [
        {"xyxy": xyxy, "confidence": confidence, "class_id": class_id, "class_name": class_names[class_id]}
        for xyxy, confidence, class_id in zip(*(column.tolist() for column in columns), strict=True)
    ]
    if found.xyxyxyxy is not None:
        for detection, corners in zip(detections, found.xyxyxyxy.astype(float).round(2).tolist(), strict=True):
            detection["xyxyxyxy"] = corners
    for name, decimals in (("tracker_id", 0), ("latitude", 7), ("longitude", 7), ("error_m", 1)):
        if (column := getattr(found, name)) is not None:
            for detection, value in zip(detections, column.round(decimals).tolist(), strict=True):
                if not isnan(value):
                    detection[name] = value
    for row in () if found.carried is None else found.carried.nonzero()[0]:
        detections[row]["carried"] = True
    line: dict[str, object] = {"frame": stamp.frame, "source": stamp.source, "time_s": stamp.time_s}
    if stamp.unix_time_s is not None:
        line |= {"unix_time_s": stamp.unix_time_s, "dropped": stamp.dropped, "gap_s": stamp.gap_s}
    return msgspec.json.encode(line | {"truncated": found.truncated, "detections": detections}) + b"\n"


class LinesFile(GrowingFile):
    def write(self, result: Result) -> None:
        append_whole(self.file, json_line(result.stamp, result.found, result.class_names))


def is_pipe(target: str) -> bool:
    """Such a target is added to and never replaced, even where the shell has sent it to a file."""
    is_descriptor = target in (*STANDARD_OUTPUT, "/dev/stderr") or target.startswith(("/dev/fd/", "/proc/self/fd/"))
    return is_descriptor or Path(target).is_fifo() or Path(target).is_char_device()


class LinesPipe(Writer):
    def __init__(self, target: str) -> None:
        self._pipe = os.fdopen(os.dup(1), "wb") if target in STANDARD_OUTPUT else Path(target).open("ab")  # noqa: SIM115

    def write(self, result: Result) -> None:
        self._pipe.write(json_line(result.stamp, result.found, result.class_names))
        self._pipe.flush()

    def close(self) -> None:
        self._pipe.close()
