"""GStreamer through PyGObject: loading it, starting pipelines, and reading their errors and buffers."""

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
_MAP_READ = 1
_loading = threading.Lock()


def load(namespace: str = "Gst") -> Any:
    with _loading:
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
    # PyGObject makes each class at its first use. Two cameras' threads that do so at once get two, which do not mix.
    for name in dir(module):
        if name[0].isupper() and not name.isupper():
            getattr(module, name)
    return module


def has_element(name: str) -> bool:
    return load().ElementFactory.find(name) is not None


@contextmanager
def built(description: str, properties: Mapping[str, Mapping[str, object]]) -> Iterator[Any]:
    """A pipeline, not yet started, with `properties` set on its named elements. It is stopped afterwards."""
    gst = load()
    try:
        pipeline = gst.parse_launch_full(description, None, gst.ParseFlags.FATAL_ERRORS)
    except RuntimeError as error:  # GLib.Error
        cause = without_secrets_of(f"gst:{description}", error.message)  # type: ignore[attr-defined]
        raise InputError(
            f"GStreamer cannot build the pipeline: {cause}. "
            f"Check its spelling, or install what it lacks: sudo apt install {PACKAGES}"
        ) from None  # the cause may quote a password
    for element, values in properties.items():
        for name, value in values.items():
            pipeline.get_by_name(element).set_property(name, value)
    pipeline.use_clock(gst.SystemClock.obtain())  # CLOCK_MONOTONIC, as time.monotonic() is
    try:
        yield pipeline
    finally:
        pipeline.set_state(gst.State.NULL)


def ending(pipeline: Any, wait_s: float = 0.0) -> Any:
    """Its error or end-of-stream message, if one comes in time. Other messages are discarded, or they would pile up."""
    gst = load()
    return pipeline.get_bus().timed_pop_filtered(
        round(wait_s * gst.SECOND), gst.MessageType.ERROR | gst.MessageType.EOS
    )


def error_text(message: Any) -> str | None:
    """None for the end of the stream."""
    if message.type != load().MessageType.ERROR:
        return None
    error, detail = message.parse_error()
    return ": ".join([error.message.rstrip("."), *(detail or "").strip().rstrip(".").splitlines()[1:][-1:]])


class _MapInfo(ctypes.Structure):
    _fields_ = (
        ("memory", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("rest", ctypes.c_void_p * 9),
    )


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libgstreamer-1.0.so.0")


class MappedBuffer:
    """A buffer's own bytes; PyGObject's `map` would copy them. Arrays made from it keep it mapped."""

    def __init__(self, buffer: Any) -> None:
        pointer, info = ctypes.c_void_p(hash(buffer)), _MapInfo()  # a wrapper hashes to its C address
        if not _library().gst_buffer_map(pointer, ctypes.byref(info), _MAP_READ):
            raise InputError("The pipeline's buffers cannot be read. End it in video/x-raw.")
        self.address, self.size_bytes = info.data, info.size
        self.__array_interface__ = {"shape": (info.size,), "typestr": "|u1", "data": (info.data, True), "version": 3}
        weakref.finalize(self, _unmap, buffer, info).atexit = False


def _unmap(buffer: Any, info: _MapInfo) -> None:
    _library().gst_buffer_unmap(ctypes.c_void_p(hash(buffer)), ctypes.byref(info))
