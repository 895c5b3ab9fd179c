"""A checkpoint run by PyTorch, between the runtime's own preprocessing and decoding."""

import copy
from collections.abc import Callable

import numpy as np
import torch

from aeroedge.core.contract import DISTANCES, LOGITS
from aeroedge.core.detections import Detections
from aeroedge.core.errors import DeviceError, InputError
from aeroedge.core.option_names import option
from aeroedge.models.checkpoint import Checkpoint
from aeroedge.runtime.backends.base import HostNetwork
from aeroedge.runtime.cpu import host_detector
from aeroedge.runtime.decode import DecodeOptions
from aeroedge.runtime.machine import has_nvidia_gpu


def choose_device(name: str = "auto") -> torch.device:
    """On a machine whose GPU PyTorch cannot use, `auto` is an error: it does not fall back to the CPU unasked."""
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"The device is {name!r}. It must be auto, cpu or cuda; CUDA_VISIBLE_DEVICES picks the GPU.")
    if name == "auto":
        has_gpu = torch.cuda.is_available() or has_nvidia_gpu()
        name = "cuda" if has_gpu else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise DeviceError(
            f"PyTorch {torch.__version__} finds no GPU that it can use. "
            f"Install a CUDA build, or pass {option('device', 'cpu')}."
        )
    return torch.device("cuda", torch.cuda.current_device())


def host_network(checkpoint: Checkpoint, device: torch.device) -> HostNetwork:
    network = copy.deepcopy(checkpoint.network).for_inference().to(device)

    @torch.inference_mode()
    def run(images: np.ndarray) -> list[np.ndarray]:
        on_device = torch.from_numpy(images).to(device, memory_format=torch.channels_last)
        output = network(on_device)
        return [output[name].contiguous().cpu().numpy() for name in (LOGITS, DISTANCES)]

    return run


def checkpoint_detector(
    checkpoint: Checkpoint, options: DecodeOptions, device: torch.device, tile: bool = False
) -> Callable[[np.ndarray], Detections]:
    network = host_network(checkpoint, device)
    return host_detector(network, checkpoint.contract, options, tile)
