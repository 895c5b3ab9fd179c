"""A Jetson's NVMM buffer as a Frame that CUDA reads in place.

Such a buffer holds an NvBufSurface, which describes the pixels. The structures below are the leading fields of
nvbufsurface.h, which agree from its 2023 edition to its 2026 one. They are still checked against the caps and CUDA.
"""

import ctypes
import weakref
from contextlib import ExitStack
from ctypes import c_int, c_uint32, c_void_p
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from aeroedge.core.errors import DeviceError
from aeroedge.core.frame import ColorMatrix, Frame, plane_shapes
from aeroedge.runtime.cuda.arrays import View
from aeroedge.runtime.cuda.driver import call, current, release
from aeroedge.video.gstreamer import MappedBuffer

LIBRARY = "libnvbufsurface.so.1.0.0"
_MEMORY_TYPE = (cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,)
_PITCH_LINEAR, _SURFACE_ARRAY = 0, (0, 4)  # on a Jetson, the default kind of memory is a surface array
_NV12_COLOURS: dict[int, tuple[ColorMatrix, bool]] = {
    6: ("bt601", False),
    7: ("bt601", True),
    33: ("bt709", False),
    34: ("bt709", True),
}


class _Parameters(ctypes.Structure):
    _fields_ = (
        *((name, c_uint32) for name in ("width", "height", "pitch", "colour_format", "layout")),
        ("descriptor", ctypes.c_uint64),
        ("size", c_uint32),
        ("data", c_void_p),
        ("plane_count", c_uint32),
        *((name, c_uint32 * 4) for name in ("widths", "heights", "pitches", "offsets", "sizes", "pixel_sizes")),
        ("reserved", c_void_p * 16),
        ("cpu_addresses", c_void_p * 4),
        ("egl_image", c_void_p),
    )


class _Surface(ctypes.Structure):
    _fields_ = (
        *((name, c_uint32) for name in ("gpu", "batch_size", "filled")),
        ("is_contiguous", ctypes.c_bool),
        ("memory_type", c_int),
        ("parameters", ctypes.POINTER(_Parameters)),
    )


class SurfaceReader:
    """Raises DeviceError wherever this board differs from what is expected, so that its caller can copy instead."""

    def __init__(self, context: int) -> None:
        self._context = context
        try:
            self._library = ctypes.CDLL(LIBRARY)
        except OSError as error:
            raise DeviceError(str(error)) from error

    def __call__(self, sample: Any) -> Frame:
        caps, mapped = sample.get_caps().get_structure(0), MappedBuffer(sample.get_buffer())
        size_hw = caps.get_value("height"), caps.get_value("width")
        parameters = _checked(mapped, size_hw)
        with current(self._context), ExitStack() as owner:
            owner.callback(lambda: mapped)  # the buffer goes back to its pool last
            if self._library.NvBufSurfaceMapEglImage(c_void_p(mapped.address), 0):
                raise DeviceError("NvBufSurfaceMapEglImage failed; if DISPLAY is set and there is no screen, unset it")
            owner.callback(self._library.NvBufSurfaceUnMapEglImage, c_void_p(mapped.address), 0)
            if not parameters.egl_image:
                raise DeviceError("the surface's EGL image is not where it is expected")
            resource = call(cu.cuGraphicsEGLRegisterImage, parameters.egl_image, 0)
            owner.callback(call, cu.cuGraphicsUnregisterResource, resource)
            addresses = _plane_addresses(call(cu.cuGraphicsResourceGetMappedEglFrame, resource, 0, 0), parameters)
            registration = _Registration(self._context, owner.pop_all())
        planes = tuple(
            SurfacePlane(address, shape, (pitch, *shape[2:], 1), np.dtype(np.uint8), registration)
            for address, shape, pitch in zip(addresses, plane_shapes("nv12", size_hw), parameters.pitches, strict=False)
        )
        return Frame(planes, "nv12", *_NV12_COLOURS[parameters.colour_format])


class _Registration:
    """Undone when the last plane goes. A Detector holds the planes until its kernels have finished."""

    def __init__(self, context: int, owner: ExitStack) -> None:
        self.context = context
        weakref.finalize(self, release, context, owner).atexit = False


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
        pixels, copy = np.empty((-(-self.shape[0] // row_step), *self.shape[1:]), np.uint8), cu.CUDA_MEMCPY2D()
        copy.srcMemoryType, copy.srcDevice = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE, self.address
        copy.dstMemoryType, copy.dstHost = cu.CUmemorytype.CU_MEMORYTYPE_HOST, pixels.ctypes.data
        copy.srcPitch, copy.dstPitch = self.strides[0] * row_step, pixels.strides[0]
        copy.WidthInBytes, copy.Height = pixels.strides[0], len(pixels)
        with current(self.owner.context):
            call(cu.cuMemcpy2DUnaligned, copy)  # the plain call may refuse a pitch that CUDA did not choose
        return pixels


def _checked(mapped: MappedBuffer, size_hw: tuple[int, int]) -> _Parameters:
    """The pointer in the buffer is followed only once the fields before it make sense."""
    surface = _Surface.from_address(mapped.address) if ctypes.sizeof(_Surface) <= mapped.size_bytes < 256 else None
    if not (surface and surface.batch_size == 1 and surface.memory_type in _SURFACE_ARRAY and surface.parameters):
        raise DeviceError("the buffer is not an NvBufSurface of one picture")
    found = surface.parameters[0]
    if (found.height, found.width) != size_hw or (found.heights[0], found.widths[0], found.plane_count) != (
        *size_hw,
        2,
    ):
        raise DeviceError(f"the surface does not match the caps' {size_hw[1]}x{size_hw[0]} NV12")
    if found.layout != _PITCH_LINEAR or min(found.pitches[:2]) < found.width:
        raise DeviceError("the surface is not pitch-linear")
    if found.colour_format not in _NV12_COLOURS:
        raise DeviceError(f"the surface has colour format {found.colour_format}, which is not 8-bit NV12")
    return found


def _plane_addresses(egl: Any, parameters: _Parameters) -> list[int]:
    is_pitched = egl.frameType == cu.CUeglFrameType.CU_EGL_FRAME_TYPE_PITCH
    if not is_pitched or (egl.planeCount, egl.pitch) != (2, parameters.pitches[0]):
        raise DeviceError("CUDA does not see the surface as two pitched planes")
    addresses = egl.frame.pPitch[:2]
    if not all(call(cu.cuPointerGetAttributes, 1, _MEMORY_TYPE, address)[0] for address in addresses):
        raise DeviceError("CUDA does not know the surface's memory")
    return addresses
