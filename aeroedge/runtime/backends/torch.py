"""The engine's graph run by PyTorch, operator by operator.

It is a second opinion on ONNX Runtime, computes FP16 in FP16, and lets the CUDA pipeline run on a GPU without TensorRT.
It reads the graph and not the module that it came from, so an engine folder never has to carry code.
"""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import torch

from aeroedge.core.contract import DISTANCES, IMAGES, LOGITS, Contract
from aeroedge.core.errors import DeviceError, ModelError
from aeroedge.runtime.backends.base import HostNetwork
from aeroedge.runtime.backends.torch_operators import OPERATORS, PLAIN_INPUTS


class TorchGraph:
    def __init__(self, model: bytes, device: str, operators: Mapping[str, Callable[..., Any]] = OPERATORS) -> None:
        self._operators = operators
        graph = onnx.load_from_string(model).graph
        if unknown := sorted({node.op_type for node in graph.node} - OPERATORS.keys()):
            raise ModelError(f"The torch backend has no {', '.join(unknown)}. Use the onnxruntime or tensorrt backend.")
        takes_half = graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
        self._input_dtype = torch.float16 if takes_half else torch.float32
        arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        last_use = {name: position for position, node in enumerate(graph.node) for name in node.input}
        self._steps = []
        for position, node in enumerate(graph.node):
            # Shapes and axes become Python values: reading them off the GPU would synchronise, and end a capture.
            first_plain = PLAIN_INPUTS.get(node.op_type, len(node.input))
            constants = {
                name: arrays[name].tolist() if index >= first_plain else torch.tensor(arrays[name], device=device)
                for index, name in enumerate(node.input)
                if name in arrays
            }
            attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
            spent = {name for name in node.input if last_use[name] == position} - {LOGITS, DISTANCES}
            self._steps.append((node.op_type, list(node.input), list(node.output), constants, attributes, spent))

    @torch.inference_mode()
    def __call__(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.run({IMAGES: images.to(self._input_dtype)})

    def run(self, given: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """`given` holds the images, and any tensors that stand in for the graph's weights."""
        live = dict(given)
        for op, inputs, outputs, constants, attributes, spent in self._steps:
            result = self._operators[op](*(live.get(name, constants.get(name)) for name in inputs), **attributes)
            live.update(zip(outputs, result if isinstance(result, tuple) else [result], strict=True))
            for name in spent:
                live.pop(name, None)
        return live[LOGITS], live[DISTANCES]


def cpu_network(model: bytes) -> HostNetwork:
    graph = TorchGraph(model, "cpu")

    def run(images: np.ndarray) -> list[np.ndarray]:
        return [output.numpy() for output in graph(torch.from_numpy(images))]

    return run


class TorchCudaNetwork:
    capturable = True

    def __init__(self, model: bytes, contract: Contract, ordinal: int) -> None:
        if not torch.cuda.is_available():
            raise DeviceError(f"PyTorch {torch.__version__} cannot use the GPU. Install a CUDA build of PyTorch.")
        self._device, self._contract = f"cuda:{ordinal}", contract
        self._graph: Any = TorchGraph(model, self._device)
        torch.cuda.synchronize(self._device)  # the weights were uploaded on torch's stream, not ours
        self._pools: dict[int, Any] = {}

    def bind(self, addresses: dict[str, int], stream: int) -> Callable[[], None]:
        images, logits, distances = (self._view(name, addresses[name]) for name in (IMAGES, LOGITS, DISTANCES))
        torch_stream = torch.cuda.ExternalStream(stream, self._device)
        # A captured graph goes on using the addresses of torch's temporaries. A pool of its own keeps them from
        # being given to other tensors or back to the driver.
        self._pools[stream] = torch.cuda.MemPool()

        def enqueue() -> None:
            with torch.cuda.stream(torch_stream), torch.cuda.use_mem_pool(self._pools[stream], self._device):
                for buffer, output in zip((logits, distances), self._graph(images), strict=True):
                    buffer.copy_(output)

        return enqueue

    def _view(self, name: str, address: int) -> torch.Tensor:
        shape, dtype = self._contract.shapes[name], self._contract.dtypes[name]
        interface = {"shape": shape, "typestr": dtype.str, "data": (address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self._device)

    def close(self) -> None:
        self._graph = None
        torch._C._cuda_clearCublasWorkspaces()  # torch keeps 32 MB for each stream that it has seen, for ever
        self._pools.clear()
