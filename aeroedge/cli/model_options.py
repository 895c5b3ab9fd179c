"""The options that describe a model, shared by export, calibrate and build-engine."""

import functools
import inspect
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from aeroedge.cli.options import choice, numbers, size_hw_of
from aeroedge.core.errors import InputError

if TYPE_CHECKING:
    from aeroedge.compiler.importing.options import ModelOptions


def _option(help_text: str, metavar: str, *names: str) -> Any:
    return typer.Option(*names, help=help_text, metavar=metavar, rich_help_panel="Describing the model")


def _parse(
    size: Annotated[
        str | None,
        _option(
            "The input's long side, as 960; its exact size, as 640x384; or full, for the frame's own.", "N|WxH|full"
        ),
    ] = None,
    frame: Annotated[str | None, _option("The camera's frame, as 1920x1080. The input takes its shape.", "WxH")] = None,
    class_names: Annotated[str | None, _option("car,bus,... or a text file with a name a line.", "NAMES")] = None,
    classes: Annotated[str | None, _option("Keep only these classes, in this order.", "NAMES")] = None,
    channel_order: Annotated[str | None, _option("The order that the network takes. Default: rgb.", "rgb|bgr")] = None,
    scale: Annotated[str | None, _option("Pixels are multiplied by this first. Default: 1/255.", "X")] = None,
    mean: Annotated[str | None, _option("Then this is subtracted. Default: 0.", "A,B,C")] = None,
    std: Annotated[str | None, _option("Then they are divided by this. Default: 1.", "A,B,C")] = None,
    pad_color: Annotated[str | None, _option("Letterbox padding, from 0 to 255. Default: 114.", "A,B,C")] = None,
    placement: Annotated[
        str | None, _option("Where the frame goes in the input. Default: centre.", "centre|corner|stretch")
    ] = None,
    layout: Annotated[str | None, _option("For a custom head: xywh, xyxy or xywh-objectness.", "NAME")] = None,
    nms: Annotated[
        bool | None, _option("Whether the head needs NMS. Default: read from the graph.", "", "--nms/--no-nms")
    ] = None,
    class_blind: Annotated[
        bool | None, _option("Whether NMS compares boxes of different classes.", "", "--class-blind/--by-class")
    ] = None,
) -> "ModelOptions":
    from aeroedge.compiler.importing.options import ModelOptions

    fields: dict[str, Any] = _size(size) | {"needs_nms": nms, "class_blind": class_blind}
    if frame is not None:
        fields["frame_hw"] = numbers("--frame", frame, 2, int)[::-1]
    if class_names is not None:
        fields["class_names"] = _names(class_names)
    if classes is not None:
        fields["classes"] = _names(classes)
    if scale is not None:
        fields["scale"] = numbers("--scale", scale, 1, _real)[0]
    if mean is not None:
        fields["mean"] = numbers("--mean", mean, 3, _real)
    if std is not None:
        fields["std"] = numbers("--std", std, 3, _real)
    if pad_color is not None:
        fields["pad_color"] = numbers("--pad-color", pad_color, 3, int)
    if placement is not None:
        fields["placement"] = placement.lower().replace("center", "centre")
    fields["channel_order"] = choice(channel_order)
    fields["layout"] = choice(layout)
    return ModelOptions(**fields)  # the compiler checks each value


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `options` parameter with the flags of `_parse`. Typer reads them from the signature."""
    flags = inspect.signature(_parse).parameters
    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "options"]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        options = _parse(**{name: given.pop(name) for name in flags})
        command(**given, options=options)

    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *flags.values())]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _size(text: str | None) -> dict[str, Any]:
    if not text:
        return {}
    if text.strip().lower() == "full":
        return {"full_size": True}
    if text.strip().isdecimal():
        return {"long_side": int(text)}
    return {"size_hw": size_hw_of(text)}


def _real(text: str) -> float:
    """It may be a fraction, such as 1/255."""
    return float(Fraction(text))


def _names(text: str) -> tuple[str, ...]:
    looks_like_a_file = "," not in text and (Path(text).is_file() or Path(text).suffix.lower() in (".txt", ".names"))
    if looks_like_a_file:
        try:
            parts = Path(text).read_text(encoding="utf-8-sig").split("\n")
        except (OSError, UnicodeError) as error:
            raise InputError(f"Cannot read class names from {text}: {error}. Give a UTF-8 file.") from error
    else:
        parts = text.split(",")
    names = tuple(part.strip() for part in parts if part.strip())
    if names:
        return names
    raise InputError("The list names no class. Give car,bus,... or a file with a name on each line.")
