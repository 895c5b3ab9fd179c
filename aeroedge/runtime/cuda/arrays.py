"""Reading other libraries' GPU arrays, through DLPack or `__cuda_array_interface__`."""

import ctypes
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from aeroedge.core.errors import InputError
from aeroedge.core.frame import Frame, checked_size_hw

_DLPACK_GPU_MEMORY = (2, 13)  # kDLCUDA, kDLCUDAManaged
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_LEGACY_DEFAULT_STREAM = 1


@dataclass(frozen=True)
class View:
    """Borrowed memory. It is valid for as long as `owner` is held."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype | str
    owner: Any
    stream: int | None = None  # where the pixels may still be being written

    def __getitem__(self, rows_columns: tuple[slice, slice]) -> "View":
        rows, columns = (range(size)[part] for size, part in zip(self.shape, rows_columns, strict=False))
        address = self.address + rows.start * self.strides[0] + columns.start * self.strides[1]
        return replace(self, address=address, shape=(len(rows), len(columns), *self.shape[2:]))

    def span(self) -> tuple[int, int]:
        """The lowest address, and the number of bytes from there to the highest."""
        reaches = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        return self.address + sum(reach for reach in reaches if reach < 0), sum(map(abs, reaches)) + 1


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def borrow(frame: Frame, stream: int) -> tuple[list[View], tuple[int, int]]:
    """A frame's planes if they are on the GPU, and its size. A frame of the wrong shape is refused."""
    on_host = all(isinstance(plane, np.ndarray) for plane in frame.planes)
    views = [] if on_host else [gpu_view(plane, stream) for plane in frame.planes]
    return views, checked_size_hw(frame.pixel_format, views or frame.planes)


def gpu_view(array: Any, stream: int) -> View:
    """Borrow a GPU array for work on `stream`. Call it with the caller's own context current."""
    if isinstance(array, View):
        return array
    # DLPack comes first: the producer then makes our stream wait, whereas torch's array interface names no stream.
    if hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in _DLPACK_GPU_MEMORY:
        capsule = array.__dlpack__(stream=stream)  # never marked as used, so dropping it releases the array
        tensor = _open_capsule(capsule, b"dltensor").contents
        shape = tuple(tensor.shape[: tensor.ndim])
        strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else _packed_strides(shape)
        dtype = f"{_DLPACK_KINDS.get(tensor.kind, 'other')}{tensor.bits}"
        address = tensor.data + tensor.byte_offset
        return View(address, shape, strides, np.dtype(dtype) if dtype == "uint8" else dtype, capsule)
    if interface := getattr(array, "__cuda_array_interface__", None):
        shape = tuple(map(int, interface["shape"]))
        strides = tuple(map(int, interface.get("strides") or _packed_strides(shape)))
        # PyCUDA names no stream, yet works on the default one, which a non-blocking stream does not wait for.
        producer = interface.get("stream") or _LEGACY_DEFAULT_STREAM
        return View(int(interface["data"][0]), shape, strides, np.dtype(interface["typestr"]), array, int(producer))
    raise InputError(
        f"The frame is a {type(array).__name__}. Pass a uint8 NumPy array, or a GPU array that has "
        "__cuda_array_interface__ or DLPack, and keep all planes of a frame on the same side."
    )


def _packed_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
