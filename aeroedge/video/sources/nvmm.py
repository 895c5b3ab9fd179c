"""A Jetson's NVMM buffer as a Frame that CUDA reads in place.

Such a buffer holds an NvBufSurface, which describes the pixels. The structures below are the leading fields of
nvbufsurface.h, which agree from its 2023 edition to its 2026 one. They are still checked against the caps and CUDA.
"""

import ctypes
import math
import weakref
from contextlib import ExitStack
from ctypes import c_int, c_uint32, c_void_p
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from aeroedge.core.errors import DeviceError
from aeroedge.core.frame import ColorMatrix, Frame, plane_shapes
from aeroedge.runtime.cuda.arrays import View
from aeroedge.runtime.cuda.driver import call, current, release
from aeroedge.video.gstreamer import MappedBuffer

LIBRARY = "libnvbufsurface.so.1.0.0"
_LAYOUT_PITCH_LINEAR = 0
_SURFACE_ARRAY_MEMORY_TYPES = (0, 4)  # NVBUF_MEM_DEFAULT, which on a Jetson is the same as NVBUF_MEM_SURFACE_ARRAY
_MAX_SURFACE_BYTES = 256  # a buffer this large holds something other than an NvBufSurface
_MAX_PLANES = 4
_NV12_PLANES = 2


class _Colorimetry(NamedTuple):
    matrix: ColorMatrix
    full_range: bool


_NV12_COLOUR_FORMATS = {  # by NvBufSurfaceColorFormat
    6: _Colorimetry("bt601", full_range=False),
    7: _Colorimetry("bt601", full_range=True),
    33: _Colorimetry("bt709", full_range=False),
    34: _Colorimetry("bt709", full_range=True),
}


class _NvBufSurfaceParams(ctypes.Structure):
    _fields_ = (
        ("width", c_uint32),
        ("height", c_uint32),
        ("pitch", c_uint32),
        ("colour_format", c_uint32),
        ("layout", c_uint32),
        ("descriptor", ctypes.c_uint64),
        ("size", c_uint32),
        ("data", c_void_p),
        # NvBufSurfacePlaneParams
        ("plane_count", c_uint32),
        ("widths", c_uint32 * _MAX_PLANES),
        ("heights", c_uint32 * _MAX_PLANES),
        ("pitches", c_uint32 * _MAX_PLANES),
        ("offsets", c_uint32 * _MAX_PLANES),
        ("sizes", c_uint32 * _MAX_PLANES),
        ("pixel_sizes", c_uint32 * _MAX_PLANES),
        ("reserved", c_void_p * 16),
        # NvBufSurfaceMappedAddr
        ("cpu_addresses", c_void_p * _MAX_PLANES),
        ("egl_image", c_void_p),
    )


class _NvBufSurface(ctypes.Structure):
    _fields_ = (
        ("gpu", c_uint32),
        ("batch_size", c_uint32),
        ("filled", c_uint32),
        ("is_contiguous", ctypes.c_bool),
        ("memory_type", c_int),
        ("params", ctypes.POINTER(_NvBufSurfaceParams)),
    )


class SurfaceReader:
    """Turns a sample into a Frame. Anything unexpected raises DeviceError, so that the caller can copy instead."""

    def __init__(self, context: int) -> None:
        self._context = context
        try:
            self._library = ctypes.CDLL(LIBRARY)
        except OSError as error:
            raise DeviceError(str(error)) from error

    def __call__(self, sample: Any) -> Frame:
        caps = sample.get_caps().get_structure(0)
        size_hw = (caps.get_value("height"), caps.get_value("width"))
        mapped = MappedBuffer(sample.get_buffer())
        params = _read_params(mapped)
        _check_params(params, size_hw)
        addresses, registration = self._register_with_cuda(mapped, params)

        planes = []
        for index, shape in enumerate(plane_shapes("nv12", size_hw)):
            strides = (params.pitches[index], *shape[2:], 1)  # the chroma plane has a third axis, of U and V
            planes.append(SurfacePlane(addresses[index], shape, strides, np.dtype(np.uint8), owner=registration))
        colorimetry = _NV12_COLOUR_FORMATS[params.colour_format]
        return Frame(tuple(planes), "nv12", matrix=colorimetry.matrix, full_range=colorimetry.full_range)

    def _register_with_cuda(
        self, mapped: MappedBuffer, params: _NvBufSurfaceParams
    ) -> tuple[list[int], "_Registration"]:
        """Map the surface as an EGL image. Returns its planes' device addresses, and what keeps them valid."""
        surface = c_void_p(mapped.address)
        batch_index = 0
        with current(self._context), ExitStack() as cleanup:
            cleanup.callback(lambda: mapped)  # holds a reference, so that the buffer goes back to its pool last
            status = self._library.NvBufSurfaceMapEglImage(surface, batch_index)
            if status != 0:
                raise DeviceError("NvBufSurfaceMapEglImage failed; if DISPLAY is set and there is no screen, unset it")
            cleanup.callback(self._library.NvBufSurfaceUnMapEglImage, surface, batch_index)
            if not params.egl_image:
                raise DeviceError("the surface's EGL image is not where it is expected")

            resource = call(cu.cuGraphicsEGLRegisterImage, params.egl_image, 0)
            cleanup.callback(call, cu.cuGraphicsUnregisterResource, resource)
            egl_frame = call(cu.cuGraphicsResourceGetMappedEglFrame, resource, 0, 0)
            addresses = _plane_addresses(egl_frame, params)
            return addresses, _Registration(self._context, cleanup.pop_all())


