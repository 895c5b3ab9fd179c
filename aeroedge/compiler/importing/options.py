"""What a user or a file's metadata says about a model."""

import ast
from typing import Any, Literal

import msgspec
import onnx

from aeroedge.core.contract import ChannelOrder, Contract, InputSpec, Share, Triple, check_input_size, names_in_order
from aeroedge.core.errors import InputError, ModelError
from aeroedge.core.letterbox import Placement, fit, fitting_size_hw
from aeroedge.core.option_names import option

Layout = Literal["xywh", "xyxy", "xywh-objectness"]
DEFAULT_SIZE_HW = (640, 640)
_METADATA_KEY = "aeroedge"
_USUAL_LARGEST_STRIDE = 32  # other tools are told this of a head that has no strides


class ModelOptions(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Each field left at None comes from the model's metadata, or else has its family's usual value."""

    size_hw: tuple[int, int] | None = None
    long_side: int | None = None  # in place of size_hw: the short side follows the frame, or else the model
    frame_hw: tuple[int, int] | None = None  # the camera's; only its proportions matter, unless `full_size` is set
    full_size: bool = False  # for build_engine, in place of a size: the frame's own, or the fewest large tiles
    channel_order: ChannelOrder | None = None
    scale: float | None = None
    mean: Triple | None = None
    std: Triple | None = None
    pad_color: tuple[int, int, int] | None = None
    placement: Placement | None = None
    class_names: tuple[str, ...] | None = None
    classes: tuple[str, ...] | None = None  # those to keep
    layout: Layout | None = None  # for a model that decodes its boxes in a way of its own
    needs_nms: bool | None = None
    class_blind: bool | None = None  # whether NMS lets a box suppress those of other classes
    iou: Share | None = None  # the engine's default
    confidence: Share | None = None  # the engine's default
    strides: tuple[int, ...] | None = None  # for a model that returns logits and distances

    def over(self, fallback: "ModelOptions") -> "ModelOptions":
        """These options, with the gaps filled from `fallback`. Types and lengths are checked on the way."""
        try:
            # A field at its default is left out of these dicts, and so does not replace the fallback's.
            fields = msgspec.to_builtins(fallback) | msgspec.to_builtins(self)
            merged = msgspec.convert(fields, ModelOptions)
        except (msgspec.ValidationError, TypeError) as error:
            raise InputError(f"A model option is not valid: {error}. docs/models.md lists them.") from error
        merged._check_sizes()
        return merged

    def _check_sizes(self) -> None:
        if self.size_hw is not None:
            check_input_size(self.size_hw)
        if self.long_side is not None:
            check_input_size((self.long_side, self.long_side))
        if self.frame_hw is not None and min(self.frame_hw) < 1:
            raise InputError(
                "The frame has a side of under one pixel. "
                f"Give the camera's size, as in {option('frame_hw', (1080, 1920))}."
            )

    @property
    def asks_for_size(self) -> bool:
        return any((self.size_hw, self.long_side, self.frame_hw, self.full_size))

    def size_for(self, own_hw: tuple[int, int]) -> tuple[int, int]:
        """The input size that these options ask of a model whose own is `own_hw`."""
        asks_to_fit = any((self.long_side, self.frame_hw))
        if self.size_hw and asks_to_fit:
            raise InputError(
                "An exact size leaves nothing to the frame. "
                f"With {option('frame_hw')}, give the long side alone, as in {option('long_side', 960)}."
            )
        if self.size_hw:
            return self.size_hw
        if not asks_to_fit:
            return own_hw
        long_side = self.long_side or max(own_hw)
        frame_hw = self.frame_hw or own_hw
        content_hw = fit(frame_hw, (long_side, long_side)).content_hw
        height, width = fitting_size_hw(content_hw)  # rounded up, which may pass the long side
        return min(height, long_side), min(width, long_side)

    def input_spec(self, size_hw: tuple[int, int]) -> InputSpec:
        """This preprocessing at that size. What is left at None takes InputSpec's default."""
        given: dict[str, Any] = {}
        for name in InputSpec.__struct_fields__:
            value = getattr(self, name)
            if value is not None:
                given[name] = value
        given["size_hw"] = size_hw
        return InputSpec(**given)


def metadata_of(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def copy_metadata(original: onnx.ModelProto, rewritten: onnx.ModelProto) -> None:
    """A model loses its metadata on the way through graphsurgeon."""
    onnx.helper.set_model_props(rewritten, metadata_of(original))


def read_metadata(model: onnx.ModelProto) -> ModelOptions:
    """The options in our own entry, with gaps filled from those that Ultralytics and its followers write."""
    metadata = metadata_of(model)
    try:
        theirs = _read_ultralytics_entries(metadata)
        ours = msgspec.json.decode(metadata.get(_METADATA_KEY, "{}"), type=ModelOptions)
        return ours.over(theirs)
    except (ValueError, SyntaxError, TypeError, KeyError, msgspec.DecodeError, InputError) as error:
        raise ModelError(
            f"The model's names, imgsz or {_METADATA_KEY} metadata cannot be read ({error!r}). Export the model again."
        ) from error


def _read_ultralytics_entries(metadata: dict[str, str]) -> ModelOptions:
    """Their values are Python literals."""
    size_hw = ast.literal_eval(metadata.get("imgsz", "None"))
    if isinstance(size_hw, int):
        size_hw = (size_hw, size_hw)
    class_names = None
    if "names" in metadata:
        class_names = names_in_order(ast.literal_eval(metadata["names"]))
    return ModelOptions(size_hw=size_hw, class_names=class_names)


def write_metadata(model: onnx.ModelProto, contract: Contract, layout: Layout | None = None) -> None:
    """Describe the model to us and to other YOLO tools. Other entries, such as its licence, stay."""
    head = contract.head
    ours = ModelOptions(
        **msgspec.structs.asdict(contract.input),
        needs_nms=head.needs_nms,
        class_blind=head.class_blind,
        iou=head.iou,
        confidence=head.confidence,
        strides=head.strides,
        layout=layout,
    )
    entries = {
        "task": "obb" if head.is_oriented else "detect",
        "names": repr(dict(enumerate(head.class_names))),
        "imgsz": repr(list(contract.input.size_hw)),
        "stride": str(max(head.strides, default=_USUAL_LARGEST_STRIDE)),
        "batch": "1",
        "channels": "3",
        "end2end": "False",
        _METADATA_KEY: msgspec.json.encode(ours).decode(),
    }
    onnx.helper.set_model_props(model, metadata_of(model) | entries)
