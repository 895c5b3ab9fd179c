"""A file with an entry for each object. It is only ever replaced whole, so it is valid at every moment."""

import os
import shutil
import tempfile
import time
from pathlib import Path

from aeroedge.core.files import append_whole, make_parent, whole_file
from aeroedge.core.results import FoundObject, Result
from aeroedge.core.stamp import Stamp
from aeroedge.video.outputs.background import Writer

# Each save writes the whole file, so a large one is saved less often.
_MIN_SAVE_INTERVAL_S = 1
_MAX_SAVED_BYTES_PER_S = 200_000


class ObjectFile(Writer):
    """Subclasses give each object's `entry`. The file is the header, the entries with separators, and the footer.

    An object's entry can change until it has gone. It then moves to a spool file, so memory does not grow with the
    flight.
    """

    def __init__(self, path: Path, *, header: bytes, footer: bytes = b"", separator: bytes = b"") -> None:
        self._path = path
        self._header = header
        self._footer = footer
        self._separator = separator
        self._active: dict[int, FoundObject] = {}  # by id
        self._latest_stamps: dict[int, Stamp] = {}  # by id: the latest frame with that object to reach this writer
        self._next_save_s = 0.0
        make_parent(path)
        self._spool = tempfile.TemporaryFile(dir=path.resolve().parent, buffering=0)  # noqa: SIM115

    def entry(self, obj: FoundObject) -> bytes:
        """Empty to leave the object out."""
        raise NotImplementedError

    def write(self, result: Result) -> None:
        for obj in result.objects:
            self._active[obj.id] = obj
            self._latest_stamps[obj.id] = result.stamp

    def sync(self) -> None:
        self._spool_finished_objects()
        if time.monotonic() >= self._next_save_s:
            self._save()
            interval_s = _MIN_SAVE_INTERVAL_S + self._path.stat().st_size / _MAX_SAVED_BYTES_PER_S
            self._next_save_s = time.monotonic() + interval_s

    def finish(self) -> None:
        self._save()

    def close(self) -> None:
        self._spool.close()

    def _spool_finished_objects(self) -> None:
        for obj in list(self._active.values()):
            # This thread may lag. If an object's last frames are still queued, they would add it a second time.
            if obj.has_gone and self._latest_stamps[obj.id] is obj.last:
                append_whole(self._spool, self._entry_with_separator(obj))
                del self._active[obj.id]
                del self._latest_stamps[obj.id]

    def _entry_with_separator(self, obj: FoundObject) -> bytes:
        entry = self.entry(obj)
        return entry + self._separator if entry else b""

    def _save(self) -> None:
        with whole_file(self._path) as draft, draft.open("wb") as file:
            file.write(self._header)
            self._spool.seek(0)
            try:
                shutil.copyfileobj(self._spool, file)
            finally:
                self._spool.seek(0, os.SEEK_END)  # even if the disk is full, later entries must go at the end
            for obj in self._active.values():
                file.write(self._entry_with_separator(obj))

            has_entries = file.tell() > len(self._header)
            if has_entries:
                file.seek(-len(self._separator), os.SEEK_CUR)  # the footer overwrites the last separator
            file.write(self._footer)
