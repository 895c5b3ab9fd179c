"""What the real bindings of each TensorRT version offer. `make test` installs them under .venv/tensorrt,
beside a link to a Python that can load them.

Run as a script, this prints the importable version's API as JSON. Versions share a module name, so each has a process.
"""

import importlib.machinery
import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

VERSIONS = ("10.3", "10.16", "11")
_ENTRY_POINTS = """createInferBuilder_INTERNAL createInferRuntime_INTERNAL createInferRefitter_INTERNAL
    createNvOnnxParser_INTERNAL createNvOnnxParserRefitter_INTERNAL getPluginRegistry getBuilderPluginRegistry
    getNvOnnxParserVersion initLibNvInferPlugins"""


@cache
def real_api(version):
    """Classes are dicts of members, enums {"enum": values}, methods lists of overloads, properties "r" or "rw"."""
    import pytest

    from tests.support.native import compile_library

    if version == "rtx":  # the library itself is installed, and loads without a GPU
        if not importlib.machinery.PathFinder.find_spec("tensorrt_rtx"):
            pytest.skip("TensorRT-RTX is not installed")
        return json.loads(subprocess.check_output([sys.executable, __file__, "tensorrt_rtx"]))
    folder = Path(sys.prefix) / "tensorrt" / version
    if not folder.is_dir():
        pytest.skip(f"the TensorRT {version} bindings are not installed; make test installs them")
    placeholder = "".join(f'extern "C" void* {name}() {{ return 0; }}\n' for name in _ENTRY_POINTS.split())
    libraries = [
        compile_library(f"lib{name}.so.{version.split('.')[0]}", placeholder)
        for name in ("nvinfer", "nvonnxparser", "nvinfer_plugin")
    ]
    paths = {"PYTHONPATH": str(folder), "LD_LIBRARY_PATH": os.pathsep.join(str(path.parent) for path in libraries)}
    return json.loads(
        subprocess.check_output([folder.parent / "python", __file__, "tensorrt_bindings"], env=os.environ | paths)
    )


def _overloads(name, doc):
    """For each signature in a pybind11 docstring: [name, type, has a default] for each parameter after self."""
    signatures = re.findall(rf"^(?:\d+\. )?{name}\(self: [\w.]+(.*)\) -> ", doc or "", re.MULTILINE)
    parameters = [re.split(r", (?=\w+: [A-Za-z])", signature)[1:] for signature in signatures]
    return [[[*re.split(r": | = ", text)[:2], " = " in text] for text in overload] for overload in parameters]


def _describe(name, value):
    if hasattr(value, "__members__"):
        return {"enum": {member: int(number) for member, number in value.__members__.items()}}
    if isinstance(value, type):
        names = [member for member in dir(value) if member == "__init__" or not member.startswith("_")]
        return {member: _describe(member, getattr(value, member)) for member in names}
    if isinstance(value, property):
        return "rw" if value.fset else "r"
    return _overloads(name, value.__doc__) if callable(value) else "r"


if __name__ == "__main__":
    trt = importlib.import_module(sys.argv[1])
    classes = {name: _describe(name, value) for name, value in vars(trt).items() if isinstance(value, type)}
    json.dump(classes | {"__version__": trt.__version__}, sys.stdout)
