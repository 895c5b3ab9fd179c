"""Settings of the process that make training faster."""

import ctypes
import platform
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

# glibc's mallopt: each option's number, our value and its default.
_KEEP_FREED_MEMORY = {-4: (0, 65536), -1: (2**31 - 1, 128 * 1024)}  # M_MMAP_MAX, M_TRIM_THRESHOLD


@contextmanager
def tuned_for_training(device: torch.device) -> Iterator[None]:
    with ExitStack() as undo:
        if device.type == "cuda":
            undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = True
            undo.enter_context(warnings.catch_warnings())  # a CUDA graph's gradients do come from another stream
            warnings.filterwarnings("ignore", "The AccumulateGrad node's stream")
        elif platform.libc_ver()[0] == "glibc":
            # Otherwise each large tensor's pages go back to the system, to be faulted in again at the next step.
            libc = ctypes.CDLL(None)
            undo.callback(libc.malloc_trim, 0)
            for option, (ours, default) in _KEEP_FREED_MEMORY.items():
                libc.mallopt(option, ours)
                undo.callback(libc.mallopt, option, default)
        yield
