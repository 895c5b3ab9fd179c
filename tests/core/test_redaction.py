import random
import string
import traceback

import pytest

import aeroedge
from aeroedge.core.redaction import scrubbed, shown, without_secrets_of

SECRET_PLACES = [
    "rtsp://admin:{}@10.0.0.2:554/live",
    "rtsp://{}@cam/live",
    "RTSP://admin:a@b/c:{}#@cam/live",
    "rtsp://admin:two {}@cam/live",
    "rtsps://10.0.0.2:7441/{}?enableSrtp",
    "rtsp://cam/live?sig={}",
    "rtsp://cam/live?loginuse=a&loginpas={}",
    "rtsp://cam/live?key=a@{}",
    "rtsp://cam/live;{}",
    "rtsp://cam/live#{}",
    "rtsp://cam/user=admin&password={}&channel=1",
    "rtsp://cam/user=admin_password={}_channel=1",
    "http://cam/video?user=a&pwd={}",
    "rtsp:/admin:{}@cam/live",  # as pathlib leaves it
    "rstp://admin:{}@cam/live",
    "rtsp//admin:{}@cam/live",
    "rtsp//{}@cam/live",
    "rtsp;//admin:{}@cam/live",
    "rtsp://admin:{}.cam/live",
    "admin:{}@cam/live",
]
IN_PIPELINES = [
    'gst:rtspsrc location=rtsp://cam user-pw="a {}" ! decodebin',
    "gst:rtspsrc user-pw = {} ! decodebin",
    "gst:rtspsrc user-pw=a!{} ! decodebin",
    'gst:rtspsrc location="rtsp://a:{}@cam" ! decodebin',
    "gst:srtsrc streamid={} ! decodebin",
    "souphttpsrc extra-headers=h,Authorization={} ! decodebin",
]


@pytest.mark.parametrize("form", SECRET_PLACES + IN_PIPELINES)
def test_a_secret_is_never_shown(form):
    rng = random.Random(0)
    for alphabet in (string.ascii_letters, string.digits, string.hexdigits):
        secret = "".join(rng.choices(alphabet, k=8))
        address = form.format(secret)
        assert secret not in shown(address) + without_secrets_of(address, f'could not use "{secret}"')
        assert form in IN_PIPELINES or secret not in scrubbed(f"Cannot read '{address}': it is missing.")


@pytest.mark.parametrize(
    "text",
    [
        "rtsp://192.168.144.25:8554/main.264",
        "rtsp://[fe80::1]/Streaming/Channels/101",
        "rtsp://cam/cam/realmonitor?channel=1&subtype=0",
        "rtsp://cam/h264Preview_01_main",
        "udp://:5600?codec=h265",
        "csi://0?width=1920&height=1080&fps=30",
        "/dev/video0?format=mjpeg",
        "gst:filesrc location=a.mp4 ! decodebin ! video/x-raw(memory:NVMM),width=64, height=48 ! appsink",
        "udpin:0.0.0.0:14540",
        "C:/flights/photo@2x.png",
        "/home/me@corp/a: b.mp4",
    ],
)
def test_what_is_harmless_stays(text):
    assert shown(text) == text and scrubbed(f"Give {text}, or another.") == f"Give {text}, or another."


def test_no_function_repeats_an_address_that_was_given_in_place_of_a_file(cpu_engine, frames_folder, onnx_file):
    address = "rtsp://admin:" + "hunter2@127.0.0.1/live?sig=" + "hunter2"
    for job in (
        lambda: aeroedge.Detector(address),
        lambda: aeroedge.build_engine(address),
        lambda: aeroedge.build_engine(onnx_file, calibration=address),
        lambda: aeroedge.calibrate(onnx_file, address, "table.json"),
        lambda: aeroedge.evaluate(cpu_engine, address),
        lambda: aeroedge.benchmark_engines(cpu_engine, source=address),
        lambda: aeroedge.detect(cpu_engine, frames_folder, camera=address),
        lambda: aeroedge.detect(cpu_engine, frames_folder, video=address),
        lambda: aeroedge.read_recipe(address),
    ):
        with pytest.raises(aeroedge.AeroEdgeError) as refusal:
            job()
        assert "hunter2" not in "".join(traceback.format_exception(refusal.value))
