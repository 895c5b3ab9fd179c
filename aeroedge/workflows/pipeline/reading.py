"""Getting frames and their boxes out of a source, past whatever is wrong with single ones."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress

from aeroedge.core.detections import Detections
from aeroedge.core.errors import EngineError, InputError
from aeroedge.core.frame import Frame
from aeroedge.core.notices import warn
from aeroedge.video.sources.live import LiveSource

Stream = Callable[[Iterator[Frame]], Iterator[tuple[Frame, Detections]]]
_MOST_FAILURES_IN_A_ROW = 30
_log = logging.getLogger("aeroedge")


def joined(owner: ExitStack, source: LiveSource, duration_s: float | None) -> Iterator[Frame]:
    """It waits for the first frame, and says how it came."""
    frames = owner.enter_context(closing(iter(source)))
    if not (first := next(frames, None)):
        return frames
    if duration_s and first.clock_s:  # so that it ends during an outage too
        source.until_s = first.clock_s + duration_s
    decoder = f", decoded by {source.decoder}" if source.decoder else ""
    height, width = first.size_hw
    _log.info("%s: %dx%d %s%s; %s.", source.name, width, height, first.pixel_format.upper(), decoder, source.memory)
    return itertools.chain(iter([first]), frames)


def until_damage(frames: Iterable[Frame], faults: list[str]) -> Iterator[Frame]:
    try:
        yield from frames
    except InputError as error:
        faults.append(str(error))


def past_bad_frames(
    detect: Callable[[Frame], Detections], stream: Stream | None, frames: Iterator[Frame], failed: list[int]
) -> Iterator[tuple[Frame, Detections]]:
    """An overflow, as FP16 can have on a glare, costs that frame and no more. `failed` gets its index.

    `stream` does what `detect` does, and reads ahead.
    """
    waiting: deque[Frame] = deque()  # taken from the source, and not yet answered
    failures_in_a_row = 0

    def taken() -> Iterator[Frame]:
        for frame in frames:
            waiting.append(frame)
            yield frame

    while True:
        with suppress(EngineError):
            for result in stream(taken()) if stream else ((one, detect(one)) for one in taken()):
                waiting.popleft()
                failures_in_a_row = 0
                yield result
            break
        while waiting:  # one at a time, to find which of them it was
            frame = waiting.popleft()
            try:
                found = detect(frame)
            except EngineError as error:
                failures_in_a_row += 1
                if failures_in_a_row == _MOST_FAILURES_IN_A_ROW:
                    raise
                if not failed:
                    warn(f"Frame {frame.index} of {frame.source} has no results. {error}")
                failed.append(frame.index)
            else:
                yield frame, found
