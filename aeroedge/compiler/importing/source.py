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
from aeroedge.compiler.heads.own_nms import settings_of_plugin
from aeroedge.compiler.importing.checkpoints import refuse_ultralytics_checkpoint
from aeroedge.compiler.importing.inputs import image_input
from aeroedge.compiler.importing.options import DEFAULT_SIZE_HW, ModelOptions, read_metadata
from aeroedge.compiler.importing.simplify import read_onnx, simplify
from aeroedge.compiler.rewrites.attention_windows import with_attention_windows
from aeroedge.compiler.rewrites.classes import keep_classes
from aeroedge.compiler.rewrites.reshape import reshape_input
from aeroedge.core.contract import Contract
from aeroedge.core.errors import InputError, ModelError, require
from aeroedge.core.files import recover_folder
from aeroedge.core.manifest import SOURCE, EngineFolder
from aeroedge.core.progress import Progress
from aeroedge.data.formats import visdrone
from aeroedge.models.catalog import BUNDLED, CATALOG, checkpoint_path
from aeroedge.runtime.preprocess import host_size_hw
from aeroedge.video.sources.opening import FrameSource

if TYPE_CHECKING:
    import torch

ALL_CLASSES = "all"
_FRAMES_FOR_SHAPE = 24
_FACTORY = re.compile(r"(?P<module>[\w.]+|.+\.py):(?P<factory>[A-Za-z_]\w*)")
_ACCEPTED = (
    f"MODEL is {', '.join(BUNDLED)}, a checkpoint from aeroedge train, a name from aeroedge models, an ONNX file, "
    "an engine folder, or module:factory for a function that returns a PyTorch module."
)


@dataclass(frozen=True)
class Source:
    """The float model. Another size, or fewer classes, is always a rewrite of the model as it was imported."""

    model: onnx.ModelProto  # simplified FP32, cut to the contract
    contract: Contract
    sha256: str  # of the graph as it was given: the same on every machine, whatever its onnxsim
    exported_hw: tuple[int, int]
    rewritten_from: "Source | None" = None
    keeps_attention_local: bool = False  # at a larger size, to windows of the size that it was imported at

    @property
    def imported(self) -> "Source":
        return self.rewritten_from or self

    @property
    def size_hw(self) -> tuple[int, int]:
        return self.contract.input.size_hw

    @property
    def reshaped_from_hw(self) -> tuple[int, int] | None:
        return None if self.size_hw == self.exported_hw else self.exported_hw

    def size_for(self, options: ModelOptions, own_hw: tuple[int, int]) -> tuple[int, int]:
        """A frame that is stretched leaves no padding to be saved, so its shape then changes nothing."""
        if self.contract.input.placement == "stretch" and not options.size_hw:
            options = msgspec.structs.replace(options, frame_hw=None)
        return options.size_for(own_hw)

    def at_size(self, size_hw: tuple[int, int]) -> "Source":
        return self if size_hw == self.size_hw else self.rewritten(size_hw, self.contract.head.class_names)

    def no_larger_than(self, limit_hw: tuple[int, int]) -> "Source":
        """As it is, if it cannot be reshaped."""
        try:
            return self.at_size((min(self.size_hw[0], limit_hw[0]), min(self.size_hw[1], limit_hw[1])))
        except ModelError:
            return self

    def rewritten(self, size_hw: tuple[int, int], classes: tuple[str, ...]) -> "Source":
        imported = self.imported
        model, contract = imported.model, imported.contract
        if size_hw != imported.size_hw:
            model, contract = reshape_input(model, contract, size_hw)
        all_classes = imported.contract.head.class_names
        means_all = [name.lower() for name in classes] == [ALL_CLASSES] and classes[0] not in all_classes
        if classes != all_classes and not means_all:
            model, contract = keep_classes(model, contract, classes)
        if self.keeps_attention_local:
            model, contract = with_attention_windows(model, contract, imported.size_hw)
        return replace(self, model=model, contract=contract, rewritten_from=imported)

    def for_full_size(self) -> "Source":
        return replace(self, keeps_attention_local=True).rewritten(self.size_hw, self.contract.head.class_names)

    def shaped_like(self, frame_hw: tuple[int, int] | None) -> "Source":
        """With an input shaped like this frame, if there is one and the graph allows it."""
        with suppress(ModelError):
            return self.at_size(self.size_for(ModelOptions(frame_hw=frame_hw), self.size_hw))
        return self

    def common_frame_hw(self, footage: Iterable[FrameSource]) -> tuple[int, int] | None:
        """The largest of these frames' sizes, if they all ask for one input shape."""
        frames_hw = frame_sizes(footage)
        inputs_hw = {ModelOptions(frame_hw=frame_hw).size_for(self.size_hw) for frame_hw in frames_hw}
        return max(frames_hw) if len(inputs_hw) == 1 else None


