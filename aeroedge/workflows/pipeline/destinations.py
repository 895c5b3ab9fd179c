"""Where a run was asked to put its results."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from aeroedge.core.errors import InputError
from aeroedge.core.option_names import option
from aeroedge.core.redaction import is_address, shown
from aeroedge.video.outputs.gstreamer_encoder import udpsink_properties
from aeroedge.video.outputs.lines import is_pipe
from aeroedge.video.outputs.videos import check_video_name

Targets = str | Path | Sequence[str | Path] | None
MAVLINK = "mavlink"  # the target that sends over the MAVLink link that gives the poses
_FOLDER_KINDS = ("images", "review")
_DEFAULT_UDP_PER_S = 50
_DEFAULT_MAVLINK_PER_S = 2  # a telemetry radio carries a few kilobytes a second, for everything


class _RateSetting(NamedTuple):
    """A ?key=N that may end a target."""

    key: str
    minimum: float
    maximum: float


_RATE_SETTINGS = {  # by kind of output
    "video": _RateSetting("kbps", minimum=100, maximum=200_000),
    "send": _RateSetting("rate", minimum=0.01, maximum=1000),
}
_FINAL_SETTING = re.compile(r"\?(?P<key>\w+)=(?P<value>[^/]*)$")
_PLAIN_NUMBER = re.compile(r"\d*\.?\d+")


@dataclass(frozen=True)
class Destination:
    kind: str  # the keyword that asked for it: jsonl, csv, geojson, review, images, video or send
    target: Path | str  # text for what is not kept on disk: a pipe, or an address
    rate: float | None = None  # kilobits a second of video, or messages a second
    source_name: str | None = None  # if it takes one source's frames alone

    @property
    def is_folder(self) -> bool:
        return self.kind in _FOLDER_KINDS

    @property
    def partial_path(self) -> Path:
        """Where results from files grow until the job is complete."""
        path = Path(self.target)
        if self.is_folder:
            return path / f"{self.kind}.partial"
        if path.is_symlink():
            path = path.resolve()
        return path.with_stem(f"{path.stem}.partial")


def parse_destinations(**targets_by_kind: Targets) -> list[Destination]:
    destinations = []
    for kind, targets in targets_by_kind.items():
        destinations += [_parse_destination(kind, str(target)) for target in as_list(targets)]
    return destinations


def as_list(targets: Targets) -> list[str | Path]:
    """From none, one or several. Empty names are left out."""
    if not targets:
        return []
    if isinstance(targets, str | Path):
        return [targets]
    return [target for target in targets if target]


def _parse_destination(kind: str, text: str) -> Destination:
    target, rate = _split_off_rate(kind, text)
    if kind == "send":
        return _send_destination(target, rate)
    if is_address(target):
        if kind != "video":
            raise InputError(
                f"{option(kind)} takes a name on disk, and {shown(target)} is an address. "
                f"To send each object to the ground, use {option('send', 'udp://HOST:PORT')}."
            )
        udpsink_properties(target)  # only to refuse a bad address now
        return Destination(kind, target, rate)
    if is_pipe(target):
        if kind != "jsonl":
            raise InputError(
                f"{option(kind)} is {target}, and only {option('jsonl')} can go to a pipe or a device. "
                "Give a name on disk."
            )
        return Destination(kind, target)
    if kind == "video":
        check_video_name(Path(target))
    return Destination(kind, Path(target), rate)


def _send_destination(target: str, rate: float | None) -> Destination:
    if target.lower() == MAVLINK:
        return Destination("send", MAVLINK, rate or _DEFAULT_MAVLINK_PER_S)
    if target.lower().startswith("udp://"):
        return Destination("send", target, rate or _DEFAULT_UDP_PER_S)
    raise InputError(f"{option('send')} is {shown(target)}. Give udp://HOST:PORT or {MAVLINK}.")


def _split_off_rate(kind: str, text: str) -> tuple[str, float | None]:
    """For example, out.mp4?kbps=500 gives out.mp4 and 500."""
    allowed = _RATE_SETTINGS.get(kind)
    given = _FINAL_SETTING.search(text)
    if allowed is None or given is None:
        return text, None
    if given["key"].lower() == allowed.key and _PLAIN_NUMBER.fullmatch(given["value"]):
        rate = float(given["value"])
        if allowed.minimum <= rate <= allowed.maximum:
            return text[: given.start()], rate
    raise InputError(
        f"{option(kind)} is {shown(text)}. "
        f"Its one setting is ?{allowed.key}=N, with N from {allowed.minimum} to {allowed.maximum:,}."
    )
