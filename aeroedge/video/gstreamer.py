"""GStreamer through PyGObject: loading it, building pipelines, and reading their errors and buffers."""

import ctypes
import importlib
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from aeroedge.core.errors import DeviceError, InputError
from aeroedge.core.redaction import without_secrets_of

PACKAGES = "python3-gi gir1.2-gst-plugins-base-1.0 gstreamer1.0-plugins-{good,bad,ugly} gstreamer1.0-libav"
_GST_MAP_READ = 1
_load_lock = threading.Lock()


def load(namespace: str = "Gst") -> Any:
    """The module gi.repository.NAMESPACE, ready for use from any thread."""
    with _load_lock:
        return _load(namespace)


@cache
def _load(namespace: str) -> Any:
    try:
        importlib.import_module("gi").require_version(namespace, "1.0")
        module = importlib.import_module(f"gi.repository.{namespace}")
    except (ImportError, ValueError) as error:
        raise DeviceError(
            f"Cameras and streams need GStreamer and PyGObject ({error}). Run: sudo apt install {PACKAGES}\n"
            "Then use an environment made with --system-site-packages, or pip install '.[gstreamer]'."
        ) from error
    if namespace == "Gst":
        module.init([])
    # PyGObject creates each class at its first use. Two camera threads that race to do so get two incompatible
    # classes, so all are created here, under the lock.
    for name in dir(module):
        is_class_name = name[0].isupper() and not name.isupper()
        if is_class_name:
            getattr(module, name)
    return module


def has_element(name: str) -> bool:
    return load().ElementFactory.find(name) is not None


@contextmanager
def open_pipeline(description: str, properties: Mapping[str, Mapping[str, object]]) -> Iterator[Any]:
    """A pipeline that is not yet started, and is stopped on exit. `properties` is keyed by element name."""
    gst = load()
    try:
        pipeline = gst.parse_launch_full(description, None, gst.ParseFlags.FATAL_ERRORS)
    except RuntimeError as error:  # GLib.Error
        cause = without_secrets_of(f"gst:{description}", error.message)  # type: ignore[attr-defined]
        raise InputError(
            f"GStreamer cannot build the pipeline: {cause}. "
            f"Check its spelling, or install what it lacks: sudo apt install {PACKAGES}"
        ) from None  # the original error may quote a password
    for element_name, values in properties.items():
        for name, value in values.items():
            pipeline.get_by_name(element_name).set_property(name, value)
    pipeline.use_clock(gst.SystemClock.obtain())  # CLOCK_MONOTONIC, as time.monotonic() is
    try:
        yield pipeline
    finally:
        pipeline.set_state(gst.State.NULL)


def pop_error_or_eos(pipeline: Any, wait_s: float = 0.0) -> Any:
    """The next error or end-of-stream message, or None. Other messages are discarded, or they would pile up."""
    gst = load()
    timeout_ns = round(wait_s * gst.SECOND)
    return pipeline.get_bus().timed_pop_filtered(timeout_ns, gst.MessageType.ERROR | gst.MessageType.EOS)


def error_text(message: Any) -> str | None:
    """An error message as one line. None for the end of the stream."""
    if message.type != load().MessageType.ERROR:
        return None
    error, debug_text = message.parse_error()
    summary = error.message.rstrip(".")
    # The debug text's first line is a position in GStreamer's source. If more follow, the last gives the reason.
    debug_lines = (debug_text or "").strip().rstrip(".").splitlines()
    if len(debug_lines) > 1:
        return f"{summary}: {debug_lines[-1]}"
    return summary


class _GstMapInfo(ctypes.Structure):
    _fields_ = (
        ("memory", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("unused", ctypes.c_void_p * 9),  # maxsize, user_data and padding
    )


class MappedBuffer:
    """A buffer's own bytes; PyGObject's `map` would copy them. Arrays made from it keep it mapped."""

    def __init__(self, buffer: Any) -> None:
        info = _GstMapInfo()
        if not _libgstreamer().gst_buffer_map(_c_pointer(buffer), ctypes.byref(info), _GST_MAP_READ):
            raise InputError("The pipeline's buffers cannot be read. End it in video/x-raw.")
        self.address = info.data
        self.size_bytes = info.size
        self.__array_interface__ = {
            "shape": (info.size,),
            "typestr": "|u1",
            "data": (info.data, True),  # read-only
            "version": 3,
        }
        finalizer = weakref.finalize(self, _unmap, buffer, info)
        finalizer.atexit = False


def _unmap(buffer: Any, info: _GstMapInfo) -> None:
    _libgstreamer().gst_buffer_unmap(_c_pointer(buffer), ctypes.byref(info))


def _c_pointer(buffer: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(hash(buffer))  # a PyGObject wrapper hashes to its C address


@cache
def _libgstreamer() -> ctypes.CDLL:
    return ctypes.CDLL("libgstreamer-1.0.so.0")
