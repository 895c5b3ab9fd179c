"""Finding TensorRT, and all that differs between 10.3, 10.16, 11 and TensorRT-RTX."""

import importlib
import importlib.util
from collections import deque
from functools import cache
from typing import Any, Literal

from aeroedge.core import notices
from aeroedge.core.errors import DeviceError, first_line
from aeroedge.runtime import machine

LibraryName = Literal["tensorrt", "tensorrt_rtx"]
TITLES = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}
_OLDEST = (10, 3)


class Library:
    """One imported TensorRT. Features are found by asking, since TensorRT-RTX counts its versions from 1."""

    def __init__(self, name: LibraryName, trt: Any) -> None:
        self.name, self.trt = name, trt
        self.version: str = trt.__version__
        self.title = f"{TITLES[name]} {self.version}"
        self.is_rtx = name == "tensorrt_rtx"
        self.has_weak_typing = hasattr(trt.BuilderFlag, "FP16")
        self.has_timing_cache = not self.is_rtx  # there the calls do nothing but warn
        self.strongly_typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)  # the bit moved in 11
        errors = self._errors = deque[str](maxlen=4)
        shown = self._shown = set[str]()

        class Logger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, msg: str) -> None:
                line = f"{TITLES[name]} {severity.name.lower()}: {msg.strip()}"
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    errors.append(msg.strip())
                if int(severity) == int(trt.ILogger.Severity.WARNING) and line not in shown:
                    shown.add(line)  # it may say the same for each layer, or for each frame
                    notices.warn(line)
                else:
                    notices.detail(line)

        self.logger = Logger()  # TensorRT keeps the first logger it is given for the life of the process

    def start_afresh(self) -> None:
        """Forget what it has logged, so that a new build shows its own warnings and quotes its own errors."""
        self._shown.clear()
        self._errors.clear()

    def take_errors(self) -> str:
        """What TensorRT has logged since the last call: its failures are only a None or a False."""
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
        "in the aeroedge checkout), or choose another backend, such as --backend onnxruntime for the CPU."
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
        remedy = (
            "JetPack installs it for the system's Python, so make your environment with: python3 -m venv "
            "--system-site-packages .venv (and if that fails too: sudo apt install nvidia-jetpack)"
            if machine.is_jetson()
            else f"Install it with: pip install {name.replace('_', '-')}"
        )
        raise DeviceError(f"{TITLES[name]} cannot be imported ({first_line(error)}). {remedy}") from error
    if name == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < _OLDEST:
        remedy = "Upgrade to JetPack 6.1 or later." if machine.is_jetson() else "Run: pip install -U tensorrt"
        raise DeviceError(f"TensorRT {trt.__version__} is installed, and 10.3 or later is needed. {remedy}")
    return Library(name, trt)
