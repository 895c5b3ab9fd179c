"""Failures that a user can mend. Each message says what was found, what is needed and what to do."""

import importlib
from types import ModuleType

from aeroedge.core.redaction import scrubbed


class AeroEdgeError(Exception):
    """Base of every error that aeroedge raises on purpose."""

    def __init__(self, message: object = "") -> None:
        super().__init__(scrubbed(str(message)))  # an address may be typed wherever a file is wanted


class InputError(AeroEdgeError):
    """A frame, image, video, calibration set or option cannot be used."""


class ModelError(AeroEdgeError):
    """A model cannot be exported, understood or built."""


class EngineError(AeroEdgeError):
    """An engine folder is damaged, or was built for another machine."""


class DeviceError(AeroEdgeError):
    """The GPU, or a library that the job needs, is missing or failed."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DeviceError(
            f"This needs {module}, which cannot be imported ({error}). "
            f"Install it from the aeroedge checkout: pip install '.[{extra}]'"
        ) from error


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__
