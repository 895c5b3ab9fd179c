"""What a user or a file's metadata says about a model."""

import ast
from typing import Any, Literal

import msgspec
import onnx

from aeroedge.core.contract import ChannelOrder, Contract, InputSpec, Share, Triple, check_input_size, names_in_order
from aeroedge.core.errors import InputError, ModelError
from aeroedge.core.letterbox import Placement, fit, fitting_size_hw

Layout = Literal["xywh", "xyxy", "xywh-objectness"]
DEFAULT_SIZE_HW = (640, 640)
_OUR_KEY = "aeroedge"


class ModelOptions(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Each field left at None comes from the model's metadata, or else has its family's usual value."""

    size_hw: tuple[int, int] | None = None
    long_side: int | None = None  # in place of size_hw: the short side follows the frame, or else the model
    frame_hw: tuple[int, int] | None = None  # the camera's; only its proportions matter, but for `full_size`
    full_size: bool = False  # in place of either: the frame's own size, or the fewest large tiles. For build_engine.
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
    iou: Share | None = None  # this and the next are the engine's defaults
    confidence: Share | None = None
    strides: tuple[int, ...] | None = None  # for a model that returns logits and distances

    def over(self, fallback: "ModelOptions") -> "ModelOptions":
        """These options, with the gaps filled from `fallback`. Types and lengths are checked on the way."""
        try:
            merged = msgspec.convert(msgspec.to_builtins(fallback) | msgspec.to_builtins(self), ModelOptions)
        except (msgspec.ValidationError, TypeError) as error:
            raise InputError(f"A model option is not valid: {error}. docs/models.md lists them.") from error
        check_input_size(merged.size_hw or DEFAULT_SIZE_HW)
        check_input_size(DEFAULT_SIZE_HW if merged.long_side is None else (merged.long_side,) * 2)
        if min(merged.frame_hw or (1,)) < 1:
            raise InputError("The frame has a side of under one pixel. Give the camera's size, as in 1920x1080.")
        return merged

    @property
    def asks_for_size(self) -> bool:
        return bool(self.size_hw or self.long_side or self.frame_hw or self.full_size)

    def size_for(self, own_hw: tuple[int, int]) -> tuple[int, int]:
        """The input size that these options ask of a model whose own is `own_hw`."""
        if self.size_hw and (self.long_side or self.frame_hw):
            raise InputError(
                "An exact size leaves nothing to the frame. With --frame, give --size the long side alone."
            )
        if self.size_hw or not (self.long_side or self.frame_hw):
            return self.size_hw or own_hw
        long_side = self.long_side or max(own_hw)
        content_hw = fit(self.frame_hw or own_hw, (long_side, long_side)).content_hw
        height, width = (min(side, long_side) for side in fitting_size_hw(content_hw))
        return height, width

    def input_spec(self, size_hw: tuple[int, int]) -> InputSpec:
        given: dict[str, Any] = {name: getattr(self, name) for name in InputSpec.__struct_fields__} | {
            "size_hw": size_hw
        }
        return InputSpec(**{name: value for name, value in given.items() if value is not None})


def metadata_of(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def read_metadata(model: onnx.ModelProto) -> ModelOptions:
    """Our own entry, over the entries that Ultralytics and its followers write."""
    metadata = metadata_of(model)
    try:
        size = ast.literal_eval(metadata.get("imgsz", "None"))
        theirs = ModelOptions(
            size_hw=(size, size) if isinstance(size, int) else size,
            class_names=names_in_order(ast.literal_eval(metadata["names"])) if "names" in metadata else None,
        )
        return msgspec.json.decode(metadata.get(_OUR_KEY, "{}"), type=ModelOptions).over(theirs)
    except (ValueError, SyntaxError, TypeError, KeyError, msgspec.DecodeError, InputError) as error:
        raise ModelError(
            f"The model's names, imgsz or {_OUR_KEY} metadata cannot be read ({error!r}). Export the model again."
        ) from error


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
        "stride": str(max(head.strides, default=32)),
        "batch": "1",
        "channels": "3",
        "end2end": "False",
        _OUR_KEY: msgspec.json.encode(ours).decode(),
    }
    onnx.helper.set_model_props(model, metadata_of(model) | entries)
