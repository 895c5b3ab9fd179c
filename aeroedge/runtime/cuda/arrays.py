"""Reading other libraries' GPU arrays, through DLPack or `__cuda_array_interface__`."""

import ctypes
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from aeroedge.core.errors import InputError
from aeroedge.core.frame import Frame, checked_size_hw

_DLPACK_GPU_MEMORY = (2, 13)  # kDLCUDA, kDLCUDAManaged
_DLPACK_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_LEGACY_DEFAULT_STREAM = 1  # CU_STREAM_LEGACY


class Span(NamedTuple):
    """The range of memory that holds all of a view's pixels."""

    start: int
    size_bytes: int


@dataclass(frozen=True)
class View:
    """A plane of uint8 pixels in borrowed memory. It is valid for as long as `owner` is held."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype | str
    owner: Any
    stream: int | None = None  # the producer's, on which the pixels may still be being written

    def __getitem__(self, rows_columns: tuple[slice, slice]) -> "View":
        """A crop, as in `view[top:bottom, left:right]`."""
        row_slice, column_slice = rows_columns
        rows = range(self.shape[0])[row_slice]  # a range clips a slice as an array does
        columns = range(self.shape[1])[column_slice]
        address = self.address + rows.start * self.strides[0] + columns.start * self.strides[1]
        return replace(self, address=address, shape=(len(rows), len(columns), *self.shape[2:]))

    def span(self) -> Span:
        """With a negative stride, it starts below `address`."""
        lowest = highest = self.address
        for size, stride in zip(self.shape, self.strides, strict=True):
            offset_of_last = (size - 1) * stride
            if offset_of_last < 0:
                lowest += offset_of_last
            else:
                highest += offset_of_last
        return Span(lowest, highest - lowest + 1)


class _DLTensor(ctypes.Structure):
    """DLTensor of dlpack.h."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


# A prototype of our own, since setting types on ctypes.pythonapi's function would change it for every library.
_GetPointer = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)
_capsule_pointer = _GetPointer(("PyCapsule_GetPointer", ctypes.pythonapi))


class BorrowedFrame(NamedTuple):
    gpu_planes: list[View]  # empty for a frame in host memory
    size_hw: tuple[int, int]


def borrow(frame: Frame, stream: int) -> BorrowedFrame:
    """Borrow a frame for work on `stream`. Raises InputError if its planes do not fit its format.

    Call it with the application's own context current, not ours.
    """
    if all(isinstance(plane, np.ndarray) for plane in frame.planes):
        return BorrowedFrame([], checked_size_hw(frame.pixel_format, frame.planes))
    views = [_gpu_view(plane, stream) for plane in frame.planes]
    return BorrowedFrame(views, checked_size_hw(frame.pixel_format, views))


def _gpu_view(array: Any, stream: int) -> View:
    if isinstance(array, View):
        return array
    # DLPack comes first: the producer then makes our stream wait, whereas torch's array interface names no stream.
    if hasattr(array, "__dlpack_device__"):
        device_type, _ = array.__dlpack_device__()
        if device_type in _DLPACK_GPU_MEMORY:
            return _from_dlpack(array, stream)
    if interface := getattr(array, "__cuda_array_interface__", None):
        return _from_array_interface(array, interface)
    raise InputError(
        f"The frame is a {type(array).__name__}. Pass a uint8 NumPy array, or a GPU array that has "
        "__cuda_array_interface__ or DLPack. A frame's planes must be all on the host, or all on the GPU."
    )


def _from_dlpack(array: Any, stream: int) -> View:
    capsule = array.__dlpack__(stream=stream)  # never marked as used, so dropping it releases the array
    tensor = _capsule_pointer(capsule, b"dltensor").contents
    shape = tuple(tensor.shape[: tensor.ndim])
    # DLPack counts strides in elements. For uint8, the only type that is accepted, those are bytes.
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else _packed_strides(shape)
    type_name = f"{_DLPACK_TYPE_CODES.get(tensor.type_code, 'other')}{tensor.bits}"
    return View(
        address=tensor.data + tensor.byte_offset,
        shape=shape,
        strides=strides,
        dtype=np.dtype(type_name) if type_name == "uint8" else type_name,  # NumPy lacks some, such as bfloat16
        owner=capsule,
    )


def _from_array_interface(array: Any, interface: dict[str, Any]) -> View:
    shape = tuple(map(int, interface["shape"]))
    strides = interface.get("strides") or _packed_strides(shape)
    # PyCUDA names no stream, yet works on the default one, which a non-blocking stream does not wait for.
    producer_stream = interface.get("stream") or _LEGACY_DEFAULT_STREAM
    return View(
        address=int(interface["data"][0]),
        shape=shape,
        strides=tuple(map(int, strides)),
        dtype=np.dtype(interface["typestr"]),
        owner=array,
        stream=int(producer_stream),
    )


def _packed_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
