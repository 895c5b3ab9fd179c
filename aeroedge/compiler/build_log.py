"""A build's log: all that TensorRT said, and the reason for every fallback."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from aeroedge.core.errors import DeviceError, EngineError, InputError, ModelError
from aeroedge.core.files import whole_file
from aeroedge.core.notices import listening
from aeroedge.runtime.machine import cache_folder

FAILED_LOG = "failed-build.log"


class BuildLog:
    """Its warnings are also stored in the manifest, so they name options in plain words, never as flags."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._lines: list[str] = []
        self.warnings: list[str] = []

    @property
    def elapsed_s(self) -> float:
        return time.perf_counter() - self._started

    @property
    def contents(self) -> bytes:
        return "".join(self._lines).encode(errors="replace")

    @property
    def has_tensorrt_messages(self) -> bool:
        """Their lines begin with the library's name, right after the time."""
        return any(" s  TensorRT" in line for line in self._lines)

    def add(self, level: int, text: str) -> None:
        is_warning = level >= logging.WARNING
        prefix = "Warning: " if is_warning else ""
        self._lines.append(f"{self.elapsed_s:8.2f} s  {prefix}{text}\n")
        if is_warning and text not in self.warnings:
            self.warnings.append(text)


@contextmanager
def logged() -> Iterator[BuildLog]:
    """Log all notices. A failed build leaves no folder, so what TensorRT said is then saved in the user's cache."""
    log = BuildLog()
    try:
        with listening(log.add):
            yield log
    except (ModelError, EngineError, DeviceError) as error:
        if log.has_tensorrt_messages:
            path = cache_folder() / FAILED_LOG
            with suppress(InputError, OSError):
                with whole_file(path) as draft:
                    draft.write_bytes(log.contents)
                error.args = (f"{error}\nThe whole log is in {path}.",)
        raise
