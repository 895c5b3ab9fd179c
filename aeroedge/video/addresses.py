"""From a camera's address to the head of a GStreamer pipeline. Users' text becomes properties, never pipeline text."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from aeroedge.core.errors import InputError
from aeroedge.core.redaction import shown

# A lost packet is waited for this long; packets in order are not held at all. The sender's clock is tied to ours.
_JITTER = "latency=200 drop-on-latency=true"
_RTP = f"application/x-rtp,media=video,clock-rate=90000,encoding-name={{}} ! rtpjitterbuffer {_JITTER}"
UDP_CODECS = {
    "h264": _RTP.format("H264"),
    "h265": _RTP.format("H265"),
    "jpeg": _RTP.format("JPEG"),
    "mpegts": "video/mpegts,systemstream=true",
    "rtp-mpegts": _RTP.format("MP2T"),
}
_V4L2_FORMATS = {
    "raw": "video/x-raw",
    "mjpeg": "image/jpeg",
    "h264": "video/x-h264",
    "y16": "video/x-raw,format=GRAY16_LE",
}
_LOGIN = re.compile(r"[^\s:/]*:.*@|[^/?]*@")  # up to the last @, as passwords often hold one
_FORMS = "csi://0, /dev/video0, rtsp://HOST/PATH, udp://:5600 or gst:PIPELINE"


@dataclass(frozen=True)
class Address:
    pipeline: str = field(repr=False)  # it ends in raw video
    properties: dict[str, object] = field(default_factory=dict, repr=False)  # of the element named source
    is_remote: bool = False
    guesses_codec: bool = False  # it is UDP, and no codec was named

    @property
    def is_udp(self) -> bool:
        return self.pipeline.startswith("udpsrc name=source") and self.is_remote

    @property
    def bypasses_nvmm(self) -> bool:
        """A Jetson's converter takes neither 16-bit grey, nor the three-byte pixels of pipelines written for OpenCV."""
        return bool(re.search(r"format=(\(string\))?(BGR|RGB|GRAY16_[LB]E)\b[^!]*(! decodebin)?$", self.pipeline))


def is_camera(source: str | Path) -> bool:
    return bool(re.match(r"\s*(\w+://|gst:)", str(source), re.I)) or _is_video_device(str(source))


def _is_video_device(text: str) -> bool:
    return text.startswith(("/dev/video", "/dev/v4l/"))


def parse_address(text: str, on_jetson: bool, udp_codec: str = "h264") -> Address:
    scheme, _, rest = ("v4l2:" * _is_video_device(text) + text.strip()).partition(":")
    scheme = scheme.lower()
    if scheme == "gst":
        return Address(re.sub(r"!\s*appsink\b[^!]*$", "", rest.removeprefix("//")))  # as written for OpenCV
    if scheme in ("rtsp", "rtspt", "rtsps"):
        return _rtsp(scheme, rest.removeprefix("//"))
    place, _, query = rest.removeprefix("//").partition("?")
    options = dict(parse_qsl(query.lower(), keep_blank_values=True))
    try:
        if scheme == "csi" and not on_jetson:
            raise InputError(f"{shown(text)} needs a Jetson's nvarguscamerasrc. For another camera, give /dev/video0.")
        if scheme == "csi":
            mode = _mode({"width": "1920", "height": "1080", "fps": "30"} | options)
            caps = f"video/x-raw(memory:NVMM),format=NV12{mode}"
            return Address(f"nvarguscamerasrc name=source ! {caps}", {"sensor-id": int(place or 0)})
        if scheme == "v4l2":
            kind = options.pop("format", "raw")
            decoder = "nvv4l2decoder mjpeg=1" if on_jetson and kind == "mjpeg" else "decodebin"
            device = f"/dev/video{place}" if place.isdigit() else place
            return Address(
                f"v4l2src name=source ! {_V4L2_FORMATS[kind]}{_mode(options)} ! {decoder}", {"device": device}
            )
        if scheme in ("udp", "rtp") and options.keys() <= {"codec"}:
            host, port = host_and_port(text)
            head = f"udpsrc name=source buffer-size=4000000 ! {UDP_CODECS[options.get('codec', udp_codec)]}"
            return Address(f"{head} ! decodebin", {"address": host, "port": port}, True, "codec" not in options)
    except (ValueError, KeyError):
        pass
    raise InputError(
        f"{shown(text)} is no camera address. Give {_FORMS}. The first two take ?width=1920&height=1080&fps=30, "
        f"/dev/video also format={'|'.join(_V4L2_FORMATS)}, and udp takes ?codec={'|'.join(UDP_CODECS)}."
    )


def host_and_port(url: str) -> tuple[str, int]:
    parts = urlsplit(url.strip())
    if not parts.port:
        raise ValueError("no port")
    return parts.hostname or "0.0.0.0", parts.port


def _rtsp(scheme: str, rest: str) -> Address:
    login, _, place = rest.rpartition("@") if _LOGIN.match(rest) else ("", "", rest)
    user, _, password = map(unquote, login.partition(":"))
    properties: dict[str, object] = {"location": f"{scheme}://{place}"}
    if login:
        properties |= {"user-id": user, "user-pw": password}
    head = f"rtspsrc name=source buffer-mode=slave udp-buffer-size=4000000 {_JITTER}"
    return Address(f"{head} ! application/x-rtp,media=video ! decodebin", properties, True)


def _mode(options: dict[str, str]) -> str:
    fields = {"width": ",width={}", "height": ",height={}", "fps": ",framerate={}/1"}
    return "".join(fields[name].format(int(value)) for name, value in options.items())
