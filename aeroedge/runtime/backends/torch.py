"""The engine's graph run by PyTorch, operator by operator.

It is an independent check of ONNX Runtime, computes FP16 in FP16, and lets the CUDA pipeline run on a GPU without
TensorRT. It reads the graph and not the module that it came from, so an engine folder never has to carry code.
"""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch

from aeroedge.core.contract import DISTANCES, IMAGES, LOGITS, Contract
from aeroedge.core.errors import DeviceError
from aeroedge.runtime.backends.base import HostNetwork
from aeroedge.runtime.backends.torch_operators import OPERATORS, TAKE_PYTHON_VALUES, unsupported


class _Step(NamedTuple):
    """One node of the graph, ready to run."""

    operator: Callable[..., Any]
    inputs: list[str]
    outputs: list[str]
    constants: dict[str, Any]  # those of its inputs that are initializers
    attributes: dict[str, Any]
    last_used: set[str]  # the tensors that no later step reads


class TorchGraph:
    def __init__(self, model: bytes, device: str, operators: Mapping[str, Callable[..., Any]] = OPERATORS) -> None:
        graph = onnx.load_from_string(model).graph
        op_types = {node.op_type for node in graph.node}
        if unknown := sorted(op_types - OPERATORS.keys()):
            raise unsupported(", ".join(unknown))
        takes_fp16 = graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
        self._input_dtype = torch.float16 if takes_fp16 else torch.float32

        initializers = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        last_reader = {name: position for position, node in enumerate(graph.node) for name in node.input}
        self._steps: list[_Step] = []
        for position, node in enumerate(graph.node):
            last_used = {name for name in node.input if last_reader[name] == position}
            step = _Step(
                operator=operators[node.op_type],
                inputs=list(node.input),
                outputs=list(node.output),
                constants=_constants_of(node, initializers, device),
                attributes={attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute},
                last_used=last_used - {LOGITS, DISTANCES},
            )
            self._steps.append(step)

    @torch.inference_mode()
    def __call__(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.run({IMAGES: images.to(self._input_dtype)})

    def run(self, given: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits and distances. `given` holds the images, and any tensors that replace the graph's weights."""
        tensors = dict(given)
        for step in self._steps:
            # An optional input that is left out has an empty name, and so becomes None.
            arguments = [tensors.get(name, step.constants.get(name)) for name in step.inputs]
            result = step.operator(*arguments, **step.attributes)
            results = result if isinstance(result, tuple) else (result,)
            tensors.update(zip(step.outputs, results, strict=True))
            for name in step.last_used:
                tensors.pop(name, None)
        return tensors[LOGITS], tensors[DISTANCES]


def _constants_of(node: onnx.NodeProto, initializers: dict[str, np.ndarray], device: str) -> dict[str, Any]:
    """Shapes and axes become Python values: reading them off the GPU would synchronise, and so end a graph capture."""
    constants: dict[str, Any] = {}
    for index, name in enumerate(node.input):
        if name not in initializers:
            continue
        if index > 0 and node.op_type in TAKE_PYTHON_VALUES:
            constants[name] = initializers[name].tolist()
        else:
            constants[name] = torch.tensor(initializers[name], device=device)
    return constants


def cpu_network(model: bytes) -> HostNetwork:
    graph = TorchGraph(model, "cpu")

    def run(images: np.ndarray) -> list[np.ndarray]:
        logits, distances = graph(torch.from_numpy(images))
        return [logits.numpy(), distances.numpy()]

    return run


class TorchCudaNetwork:
    capturable = True

    def __init__(self, model: bytes, contract: Contract, ordinal: int) -> None:
        if not torch.cuda.is_available():
            raise DeviceError(f"PyTorch {torch.__version__} cannot use the GPU. Install a CUDA build of PyTorch.")
        self._device = f"cuda:{ordinal}"
        self._contract = contract
        self._graph: Any = TorchGraph(model, self._device)
        torch.cuda.synchronize(self._device)  # the weights were uploaded on torch's stream, not ours
        self._pools: dict[int, Any] = {}  # by stream

    def bind(self, addresses: dict[str, int], stream: int) -> Callable[[], None]:
        buffers = {name: self._view(name, address) for name, address in addresses.items()}
        torch_stream = torch.cuda.ExternalStream(stream, self._device)
        # A captured graph goes on using the addresses of torch's temporaries. A pool of its own keeps them from
        # being given to other tensors or back to the driver.
        self._pools[stream] = torch.cuda.MemPool()

        def enqueue() -> None:
            with torch.cuda.stream(torch_stream), torch.cuda.use_mem_pool(self._pools[stream], self._device):
                logits, distances = self._graph(buffers[IMAGES])
                buffers[LOGITS].copy_(logits)
                buffers[DISTANCES].copy_(distances)

        return enqueue

    def _view(self, name: str, address: int) -> torch.Tensor:
        """One of the pipeline's buffers as a torch tensor, with no copy."""
        interface = {
            "shape": self._contract.shapes[name],
            "typestr": self._contract.dtypes[name].str,
            "data": (address, False),  # not read-only
            "version": 2,
        }
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self._device)

    def close(self) -> None:
        self._graph = None
        torch._C._cuda_clearCublasWorkspaces()  # torch keeps 32 MB for each stream that it has seen, for ever
        self._pools.clear()
