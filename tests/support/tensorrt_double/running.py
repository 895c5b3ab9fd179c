"""Loading and running a plan: its graph, in ONNX Runtime with FP16 rounding."""

import json
import weakref

import numpy as np
import onnx

from aeroedge.compiler.rewrites.fp16 import with_explicit_rounding
from aeroedge.runtime.backends.onnxruntime import cpu_network
from tests.support import libcuda
from tests.support.device_network import run_on_device
from tests.support.plan_rules import with_fault
from tests.support.simulated_gpu import CudaError
from tests.support.tensorrt_double import vetting
from tests.support.tensorrt_double.vetting import Checked, IHostMemory, fail


def stamp():
    return f"{vetting.trt.__version__} {libcuda.gpu.capability}\n".encode()


class Runtime(Checked):
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, plan):
        if not plan.startswith(stamp()):
            return fail(self._logger, "Serialization assertion failed")
        settings, model = plan.removeprefix(stamp()).split(b"\n", 1)
        return ICudaEngine(self, onnx.load_from_string(model), json.loads(settings))


class ICudaEngine(Checked):
    def __init__(self, runtime, model, settings):
        self._runtime, self._cuda_context, self._settings = weakref.ref(runtime), libcuda.gpu.context, settings
        types = {tensor.name: tensor.type.tensor_type for tensor in (*model.graph.input, *model.graph.output)}
        self._shapes = {name: tuple(side.dim_value for side in one.shape.dim) for name, one in types.items()}
        self._dtypes = {name: onnx.helper.tensor_dtype_to_np_dtype(one.elem_type) for name, one in types.items()}
        self._layers = _described_layers(model)
        self._run = with_fault(cpu_network(with_explicit_rounding(model).SerializeToString()), settings["fault"])

    def get_tensor_shape(self, name):
        return self._shapes[name]

    def get_tensor_dtype(self, name):
        return vetting.trt.DataType.HALF if self._dtypes[name] == np.float16 else vetting.trt.DataType.FLOAT

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, runtime_config=None):
        assert libcuda.gpu.context == self._cuda_context
        if self._settings["fault"] == "no memory to run":
            return fail(self._runtime()._logger, "Cuda Runtime (out of memory)")
        cache = runtime_config and runtime_config._cache()
        if vetting.trt.is_rtx and not (cache and cache._kernels):
            vetting.trt.kernel_compilations += 1
            if cache:
                cache._kernels = b"kernels for " + libcuda.gpu.name.encode()
        return IExecutionContext(self)

    def create_engine_inspector(self):
        return EngineInspector(self._layers if self._settings["detailed"] else [one["Name"] for one in self._layers])


def _described_layers(model):
    """The convolutions, in the inspector's words."""
    dequantized = {node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    half = {tensor.name for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT16}

    def described(node):
        kind = "Int8" if node.input[0] in dequantized else "FP16" if node.input[1] in half else "FP32"
        tensor = {"Name": node.input[0], "Format/Datatype": f"Channel major {kind} format"}
        return {"Name": node.name, "LayerType": "CaskConvolution", "Inputs": [tensor], "Outputs": []}

    return [described(node) for node in model.graph.node if node.op_type == "Conv"]


class EngineInspector(Checked):
    def __init__(self, layers):
        self._layers = layers

    def get_engine_information(self, format):
        return json.dumps({"Layers": self._layers}) if format.name == "JSON" else "Layers:"


class IRuntimeCache(Checked):
    _kernels = b""

    def deserialize(self, blob):
        self._kernels = blob if blob.endswith(libcuda.gpu.name.encode()) else b""
        return bool(self._kernels)

    def serialize(self):
        return IHostMemory(self._kernels)


class IRuntimeConfig(Checked):
    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = weakref.ref(cache)  # only borrowed
        return True


class IExecutionContext(Checked):
    def __init__(self, engine):
        self._engine, self._addresses, self._streams = weakref.ref(engine), {}, set()

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return name in self._engine()._shapes and memory % 256 == 0

    def execute_async_v3(self, stream_handle):
        gpu, alive, addresses = libcuda.gpu, weakref.ref(self), dict(self._addresses)
        with gpu.lock:
            assert stream_handle > 2, "the default stream synchronises with everything"
            assert gpu.context == self._engine()._cuda_context and addresses.keys() == self._engine()._shapes.keys()
            assert self._streams <= {stream_handle}, "a context's scratch memory serves one stream at a time"
            try:
                if (
                    not self._streams or vetting.trt.uncapturable or self._engine()._settings["allocates"]
                ):  # the first run allocates
                    gpu.forbid_during_capture()
            except CudaError:
                return False
            self._streams.add(stream_handle)

            def work():
                engine = alive() and alive()._engine()
                assert engine and engine._runtime(), "destroyed while in use"
                run_on_device(engine._run, engine._shapes, engine._dtypes, addresses, engine._cuda_context)

            gpu.enqueue(stream_handle, work)
            if profiler := vars(self).get("profiler"):
                gpu.forbid_during_capture()
                for position, layer in enumerate(self._engine()._layers):
                    profiler._call("IProfiler", "report_layer_time", layer["Name"], 0.001 * (position + 1))
        return True
