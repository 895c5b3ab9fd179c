"""Building for OpenVINO, on a CPU."""

from pathlib import Path

from aeroedge.compiler.targets.base import Compiled, Target, Typing
from aeroedge.core.manifest import BLOB
from aeroedge.core.prepared import PreparedGraph
from aeroedge.runtime.backends import openvino


class OpenVinoTarget(Target):
    int8_styles = ("layers", "aggressive")

    def __init__(self, cpu_fallback: bool = False) -> None:
        super().__init__("openvino", cpu_fallback)
        self.faster_precisions = ("bf16", "int8") if openvino.has_bf16() else ("int8",)

    def compile(self, path: Path, graph: PreparedGraph, typing: Typing) -> Compiled:
        is_bf16 = graph.precision == "bf16"
        blob = openvino.compile_blob(path.read_bytes(), is_bf16)
        return Compiled({BLOB: blob}, blob_for=openvino.blob_target())
