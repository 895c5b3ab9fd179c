"""A network's size, counted as its paper counts it."""

import torch
from torch import Tensor, nn

from aeroedge.models.catalog import PAPERS_SIZE_HW
from aeroedge.models.network import Network

_NORM_MULTIPLY_ADDS = 4  # for each value
_PROBE_SIDE = 128  # all that is counted grows with the area, but for the channel gates, which are negligible


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def count_gflops(network: Network, size_hw: tuple[int, int] = PAPERS_SIZE_HW) -> float:
    """Convolutions and unfolded batch norms, the teacher's too, at two FLOPs to a multiply-add.

    Attention's own products are left out: that is what gives YOLOv12n the 6.5 GFLOPs that the AeroLight paper states.
    """
    multiply_adds = []

    def count(layer: nn.Module, _: object, output: Tensor) -> None:
        each = layer.weight[0].numel() if isinstance(layer, nn.Conv2d) else _NORM_MULTIPLY_ADDS
        multiply_adds.append(each * output.numel())

    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)]
    hooks = [layer.register_forward_hook(count) for layer in layers]
    with torch.no_grad():
        levels = network.eval().features(torch.zeros(1, 3, _PROBE_SIDE, _PROBE_SIDE))
        for head in filter(None, [network.head, network.teacher]):
            head(levels)
    for hook in hooks:
        hook.remove()
    return 2 * sum(multiply_adds) * (size_hw[0] * size_hw[1] / _PROBE_SIDE**2) / 1e9
