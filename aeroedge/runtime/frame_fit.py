"""Telling the user when an engine's input suits their frames so badly that small objects are lost."""

from pathlib import Path
from shlex import quote

from aeroedge.core.contract import InputSpec
from aeroedge.core.notices import warn
from aeroedge.core.option_names import option

_MIN_SHARE_OF_LONG_SIDE = 0.85  # a 4:3 frame fills 0.8 of a 16:9 input's long side, and an upright 16:9 frame 0.6
_MAX_SHRINK_FACTOR = 4  # past this, a person of 20 pixels is smaller than a cell of most heads


class FrameFitCheck:
    """It warns at most once about the frames' size, and once about their aspect ratio."""

    def __init__(self, engine: Path, spec: InputSpec) -> None:
        self._engine = engine
        self._spec = spec
        self._last_shape: tuple[int, ...] = ()
        self._warned_about: set[str] = set()

    def check(self, shape: tuple[int, ...]) -> None:
        """`shape` is that of a frame's first plane."""
        if shape == self._last_shape or len(shape) < 2:
            return
        self._last_shape = shape
        height, width = shape[:2]
        input_h, input_w = self._spec.size_hw
        content_h, content_w = self._spec.letterbox((height, width)).content_hw
        content_long_side = max(content_h, content_w)
        shrink_factor = max(height, width) / content_long_side
        wastes_input = content_long_side < _MIN_SHARE_OF_LONG_SIDE * max(input_h, input_w)

        shrunk = f"A {width}x{height} frame is shrunk to {content_w}x{content_h}"
        if shrink_factor > _MAX_SHRINK_FACTOR:
            self._warn_once(
                "size",
                f"{shrunk} for this engine, so small objects will be missed. Detect with {option('tile', True)}, "
                f"or with {option('focus', 4)} on video; or build with {option('full_size', True)}.",
            )
        elif shrink_factor > 1 and wastes_input:
            self._warn_once(
                "aspect ratio",
                f"{shrunk} to fit this engine's {input_w}x{input_h} input, so small objects will be missed. "
                f"Detect with {option('tile', True)}, or build for such frames: "
                f"aeroedge build-engine {quote(str(self._engine))} --frame {width}x{height} -o NEW",
            )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_about:
            self._warned_about.add(topic)
            warn(message)