class _Registration:
    """Runs `cleanup` once no plane refers to it. A Detector holds the planes until its kernels have finished."""

    def __init__(self, context: int, cleanup: ExitStack) -> None:
        self.context = context
        finalizer = weakref.finalize(self, release, context, cleanup)
        finalizer.atexit = False


class SurfacePlane(View):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "shape": self.shape,
            "strides": self.strides,
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 3,
        }

    def copy_to_host(self, row_step: int = 1) -> np.ndarray:
        """Every `row_step`th row."""
        rows = math.ceil(self.shape[0] / row_step)
        pixels = np.empty((rows, *self.shape[1:]), np.uint8)
        row_bytes = pixels.strides[0]

        copy = cu.CUDA_MEMCPY2D()
        copy.srcMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy.srcDevice = self.address
        copy.srcPitch = self.strides[0] * row_step
        copy.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_HOST
        copy.dstHost = pixels.ctypes.data
        copy.dstPitch = row_bytes
        copy.WidthInBytes = row_bytes
        copy.Height = rows
        with current(self.owner.context):
            call(cu.cuMemcpy2DUnaligned, copy)  # cuMemcpy2D may refuse a pitch that CUDA did not choose
        return pixels


def _read_params(mapped: MappedBuffer) -> _NvBufSurfaceParams:
    """The pointer in the buffer is followed only once the fields before it make sense."""
    if ctypes.sizeof(_NvBufSurface) <= mapped.size_bytes < _MAX_SURFACE_BYTES:
        surface = _NvBufSurface.from_address(mapped.address)
        is_one_picture = surface.batch_size == 1 and surface.memory_type in _SURFACE_ARRAY_MEMORY_TYPES
        if is_one_picture and surface.params:
            return surface.params[0]
    raise DeviceError("the buffer is not an NvBufSurface of one picture")


def _check_params(params: _NvBufSurfaceParams, size_hw: tuple[int, int]) -> None:
    surface_hw = (params.height, params.width)
    luma_hw = (params.heights[0], params.widths[0])
    if surface_hw != size_hw or luma_hw != size_hw or params.plane_count != _NV12_PLANES:
        height, width = size_hw
        raise DeviceError(f"the surface does not match the caps' {width}x{height} NV12")
    if params.layout != _LAYOUT_PITCH_LINEAR or min(params.pitches[:_NV12_PLANES]) < params.width:
        raise DeviceError("the surface is not pitch-linear")
    if params.colour_format not in _NV12_COLOUR_FORMATS:
        raise DeviceError(f"the surface has colour format {params.colour_format}, which is not 8-bit NV12")


def _plane_addresses(egl_frame: Any, params: _NvBufSurfaceParams) -> list[int]:
    is_pitched = egl_frame.frameType == cu.CUeglFrameType.CU_EGL_FRAME_TYPE_PITCH
    if not is_pitched or egl_frame.planeCount != _NV12_PLANES or egl_frame.pitch != params.pitches[0]:
        raise DeviceError("CUDA does not see the surface as two pitched planes")
    addresses = egl_frame.frame.pPitch[:_NV12_PLANES]
    if not all(_is_known_to_cuda(address) for address in addresses):
        raise DeviceError("CUDA does not know the surface's memory")
    return addresses


def _is_known_to_cuda(address: int) -> bool:
    attributes = (cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,)
    values = call(cu.cuPointerGetAttributes, len(attributes), attributes, address)
    return bool(values[0])  # the memory type of an unknown address is 0
