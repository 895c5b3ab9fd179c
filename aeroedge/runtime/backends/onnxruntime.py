"""ONNX Runtime, on the CPU or through its CUDA provider."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime as ort

from aeroedge.core.contract import DISTANCES, IMAGES, LOGITS, Contract
from aeroedge.core.errors import DeviceError, ModelError, first_line
from aeroedge.runtime.backends.base import HostNetwork

_CUDA_PROVIDER = "CUDAExecutionProvider"
_LOG_ONLY_FATAL = 4


def open_session(model: bytes, provider: Any = "CPUExecutionProvider") -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = _LOG_ONLY_FATAL  # failures come back as exceptions
    # Our Q/DQ pairs are placed for TensorRT. If they are not fused, every machine computes them alike.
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
    takes_fp16 = session.get_inputs()[0].type == "tensor(float16)"
    input_dtype = np.float16 if takes_fp16 else np.float32

    def run(images: np.ndarray) -> list[np.ndarray]:
        return session.run([LOGITS, DISTANCES], {IMAGES: images.astype(input_dtype, copy=False)})

    return run


class OrtCudaNetwork:
    capturable = False  # it allocates and synchronises as it sees fit

    def __init__(self, model: bytes, contract: Contract, ordinal: int) -> None:
        if _CUDA_PROVIDER not in ort.get_available_providers():
            raise DeviceError(
                "The installed ONNX Runtime has no CUDA provider. Replace it: "
                "pip uninstall onnxruntime && pip install onnxruntime-gpu"
            )
        self._model = model
        self._contract = contract
        self._ordinal = ordinal
        # By stream. Only these hold on to them, so that `close` frees them.
        self._sessions: dict[int, Any] = {}
        self._bindings: dict[int, Any] = {}

    def bind(self, addresses: dict[str, int], stream: int) -> Callable[[], None]:
        provider_options = {"device_id": self._ordinal, "user_compute_stream": str(stream)}
        session = open_session(self._model, (_CUDA_PROVIDER, provider_options))
        if _CUDA_PROVIDER not in session.get_providers():  # it only warns, and would run on the CPU
            raise DeviceError(
                "ONNX Runtime's CUDA provider did not start. Install the CUDA and cuDNN versions that its "
                "onnxruntime-gpu wheel was built for, or use the tensorrt backend."
            )
        binding = session.io_binding()
        for name, shape in self._contract.shapes.items():
            bind_tensor = binding.bind_input if name == IMAGES else binding.bind_output
            element_type = self._contract.dtypes[name].type
            bind_tensor(name, "cuda", self._ordinal, element_type, list(shape), addresses[name])
        self._sessions[stream] = session
        self._bindings[stream] = binding
        run_options = ort.RunOptions()
        run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")

        def enqueue() -> None:
            self._sessions[stream].run_with_iobinding(self._bindings[stream], run_options)

        return enqueue

    def close(self) -> None:
        self._bindings.clear()
        self._sessions.clear()
