"""A network's size, counted as its paper counts it."""

import torch
from torch import Tensor, nn

from aeroedge.models.catalog import PAPERS_SIZE_HW
from aeroedge.models.network import Network

_NORM_MULTIPLY_ADDS = 4  # for each value
_FLOPS_PER_MULTIPLY_ADD = 2
# The count is taken on a small input and scaled by area. Only the channel gates do not grow with it, and they are tiny.
_PROBE_SIDE = 128


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def count_gflops(network: Network, size_hw: tuple[int, int] = PAPERS_SIZE_HW) -> float:
    """Convolutions and unfolded batch norms, the teacher's too.

    Attention's own products are left out: that is what gives YOLOv12n the 6.5 GFLOPs that the AeroLight paper states.
    """
    multiply_adds = []

    def count(layer: nn.Module, _inputs: object, output: Tensor) -> None:
        per_value = layer.weight[0].numel() if isinstance(layer, nn.Conv2d) else _NORM_MULTIPLY_ADDS
        multiply_adds.append(per_value * output.numel())

    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)]
    hooks = [layer.register_forward_hook(count) for layer in layers]
    network.eval()
    with torch.no_grad():
        levels = network.features(torch.zeros(1, 3, _PROBE_SIDE, _PROBE_SIDE))
        network.head(levels)
        if network.teacher is not None:
            network.teacher(levels)
    for hook in hooks:
        hook.remove()
    area_ratio = size_hw[0] * size_hw[1] / _PROBE_SIDE**2
    return _FLOPS_PER_MULTIPLY_ADD * sum(multiply_adds) * area_ratio / 1e9
