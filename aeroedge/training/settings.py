"""What can be set about a run, and each paper's recipe."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from aeroedge.core.contract import MAX_INPUT_SIDE, Share, check_input_size
from aeroedge.core.errors import InputError
from aeroedge.core.letterbox import fitting_size_hw
from aeroedge.models.catalog import PAPERS_SIZE_HW

Count = Annotated[int, Meta(ge=1)]
Side = Annotated[int, Meta(ge=64, le=MAX_INPUT_SIDE)]
Scale = Annotated[float, Meta(ge=0.25, le=4)]
Scales = Annotated[tuple[Scale, ...], Meta(min_length=1, max_length=8)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
PAPERS_EPOCHS = 300


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """docs/training.md explains each. Those with no default here come from the recipe."""

    epochs: Count | None = None  # None runs for the whole of `minutes`
    minutes: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    size_hw: tuple[Side, Side] = PAPERS_SIZE_HW
    crop: Side | None = None
    batch: Annotated[int, Meta(ge=1, le=4096)]
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    without: tuple[str, ...] = ()
    nms: bool = False  # see Architecture
    freeze: Annotated[int, Meta(ge=0, le=3)] = 0  # how many of the backbone's first stages keep their weights
    generated: Annotated[int, Meta(ge=0, le=100_000)] = 0
    validations: Annotated[int, Meta(ge=1, le=1000)] = 10
    precision: Precision = "auto"

    optimizer: Literal["musgd", "adamw"]
    learning_rate: Annotated[float, Meta(gt=0, le=10)]
    weight_decay: Share
    box_loss: Literal["ciou", "shape-iou"]
    small_target_aware: bool
    ema: bool = True

    balance: Share = 0.0  # how much more often rare classes are shown; see class_balance.py
    mosaic: Share = 1.0
    mixup: Share
    color_jitter: Share = 0.4
    zoom: Annotated[float, Meta(ge=1, le=4)] = 1.6
    scales: Scales = (1.0,)  # of `size_hw`: the input sizes that the weights are to serve
    flip: Share = 0.5
    turn: Share = 0.0  # the share of windows that get one to three quarter turns
    rotate: Share = 0.0  # the share of windows that are rotated by up to 45 degrees either way
    finish: Share = 0.1  # of the run, on whole frames with no mosaic, mixup or rotation

    def size_at(self, scale: float) -> tuple[int, int]:
        """`size_hw` times `scale`, rounded up to what a network takes."""
        height, width = self.size_hw
        return fitting_size_hw((round(scale * height), round(scale * width)))


def default_settings() -> dict[str, Any]:
    """Those that have one, as they are in JSON. Each is what a run did before that setting existed."""
    fields = msgspec.structs.fields(Settings)
    defaults = {field.name: field.default for field in fields if not field.required}
    return msgspec.json.decode(msgspec.json.encode(defaults), type=dict)


_OPTIMIZER_RATES = {
    "musgd": {"learning_rate": 0.01, "weight_decay": 5e-4},
    "adamw": {"learning_rate": 1e-3, "weight_decay": 0.05},
}
_AERO_YOLO26_RECIPE = {
    "batch": 8,
    "optimizer": "musgd",
    "box_loss": "ciou",
    "small_target_aware": True,
    "mixup": 0.0,
    **_OPTIMIZER_RATES["musgd"],
}
_AEROLIGHT_RECIPE = {
    "batch": 16,
    "optimizer": "adamw",
    "box_loss": "shape-iou",
    "small_target_aware": False,
    "mixup": 0.1,
    **_OPTIMIZER_RATES["adamw"],
}


def settings_for(architecture: str, overrides: dict[str, Any]) -> Settings:
    """The architecture's recipe, changed by `overrides`, whose values may be text."""
    unknown = overrides.keys() - set(Settings.__struct_fields__)
    if unknown:
        raise InputError(f"There is no setting {min(unknown)!r}. There are: {', '.join(Settings.__struct_fields__)}.")
    values: dict[str, Any] = dict(_AEROLIGHT_RECIPE if architecture == "aerolight" else _AERO_YOLO26_RECIPE)
    if "minutes" not in overrides:
        values["epochs"] = PAPERS_EPOCHS
    optimizer = str(overrides.get("optimizer"))
    if optimizer in _OPTIMIZER_RATES:  # one optimiser's rates would not suit the other
        values |= _OPTIMIZER_RATES[optimizer]
    values |= overrides
    if isinstance(values.get("scales"), str):
        values["scales"] = [part.strip() for part in values["scales"].split(",")]
    try:
        settings = msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"A training setting is not valid: {error}. docs/training.md lists them.") from error
    if settings.epochs is None and settings.minutes is None:
        raise InputError("The run has no end. Give it epochs or minutes.")
    check_input_size(settings.size_at(max(settings.scales)))
    return settings
