"""Other libraries' GPU arrays, made with the driver API alone, so that they work on a real or a simulated GPU."""

import numpy as np
from cuda.bindings import driver as cu

from aeroedge.runtime.cuda.driver import call, current, new_stream
from aeroedge.runtime.cuda.memory import device_memory

LEGACY_STREAM = 1


class _Upload:
    """Pixels whose upload is only queued: whoever reads them without waiting for `stream` gets garbage."""

    def __init__(self, owner, context, pixels, row_padding, own_stream):
        self.context, self.shape = context, pixels.shape
        row_bytes = pixels[0].size
        rows = np.zeros((len(pixels), row_bytes + row_padding), np.uint8)
        rows[:, :row_bytes] = pixels.reshape(len(pixels), -1)
        self.strides = (rows.shape[1], *np.ascontiguousarray(pixels).strides[1:])
        owner.callback(call, cu.cuCtxPopCurrent)
        with current(context):
            self.address = device_memory(owner, rows.size)
            self.stream = new_stream(owner) if own_stream else LEGACY_STREAM
            call(cu.cuMemcpyHtoDAsync, self.address, rows.ctypes.data, rows.size, self.stream)
        owner.callback(call, cu.cuStreamSynchronize, self.stream)
        owner.callback(call, cu.cuCtxPushCurrent, context)

    def interface(self):
        data = self.address, False
        return {"shape": self.shape, "strides": self.strides, "typestr": "|u1", "data": data, "version": 3}


class InterfaceArray(_Upload):
    """Like CuPy's, which names its stream, or like PyCUDA's, which uses the default one and names none."""

    def __init__(self, owner, context, pixels, row_padding=0, names_stream=True):
        super().__init__(owner, context, pixels, row_padding, names_stream)
        self.__cuda_array_interface__ = self.interface() | {"stream": self.stream if names_stream else None}


class DlpackArray(_Upload):
    """Like torch's: the producer makes the consumer's stream wait. NumPy writes the capsule, never reading the data."""

    def __init__(self, owner, context, pixels, row_padding=0):
        super().__init__(owner, context, pixels, row_padding, own_stream=True)
        self.__array_interface__ = self.interface()

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        with current(self.context):
            event = call(cu.cuEventCreate, 0)
            call(cu.cuEventRecord, event, self.stream)
            call(cu.cuStreamWaitEvent, stream, event, 0)
            call(cu.cuEventDestroy, event)
        return np.asarray(self).__dlpack__()
