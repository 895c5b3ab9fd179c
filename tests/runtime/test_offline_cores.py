"""The guard, around a small package that plays ONNX Runtime. tests/arm has the real one, on aarch64."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.native import ROOT

# As the real one does, it reads the cores while it loads. It keeps the end of the name too, as a linker may share it.
NATIVE_MODULE = r"""
#include <Python.h>
static const char name[] = "/sys/devices/system/cpu/present";
static char cores[64];
__attribute__((constructor)) static void read_cores(void) {
    FILE* file = fopen(name, "r");
    if (file) fgets(cores, sizeof cores, file);
}
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "onnxruntime_pybind11_state"};
PyMODINIT_FUNC PyInit_onnxruntime_pybind11_state(void) {
    PyObject* module = PyModule_Create(&definition);
    PyModule_AddStringConstant(module, "cores", cores);
    PyModule_AddStringConstant(module, "end_of_name", name + 24);
    return module;
}
"""
PROGRAM = """
import pathlib, platform, sys
platform.machine = lambda: sys.argv[1]
import aeroedge.runtime.offline_cores
aeroedge.runtime.offline_cores.CPU_FOLDER = pathlib.Path("cpu")
try:
    import onnxruntime
except aeroedge.DeviceError as error:
    sys.exit(f"DeviceError: {error}")
native = onnxruntime.capi.onnxruntime_pybind11_state
folder = pathlib.Path(native.__file__).parent
print(folder.name, *sorted(path.name for path in folder.glob("*.so") if path.exists()))
print(native.end_of_name, native.cores.strip())
"""
LIBRARY = Path("onnxruntime/capi/onnxruntime_pybind11_state.so")


@pytest.fixture(scope="module")
def native_code(tmp_path_factory):
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        pytest.skip("Python's headers are not installed")
    built = tmp_path_factory.mktemp("native") / "module.so"
    command = ["g++", "-shared", "-fPIC", f"-I{headers}", "-xc++", "-", "-o", built]
    subprocess.run(command, input=NATIVE_MODULE, text=True, check=True)
    return built.read_bytes()


def import_it(code, online, version="1.23.2", machine="aarch64"):
    for folder in (LIBRARY.parent, Path("cpu"), Path("tmp")):
        folder.mkdir(parents=True)
    LIBRARY.write_bytes(code)
    LIBRARY.with_name("libprovider.so").touch()
    Path("onnxruntime/__init__.py").write_text(f"__version__ = {version!r}\nfrom .capi import {LIBRARY.stem}")
    Path("cpu/present").write_text("0-11\n")
    if online:
        Path("cpu/online").write_text(f"{online}\n")
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(Path("tmp").resolve())}
    command = [sys.executable, "-c", PROGRAM, machine]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(("online", "shown"), [("0-7", "0-7"), ("0-2,4-5", "0-2"), ("0,4-7", "0")])
def test_the_library_is_shown_the_online_cores_up_to_the_first_gap(native_code, online, shown):
    run = import_it(native_code, online)
    assert run.returncode == 0, run.stderr
    where, seen = run.stdout.splitlines()
    assert seen == f"present {shown}"
    assert where.split()[1:] == ["libprovider.so"], "its providers are beside it, and the large copy is gone"
    assert LIBRARY.read_bytes() == native_code
    assert not list(Path("tmp").iterdir())


@pytest.mark.parametrize(
    "case",
    [
        {"online": "0-11"},
        {"online": None},
        {"online": "0-7", "version": "1.27.0"},
        {"online": "0-7", "machine": "x86_64"},
    ],
    ids=["all online", "list hidden", "fixed version", "x86"],
)
def test_without_the_fault_the_installed_library_is_loaded(native_code, case):
    run = import_it(native_code, **case)
    assert run.stdout.startswith("capi "), run.stderr


@pytest.mark.parametrize(
    ("online", "old", "new", "reason"),
    [
        ("4-7", b"", b"", "without core 0"),
        ("0-7", b"cpu/present", b"cpu/another", "Use the onnxruntime wheel from PyPI"),
        ("0-7", b"\x7fELF", b"none", "Set TMPDIR"),
    ],
    ids=["core 0 offline", "another build", "copy does not load"],
)
def test_what_cannot_be_patched_is_refused_with_a_remedy(native_code, online, old, new, reason):
    message = import_it(native_code.replace(old, new), online).stderr
    assert message.startswith(f"DeviceError: Of CPU cores 0-11, only {online} are online. ONNX Runtime 1.23.2")
    assert reason in message
    assert "sudo nvpmodel" in message
    assert not list(Path("tmp").iterdir())
