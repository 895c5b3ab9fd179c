"""Turning a camera's address into the first elements of a GStreamer pipeline.

Text from an address is set as an element's property and never pasted into the pipeline, where it could add elements.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from aeroedge.core.errors import InputError
from aeroedge.core.redaction import shown

ANY_HOST = "0.0.0.0"  # what an address with no host stands for

# A lost packet is waited for up to 200 ms. Packets that arrive in order are not delayed.
_JITTER_BUFFER = "latency=200 drop-on-latency=true"
_SOCKET_BUFFER_BYTES = 4_000_000
_RTP = "application/x-rtp,media=video,clock-rate=90000,encoding-name={encoding} ! rtpjitterbuffer " + _JITTER_BUFFER
UDP_CODECS = {
    "h264": _RTP.format(encoding="H264"),
    "h265": _RTP.format(encoding="H265"),
    "jpeg": _RTP.format(encoding="JPEG"),
    "mpegts": "video/mpegts,systemstream=true",
    "rtp-mpegts": _RTP.format(encoding="MP2T"),
}
DEFAULT_UDP_CODEC = "h264"

_V4L2_FORMATS = {
    "raw": "video/x-raw",
    "mjpeg": "image/jpeg",
    "h264": "video/x-h264",
    "y16": "video/x-raw,format=GRAY16_LE",
}
_CSI_DEFAULTS = {"width": "1920", "height": "1080", "fps": "30"}
_CAPS_FIELDS = {"width": ",width={}", "height": ",height={}", "fps": ",framerate={}/1"}  # by key in the address

_LOGIN = re.compile(r"[^\s:/]*:.*@|[^/?]*@")  # up to the last @, as passwords often hold one
_SCHEME = re.compile(r"\s*(\w+://|gst:)", re.IGNORECASE)
_FINAL_APPSINK = re.compile(r"!\s*appsink\b[^!]*$")
_FINAL_FORMAT_WITHOUT_NVMM = re.compile(r"format=(\(string\))?(BGR|RGB|GRAY16_[LB]E)\b[^!]*(! decodebin)?$")


@dataclass(frozen=True)
class Address:
    """The pipeline and the properties may hold a password, so they are left out of the repr."""

    pipeline: str = field(repr=False)  # it ends in raw video
    properties: dict[str, object] = field(default_factory=dict, repr=False)  # of the element named "source"
    is_remote: bool = False
    detects_codec: bool = False  # it is UDP, and the address names no codec

    @property
    def is_udp(self) -> bool:
        return self.is_remote and self.pipeline.startswith("udpsrc name=source")

    @property
    def bypasses_nvmm(self) -> bool:
        """A Jetson's converter takes neither 16-bit grey, nor the three-byte pixels of pipelines written for OpenCV."""
        return bool(_FINAL_FORMAT_WITHOUT_NVMM.search(self.pipeline))


def is_camera(source: str | Path) -> bool:
    text = str(source)
    return bool(_SCHEME.match(text)) or _is_video_device(text)


def host_and_port(url: str) -> tuple[str, int]:
    """Raises ValueError if there is no valid port."""
    parts = urlsplit(url.strip())
    if not parts.port:
        raise ValueError("no port")
    return parts.hostname or ANY_HOST, parts.port


def parse_address(text: str, on_jetson: bool, udp_codec: str = DEFAULT_UDP_CODEC) -> Address:
    """`udp_codec` is used for a UDP address that names none."""
    url = text.strip()
    if _is_video_device(text):
        url = f"v4l2:{url}"
    scheme, _, rest = url.partition(":")
    scheme = scheme.lower()
    rest = rest.removeprefix("//")

    if scheme == "gst":
        return Address(_FINAL_APPSINK.sub("", rest))  # a pipeline written for OpenCV ends in a sink of its own
    if scheme in ("rtsp", "rtspt", "rtsps"):
        return _rtsp_address(scheme, rest)
    if scheme == "csi" and not on_jetson:
        raise InputError(f"{shown(text)} needs a Jetson's nvarguscamerasrc. For another camera, give /dev/video0.")

    device, _, query = rest.partition("?")
    settings = dict(parse_qsl(query.lower(), keep_blank_values=True))
    try:
        if scheme == "csi":
            return _csi_address(device, settings)
        if scheme == "v4l2":
            return _v4l2_address(device, settings, on_jetson)
        if scheme in ("udp", "rtp") and settings.keys() <= {"codec"}:
            return _udp_address(text, settings, udp_codec)
    except (ValueError, KeyError):
        pass  # a bad number or an unknown setting gets the same message as an unknown scheme
    raise InputError(
        f"{shown(text)} is not a camera address. "
        "Give csi://0, /dev/video0, rtsp://HOST/PATH, udp://:5600 or gst:PIPELINE. "
        "The first two take ?width=1920&height=1080&fps=30, "
        f"/dev/video also format={'|'.join(_V4L2_FORMATS)}, and udp takes ?codec={'|'.join(UDP_CODECS)}."
    )


def _is_video_device(text: str) -> bool:
    return text.startswith(("/dev/video", "/dev/v4l/"))


def _csi_address(sensor_id: str, settings: dict[str, str]) -> Address:
    caps = "video/x-raw(memory:NVMM),format=NV12" + _mode_caps(_CSI_DEFAULTS | settings)
    return Address(f"nvarguscamerasrc name=source ! {caps}", properties={"sensor-id": int(sensor_id or 0)})


def _v4l2_address(device: str, settings: dict[str, str], on_jetson: bool) -> Address:
    mode = dict(settings)
    video_format = mode.pop("format", "raw")
    caps = _V4L2_FORMATS[video_format] + _mode_caps(mode)
    decoder = "nvv4l2decoder mjpeg=1" if on_jetson and video_format == "mjpeg" else "decodebin"
    if device.isdigit():
        device = f"/dev/video{device}"
    return Address(f"v4l2src name=source ! {caps} ! {decoder}", properties={"device": device})


def _udp_address(url: str, settings: dict[str, str], default_codec: str) -> Address:
    host, port = host_and_port(url)
    codec = settings.get("codec", default_codec)
    return Address(
        f"udpsrc name=source buffer-size={_SOCKET_BUFFER_BYTES} ! {UDP_CODECS[codec]} ! decodebin",
        properties={"address": host, "port": port},
        is_remote=True,
        detects_codec="codec" not in settings,
    )


def _rtsp_address(scheme: str, rest: str) -> Address:
    """`rest` is [USER[:PASSWORD]@]HOST/PATH."""
    login = ""
    if _LOGIN.match(rest):
        login, _, rest = rest.rpartition("@")
    properties: dict[str, object] = {"location": f"{scheme}://{rest}"}
    if login:
        user, _, password = login.partition(":")
        properties["user-id"] = unquote(user)
        properties["user-pw"] = unquote(password)
    # buffer-mode=slave ties the sender's clock to ours.
    source = f"rtspsrc name=source buffer-mode=slave udp-buffer-size={_SOCKET_BUFFER_BYTES} {_JITTER_BUFFER}"
    return Address(f"{source} ! application/x-rtp,media=video ! decodebin", properties=properties, is_remote=True)


def _mode_caps(settings: dict[str, str]) -> str:
    """As in ",width=1280,framerate=30/1". Raises KeyError for an unknown key, and ValueError for a non-integer."""
    return "".join(_CAPS_FIELDS[key].format(int(value)) for key, value in settings.items())
