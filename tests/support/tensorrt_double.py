"""TensorRT on the simulated GPU. It runs graphs with ONNX Runtime, and enforces TensorRT's documented rules.

Every name, argument and assignment that reaches it is first held against the real bindings of the version it plays.
"""

import ctypes
import enum
import inspect
import json
import weakref
from importlib.machinery import ModuleSpec
from math import prod
from types import ModuleType

import numpy as np
import onnx

from aeroedge.compiler.rewrites.fp16 import to_float16, with_explicit_rounding
from aeroedge.runtime.backends.onnxruntime import cpu_network
from tests.support import libcuda
from tests.support.plan_rules import Build, broken_rule, with_fault
from tests.support.simulated_gpu import CudaError
from tests.support.tensorrt_api import real_api

_PLAIN_TYPES = {"int": int, "SupportsInt": int, "str": str, "bool": bool, "buffer": bytes, "Buffer": bytes}
trt = None  # the module being played


def _accepts(overload, args, kwargs):
    names = [name for name, _, _ in overload]
    if len(args) > len(names) or not set(kwargs) <= set(names[len(args) :]):
        return False
    given = dict(zip(names, args, strict=False)) | kwargs

    def fits(value, annotation):
        kind = annotation.split(" | ")[0].split(".")[-1].split("::")[-1]
        return isinstance(value, _PLAIN_TYPES.get(kind, ())) or kind in [c.__name__ for c in type(value).__mro__]

    return all(fits(given[name], kind) if name in given else optional for name, kind, optional in overload)


def _checked_call(owner, name, function):
    def call(*args, **kwargs):
        if not any(_accepts(overload, args, kwargs) for overload in trt.api[owner][name]):
            raise TypeError(f"{owner}.{name} of TensorRT {trt.__version__} does not take {args} {kwargs}")
        return function(*args, **kwargs)

    return call


class Checked:
    """Public names are the real class's. The double keeps its own state under names with an underscore."""

    def __getattribute__(self, name):
        owner = type(self).__name__
        if name.startswith("_"):
            return super().__getattribute__(name)
        if name not in trt.api[owner]:
            raise AttributeError(f"{owner} of TensorRT {trt.__version__} has no {name}")
        value = super().__getattribute__(name)
        return _checked_call(owner, name, value) if isinstance(trt.api[owner][name], list) else value

    def __setattr__(self, name, value):
        if not name.startswith("_") and trt.api[type(self).__name__].get(name) != "rw":
            raise AttributeError(f"{type(self).__name__}.{name} cannot be set in TensorRT {trt.__version__}")
        super().__setattr__(name, value)


class Callbacks:
    """A class that the product derives from, and that TensorRT calls."""

    def __init__(self):
        self._initialised = True

    def _call(self, owner, name, *args):
        assert self._initialised, "the base class must be initialised, or the real one crashes"
        assert len(inspect.signature(getattr(self, name)).parameters) == len(trt.api[owner][name][0]) == len(args)
        return getattr(self, name)(*args)


class IProgressMonitor(Callbacks):
    pass


class IProfiler(Callbacks):
    pass


class IHostMemory(bytearray):
    pass


def _log(logger, severity, message):
    logger._call("ILogger", "log", trt.ILogger.Severity[severity], message)


def _fail(logger, message):
    _log(logger, "ERROR", message)


class ITensor(Checked):
    name = property(lambda self: self._name)

    def __init__(self, name):
        self._name = name
        vars(self)["dtype"] = trt.DataType.FLOAT  # from 11 on it cannot be set


class ILayer(Checked):
    name = property(lambda self: self._node.name)
    num_outputs = property(lambda self: len(self._node.output))

    def __init__(self, node):
        self._node, self._output_types = node, {}

    def get_output(self, index):
        return ITensor(self._node.output[index])

    def set_output_type(self, index, dtype):
        self._output_types[index] = dtype


class INetworkDefinition(Checked):
    num_layers = property(lambda self: len(self._layers))
    num_inputs = property(lambda self: len(self._inputs))
    num_outputs = property(lambda self: len(self._outputs))

    def __init__(self, strong):
        self._strong, self._model, self._layers, self._inputs, self._outputs = strong, None, [], [], []

    def get_input(self, index):
        return self._inputs[index]

    def get_output(self, index):
        return self._outputs[index]

    def get_layer(self, index):
        return self._layers[index]


class OnnxParser(Checked):
    num_errors = property(lambda self: len(self._errors))

    def __init__(self, network, logger):
        self._network, self._errors = network, []

    def parse(self, model):
        graph = onnx.load_from_string(model).graph
        self._errors = [f"no importer for {node.op_type}" for node in graph.node if node.op_type in trt.unsupported]
        self._network._model, self._network._layers = model, [ILayer(node) for node in graph.node]
        self._errors += filter(None, [broken_rule(graph)])
        self._network._inputs = [ITensor(tensor.name) for tensor in graph.input]
        self._network._outputs = [ITensor(tensor.name) for tensor in graph.output]
        self._network._parser = weakref.ref(self)
        return not self._errors

    def get_error(self, index):
        return self._errors[index]


class ITimingCache(Checked):
    def __init__(self, saved):
        self._saved = saved

    def serialize(self):
        return IHostMemory((self._saved or libcuda.gpu.name.encode()) + b"+")  # a plus for each build


class IBuilderConfig(Checked):
    def __init__(self):
        self._flags, self._limits, self._cache = set(), {}, None

    def set_flag(self, flag):
        self._flags.add(flag.name)

    def set_memory_pool_limit(self, pool, pool_size):
        self._limits[pool.name] = pool_size

    def create_timing_cache(self, saved):
        return ITimingCache(saved) if not saved or saved.startswith(b"Simulated") else None

    def set_timing_cache(self, cache, ignore_mismatch):
        self._cache = weakref.ref(cache)  # only borrowed
        return ignore_mismatch or cache._saved.rstrip(b"+") in (b"", libcuda.gpu.name.encode())

    def get_timing_cache(self):
        return self._cache()


