"""The parser and the builder. A plan is the graph itself, after the settings that running it needs."""

import json
import weakref

import onnx

from aeroedge.compiler.rewrites.fp16 import to_float16
from tests.support import libcuda
from tests.support.plan_rules import Build, broken_rule
from tests.support.tensorrt_double import vetting
from tests.support.tensorrt_double.running import stamp
from tests.support.tensorrt_double.vetting import Checked, IHostMemory, fail, log


class ITensor(Checked):
    name = property(lambda self: self._name)

    def __init__(self, name):
        self._name = name
        vars(self)["dtype"] = vetting.trt.DataType.FLOAT  # from 11 on it cannot be set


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
        self._errors = [
            f"no importer for {node.op_type}" for node in graph.node if node.op_type in vetting.trt.unsupported
        ]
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
        strong = 1 << vetting.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED
        assert flags in (0, strong)
        return INetworkDefinition(flags == strong or "FP16" not in vetting.trt.BuilderFlag.__members__)

    def create_builder_config(self):
        return IBuilderConfig()

    def build_serialized_network(self, network, config):
        vetting.trt.builds.append((network, config))
        assert network._parser(), "the parser owns the weights, and must outlive the build"
        assert vetting.trt.is_rtx or config._cache(), "the timing cache must outlive the build"
        log(self._logger, "VERBOSE", f"Timing tactics for {len(network._layers)} layers")
        for warning in vetting.trt.warnings:
            log(self._logger, "WARNING", warning)
        if network._strong and (config._flags & {"FP16", "INT8"} or vetting.trt.fail_strong_typing):
            return fail(self._logger, "Internal error in a strongly typed network")
        if any(layer._node.op_type == "QuantizeLinear" for layer in network._layers):
            assert network._strong or "INT8" in config._flags, "Q/DQ needs the INT8 flag under weak typing"
        model = onnx.load_from_string(network._model) if network._strong else _weakly_typed(network, config)
        fault = vetting.trt.plant(Build.of(model, network._strong))
        if fault == "no memory to build":
            return fail(self._logger, "Cuda Runtime (out of memory)")
        report = config.progress_monitor._call
        report("IProgressMonitor", "phase_start", "Building", None, vetting.trt.build_steps)
        for step in range(vetting.trt.build_steps):
            vetting.trt.on_step(step)
            if not report("IProgressMonitor", "step_complete", "Building", step):
                return None
        report("IProgressMonitor", "phase_finish", "Building")
        settings = {
            "fault": fault,
            "detailed": vars(config).get("profiling_verbosity") == vetting.trt.ProfilingVerbosity.DETAILED,
            "allocates": vetting.trt.is_rtx and "REQUIRE_USER_ALLOCATION" not in config._flags,
        }
        return IHostMemory(stamp() + json.dumps(settings).encode() + b"\n" + model.SerializeToString())


def _weakly_typed(network, config):
    """The worst that the flags allow: every layer that is not pinned runs in FP16."""
    model = onnx.load_from_string(network._model)
    if "FP16" not in config._flags:
        return model
    obeys = any(flag.endswith("_PRECISION_CONSTRAINTS") for flag in config._flags)
    pinned = {
        layer._node.name
        for layer in network._layers
        if obeys and vars(layer).get("precision") == vetting.trt.DataType.FLOAT
    }
    half_ends = [
        tensor.name for tensor in (*network._inputs, *network._outputs) if tensor.dtype == vetting.trt.DataType.HALF
    ]
    return to_float16(model, pinned, half_ends)
