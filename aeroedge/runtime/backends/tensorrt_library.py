"""Finding TensorRT, and all that differs between 10.3, 10.16, 11 and TensorRT-RTX."""

import importlib
import importlib.util
from collections import deque
from functools import cache
from typing import Any, Literal

from aeroedge.core import notices
from aeroedge.core.errors import DeviceError, first_line
from aeroedge.core.option_names import option
from aeroedge.runtime import machine

LibraryName = Literal["tensorrt", "tensorrt_rtx"]
TITLES = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}
_OLDEST_VERSION = (10, 3)
_ERRORS_QUOTED = 4  # how many of the latest logged errors go into one of ours


class Library:
    """One imported TensorRT. Features are detected and not read from the version, which TensorRT-RTX counts from 1."""

    def __init__(self, name: LibraryName, trt: Any) -> None:
        self.name = name
        self.trt = trt
        self.version: str = trt.__version__
        self.title = f"{TITLES[name]} {self.version}"
        self.is_rtx = name == "tensorrt_rtx"
        self.has_weak_typing = hasattr(trt.BuilderFlag, "FP16")
        self.has_timing_cache = not self.is_rtx  # there the calls do nothing but warn
        self.strongly_typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)  # the bit moved in 11
        self._errors: deque[str] = deque(maxlen=_ERRORS_QUOTED)
        self._shown_warnings: set[str] = set()
        on_message = self._on_message

        class Logger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, msg: str) -> None:
                on_message(severity, msg.strip())

        self.logger = Logger()  # TensorRT keeps the first logger it is given for the life of the process

    def _on_message(self, severity: Any, message: str) -> None:
        severities = self.trt.ILogger.Severity  # the lower the number, the more severe
        if int(severity) <= int(severities.ERROR):
            self._errors.append(message)
        line = f"{TITLES[self.name]} {severity.name.lower()}: {message}"
        is_warning = int(severity) == int(severities.WARNING)
        if is_warning and line not in self._shown_warnings:
            self._shown_warnings.add(line)  # it may say the same for each layer, or for each frame
            notices.warn(line)
        else:
            notices.detail(line)

    def clear_log(self) -> None:
        """Forget what it has logged, so that a new build shows its own warnings and quotes its own errors."""
        self._shown_warnings.clear()
        self._errors.clear()

    def take_errors(self) -> str:
        """The errors logged since the last call. A TensorRT call that fails only returns None or False."""
        logged = " ".join(self._errors) or "it gave no reason"
        self._errors.clear()
        return logged


def find_library(has_gpu: bool) -> Library:
    """The library to build with. Only TensorRT-RTX builds without a GPU, and it cannot target a Jetson's."""
    if machine.is_jetson():
        return load_library("tensorrt")
    if has_gpu and _is_installed("tensorrt"):
        return load_library("tensorrt")
    if _is_installed("tensorrt_rtx"):
        return load_library("tensorrt_rtx")
    raise DeviceError(
        "This machine has an NVIDIA GPU but no TensorRT. Install it (pip install tensorrt, or pip install '.[rtx]' "
        f"in the aeroedge checkout), or choose another backend, such as {option('backend', 'onnxruntime')} for the CPU."
    )


def has_library(has_gpu: bool) -> bool:
    """Whether `find_library` has one to try."""
    return machine.is_jetson() or (has_gpu and _is_installed("tensorrt")) or _is_installed("tensorrt_rtx")


def _is_installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


@cache
def load_library(name: LibraryName) -> Library:
    try:
        trt = importlib.import_module(name)
    except (ImportError, OSError) as error:
        if machine.is_jetson():
            remedy = (
                "JetPack installs it for the system's Python, so make your environment with: python3 -m venv "
                "--system-site-packages .venv (and if that fails too: sudo apt install nvidia-jetpack)"
            )
        else:
            remedy = f"Install it with: pip install {name.replace('_', '-')}"
        raise DeviceError(f"{TITLES[name]} cannot be imported ({first_line(error)}). {remedy}") from error
    if name == "tensorrt":
        _check_version(trt.__version__)
    return Library(name, trt)


def _check_version(version: str) -> None:
    major_minor = tuple(int(part) for part in version.split(".")[:2])
    if major_minor < _OLDEST_VERSION:
        remedy = "Upgrade to JetPack 6.1 or later." if machine.is_jetson() else "Run: pip install -U tensorrt"
        raise DeviceError(f"TensorRT {version} is installed, and 10.3 or later is needed. {remedy}")
