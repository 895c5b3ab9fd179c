"""A real RTSP camera on loopback: gst-rtsp-server in a process of its own, at 30 FPS."""

import itertools
import socket
import subprocess
import sys
import threading
import time

import cv2
import numpy as np

from tests.support import aircraft
from tests.support.native import ROOT

USER, PASSWORD = "pilot", "s3cr@t/pw"
_BITS = 20


class RtspCamera:
    """It films `marks` (aircraft.py's, late by its delay), or loops a video file."""

    def __init__(self, scene):
        self._command = [sys.executable, "-m", __name__, str(port := aircraft.free_port(socket.SOCK_STREAM)), scene]
        self.url = f"rtsp://{USER}:{PASSWORD}@127.0.0.1:{port}/live"

    def start(self):
        self.process = subprocess.Popen(self._command, cwd=ROOT, stdout=subprocess.PIPE)
        assert self.process.stdout.readline() == b"ready\n"
        return self

    def kill(self, *_):
        self.process.kill()
        self.process.communicate()

    __enter__, __exit__ = start, kill


def age_s(frame):
    """How long ago the server was handed a picture of the marks, from the number painted along its top."""
    tick = int((frame.planes[0][8, 8 : 16 * _BITS : 16] > 128) @ (1 << np.arange(_BITS)))
    return ((time.monotonic() * 30 - tick + 1) % (1 << _BITS) - 1) / 30


def _marks(tick):
    image = np.zeros((*aircraft.SIZE_HW, 3), np.uint8)
    for x, y in np.rint((aircraft.marks_seen_at(tick / 30 - aircraft.DELAY_S) - 0.5) * 16).astype(int).tolist():
        cv2.circle(image, (x, y), 5 * 16, (255,) * 3, -1, cv2.LINE_AA, 4)
    image[:16] = 0
    image[:16, : 16 * _BITS] = 255 * (tick >> np.arange(_BITS) & 1).repeat(16)[:, None]
    return image


def _serve(port, scene):
    from aeroedge import open_source
    from aeroedge.runtime.preprocess import RgbResizer
    from aeroedge.video.gstreamer import load

    gst, rtsp, sources = load(), load("GstRtspServer"), []
    from gi.repository import GLib

    if scene != "marks":
        frames = itertools.islice(open_source(scene), 120)
        clip = [cv2.merge(RgbResizer()(frame, aircraft.SIZE_HW)[::-1]) for frame in frames]

    def film():
        for tick in itertools.count(int(time.monotonic() * 30) + 1):
            image = _marks(tick) if scene == "marks" else clip[abs(tick % (2 * len(clip) - 2) - len(clip) + 1)]
            data = cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420).tobytes()
            time.sleep(max(0, tick / 30 - time.monotonic()))
            for source in sources[-1:]:
                buffer = gst.Buffer.new_wrapped(data)
                if source.get_clock() and (pts := round(tick / 30 * 1e9) - source.get_base_time()) >= 0:
                    buffer.pts = pts
                    source.emit("push-buffer", buffer)

    factory, server, auth, token = rtsp.RTSPMediaFactory(), rtsp.RTSPServer(), rtsp.RTSPAuth(), rtsp.RTSPToken()
    factory.set_launch(
        "( appsrc name=film is-live=true format=time caps=video/x-raw,format=I420,width=640,height=360,framerate=30/1 "
        "! x264enc tune=zerolatency speed-preset=ultrafast key-int-max=15 bitrate=3000 ! rtph264pay name=pay0 )"
    )
    factory.connect("media-configure", lambda _, media: sources.append(media.get_element().get_by_name("film")))
    role = "pilot, media.factory.access=true, media.factory.construct=true"
    factory.add_role_from_structure(gst.Structure.new_from_string(role))
    token.set_string("media.factory.role", "pilot")
    auth.add_basic(rtsp.RTSPAuth.make_basic(USER, PASSWORD), token)
    server.set_auth(auth)
    server.set_address("127.0.0.1")
    server.set_service(port)
    server.get_mount_points().add_factory("/live", factory)
    assert server.attach(None)
    threading.Thread(target=film, daemon=True).start()
    print("ready", flush=True)
    GLib.MainLoop().run()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
