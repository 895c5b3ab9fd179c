"""From whatever the user names as MODEL to the float graph that every build starts from."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from shlex import quote

import onnx

from aeroedge.compiler.checkpoints import refuse_ultralytics_checkpoint
from aeroedge.compiler.head import cut_head
from aeroedge.compiler.options import DEFAULT_SIZE_HW, ModelOptions, read_metadata
from aeroedge.compiler.simplify import input_size_hw, read_onnx, simplify
from aeroedge.core.contract import Contract
from aeroedge.core.errors import InputError, ModelError, require
from aeroedge.core.manifest import SOURCE, EngineFolder
from aeroedge.core.progress import Progress

_FACTORY = re.compile(r"(?P<module>[\w.]+|.+\.py):(?P<factory>[A-Za-z_]\w*)")
_ACCEPTED = "MODEL is an ONNX file, an engine folder, or module:factory for a function that returns a PyTorch module."


@dataclass(frozen=True)
class Source:
    model: onnx.ModelProto  # simplified FP32, cut to the contract
    contract: Contract
    sha256: str  # of the graph as it was given: the same on every machine, whatever its onnxsim


def parse_factory(model: str | Path) -> tuple[str, str] | None:
    match = None if Path(model).exists() else _FACTORY.fullmatch(str(model))
    return (match["module"], match["factory"]) if match else None


def name_of(model: str | Path) -> str:
    return factory[1] if (factory := parse_factory(model)) else Path(model).stem


def load_source(
    model: str | Path, weights: str | Path | None, options: ModelOptions | None, progress: Progress
) -> Source:
    options = (options or ModelOptions()).over(ModelOptions())
    progress("Reading the model", 0, None)
    source = _load(model, weights, options)
    progress("Reading the model", 1, 1)
    return source


def _load(model: str | Path, weights: str | Path | None, options: ModelOptions) -> Source:
    path = Path(model)
    if factory := parse_factory(model):
        return _from_module(*factory, Path(weights) if weights else None, options)
    if not path.exists():
        raise ModelError(f"{path} does not exist. {_ACCEPTED}")
    if weights:
        raise InputError(f"--weights goes with module:factory, and {path} has its own. Leave --weights out.")
    if path.is_dir():
        if options != ModelOptions():
            raise InputError(f"{path} is an engine folder, whose input and classes are fixed. Build from the model.")
        folder = EngineFolder.open(path)
        return Source(read_onnx(folder.file(SOURCE)), folder.manifest.contract, folder.manifest.model_sha256)
    _refuse_other_files(path)
    return _from_onnx(read_onnx(path), options)


def _from_module(module_name: str, factory: str, weights: Path | None, options: ModelOptions) -> Source:
    require("torch", "torch")
    require("onnxscript", "torch")
    from aeroedge.compiler import torch_module

    module = torch_module.load_module(module_name, factory, weights)
    options = options.over(torch_module.options_of(module))
    spec = options.input_spec(options.size_hw or DEFAULT_SIZE_HW)
    traced, expected = torch_module.trace(module, spec)
    source = _from_onnx(traced, options)
    torch_module.check_export(traced, source.model, source.contract, expected)
    return source


def _from_onnx(model: onnx.ModelProto, options: ModelOptions) -> Source:
    noted = read_metadata(model)
    size_hw = input_size_hw(model, options.size_hw, noted.size_hw)
    options = options.over(noted)
    spec = options.input_spec(size_hw)
    sha256 = hashlib.sha256(model.graph.SerializeToString()).hexdigest()
    return Source(*cut_head(simplify(model, spec), spec, options), sha256)


def _refuse_other_files(path: Path) -> None:
    if path.suffix.lower() in (".engine", ".plan", ".trt"):
        raise ModelError(f"{path} is a TensorRT plan, which cannot be rebuilt. {_ACCEPTED}")
    if path.suffix.lower() in (".pt", ".pth", ".ckpt", ".safetensors"):
        refuse_ultralytics_checkpoint(path)
        raise ModelError(
            f"{path} holds weights, and the architecture is needed too. "
            f"Pass module:factory as MODEL, with --weights {quote(str(path))}"
        )
