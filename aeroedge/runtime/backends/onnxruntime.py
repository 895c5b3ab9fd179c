"""ONNX Runtime, on the CPU or through its CUDA provider."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime as ort

from aeroedge.core.contract import DISTANCES, IMAGES, LOGITS, Contract
from aeroedge.core.errors import DeviceError, ModelError, first_line
from aeroedge.runtime.backends.base import HostNetwork

_CUDA = "CUDAExecutionProvider"


def open_session(model: bytes, provider: Any = "CPUExecutionProvider") -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # failures come back as exceptions
    # Our Q/DQ pairs are placed for TensorRT. Left alone, they mean the same arithmetic on every machine.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    # Idle workers would otherwise spin on the cores that decoding and resizing need between runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        session = ort.InferenceSession(model, options, providers=[provider])
    except Exception as error:  # its error types share no base
        raise ModelError(
            f"ONNX Runtime {ort.__version__} cannot load the model: {first_line(error)}\n"
            "Export it again with standard ONNX operators, at opset 19."
        ) from error
    session.disable_fallback()
    return session


def cpu_network(model: bytes) -> HostNetwork:
    session = open_session(model)
    dtype = np.float16 if session.get_inputs()[0].type == "tensor(float16)" else np.float32
    return lambda images: session.run([LOGITS, DISTANCES], {IMAGES: images.astype(dtype, copy=False)})


class OrtCudaNetwork:
    capturable = False  # it allocates and synchronises as it sees fit

    def __init__(self, model: bytes, contract: Contract, ordinal: int) -> None:
        if _CUDA not in ort.get_available_providers():
            raise DeviceError(
                "The installed ONNX Runtime has no CUDA provider. Replace it: "
                "pip uninstall onnxruntime && pip install onnxruntime-gpu"
            )
        self._model, self._contract, self._ordinal = model, contract, ordinal
        self._bound: dict[int, tuple[Any, Any]] = {}

    def bind(self, addresses: dict[str, int], stream: int) -> Callable[[], None]:
        session = open_session(self._model, (_CUDA, {"device_id": self._ordinal, "user_compute_stream": str(stream)}))
        if _CUDA not in session.get_providers():  # it only warns, and would run on the CPU
            raise DeviceError(
                "ONNX Runtime's CUDA provider did not start. Install the CUDA and cuDNN versions that its "
                "onnxruntime-gpu wheel was built for, or use the tensorrt backend."
            )
        binding = session.io_binding()
        for name, shape in self._contract.shapes.items():
            bind = binding.bind_input if name == IMAGES else binding.bind_output
            bind(name, "cuda", self._ordinal, self._contract.dtypes[name].type, list(shape), addresses[name])
        self._bound[stream] = session, binding
        options = ort.RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")

        def enqueue() -> None:
            session, binding = self._bound[stream]
            session.run_with_iobinding(binding, options)

        return enqueue

    def close(self) -> None:
        self._bound.clear()
