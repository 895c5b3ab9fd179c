"""What the doubles of the GPU backends share."""

import ctypes
from math import prod

import numpy as np

from tests.support import libcuda


def run_on_device(network, shapes, dtypes, addresses, context):
    """Run a host network between simulated device buffers."""
    arrays = {}
    for name, shape in shapes.items():
        size = np.dtype(dtypes[name]).itemsize * prod(shape)
        libcuda.gpu.check_reachable(addresses[name], size, context)
        assert not libcuda.gpu.allocation_at(addresses[name]).on_host, "a Jetson's GPU does not cache mapped memory"
        arrays[name] = np.frombuffer((ctypes.c_char * size).from_address(addresses[name]), dtypes[name]).reshape(shape)
    arrays["logits"][:], arrays["distances"][:] = network(arrays["images"])
