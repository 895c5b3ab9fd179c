"""A `libcuda.so.1` for the real cuda-bindings to load. It forwards every call to the current SimulatedGpu."""

import ctypes
import traceback
from functools import cache

from tests.support.native import compile_library
from tests.support.simulated_gpu import CudaError, SimulatedGpu

_SHIM = """
extern "C" {
void* (*resolve)(const char*);
int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int* status) {
    *function = resolve(name);
    if (status) *status = !*function;
    return 0;
}
int cuGetExportTable(const void**, const void*) { return 801; }  // NVRTC 12.9 and later ask, for their cache
int cuInit(unsigned flags) { return ((int (*)(unsigned))resolve("cuInit"))(flags); }
}
"""
_UNKNOWN_ERROR = 999
_callbacks = {}
gpu = None


def _forward(name, *arguments):
    try:
        with gpu.lock:
            gpu.calls[name] += 1
            if name in gpu.failing:
                raise CudaError(gpu.failing[name])
            getattr(gpu, name)(*arguments)
    except CudaError as error:
        return error.code
    except BaseException:  # it cannot cross into C, so the test's fixture reports it
        gpu.violations.append(traceback.format_exc())
        return _UNKNOWN_ERROR
    return 0


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
def _resolve(symbol):
    name = symbol.decode()
    if not hasattr(SimulatedGpu, name):
        return None
    if name not in _callbacks:
        method = getattr(SimulatedGpu, name)
        parameters = method.__code__.co_varnames[1 : method.__code__.co_argcount]
        types = [method.__annotations__.get(parameter, ctypes.c_uint64) for parameter in parameters]
        _callbacks[name] = ctypes.CFUNCTYPE(ctypes.c_int, *types)(lambda *arguments: _forward(name, *arguments))
    return ctypes.cast(_callbacks[name], ctypes.c_void_p).value


@cache
def _load():
    library = ctypes.CDLL(compile_library("libcuda.so.1", _SHIM), ctypes.RTLD_GLOBAL)
    ctypes.c_void_p.in_dll(library, "resolve").value = ctypes.cast(_resolve, ctypes.c_void_p).value


def plug_in(simulated):
    """From now on, this process has that GPU."""
    global gpu
    gpu = simulated
    _load()
    return simulated
