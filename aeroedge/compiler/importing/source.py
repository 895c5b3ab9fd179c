"""From whatever the user names as MODEL to the float graph that every build starts from."""

import hashlib
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING

import msgspec
import onnx

from aeroedge.compiler.heads.cut import cut_head
from aeroedge.compiler.importing.checkpoints import refuse_ultralytics_checkpoint
from aeroedge.compiler.importing.options import DEFAULT_SIZE_HW, ModelOptions, read_metadata
from aeroedge.compiler.importing.simplify import fixed_size_hw, read_onnx, simplify
from aeroedge.compiler.rewrites.classes import keep_classes
from aeroedge.compiler.rewrites.reshape import reshape_input
from aeroedge.core.contract import Contract
from aeroedge.core.errors import InputError, ModelError, require
from aeroedge.core.manifest import SOURCE, EngineFolder
from aeroedge.core.progress import Progress
from aeroedge.data.formats import visdrone
from aeroedge.models.catalog import CATALOG, STARTER, checkpoint_path
from aeroedge.runtime.preprocess import host_size_hw
from aeroedge.video.sources import FrameSource

if TYPE_CHECKING:
    import torch

_FRAMES_FOR_SHAPE = 24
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
    reshaped_from_hw: tuple[int, int] | None = None

    def at_size(self, size_hw: tuple[int, int]) -> "Source":
        if size_hw == (own_hw := self.contract.input.size_hw):
            return self
        return Source(*reshape_input(self.model, self.contract, size_hw), self.sha256, self.reshaped_from_hw or own_hw)

    def shaped_like(self, footage: Iterable[FrameSource], options: ModelOptions) -> "Source":
        """With an input shaped like these frames, if they agree on one, the user gave none and the graph allows it."""
        if options.size_hw or options.frame_hw:
            return self
        frames = (frame for one in footage for frame in one.sample(_FRAMES_FOR_SHAPE))
        sizes = {ModelOptions(frame_hw=host_size_hw(frame)).size_for(self.contract.input.size_hw) for frame in frames}
        with suppress(ModelError):
            return self.at_size(*sizes) if len(sizes) == 1 else self
        return self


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
    if options.classes is not None:
        model_proto, contract = keep_classes(source.model, source.contract, options.classes)
        source = replace(source, model=model_proto, contract=contract)
    progress("Reading the model", 1, 1)
    return source


def _load(model: str | Path, weights: str | Path | None, options: ModelOptions) -> Source:
    path = Path(model)
    if factory := parse_factory(model):
        _require_torch()
        from aeroedge.compiler.importing.torch_module import load_module

        return _from_module(load_module(*factory, Path(weights) if weights else None), options)
    is_ours = model in CATALOG or checkpoint_path(model)
    if not (is_ours or path.exists()):
        raise ModelError(f"{path} does not exist. {_ACCEPTED}")
    if weights:
        raise InputError(f"--weights goes with module:factory, and {path} has its own. Leave --weights out.")
    if is_ours:
        return _from_checkpoint(model, options)
    if path.is_dir():
        return _from_folder(EngineFolder.open(path), options)
    _refuse_other_files(path)
    return _from_onnx(read_onnx(path), options)


def _from_folder(folder: EngineFolder, options: ModelOptions) -> Source:
    if msgspec.structs.replace(options, size_hw=None, long_side=None, frame_hw=None, classes=None) != ModelOptions():
        raise InputError(
            f"{folder.path} is an engine folder, whose preprocessing and names are fixed. Build from the model."
        )
    manifest = folder.manifest
    contract = manifest.contract.dense()
    source = Source(read_onnx(folder.file(SOURCE)), contract, manifest.model_sha256, manifest.reshaped_from_hw)
    return source.at_size(options.size_for(contract.input.size_hw))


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
    described = checkpoint.at_size(options.size_for(checkpoint.description.input.size_hw)).description
    own = ModelOptions(**msgspec.structs.asdict(described.input), class_names=described.class_names)
    return _from_module(checkpoint.network.for_inference(), _exact(options, described.input.size_hw).over(own))


def _from_module(module: "torch.nn.Module", options: ModelOptions) -> Source:
    from aeroedge.compiler.importing import torch_module

    spec = options.input_spec(options.size_for(DEFAULT_SIZE_HW))
    options = _exact(options, spec.size_hw).over(torch_module.options_of(module))
    traced, expected = torch_module.trace(module, spec)
    source = _from_onnx(traced, options)
    torch_module.check_export(traced, source.model, source.contract, expected)
    return source


def _exact(options: ModelOptions, size_hw: tuple[int, int]) -> ModelOptions:
    return msgspec.structs.replace(options, size_hw=size_hw, long_side=None, frame_hw=None)


def _from_onnx(model: onnx.ModelProto, options: ModelOptions) -> Source:
    noted = read_metadata(model)
    (height, width), usual_hw = fixed_size_hw(model), noted.size_hw or DEFAULT_SIZE_HW
    wanted_hw = options.size_for((height or usual_hw[0], width or usual_hw[1]))
    options = options.over(noted)
    spec = options.input_spec((height or wanted_hw[0], width or wanted_hw[1]))
    sha256 = hashlib.sha256(model.graph.SerializeToString()).hexdigest()
    return Source(*cut_head(simplify(model, spec), spec, options), sha256).at_size(wanted_hw)


def _refuse_other_files(path: Path) -> None:
    if path.suffix.lower() in (".engine", ".plan", ".trt"):
        raise ModelError(f"{path} is a TensorRT plan, which cannot be rebuilt. {_ACCEPTED}")
    if path.suffix.lower() in (".pt", ".pth", ".ckpt"):
        refuse_ultralytics_checkpoint(path)
        raise ModelError(
            f"{path} holds weights, and the architecture is needed too. "
            f"Pass module:factory as MODEL, with --weights {quote(str(path))}"
        )
