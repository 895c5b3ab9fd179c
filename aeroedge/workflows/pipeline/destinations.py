"""Where a run was asked to put its results."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from aeroedge.core.errors import InputError
from aeroedge.core.redaction import is_address, shown
from aeroedge.video.outputs.gstreamer_encoder import rtp_target
from aeroedge.video.outputs.lines import is_pipe
from aeroedge.video.outputs.videos import check_video_name

Targets = str | Path | Sequence[str | Path] | None
MAVLINK = "mavlink"
FOLDERS = ("images", "review")
_UDP_PER_S, _MAVLINK_PER_S = 50, 2  # a telemetry radio carries a few kilobytes a second, for everything
_RATES = {"video": ("kbps", 100, 200_000), "send": ("rate", 0.01, 1000)}  # the key, the least and the most


@dataclass(frozen=True)
class Destination:
    option: str  # jsonl, csv, geojson, review, images, video or send
    target: Path | str  # text for what is not kept on disk: a pipe, or an address
    rate: float | None = None  # kilobits a second of video, or messages a second
    source_name: str | None = None  # if it takes one source's frames alone

    @property
    def partial(self) -> Path:
        """Where results grow until the job is complete."""
        path = Path(self.target)
        if self.option in FOLDERS:
            return path / f"{self.option}.partial"
        path = path.resolve() if path.is_symlink() else path
        return path.with_stem(f"{path.stem}.partial")


def parse_destinations(**given: Targets) -> list[Destination]:
    return [_destination(option, str(target)) for option, targets in given.items() for target in listed(targets)]


def listed(targets: Targets) -> list[str | Path]:
    return [target for target in ([targets] if isinstance(targets, str | Path) else targets or ()) if target]


def _destination(option: str, text: str) -> Destination:
    text, rate = _without_rate(option, text)
    if option == "send":
        if text.lower() == MAVLINK:
            return Destination(option, MAVLINK, rate or _MAVLINK_PER_S)
        if not text.lower().startswith("udp://"):
            raise InputError(f"--send is {shown(text)}. Give udp://HOST:PORT or {MAVLINK}.")
        return Destination(option, text, rate or _UDP_PER_S)
    if option == "video" and is_address(text):
        rtp_target(text)
        return Destination(option, text, rate)
    if is_address(text):
        raise InputError(
            f"--{option} takes a name on disk, and {shown(text)} is an address. To send each object to the ground, "
            "use --send udp://HOST:PORT."
        )
    if is_pipe(text):
        if option != "jsonl":
            raise InputError(f"--{option} is {text}, and only --jsonl can go to a pipe or a device. Give a name.")
        return Destination(option, text)
    if option == "video":
        check_video_name(Path(text))
    return Destination(option, Path(text), rate)


def _without_rate(option: str, text: str) -> tuple[str, float | None]:
    if option not in _RATES or not (setting := re.search(r"\?(\w+)=([^/]*)$", text)):
        return text, None
    key, least, most = _RATES[option]
    if (
        setting[1].lower() != key
        or not re.fullmatch(r"\d*\.?\d+", setting[2])
        or not least <= float(setting[2]) <= most
    ):
        raise InputError(f"--{option} is {shown(text)}. Its one setting is ?{key}=N, with N from {least} to {most:,}.")
    return text[: setting.start()], float(setting[2])
