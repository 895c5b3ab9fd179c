"""A file with an entry for each object. It is only ever replaced whole, so it opens at any moment."""

import os
import shutil
import tempfile
import time
from pathlib import Path

from aeroedge.core.files import append_whole, make_parent, whole_file
from aeroedge.core.results import FoundObject, Result
from aeroedge.core.stamp import Stamp
from aeroedge.video.outputs.background import Writer

_SAVED_BYTES_PER_S = 200_000  # each save writes the whole file, so a large one is saved less often


class ObjectFile(Writer):
    """The entries of objects that have gone wait on disk, so memory does not grow with the flight."""

    def __init__(self, path: Path, head: bytes, tail: bytes, separator: bytes = b"") -> None:
        self._path, self._head, self._tail, self._separator = path, head, tail, separator
        self._open: dict[int, FoundObject] = {}
        self._written_up_to: dict[int, Stamp] = {}
        make_parent(path)
        self._gone = tempfile.TemporaryFile(dir=path.resolve().parent, buffering=0)  # noqa: SIM115
        self._next_save_s = 0.0

    def entry(self, one: FoundObject) -> bytes:
        """Empty to leave the object out."""
        raise NotImplementedError

    def write(self, result: Result) -> None:
        for one in result.objects:
            self._open[one.id], self._written_up_to[one.id] = one, result.stamp

    def sync(self) -> None:
        # This thread may lag: an object that has gone can still have frames in its queue.
        for one in [one for one in self._open.values() if one.has_gone and self._written_up_to[one.id] is one.last]:
            append_whole(self._gone, self._separated(one))
            del self._open[one.id], self._written_up_to[one.id]
        if time.monotonic() >= self._next_save_s:
            self._save()
            self._next_save_s = time.monotonic() + 1 + self._path.stat().st_size / _SAVED_BYTES_PER_S

    def finish(self) -> None:
        self._save()

    def close(self) -> None:
        self._gone.close()

    def _separated(self, one: FoundObject) -> bytes:
        return entry + self._separator if (entry := self.entry(one)) else b""

    def _save(self) -> None:
        with whole_file(self._path) as draft, draft.open("wb") as file:
            file.write(self._head)
            self._gone.seek(0)
            try:
                shutil.copyfileobj(self._gone, file)
            finally:
                self._gone.seek(0, os.SEEK_END)
            file.writelines(map(self._separated, self._open.values()))
            if file.tell() > len(self._head):
                file.seek(-len(self._separator), os.SEEK_CUR)  # over the last one
            file.write(self._tail)
