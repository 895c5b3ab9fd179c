"""The convolutional blocks of both detectors. Equation numbers are those of the Aero-YOLO26 paper."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Conv(nn.Module):
    """Convolution, batch norm and SiLU, padded so that only the stride changes the size."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1, activate: bool = True
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
        self.norm: nn.Module = nn.BatchNorm2d(outputs, eps=1e-3)
        self.activate = activate

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.conv(x))
        return F.silu(x) if self.activate else x

    def fold_norm(self) -> None:
        """For inference: the same function as one convolution."""
        if isinstance(self.norm, nn.BatchNorm2d):
            self.conv, self.norm = nn.utils.fuse_conv_bn_eval(self.conv, self.norm), nn.Identity()


class GhostConv(nn.Module):
    """A convolution makes half of the outputs, and a depthwise 5x5 derives the other half from those."""

    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__()
        half = outputs // 2
        self.intrinsic = Conv(inputs, half, kernel)
        self.cheap = Conv(half, half, 5, groups=half)

    def forward(self, x: Tensor) -> Tensor:
        intrinsic = self.intrinsic(x)
        return torch.cat([intrinsic, self.cheap(intrinsic)], 1)


def channel_means(x: Tensor) -> Tensor:
    """(batch, channels, 1, 1)."""
    if x.requires_grad:  # this way round the gradient stays channels last; in any other layout it slows all it reaches
        return x.permute(0, 2, 3, 1).mean((1, 2))[..., None, None]
    return x.mean((2, 3), keepdim=True)


class EECA(nn.Module):
    """Equation 1: each channel is gated by the means of itself and its six neighbours."""

    def __init__(self) -> None:
        super().__init__()
        self.across_channels = nn.Conv2d(1, 1, (7, 1), padding=(3, 0), bias=False)  # 1-D, in the form all runtimes have

    def forward(self, x: Tensor) -> Tensor:
        means = channel_means(x).transpose(1, 2)  # (batch, 1, channels, 1)
        return x * self.across_channels(means).transpose(1, 2).sigmoid()


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def bottleneck(channels: int, hidden: int) -> nn.Module:
    return Residual(Conv(channels, hidden, 3), Conv(hidden, channels, 3))


def ghost_bottleneck(channels: int, ghost: bool = True, eeca: bool = True) -> nn.Module:
    """Equation 2. With both switches off it is YOLO's plain bottleneck."""
    if not (ghost or eeca):
        return bottleneck(channels, channels)
    conv = GhostConv if ghost else Conv
    return Residual(conv(channels, channels, 1), conv(channels, channels, 3), *([EECA()] if eeca else []))


class Chain(nn.Module):
    """1x1, a chain of units, and a 1x1 over every unit's output: the shape of C2f, C3k2 and A2C2f.

    The first 1x1 makes a `bypass` that skips the chain, and the chain's input, which is joined too if `join_input`.
    They are two convolutions and not one that is split, which spares every runtime a copy.
    """

    def __init__(
        self, inputs: int, outputs: int, hidden: int, units: list[nn.Module], *, bypass: bool, join_input: bool
    ) -> None:
        super().__init__()
        self.bypass = Conv(inputs, hidden) if bypass else None
        self.enter = Conv(inputs, hidden)
        self.units = nn.ModuleList(units)
        self.leave = Conv(hidden * (bypass + join_input + len(units)), outputs)
        self.join_input = join_input

    def forward(self, x: Tensor) -> Tensor:
        joined = [self.bypass(x)] if self.bypass else []
        x = self.enter(x)
        if self.join_input:
            joined.append(x)
        for unit in self.units:
            x = unit(x)
            joined.append(x)
        return self.leave(torch.cat(joined, 1))


def c2f_ghost_eca(inputs: int, outputs: int, depth: int, ghost: bool = True, eeca: bool = True) -> Chain:
    """Equations 4 to 6."""
    units = [ghost_bottleneck(outputs // 2, ghost, eeca) for _ in range(depth)]
    return Chain(inputs, outputs, outputs // 2, units, bypass=True, join_input=False)


def c3k(channels: int) -> Chain:
    half = channels // 2
    pair = nn.Sequential(bottleneck(half, half), bottleneck(half, half))
    return Chain(channels, channels, half, [pair], bypass=True, join_input=False)


def c3k2(inputs: int, outputs: int, hidden: int, unit: Callable[[int], nn.Module] | None = None) -> Chain:
    units = [unit(hidden) if unit else bottleneck(hidden, hidden // 2)]
    return Chain(inputs, outputs, hidden, units, bypass=True, join_input=True)


class SPPF(nn.Module):
    """Equations 7 to 11. SlimSPPF pools half of the channels; the paper's baseline pools them all."""

    def __init__(self, channels: int, slim: bool = True) -> None:
        super().__init__()
        hidden = channels // 2 if slim else channels
        self.enter = Conv(channels, hidden)
        self.leave = Conv(4 * hidden, channels)

    def forward(self, x: Tensor) -> Tensor:
        pooled = [self.enter(x)]
        for _ in range(3):
            pooled.append(F.max_pool2d(pooled[-1], 5, 1, 2))
        return self.leave(torch.cat(pooled, 1))
