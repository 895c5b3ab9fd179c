"""A Jetson's camera buffers: NvBufSurfaces over the simulated GPU's memory, and a libnvbufsurface to map them.

The byte offsets are written out, not taken from the product's structures.
"""

import ctypes
import struct

import numpy as np

from tests.support.native import compile_library
from tests.support.simulated_gpu import PRIMARY_CONTEXT, Allocation

PITCH, CHROMA_PITCH = 512, 768
_LIBRARY = """
extern "C" {
int mapped;
static char* parameters(char* surface) { return *(char**)(surface + 24); }
static void*& image(char* surface) { return *(void**)(parameters(surface) + 312); }
int NvBufSurfaceMapEglImage(char* surface, int) { image(surface) = parameters(surface); mapped++; return 0; }
int NvBufSurfaceUnMapEglImage(char* surface, int) { image(surface) = nullptr; mapped--; return 0; }
}
"""


class Surfaces:
    """A file of surfaces that all show one NV12 frame. `changes` overwrites their parameters, by offset."""

    def __init__(self, gpu, frame, count, path, changes=None, frame_type=1):
        self.library = ctypes.CDLL(compile_library("libnvbufsurface.so.1.0.0", _LIBRARY))
        (height, width), (luma, chroma) = frame.size_hw, frame.planes
        self._planes = np.zeros((height, PITCH), np.uint8), np.zeros((height // 2, CHROMA_PITCH), np.uint8)
        self._planes[0][:, :width], self._planes[1][:, :width] = luma, chroma.reshape(-1, width)
        self.addresses = [plane.ctypes.data for plane in self._planes]
        fields = {
            0: width,
            4: height,
            8: PITCH,
            12: 33,
            16: 0,
            48: 2,
            52: width,
            68: height,
            84: PITCH,
            88: CHROMA_PITCH,
        }
        self._parameters = np.zeros((count, 96), np.uint32)
        for offset, value in (fields | (changes or {})).items():
            self._parameters[:, offset // 4] = value
        path.write_bytes(
            b"".join(struct.pack("<III?3xi4xQ32x", 0, 1, 1, False, 4, row.ctypes.data) for row in self._parameters)
        )
        egl_frame = struct.pack("<3Q7I", *self.addresses, 0, width, height, 0, PITCH, 2, 1, frame_type)
        memory = {plane.ctypes.data: Allocation(plane.size, False, PRIMARY_CONTEXT) for plane in self._planes}
        gpu.egl_images = {row.ctypes.data: (egl_frame, memory) for row in self._parameters}

    @property
    def mapped(self):
        return ctypes.c_int.in_dll(self.library, "mapped").value
