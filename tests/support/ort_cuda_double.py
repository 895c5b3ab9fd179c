"""ONNX Runtime's CUDA provider on the simulated GPU: the CPU provider, queued on the stream that it was given."""

import inspect
from functools import partial

import onnxruntime as ort

from tests.support import libcuda
from tests.support.tensorrt_double import run_on_device

_RealSession = ort.InferenceSession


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

    def get_providers(self):
        return [*(self._cuda if self.starts else ()), "CPUExecutionProvider"]

    def io_binding(self):
        return _Binding()

    def run_with_iobinding(self, binding, run_options):
        gpu, stream = libcuda.gpu, int(self._cuda["CUDAExecutionProvider"]["user_compute_stream"])

        def network(images):
            outputs = self.run(["logits", "distances"], {"images": images})
            assert [one.dtype for one in outputs] == [binding.dtypes["logits"], binding.dtypes["distances"]]
            return outputs

        with gpu.lock:
            gpu.forbid_during_capture()
            tensors = binding.shapes, binding.dtypes, binding.addresses
            gpu.enqueue(stream, partial(run_on_device, network, *tensors, gpu.context))


def install(monkeypatch):
    monkeypatch.setattr(ort, "InferenceSession", _CudaSession)
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"])
    return _CudaSession
