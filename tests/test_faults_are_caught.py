"""The GPU tests run on doubles, so they must be shown to bite: plant a fault in a copy, and see a test fail."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.native import CACHE, ROOT

PIPELINE, KERNELS = "runtime/cuda/test_pipeline.py::test_", "runtime/cuda/test_kernels.py::test_"
# Each fault: the file, the right text, the wrong text, and the test that must catch it.
FAULTS = {
    "a dropped synchronise": (
        "runtime/cuda/driver.py",
        "        call(cu.cuEventSynchronize, event)\n",
        "",
        PIPELINE + "frames_that_change_size_and_content_give_the_cpus_boxes",
    ),
    "no wait for the producer": (
        "runtime/cuda/uploader.py",
        "call(cu.cuStreamWaitEvent, self._stream, self._event, 0)",
        "pass",
        PIPELINE + "each_new_gpu_frame_is_read_where_it_is_after_its_producer_has_finished",
    ),
    "a frame pointer frozen by capture": (
        "runtime/cuda/graph.py",
        "self.mailboxes.post(jobs)\n",
        'self.mailboxes.post(vars(self).setdefault("first", jobs[:48]) + jobs[48:])\n',
        PIPELINE + "each_new_gpu_frame_is_read_where_it_is_after_its_producer_has_finished",
    ),
    "the host's address given to a kernel": (
        "runtime/cuda/memory.py",
        "int(call(cu.cuMemHostGetDevicePointer, self.host, 0))",
        "self.host",
        PIPELINE + "frames_that_change_size_and_content_give_the_cpus_boxes",
    ),
    "a wrong pitch": (
        "runtime/cuda/kernels/preprocess.cu",
        "(long long)row * channel.row_step",
        "(long long)row * (channel.row_step / 150 * 150)",
        KERNELS + "pitched_planes_are_read_by_their_own_pitch",
    ),
    "a missing barrier": (
        "runtime/cuda/kernels/decode.cu",
        "        __syncthreads();\n        unsigned alive",
        "        unsigned alive",
        KERNELS + "decoding_gives_the_same_boxes_in_the_same_order",
    ),
    "a write past a buffer": (
        "runtime/cuda/graph.py",
        "max_candidates * _KEY_BYTES",
        "max_candidates * _KEY_BYTES - 4",
        "runtime/cuda/test_program.py::test_no_kernel_reads_or_writes_out_of_bounds",
    ),
    "an FP16 overflow": (
        "compiler/rewrites/fp16.py",
        "not peak <= _LARGEST",
        "not peak <= _LARGEST * 1000",
        "compiler/test_precision.py::test_layers_near_fp16s_limit_stay_fp32_and_the_rest_do_not",
    ),
    "a misspelt TensorRT method": (
        "runtime/backends/tensorrt.py",
        "execute_async_v3",
        "execute_async_v2",
        "compiler/test_tensorrt_builder.py::test_each_version_builds_strongly_typed_and_runs",
    ),
    "a misspelt TensorRT property": (
        "compiler/targets/plan_builder.py",
        "layer.precision =",
        "layer.precison =",
        "compiler/test_tensorrt_builder.py::test_10_x_falls_back_to_weak_typing_and_records_it",
    ),
}


def copy_project(folder):
    for name in ("aeroedge", "tests"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "pyproject.toml", folder)
    CACHE.mkdir(parents=True, exist_ok=True)
    (folder / "build").symlink_to(CACHE.parent)  # native code is kept by the hash of its source


def mode_of(test):
    return "none" if "test_precision" in test or "test_program" in test else "simulated"


def run_tests(folder, mode, tests):
    command = [sys.executable, "-m", "pytest", "-qx", f"--gpu={mode}", "-k", "not discrete"]
    command += [f"tests/{test}" for test in tests]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["none", "simulated"])
def test_with_no_fault_the_same_tests_pass_in_a_copy(tmp_path, mode):
    """But for the sanitizer's, which is slow, and whose failure names its cause."""
    tests = sorted({test for *_, test in FAULTS.values() if mode_of(test) == mode and "out_of_bounds" not in test})
    copy_project(tmp_path)
    clean = run_tests(tmp_path, mode, tests)
    assert clean.returncode == 0 and " passed" in clean.stdout, clean.stdout[-2000:]


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_a_test(tmp_path, fault):
    file, right, wrong, test = FAULTS[fault]
    copy_project(tmp_path)
    source = tmp_path / "aeroedge" / file
    assert source.read_text().count(right) == 1
    source.write_text(source.read_text().replace(right, wrong))
    faulty = run_tests(tmp_path, mode_of(test), [test])
    # An error is a fixture's build, whose own checks met the fault first.
    assert faulty.returncode == 1 and re.search(r"\d (failed|error)", faulty.stdout.splitlines()[-1])
    assert "out_of_bounds" not in test or "heap-buffer-overflow" in faulty.stdout