class Builder(Checked):
    def __init__(self, logger):
        self._logger = logger

    def create_network(self, flags=0):
        strong = 1 << trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED
        assert flags in (0, strong)
        return INetworkDefinition(flags == strong or "FP16" not in trt.BuilderFlag.__members__)

    def create_builder_config(self):
        return IBuilderConfig()

    def build_serialized_network(self, network, config):
        trt.builds.append((network, config))
        assert network._parser(), "the parser owns the weights, and must outlive the build"
        assert trt.is_rtx or config._cache(), "the timing cache must outlive the build"
        _log(self._logger, "VERBOSE", f"Timing tactics for {len(network._layers)} layers")
        for warning in trt.warnings:
            _log(self._logger, "WARNING", warning)
        if network._strong and (config._flags & {"FP16", "INT8"} or trt.fail_strong_typing):
            return _fail(self._logger, "Internal error in a strongly typed network")
        if any(layer._node.op_type == "QuantizeLinear" for layer in network._layers):
            assert network._strong or "INT8" in config._flags, "Q/DQ needs the INT8 flag under weak typing"
        model = onnx.load_from_string(network._model) if network._strong else _weakly_typed(network, config)
        fault = trt.plant(Build.of(model, network._strong))
        if fault == "no memory to build":
            return _fail(self._logger, "Cuda Runtime (out of memory)")
        report = config.progress_monitor._call
        report("IProgressMonitor", "phase_start", "Building", None, trt.build_steps)
        for step in range(trt.build_steps):
            trt.on_step(step)
            if not report("IProgressMonitor", "step_complete", "Building", step):
                return None
        report("IProgressMonitor", "phase_finish", "Building")
        settings = {
            "fault": fault,
            "detailed": vars(config).get("profiling_verbosity") == trt.ProfilingVerbosity.DETAILED,
            "allocates": trt.is_rtx and "REQUIRE_USER_ALLOCATION" not in config._flags,
        }
        return IHostMemory(_stamp() + json.dumps(settings).encode() + b"\n" + model.SerializeToString())


def _weakly_typed(network, config):
    """The worst that the flags allow: every layer that is not pinned runs in FP16."""
    model = onnx.load_from_string(network._model)
    if "FP16" not in config._flags:
        return model
    obeys = any(flag.endswith("_PRECISION_CONSTRAINTS") for flag in config._flags)
    pinned = {
        layer._node.name for layer in network._layers if obeys and vars(layer).get("precision") == trt.DataType.FLOAT
    }
    half_ends = [tensor.name for tensor in (*network._inputs, *network._outputs) if tensor.dtype == trt.DataType.HALF]
    return to_float16(model, pinned, half_ends)


def _stamp():
    return f"{trt.__version__} {libcuda.gpu.capability}\n".encode()


class Runtime(Checked):
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, plan):
        if not plan.startswith(_stamp()):
            return _fail(self._logger, "Serialization assertion failed")
        settings, model = plan.removeprefix(_stamp()).split(b"\n", 1)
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
        return trt.DataType.HALF if self._dtypes[name] == np.float16 else trt.DataType.FLOAT

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, runtime_config=None):
        assert libcuda.gpu.context == self._cuda_context
        if self._settings["fault"] == "no memory to run":
            return _fail(self._runtime()._logger, "Cuda Runtime (out of memory)")
        cache = runtime_config and runtime_config._cache()
        if trt.is_rtx and not (cache and cache._kernels):
            trt.kernel_compilations += 1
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


def run_on_device(network, shapes, dtypes, addresses, context):
    """Run a host network between simulated device buffers."""
    arrays = {}
    for name, shape in shapes.items():
        size = np.dtype(dtypes[name]).itemsize * prod(shape)
        libcuda.gpu.check_reachable(addresses[name], size, context)
        assert not libcuda.gpu.allocation_at(addresses[name]).on_host, "a Jetson's GPU does not cache mapped memory"
        arrays[name] = np.frombuffer((ctypes.c_char * size).from_address(addresses[name]), dtypes[name]).reshape(shape)
    arrays["logits"][:], arrays["distances"][:] = network(arrays["images"])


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
                    not self._streams or trt.uncapturable or self._engine()._settings["allocates"]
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


def play(version):
    """A module that stands in for `tensorrt` at that version, or for `tensorrt_rtx`."""
    global trt
    api = real_api(version)
    trt = ModuleType("tensorrt_rtx" if version == "rtx" else "tensorrt")
    trt.__spec__, trt.__version__, trt.api = ModuleSpec(trt.__name__, None), api["__version__"], api
    trt.is_rtx = version == "rtx"
    for name, members in api.items():
        if isinstance(members, dict) and "enum" in members:
            setattr(trt, name, enum.IntEnum(name, members["enum"]))
    trt.ILogger = type(
        "ILogger", (Callbacks,), {"Severity": enum.IntEnum("Severity", api["ILogger"]["Severity"]["enum"])}
    )
    trt.IProgressMonitor, trt.IProfiler = IProgressMonitor, IProfiler
    for double in (Builder, OnnxParser, Runtime):
        setattr(trt, double.__name__, _checked_call(double.__name__, "__init__", double))
    # What a test may change or look at.
    trt.builds, trt.unsupported, trt.fail_strong_typing, trt.uncapturable = [], (), False, False
    trt.build_steps, trt.on_step = 4, lambda step: None
    trt.warnings, trt.kernel_compilations = [], 0
    trt.plant = lambda build: None  # from a plan_rules.Build to the name of a fault
    return trt
