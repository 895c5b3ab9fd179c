"""Files that are written as a flight goes, so that a power cut costs only their last moments."""

import os
from pathlib import Path

from aeroedge.core.files import sync_folder
from aeroedge.video.outputs.background import Writer


class GrowingFile(Writer):
    """An unbuffered file. Its path must not exist yet."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("xb", buffering=0)
        sync_folder(path.parent)

    def sync(self) -> None:
        os.fsync(self.file.fileno())

    def finish(self) -> None:
        self.sync()

    def close(self) -> None:
        self.file.close()
