"""From whatever the user names as MODEL to the float graph that every build starts from."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import onnx

from aeroedge.compiler.heads.cut import cut_head
from aeroedge.compiler.heads.own_nms import settings_of_plugin
from aeroedge.compiler.importing.checkpoints import refuse_ultralytics_checkpoint
from aeroedge.compiler.importing.inputs import image_input
from aeroedge.compiler.importing.onnx_file import read_onnx
from aeroedge.compiler.importing.options import DEFAULT_SIZE_HW, ModelOptions, read_metadata
from aeroedge.compiler.importing.simplify import simplify
from aeroedge.compiler.rewrites.attention_windows import with_attention_windows
from aeroedge.compiler.rewrites.classes import keep_classes
from aeroedge.compiler.rewrites.reshape import reshape_input
from aeroedge.core.contract import Contract
from aeroedge.core.errors import InputError, ModelError, require
from aeroedge.core.files import recover_folder
from aeroedge.core.manifest import SOURCE, EngineFolder
from aeroedge.core.option_names import option
from aeroedge.core.progress import Progress
from aeroedge.data.formats import visdrone
from aeroedge.models.catalog import BUNDLED, CATALOG, checkpoint_path
from aeroedge.runtime.preprocess import host_size_hw
from aeroedge.video.sources.opening import FrameSource

if TYPE_CHECKING:
    import torch

ALL_CLASSES = "all"
_FRAMES_SAMPLED = 24  # of each source of footage, to learn its sizes
_FACTORY = re.compile(r"(?P<module>[\w.]+|.+\.py):(?P<factory>[A-Za-z_]\w*)")
_WHAT_MODEL_MAY_BE = (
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
    windows_attention: bool = False  # at a larger size, attention is kept to windows of the imported size

    @property
    def imported(self) -> "Source":
        return self if self.rewritten_from is None else self.rewritten_from

    @property
    def size_hw(self) -> tuple[int, int]:
        return self.contract.input.size_hw

    @property
    def reshaped_from_hw(self) -> tuple[int, int] | None:
        return None if self.size_hw == self.exported_hw else self.exported_hw

    def size_for(self, options: ModelOptions, own_hw: tuple[int, int]) -> tuple[int, int]:
        """As `options.size_for`. But a frame that is stretched leaves no padding to save, so its shape is ignored."""
        if self.contract.input.placement == "stretch" and not options.size_hw:
            options = msgspec.structs.replace(options, frame_hw=None)
        return options.size_for(own_hw)

    def at_size(self, size_hw: tuple[int, int]) -> "Source":
        if size_hw == self.size_hw:
            return self
        return self.rewritten(size_hw, self.contract.head.class_names)

    def no_larger_than(self, limit_hw: tuple[int, int]) -> "Source":
        """With each side cut to the limit; or unchanged, if the graph cannot be reshaped."""
        height = min(self.size_hw[0], limit_hw[0])
        width = min(self.size_hw[1], limit_hw[1])
        return self._at_size_if_possible((height, width))

    def shaped_like(self, frame_hw: tuple[int, int] | None) -> "Source":
        """With an input shaped like this frame; or unchanged, if there is none or the graph cannot be reshaped."""
        size_hw = self.size_for(ModelOptions(frame_hw=frame_hw), self.size_hw)
        return self._at_size_if_possible(size_hw)

    def _at_size_if_possible(self, size_hw: tuple[int, int]) -> "Source":
        try:
            return self.at_size(size_hw)
        except ModelError:
            return self

    def rewritten(self, size_hw: tuple[int, int], classes: tuple[str, ...]) -> "Source":
        """The imported model at this size, with only these classes. ("all",) stands for all of them."""
        imported = self.imported
        model = imported.model
        contract = imported.contract
        if size_hw != imported.size_hw:
            model, contract = reshape_input(model, contract, size_hw)
        if not _means_all_classes(classes, imported.contract.head.class_names):
            model, contract = keep_classes(model, contract, classes)
        if self.windows_attention:
            model, contract = with_attention_windows(model, contract, window_hw=imported.size_hw)
        return replace(self, model=model, contract=contract, rewritten_from=imported)

    def for_full_size(self) -> "Source":
        """With attention kept to windows, at this size and at any that it is given later."""
        windowed = replace(self, windows_attention=True)
        return windowed.rewritten(self.size_hw, self.contract.head.class_names)

    def common_frame_hw(self, footage: Iterable[FrameSource]) -> tuple[int, int] | None:
        """The largest of these frames' sizes, if they all ask for one input shape."""
        frames_hw = frame_sizes(footage)
        inputs_hw = {ModelOptions(frame_hw=frame_hw).size_for(self.size_hw) for frame_hw in frames_hw}
        return max(frames_hw) if len(inputs_hw) == 1 else None


