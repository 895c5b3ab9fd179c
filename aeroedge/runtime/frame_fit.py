"""Telling the user when an engine's input suits their frames so badly that small objects are lost."""

from pathlib import Path
from shlex import quote

from aeroedge.core.contract import InputSpec
from aeroedge.core.notices import warn

_LEAST_SHARE_OF_LONG_SIDE = 0.85  # a 4:3 frame gets 0.8 of a 16:9 input's, and an upright 16:9 one 0.6
_MOST_SHRINKING = 4  # past this, a person of 20 pixels is smaller than a cell of most heads


class FitWatch:
    """It speaks once about a frame's shape, and once about its size."""

    def __init__(self, engine: Path, spec: InputSpec) -> None:
        self._engine, self._spec = quote(str(engine)), spec
        self._last_shape: tuple[int, ...] = ()
        self._said: set[str] = set()

    def update(self, shape: tuple[int, ...]) -> None:
        if shape == self._last_shape or len(shape) < 2:
            return
        self._last_shape, (height, width) = shape, shape[:2]
        input_hw, content_hw = self._spec.size_hw, self._spec.letterbox((height, width)).content_hw
        shrinking = max(height, width) / max(content_hw)
        sizes = f"A {width}x{height} frame is shrunk to {content_hw[1]}x{content_hw[0]}"
        if shrinking > _MOST_SHRINKING:
            self._say(
                "size",
                f"{sizes} for this engine, so small objects will be missed. Detect with --tile (tile=True), "
                "or with --focus 4 on video; or build with --size full.",
            )
        elif shrinking > 1 and max(content_hw) < _LEAST_SHARE_OF_LONG_SIDE * max(input_hw):
            self._say(
                "shape",
                f"{sizes} to fit this engine's {input_hw[1]}x{input_hw[0]} input, so small objects will be "
                f"missed. Detect with --tile (tile=True), or build for such frames: "
                f"aeroedge build-engine {self._engine} --frame {width}x{height} -o NEW",
            )

    def _say(self, about: str, text: str) -> None:
        if about not in self._said:
            self._said.add(about)
            warn(text)
