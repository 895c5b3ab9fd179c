"""Settings of the whole process that make training faster. They are undone afterwards."""

import ctypes
import platform
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

# Two options of glibc's mallopt, and their defaults.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_DEFAULT_TRIM_THRESHOLD = 128 * 1024
_DEFAULT_MMAP_MAX = 65536
_NEVER_TRIM = 2**31 - 1


def fast_process_settings(device: torch.device) -> AbstractContextManager[None]:
    if device.type == "cuda":
        return _cuda_settings()
    libc_name, _ = platform.libc_ver()
    if libc_name == "glibc":
        return _keep_freed_memory()
    return nullcontext()


@contextmanager
def _cuda_settings() -> Iterator[None]:
    was_benchmarking = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = True
    try:
        with warnings.catch_warnings():
            # PyTorch warns of gradients that come from another stream, which those of a CUDA graph always do.
            warnings.filterwarnings("ignore", "The AccumulateGrad node's stream")
            yield
    finally:
        torch.backends.cudnn.benchmark = was_benchmarking


@contextmanager
def _keep_freed_memory() -> Iterator[None]:
    """Otherwise each large tensor's pages go back to the system, to be faulted in again at the next step."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, _NEVER_TRIM)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, _DEFAULT_TRIM_THRESHOLD)
        libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        libc.malloc_trim(0)
