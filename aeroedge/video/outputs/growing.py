"""Files that are written as a flight goes, so that a power cut costs only their last moments."""

import os
from collections.abc import Sequence
from pathlib import Path

from aeroedge.core.detections import Detections
from aeroedge.core.files import append_whole, sync_folder
from aeroedge.core.stamp import Stamp
from aeroedge.video.outputs.background import Writer
from aeroedge.video.outputs.sinks import json_line


class GrowingFile(Writer):
    """It is always a new file."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("xb", buffering=0)
        sync_folder(path.parent)

    def sync(self) -> None:
        os.fsync(self.file.fileno())

    finish = sync

    def close(self) -> None:
        self.file.close()


class GrowingJsonl(GrowingFile):
    def __init__(self, path: Path, class_names: Sequence[str]) -> None:
        super().__init__(path)
        self._class_names = class_names

    def write(self, stamp: Stamp, found: Detections) -> None:
        append_whole(self.file, json_line(stamp, found, self._class_names))
