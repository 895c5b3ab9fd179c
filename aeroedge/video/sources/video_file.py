"""A video file as a FrameSource."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from aeroedge.core.errors import InputError
from aeroedge.core.frame import Frame
from aeroedge.core.notices import warn
from aeroedge.core.stretch import Stretcher
from aeroedge.video.sources.sampling import spread
from aeroedge.video.sources.video_clock import VideoClock
from aeroedge.video.sources.video_damage import Damage, DamageChecker
from aeroedge.video.sources.video_decoding import (
    allows_discontinuities,
    decode_frames,
    is_elementary_stream,
    open_container,
    read_packets,
    time_stamp_s,
)
from aeroedge.video.sources.video_frames import is_raw_thermal, to_frame

_ASSUMED_FPS = 30  # only to say where the damage is, in a file that states no rate
_MAX_PLACES_NAMED = 5  # in a message about damage
_SOURCE_ADVICE = "Give an image, a folder of images or a whole video file."


def open_video(path: Path) -> "VideoFile":
    try:
        with open_container(path) as container:
            is_text = container.format.name == "tty"  # FFmpeg would play a text file
            if is_text or not container.streams.video:
                raise InputError(f"{path} holds no video. {_SOURCE_ADVICE}")
            stream = _main_stream(container, path)
            fps = _frame_rate(stream)
            if not fps and is_elementary_stream(container):
                warn(
                    f"{path} states no frame rate, so its frames have no time. To give it one: "
                    "ffmpeg -r RATE -i FILE -c copy timed.mp4"
                )
            frame_count = _count_frames(container, stream)
            if frame_count == 0:
                raise InputError(f"{path} holds no frames. {_SOURCE_ADVICE}")
            return VideoFile(path, stream_index=stream.index, frame_count=frame_count, fps=fps)
    except av.FFmpegError as error:
        raise InputError(f"{path} is cut off or is not a video ({error.strerror}). {_SOURCE_ADVICE}") from error


def _main_stream(container: Any, path: Path) -> Any:
    """The largest that is not a still picture. The others are usually thumbnails and previews."""
    decodable = [stream for stream in container.streams.video if stream.codec_context]
    if not decodable:
        raise InputError(f"{path} holds video in a codec that FFmpeg cannot decode. Convert it to H.264.")
    videos = [stream for stream in decodable if not _is_still(stream)]
    candidates = videos if videos else decodable
    largest = max(candidates, key=lambda stream: stream.codec_context.width * stream.codec_context.height)
    if len(videos) > 1:
        warn(
            f"{path} holds {len(videos)} videos, and the largest is read: stream {largest.index}. "
            "To take another out: ffmpeg -i FILE -map 0:NUMBER -c copy other.mp4"
        )
    return largest


def _is_still(stream: Any) -> bool:
    return stream.frames == 1 or bool(stream.disposition & av.stream.Disposition.attached_pic)


def _frame_rate(stream: Any) -> Fraction | None:
    if is_elementary_stream(stream.container):
        rate = stream.codec_context.framerate
    else:
        rate = stream.guessed_rate or stream.average_rate
    if not rate:
        return None
    return Fraction(rate.numerator, rate.denominator)  # PyAV 19.2 has a rational type of its own


def _count_frames(container: Any, stream: Any) -> int:
    is_avi = container.format.name == "avi"  # its header counts ticks, which include pauses
    if stream.frames and not is_avi:
        return stream.frames
    return sum(1 for packet in read_packets(container, stream) if packet.size > 0)


@dataclass(frozen=True)
class VideoFile:
    path: Path
    stream_index: int
    frame_count: int
    fps: Fraction | None
    sampled_indices: frozenset[int] | None = None  # None for every frame

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path,)

    def __len__(self) -> int:
        return self.frame_count if self.sampled_indices is None else len(self.sampled_indices)

    def sample(self, count: int) -> "VideoFile":
        return replace(self, sampled_indices=frozenset(spread(self.frame_count, count)))

    def __iter__(self) -> Iterator[Frame]:
        frames_read = 0
        stretch = Stretcher()
        frame_period_s = float(1 / (self.fps or _ASSUMED_FPS))
        with open_container(self.path) as container, self.path.open("rb") as file:
            stream: Any = container.streams[self.stream_index]
            clock = VideoClock(self.fps, may_wrap=allows_discontinuities(container))
            checker = DamageChecker(file, stream, clock, frame_period_s)
            for index, av_frame in enumerate(decode_frames(container, stream, checker)):
                frames_read += 1
                time_s = clock.tick(time_stamp_s(av_frame, stream))
                checker.add_frame(av_frame, index * frame_period_s if time_s is None else time_s)
                if self.sampled_indices is None or index in self.sampled_indices:
                    frame = to_frame(av_frame, stream.sample_aspect_ratio, stretch)
                    yield replace(frame, index=index, source=str(self.path), time_s=time_s)
                elif is_raw_thermal(av_frame):
                    # The stretch adapts over time. It must see every frame for a sample to match the full video.
                    to_frame(av_frame, stream.sample_aspect_ratio, stretch)
            damage = checker.all_damage()
            has_time_stamps = not is_elementary_stream(container)

        if clock.restarts_s:
            warn(
                f"The clock in {self.path} starts again at {clock.restarts_s[0]:.1f} s, as where recordings were "
                "joined. Times run on from there, as if no time had passed between them."
            )
        if frames_read == 0 and not damage:
            damage = [Damage(0, "no frame can be decoded")]
        if damage:
            raise self._damage_error(damage, frames_read, has_time_stamps)

    def _damage_error(self, damage: list[Damage], frames_read: int, has_time_stamps: bool) -> InputError:
        one_for_each_second = {round(time_s): f"near {time_s:.1f} s {description}" for time_s, description in damage}
        places = list(one_for_each_second.values())
        where = "; ".join(places[:_MAX_PLACES_NAMED])
        if len(places) > _MAX_PLACES_NAMED:
            where += f"; and at {len(places) - _MAX_PLACES_NAMED} more places"

        message = f"{self.path} is cut off or damaged: {where}. {frames_read} frames could be read."
        if not has_time_stamps:
            message += " It has no time stamps, so times after a loss are early by the frames lost."
        return InputError(f"{message} Copy it again.")
