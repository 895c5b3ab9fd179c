"""What this machine is, found without loading any GPU library."""

import ctypes
import os
import platform
from pathlib import Path

# Containers may hide some of these, so any one is enough.
JETSON_MARKS = [Path("/etc/nv_tegra_release"), Path("/dev/nvgpu"), Path("/dev/nvhost-gpu")]
GPU_NODES = Path("/dev")
_CUDA_ERROR_STUB_LIBRARY = 34
_CUDA_ERROR_NO_DEVICE = 100


def is_jetson() -> bool:
    return any(mark.exists() for mark in JETSON_MARKS)


def has_nvidia_gpu() -> bool:
    """True for a GPU that is broken too, so that its fault is reported and the CPU is not silently used instead."""
    if is_jetson():
        return True
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # hidden on purpose
        return False
    if any(GPU_NODES.glob("nvidia[0-9]*")):
        return True
    # Windows and WSL have no device nodes, so ask the driver.
    library_name = "nvcuda.dll" if platform.system() == "Windows" else "libcuda.so.1"
    try:
        driver = ctypes.CDLL(library_name)
    except OSError:
        return False
    return driver.cuInit(0) not in (_CUDA_ERROR_STUB_LIBRARY, _CUDA_ERROR_NO_DEVICE)


def cache_folder() -> Path:
    # Path.home() and Path.expanduser() would raise for a user who has no home folder.
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(root, "aeroedge")


def platform_name() -> str:
    return f"{platform.system()} {platform.machine()}"
