"""ONNX Runtime's CUDA provider on the simulated GPU: the CPU provider, queued on the stream that it was given."""

import inspect
from functools import partial

import numpy as np
import onnx
import onnxruntime as ort

from aeroedge.compiler.rewrites.fp16 import with_explicit_rounding
from aeroedge.runtime.backends.onnxruntime import cpu_network
from tests.support import libcuda
from tests.support.device_network import run_on_device

_RealSession = ort.InferenceSession
_DTYPES = {"tensor(float)": np.dtype(np.float32), "tensor(float16)": np.dtype(np.float16)}


class _Binding:
    def __init__(self):
        self.shapes, self.dtypes, self.addresses = {}, {}, {}

    def _bind(self, real, *args):
        given = inspect.signature(real).bind(self, *args).arguments
        assert (given["device_type"], given["device_id"]) == ("cuda", 0)
        self.shapes[given["name"]], self.addresses[given["name"]] = tuple(given["shape"]), given["buffer_ptr"]
        self.dtypes[given["name"]] = given["element_type"]

    def bind_input(self, *args):
        self._bind(ort.IOBinding.bind_input, *args)

    def bind_output(self, *args):
        self._bind(ort.IOBinding.bind_output, *args)


class _CudaSession(_RealSession):
    starts = True

    def __init__(self, *args, providers=(), **kwargs):
        super().__init__(*args, providers=["CPUExecutionProvider"], **kwargs)
        self._cuda = dict(provider for provider in providers if isinstance(provider, tuple))
        if self._cuda:  # the CPU provider of 1.23 computes Q/DQ between FP16 layers wrongly
            self._rounding = cpu_network(with_explicit_rounding(onnx.load_from_string(args[0])).SerializeToString())

    def get_providers(self):
        return [*(self._cuda if self.starts else ()), "CPUExecutionProvider"]

    def io_binding(self):
        return _Binding()

    def run_with_iobinding(self, binding, run_options):
        gpu, stream = libcuda.gpu, int(self._cuda["CUDAExecutionProvider"]["user_compute_stream"])

        for tensor in (*self.get_inputs(), *self.get_outputs()):
            assert binding.dtypes[tensor.name] == _DTYPES[tensor.type]

        with gpu.lock:
            gpu.forbid_during_capture()
            tensors = binding.shapes, binding.dtypes, binding.addresses
            gpu.enqueue(stream, partial(run_on_device, self._rounding, *tensors, gpu.context))


def install(monkeypatch):
    monkeypatch.setattr(ort, "InferenceSession", _CudaSession)
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"])
    return _CudaSession