def _means_all_classes(classes: tuple[str, ...], all_classes: tuple[str, ...]) -> bool:
    if classes == all_classes:
        return True
    says_all = len(classes) == 1 and classes[0].lower() == ALL_CLASSES
    return says_all and classes[0] not in all_classes  # a model may have a class that is called "all"


def frame_sizes(footage: Iterable[FrameSource]) -> set[tuple[int, int]]:
    """The heights and widths of a few frames from each source."""
    sizes_hw = set()
    for frame_source in footage:
        for frame in frame_source.sample(_FRAMES_SAMPLED):
            sizes_hw.add(host_size_hw(frame))
    return sizes_hw


class _Factory(NamedTuple):
    """A MODEL of the form module:factory."""

    module: str  # an importable name, or a .py file
    function: str


def _parse_factory(model: str | Path) -> _Factory | None:
    if Path(model).exists():  # a file may have a colon in its name
        return None
    match = _FACTORY.fullmatch(str(model))
    return _Factory(match["module"], match["factory"]) if match else None


def name_of(model: str | Path) -> str:
    """A short name for the model, which names its engine folder."""
    if factory := _parse_factory(model):
        return factory.function
    path = Path(model)
    # Every training run writes these files, so a run is known by its folder.
    folder_name = path.absolute().parent.name
    if path.name in ("best.safetensors", "last.safetensors") and folder_name:
        return folder_name
    return path.stem


def load_source(
    model: str | Path, weights: str | Path | None, options: ModelOptions | None, progress: Progress
) -> Source:
    if options is None:
        options = ModelOptions()
    options = options.over(ModelOptions())  # which checks them
    if options.full_size:
        raise InputError(
            f"{option('full_size', True)} is only for building an engine. "
            f"Here, give the size that the build chose, as in {option('size_hw', (1088, 1920))}."
        )
    progress("Reading the model", 0, None)
    source = _load(model, weights, options)
    if options.classes is not None:
        source = source.rewritten(source.size_hw, options.classes)
    progress("Reading the model", 1, 1)
    return source


def _load(model: str | Path, weights: str | Path | None, options: ModelOptions) -> Source:
    path = Path(model)
    recover_folder(path)
    if factory := _parse_factory(model):
        return _from_factory(factory, weights, options)
    is_checkpoint = model in CATALOG or checkpoint_path(model) is not None
    if not (is_checkpoint or path.exists()):
        raise ModelError(f"{path} does not exist. {_WHAT_MODEL_MAY_BE}")
    if weights:
        raise InputError(
            f"{option('weights')} goes with module:factory, and {path} has its own. Leave {option('weights')} out."
        )
    if is_checkpoint:
        return _from_checkpoint(model, options)
    if path.is_dir():
        return _from_folder(EngineFolder.open(path), options)
    _refuse_other_files(path)
    return _from_onnx(read_onnx(path), options)


def _from_folder(folder: EngineFolder, options: ModelOptions) -> Source:
    other_options = msgspec.structs.replace(options, size_hw=None, long_side=None, frame_hw=None, classes=None)
    if other_options != ModelOptions():
        raise InputError(
            f"{folder.path} is an engine folder, whose preprocessing and names are fixed. Build from the model."
        )
    manifest = folder.manifest
    built = manifest.contract.plain()
    source = Source(
        model=read_onnx(folder.file(SOURCE)),
        # A folder from before version 4 has no source contract: its model has the size and classes that were built.
        contract=manifest.source_contract or built,
        sha256=manifest.model_sha256,
        exported_hw=manifest.reshaped_from_hw or built.input.size_hw,
    )
    request = manifest.request
    if request is not None:
        was_full_size = request.overlap_px is not None
        keeps_size = not options.size_hw and not options.long_side
        if was_full_size and keeps_size:
            source = source.for_full_size()
        if options.long_side and not options.frame_hw:
            options = msgspec.structs.replace(options, frame_hw=request.frame_hw)
    size_hw = source.size_for(options, built.input.size_hw)
    return source.rewritten(size_hw, built.head.class_names)