def frame_sizes(footage: Iterable[FrameSource]) -> set[tuple[int, int]]:
    """Of a few frames from each source."""
    return {host_size_hw(frame) for one in footage for frame in one.sample(_FRAMES_FOR_SHAPE)}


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
    if options.full_size:
        raise InputError("--size full is for build-engine. Here, give the size that it chose, as in --size 1920x1088.")
    progress("Reading the model", 0, None)
    source = _load(model, weights, options)
    if options.classes is not None:
        source = source.rewritten(source.size_hw, options.classes)
    progress("Reading the model", 1, 1)
    return source


def _load(model: str | Path, weights: str | Path | None, options: ModelOptions) -> Source:
    path = Path(model)
    recover_folder(path)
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
    built = manifest.contract.plain()
    # Before version 4, a folder kept its model at the size and with the classes that were built.
    contract = manifest.source_contract or built
    exported_hw = manifest.reshaped_from_hw or built.input.size_hw
    source = Source(read_onnx(folder.file(SOURCE)), contract, manifest.model_sha256, exported_hw)
    if manifest.request and manifest.request.overlap_px is not None and not (options.size_hw or options.long_side):
        source = source.for_full_size()
    if options.long_side and not options.frame_hw and manifest.request:
        options = msgspec.structs.replace(options, frame_hw=manifest.request.frame_hw)
    return source.rewritten(source.size_for(options, built.input.size_hw), built.head.class_names)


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
    torch_module.check_export(traced, source.model, source.contract, spec, expected)
    return source


def _exact(options: ModelOptions, size_hw: tuple[int, int]) -> ModelOptions:
    return msgspec.structs.replace(options, size_hw=size_hw, long_side=None, frame_hw=None)


def _from_onnx(model: onnx.ModelProto, options: ModelOptions) -> Source:
    noted, taken = read_metadata(model).over(settings_of_plugin(model)), image_input(model)
    (height, width), usual_hw = taken.size_hw, noted.size_hw or DEFAULT_SIZE_HW
    own_hw = height or usual_hw[0], width or usual_hw[1]
    wanted_hw, described = options.size_for(own_hw), options.over(noted)
    if taken.is_grey:  # the graph then makes its grey from RGB
        described = msgspec.structs.replace(described, channel_order="rgb")
    spec = described.input_spec((height or wanted_hw[0], width or wanted_hw[1]))
    sha256 = hashlib.sha256(model.graph.SerializeToString()).hexdigest()
    source = Source(*cut_head(simplify(model, spec), spec, described), sha256, spec.size_hw)
    return source.at_size(source.size_for(options, own_hw) if height and width else wanted_hw)


def _refuse_other_files(path: Path) -> None:
    if path.suffix.lower() in (".engine", ".plan", ".trt"):
        raise ModelError(f"{path} is a TensorRT plan, which cannot be rebuilt. {_ACCEPTED}")
    if path.suffix.lower() in (".pt", ".pth", ".ckpt"):
        refuse_ultralytics_checkpoint(path)
        raise ModelError(
            f"{path} holds weights, and the architecture is needed too. "
            f"Pass module:factory as MODEL, with --weights {quote(str(path))}"
        )
