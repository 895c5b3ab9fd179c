"""The kernels under the real NVRTC, and under AddressSanitizer."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from cuda.pathfinder import load_nvidia_dynamic_lib

from aeroedge import DeviceError
from aeroedge.runtime import machine
from aeroedge.runtime.cuda.job import CHANNEL, JOB, JOB_BYTES, SETTINGS
from aeroedge.runtime.cuda.mailboxes import SUMMARY
from aeroedge.runtime.cuda.program import Program, compile_cubin, kernel_source
from tests.support.native import ROOT, compile_library, host_kernels


@pytest.mark.parametrize("capability", ["8.6", "8.7", "8.9"])
def test_nvrtc_compiles_every_kernel(capability):
    cubin = compile_cubin(capability)
    assert cubin.startswith(b"\x7fELF")
    assert int(capability.replace(".", "")) in cubin[48:50]  # the ELF flags hold the architecture
    for kernel in (
        b"preprocess",
        b"select_candidates",
        b"keep_best",
        b"sort_and_decode",
        b"finish",
        b"suppress_oriented",
    ):
        assert b".text." + kernel in cubin


def test_an_unknown_gpu_is_named():
    with pytest.raises(DeviceError, match=r"compute capability 99\.9"):
        compile_cubin("99.9")


def test_a_jetson_is_sent_to_jetpacks_nvrtc(monkeypatch):
    monkeypatch.setattr(machine, "is_jetson", lambda: True)
    with pytest.raises(DeviceError, match=r"the driver is for CUDA 11\. Use JetPack's own"):
        Program(ExitStack(), SimpleNamespace(cuda_major=11))


def test_the_job_has_one_size_in_python_and_in_cuda():
    assert host_kernels().job_bytes() == JOB_BYTES


@pytest.mark.parametrize(
    ("struct", "dtype", "start"),
    [("Channel", CHANNEL, 0), ("Job", SETTINGS, JOB.fields["settings"][1]), ("Summary", SUMMARY, 0)],
)
def test_each_field_has_one_name_and_place_in_python_and_in_cuda(struct, dtype, start):
    """It fails by not compiling."""
    lines = ["#include <cstddef>"]
    lines += re.findall(r"(?ms)^struct (?:Channel|Job|Summary) \{.*?^\};", kernel_source())
    for name, (field_type, offset) in dtype.fields.items():
        lines.append(f"static_assert(offsetof({struct}, {name}) == {start + offset});")
        lines.append(f"static_assert(sizeof({struct}::{name}) == {field_type.itemsize});")
    compile_library("liblayout.so", "\n".join(lines))


def test_no_kernel_reads_or_writes_out_of_bounds():
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    # ASan's dlopen loses NVRTC's own search path.
    environment["LD_LIBRARY_PATH"] = str(Path(load_nvidia_dynamic_lib("nvrtc").abs_path).parent)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qs",
        "--gpu=simulated",
        "-k",
        "discrete",
        "tests/runtime/cuda/test_kernels.py",
    ]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[-4000:]
    assert " passed" in run.stdout and "skipped" not in run.stdout
