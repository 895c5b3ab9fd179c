"""From whatever the user names as MODEL to the float graph that every build starts from."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING

import msgspec
import onnx

from aeroedge.compiler.checkpoints import refuse_ultralytics_checkpoint
from aeroedge.compiler.head import cut_head
from aeroedge.compiler.options import DEFAULT_SIZE_HW, ModelOptions, read_metadata
from aeroedge.compiler.simplify import input_size_hw, read_onnx, simplify
from aeroedge.core.contract import Contract
from aeroedge.core.errors import InputError, ModelError, require
from aeroedge.core.manifest import SOURCE, EngineFolder
from aeroedge.core.progress import Progress
from aeroedge.data.formats import visdrone
from aeroedge.models.catalog import CATALOG, STARTER, checkpoint_path

if TYPE_CHECKING:
    import torch

_FACTORY = re.compile(r"(?P<module>[\w.]+|.+\.py):(?P<factory>[A-Za-z_]\w*)")
_ACCEPTED = (
    f"MODEL is {STARTER}, a checkpoint from aeroedge train, a name from aeroedge models, an ONNX file, "
    "an engine folder, or module:factory for a function that returns a PyTorch module."
)


@dataclass(frozen=True)
class Source:
    model: onnx.ModelProto  # simplified FP32, cut to the contract
    contract: Contract
    sha256: str  # of the graph as it was given: the same on every machine, whatever its onnxsim


def parse_factory(model: str | Path) -> tuple[str, str] | None:
    match = None if Path(model).exists() else _FACTORY.fullmatch(str(model))
    return (match["module"], match["factory"]) if match else None


def name_of(model: str | Path) -> str:
    if factory := parse_factory(model):
        return factory[1]
    path = Path(model)
    is_of_a_run = path.name in ("best.safetensors", "last.safetensors")  # all runs would build into one folder
    return (is_of_a_run and path.absolute().parent.name) or path.stem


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
        _require_torch()
        from aeroedge.compiler.torch_module import load_module

        return _from_module(load_module(*factory, Path(weights) if weights else None), options)
    is_ours = model in CATALOG or checkpoint_path(model)
    if not (is_ours or path.exists()):
        raise ModelError(f"{path} does not exist. {_ACCEPTED}")
    if weights:
        raise InputError(f"--weights goes with module:factory, and {path} has its own. Leave --weights out.")
    if is_ours:
        return _from_checkpoint(model, options)
    if path.is_dir():
        if options != ModelOptions():
            raise InputError(f"{path} is an engine folder, whose input and classes are fixed. Build from the model.")
        folder = EngineFolder.open(path)
        return Source(read_onnx(folder.file(SOURCE)), folder.manifest.contract, folder.manifest.model_sha256)
    _refuse_other_files(path)
    return _from_onnx(read_onnx(path), options)


def _require_torch() -> None:
    for module in ("torch", "onnxscript", "safetensors"):
        require(module, "torch")


def _from_checkpoint(model: str | Path, options: ModelOptions) -> Source:
    _require_torch()
    from aeroedge.models.checkpoint import Checkpoint

    if path := checkpoint_path(model):
        checkpoint = Checkpoint.load(path)
    else:
        checkpoint = Checkpoint.untrained(str(model), options.class_names or visdrone.CLASS_NAMES)
    described = checkpoint.at_size(options.size_hw).description
    own = ModelOptions(**msgspec.structs.asdict(described.input), class_names=described.class_names)
    return _from_module(checkpoint.network.for_inference(), options.over(own))


def _from_module(module: "torch.nn.Module", options: ModelOptions) -> Source:
    from aeroedge.compiler import torch_module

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
    if path.suffix.lower() in (".pt", ".pth", ".ckpt"):
        refuse_ultralytics_checkpoint(path)
        raise ModelError(
            f"{path} holds weights, and the architecture is needed too. "
            f"Pass module:factory as MODEL, with --weights {quote(str(path))}"
        )
