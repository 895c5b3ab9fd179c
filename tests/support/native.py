"""Compiling the small native pieces of the test doubles. Results are cached by their source."""

import ctypes
import hashlib
import os
import re
import subprocess
from functools import cache
from importlib import resources
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
CACHE = ROOT / "build" / "tests"


def compile_library(name, source, *flags):
    folder = CACHE / hashlib.sha256(repr((source, flags)).encode()).hexdigest()[:16]
    if not (folder / name).exists():
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f"draft-{os.getpid()}"
        command = ["g++", "-xc++", "-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{name}", *flags, "-o", draft, "-"]
        subprocess.run(command, input=source.encode(), check=True)
        draft.replace(folder / name)
    return folder / name


@cache
def host_kernels():
    """The kernels as a CPU library; under AddressSanitizer if that has been preloaded."""
    from aeroedge.runtime.cuda.program import kernel_source

    # half.cu is two instructions of PTX, which kernels_on_host.cpp has its own versions of.
    kernels = kernel_source().replace((resources.files("aeroedge") / "runtime/cuda/kernels/half.cu").read_text(), "")
    exports = " ".join(f"EXPORT({name})" for name in re.findall(r"__global__ void (\w+)", kernels))
    source = (HERE / "kernels_on_host.cpp").read_text()
    source = source.replace("#include KERNEL_SOURCE", kernels).replace("KERNEL_EXPORTS", exports)
    sanitize = ["-g", "-fsanitize=address"] if "libasan" in os.environ.get("LD_PRELOAD", "") else []
    return ctypes.CDLL(compile_library("libkernels.so", source, "-O2", "-ffp-contract=off", *sanitize))
