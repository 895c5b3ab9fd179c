"""Getting frames and their boxes out of a source, carrying on past single frames that are damaged or fail."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from aeroedge.core.detections import Detections
from aeroedge.core.errors import EngineError, InputError
from aeroedge.core.frame import Frame
from aeroedge.core.notices import warn
from aeroedge.video.sources.live import LiveSource

Stream = Callable[[Iterator[Frame]], Iterator[tuple[Frame, Detections]]]
_MAX_FAILURES_IN_A_ROW = 30
_log = logging.getLogger("aeroedge")


def await_first_frame(source: LiveSource, frames: Iterator[Frame], duration_s: float | None) -> Iterator[Frame]:
    """Wait for the first of `source`'s frames, log its format, and count the duration from it. Returns all frames."""
    first = next(frames, None)
    if first is None:
        return frames
    if duration_s and first.clock_s:
        source.until_s = first.clock_s + duration_s  # so that the run ends during an outage too
    decoder = f", decoded by {source.decoder}" if source.decoder else ""
    height, width = first.size_hw
    _log.info("%s: %dx%d %s%s; %s.", source.name, width, height, first.pixel_format.upper(), decoder, source.memory)
    # A list's iterator lets go of the list when it ends. The list itself would hold a camera buffer for the whole run.
    return itertools.chain(iter([first]), frames)


def read_footage(footage: Iterable[Frame], errors: list[str]) -> Iterator[Frame]:
    """The good frames. An error about damage is added to `errors`, and not raised."""
    try:
        yield from footage
    except InputError as error:
        errors.append(str(error))


def detect_skipping_failures(
    frames: Iterator[Frame],
    detect: Callable[[Frame], Detections],
    failed_indices: list[int],
    stream: Stream | None = None,
) -> Iterator[tuple[Frame, Detections]]:
    """An overflow, as FP16 can have on a glare, costs that frame and no more. Its index is added to `failed_indices`.

    `stream`, if given, does the same as `detect` but reads ahead, so its error may be for any frame in flight.
    """
    in_flight: deque[Frame] = deque()  # read from the source, and with no result yet
    failures_in_a_row = 0

    def remaining_frames() -> Iterator[Frame]:
        for frame in frames:
            in_flight.append(frame)
            yield frame

    def one_by_one(inputs: Iterator[Frame]) -> Iterator[tuple[Frame, Detections]]:
        for frame in inputs:
            yield frame, detect(frame)

    detect_all = one_by_one if stream is None else stream
    while True:
        with suppress(EngineError):
            for result in detect_all(remaining_frames()):
                in_flight.popleft()
                failures_in_a_row = 0
                yield result
            return

        # One of the frames in flight failed. Run each again by itself to find which.
        while in_flight:
            frame = in_flight.popleft()
            try:
                found = detect(frame)
            except EngineError as error:
                failures_in_a_row += 1
                if failures_in_a_row == _MAX_FAILURES_IN_A_ROW:
                    raise
                if not failed_indices:
                    warn(f"Frame {frame.index} of {frame.source} has no results. {error}")
                failed_indices.append(frame.index)
            else:
                yield frame, found