def _require_torch() -> None:
    for module in ("torch", "onnxscript", "safetensors"):
        require(module, "torch")


def _from_factory(factory: _Factory, weights: str | Path | None, options: ModelOptions) -> Source:
    _require_torch()
    from aeroedge.compiler.importing.torch_module import load_module

    module = load_module(factory.module, factory.function, Path(weights) if weights else None)
    return _from_module(module, options)


def _from_checkpoint(model: str | Path, options: ModelOptions) -> Source:
    """One of our own checkpoints, or an untrained model from the catalogue."""
    _require_torch()
    from aeroedge.models.checkpoint import Checkpoint

    if path := checkpoint_path(model):
        checkpoint = Checkpoint.load(path)
    else:
        checkpoint = Checkpoint.untrained(str(model), options.class_names or visdrone.CLASS_NAMES)
    size_hw = options.size_for(checkpoint.description.input.size_hw)
    description = checkpoint.at_size(size_hw).description
    recorded = ModelOptions(**msgspec.structs.asdict(description.input), class_names=description.class_names)
    options = _with_exact_size(options, description.input.size_hw).over(recorded)
    return _from_module(checkpoint.network.for_inference(), options)


def _from_module(module: "torch.nn.Module", options: ModelOptions) -> Source:
    from aeroedge.compiler.importing.torch_module import options_of
    from aeroedge.compiler.importing.tracing import check_export, trace

    spec = options.input_spec(options.size_for(DEFAULT_SIZE_HW))
    options = _with_exact_size(options, spec.size_hw).over(options_of(module))
    traced = trace(module, spec)
    source = _from_onnx(traced.model, options)
    check_export(traced, source.model, source.contract)
    return source


def _with_exact_size(options: ModelOptions, size_hw: tuple[int, int]) -> ModelOptions:
    return msgspec.structs.replace(options, size_hw=size_hw, long_side=None, frame_hw=None)


def _from_onnx(model: onnx.ModelProto, options: ModelOptions) -> Source:
    """A dynamic model is imported at the size that is asked for. A static one is imported at its own, and reshaped."""
    recorded = read_metadata(model).over(settings_of_plugin(model))
    images = image_input(model)
    own_hw = images.size_with(dynamic_hw=recorded.size_hw or DEFAULT_SIZE_HW)
    wanted_hw = options.size_for(own_hw)
    merged = options.over(recorded)
    if images.is_grey:  # the graph will make its grey from RGB
        merged = msgspec.structs.replace(merged, channel_order="rgb")
    spec = merged.input_spec(images.size_with(dynamic_hw=wanted_hw))

    sha256 = hashlib.sha256(model.graph.SerializeToString()).hexdigest()
    cut_model, contract = cut_head(simplify(model, spec), spec, merged)
    source = Source(cut_model, contract, sha256, exported_hw=spec.size_hw)
    if images.is_static:
        wanted_hw = source.size_for(options, own_hw)  # only now is it known whether its family stretches frames
    return source.at_size(wanted_hw)


def _refuse_other_files(path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix in (".engine", ".plan", ".trt"):
        raise ModelError(f"{path} is a TensorRT plan, which cannot be rebuilt. {_WHAT_MODEL_MAY_BE}")
    if suffix in (".pt", ".pth", ".ckpt"):
        refuse_ultralytics_checkpoint(path)
        raise ModelError(
            f"{path} holds weights, and the architecture is needed too. "
            f"Give module:factory as the model, and this file as {option('weights')}. For example:\n"
            f"  aeroedge build-engine module:factory --weights {quote(str(path))}"
        )
