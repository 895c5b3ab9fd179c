import itertools
from contextlib import contextmanager

import pytest

from aeroedge import InputError, open_source
from aeroedge.video import gstreamer
from aeroedge.video.sources import live
from tests.support.aircraft import free_port

pytestmark = [pytest.mark.realtime, pytest.mark.usefixtures("with_gstreamer")]
H264 = "x264enc tune=zerolatency key-int-max=5 ! h264parse config-interval=-1"
H265 = "x265enc tune=zerolatency speed-preset=ultrafast key-int-max=5 ! h265parse config-interval=-1 ! rtph265pay"


@contextmanager
def sending(encoding):
    port, picture = free_port(), "videotestsrc is-live=true ! video/x-raw,format=I420,width=320,height=240"
    with gstreamer.open_pipeline(f"{picture} ! {encoding} ! udpsink host=127.0.0.1 port={port}", {}) as sender:
        sender.set_state(gstreamer.load().State.PLAYING)
        yield f"udp://127.0.0.1:{port}"


@pytest.mark.parametrize(
    "encoding",
    [H265, f"{H264} ! mpegtsmux alignment=7", f"{H264} ! mpegtsmux ! rtpmp2tpay", "jpegenc ! rtpjpegpay"],
)
def test_what_is_sent_plays_without_being_named(encoding):
    with sending(encoding) as address:
        assert [frame.size_hw for frame in itertools.islice(open_source(address), 3)] == [(240, 320)] * 3


def test_another_codec_than_the_one_named_is_named(monkeypatch):
    monkeypatch.setattr(live, "CONNECT_TIMEOUT_S", 1.5)
    with sending(H265) as address, pytest.raises(InputError, match="packets that look like h265 came"):
        next(iter(open_source(f"{address}?codec=h264")))
    monkeypatch.setattr(live, "CONNECT_TIMEOUT_S", 0.2)
    with pytest.raises(InputError, match="no packet came"):
        next(iter(open_source(address)))
