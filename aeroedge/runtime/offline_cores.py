"""Lets ONNX Runtime load on an Arm board whose power mode has taken CPU cores offline.

Before 1.27 it aborts the process there, and an abort cannot be caught. Its cpuinfo library counts the cores that are
online, but takes their numbers from all that are present, last cluster first. So with 4 of 6 online, ONNX Runtime
makes a table for four cores and writes to its entries 4 and 5.

That happens while the native library loads, and no setting reaches it. So we load a temporary copy of the library,
which differs in one string: the name of the file that lists the cores that are present. The install is not touched.
"""

import atexit
import os
import platform
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from aeroedge.core.errors import DeviceError, first_line

CPU_FOLDER = Path("/sys/devices/system/cpu")
_NATIVE_MODULE = "onnxruntime.capi.onnxruntime_pybind11_state"
_PRESENT_FILE = b"/sys/devices/system/cpu/present\0"
_FIRST_FIXED_VERSION = (1, 27)


def guard_onnxruntime() -> None:
    """Covers every later import of ONNX Runtime in this process, such as the one that onnxsim makes."""
    if platform.machine() == "aarch64":
        sys.meta_path.insert(0, _Finder())


class _Finder:
    """An import hook. Python calls `find_spec` for each import, and None leaves that import as it is."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _NATIVE_MODULE or not _some_cores_are_offline():
            return None
        major, minor = _version().split(".")[:2]
        if (int(major), int(minor)) >= _FIRST_FIXED_VERSION:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _PatchedCopyLoader(name, spec.origin)
        return spec


class _PatchedCopyLoader(ExtensionFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        try:
            copy = _write_patched_copy(Path(self.path))
            module = super().create_module(ModuleSpec(spec.name, self, origin=str(copy)))
        except (OSError, ImportError) as error:
            raise _offline_cores_error(
                f"a patched copy of it cannot be loaded ({first_line(error)}). "
                "Set TMPDIR to a folder that has room and may hold programs."
            ) from error
        copy.unlink()  # it stays in memory, and a process that is killed leaves no large file behind
        return module


def _write_patched_copy(library: Path) -> Path:
    """A copy of `library` that sees only the online cores as present."""
    # The table has as many entries as there are cores, so their numbers must run from 0 with no gap.
    first_range = _cores("online").split(",")[0]  # "0-3,8-11" gives "0-3"
    if not re.fullmatch(r"0(-\d+)?", first_range):
        raise _offline_cores_error("it cannot be patched without core 0.")
    code = library.read_bytes()
    if _PRESENT_FILE not in code:
        raise _offline_cores_error(
            f"the build in {library.parent} cannot be patched. Use the onnxruntime wheel from PyPI."
        )

    folder = Path(tempfile.mkdtemp(prefix="aeroedge-onnxruntime-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for neighbour in library.parent.glob("lib*.so*"):  # it looks beside itself for providers, such as CUDA's
        (folder / neighbour.name).symlink_to(neighbour.resolve())

    (folder / "present").write_text(f"{first_range}\n")
    # The new name must be shorter than the old. A descriptor that stays open gives the file such a name.
    descriptor = os.open(folder / "present", os.O_RDONLY)
    new_name = f"/proc/self/fd/{descriptor}\0".encode()
    # The old name's end must stay. Nothing in the library may move, and the linker lets other strings share that end.
    replacement = new_name + _PRESENT_FILE[len(new_name) :]
    copy = folder / library.name
    copy.write_bytes(code.replace(_PRESENT_FILE, replacement))
    return copy


def _some_cores_are_offline() -> bool:
    try:
        return _cores("online") != _cores("present")
    except OSError:  # a sandbox may hide the lists
        return False


def _cores(state: str) -> str:
    """Linux's list of the cores that are "online" or "present", such as "0-5"."""
    return (CPU_FOLDER / state).read_text().strip()


def _version() -> str:
    """ONNX Runtime's version. The package sets it before it loads its native module, whichever wheel it came in."""
    return sys.modules["onnxruntime"].__version__


def _offline_cores_error(reason: str) -> DeviceError:
    return DeviceError(
        f"Of CPU cores {_cores('present')}, only {_cores('online')} are online. "
        f"ONNX Runtime {_version()} crashes on that, and {reason}\n"
        "It works in a power mode with every core online (sudo nvpmodel -m ID, with an ID from /etc/nvpmodel.conf). "
        "With Python 3.11 or later, it also works after: pip install 'onnxruntime>=1.27'"
    )
