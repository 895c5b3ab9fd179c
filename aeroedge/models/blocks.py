"""The convolutional blocks of both detectors. Equation numbers are those of the Aero-YOLO26 paper.

The layers' attribute names are the keys in checkpoints, so they cannot change.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Conv(nn.Module):
    """Convolution, batch norm and SiLU, padded so that only the stride changes the size."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int = 1,
        stride: int = 1,
        groups: int = 1,
        activate: bool = True,
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel, stride, padding=kernel // 2, groups=groups, bias=False)
        self.norm: nn.Module = nn.BatchNorm2d(out_channels, eps=1e-3)
        self.activate = activate

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.conv(x))
        return F.silu(x) if self.activate else x

    def fold_norm(self) -> None:
        """For inference: fold the batch norm into the convolution."""
        if isinstance(self.norm, nn.BatchNorm2d):
            self.conv = nn.utils.fuse_conv_bn_eval(self.conv, self.norm)
            self.norm = nn.Identity()


class GhostConv(nn.Module):
    """A convolution makes half of the outputs, and a depthwise 5x5 derives the other half from those."""

    def __init__(self, in_channels: int, out_channels: int, kernel: int) -> None:
        super().__init__()
        half = out_channels // 2
        self.intrinsic = Conv(in_channels, half, kernel)
        self.cheap = Conv(half, half, kernel=5, groups=half)

    def forward(self, x: Tensor) -> Tensor:
        intrinsic = self.intrinsic(x)
        return torch.cat([intrinsic, self.cheap(intrinsic)], dim=1)


def channel_means(x: Tensor) -> Tensor:
    """Global average pooling, to (batch, channels, 1, 1)."""
    if x.requires_grad:
        # This form keeps the gradient channels last. In any other layout it slows every layer that it reaches.
        return x.permute(0, 2, 3, 1).mean(dim=(1, 2))[..., None, None]
    return x.mean(dim=(2, 3), keepdim=True)


class EECA(nn.Module):
    """Equation 1: each channel is gated by the means of itself and its six neighbours."""

    def __init__(self) -> None:
        super().__init__()
        # A 1-D convolution, written as a 2-D one since every runtime has those.
        self.across_channels = nn.Conv2d(1, 1, kernel_size=(7, 1), padding=(3, 0), bias=False)

    def forward(self, x: Tensor) -> Tensor:
        means = channel_means(x).transpose(1, 2)  # (batch, 1, channels, 1)
        gate = self.across_channels(means).transpose(1, 2).sigmoid()
        return x * gate


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def bottleneck(channels: int, hidden_channels: int) -> nn.Module:
    return Residual(Conv(channels, hidden_channels, kernel=3), Conv(hidden_channels, channels, kernel=3))


def ghost_bottleneck(channels: int, ghost: bool = True, eeca: bool = True) -> nn.Module:
    """Equation 2. With both switches off it is YOLO's plain bottleneck."""
    if not (ghost or eeca):
        return bottleneck(channels, channels)
    conv = GhostConv if ghost else Conv
    layers: list[nn.Module] = [conv(channels, channels, kernel=1), conv(channels, channels, kernel=3)]
    if eeca:
        layers.append(EECA())
    return Residual(*layers)


class CSPBlock(nn.Module):
    """A 1x1, a chain of units, and a 1x1 over every unit's output: the cross-stage shape of C2f, C3k2 and A2C2f.

    The last 1x1 also takes a branch that skips the chain, if `bypass`; and the chain's input, if `concat_input`.
    The bypass and that input come from two convolutions, and not one that is split, which spares every runtime a copy.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_channels: int,
        units: list[nn.Module],
        *,
        bypass: bool,
        concat_input: bool,
    ) -> None:
        super().__init__()
        branch_count = int(bypass) + int(concat_input) + len(units)
        self.bypass = Conv(in_channels, hidden_channels) if bypass else None
        self.enter = Conv(in_channels, hidden_channels)
        self.units = nn.ModuleList(units)
        self.leave = Conv(branch_count * hidden_channels, out_channels)
        self.concat_input = concat_input

    def forward(self, x: Tensor) -> Tensor:
        branches = []
        if self.bypass is not None:
            branches.append(self.bypass(x))
        x = self.enter(x)
        if self.concat_input:
            branches.append(x)
        for unit in self.units:
            x = unit(x)
            branches.append(x)
        return self.leave(torch.cat(branches, dim=1))


def c2f_ghost_eca(in_channels: int, out_channels: int, depth: int, ghost: bool = True, eeca: bool = True) -> CSPBlock:
    """Equations 4 to 6."""
    hidden_channels = out_channels // 2
    units = [ghost_bottleneck(hidden_channels, ghost, eeca) for _ in range(depth)]
    return CSPBlock(in_channels, out_channels, hidden_channels, units, bypass=True, concat_input=False)


def c3k(channels: int) -> CSPBlock:
    half = channels // 2
    unit = nn.Sequential(bottleneck(half, half), bottleneck(half, half))
    return CSPBlock(channels, channels, half, [unit], bypass=True, concat_input=False)


def c3k2(
    in_channels: int, out_channels: int, hidden_channels: int, make_unit: Callable[[int], nn.Module] | None = None
) -> CSPBlock:
    """Its one unit is a bottleneck, unless `make_unit` makes another from its number of channels."""
    unit = make_unit(hidden_channels) if make_unit else bottleneck(hidden_channels, hidden_channels // 2)
    return CSPBlock(in_channels, out_channels, hidden_channels, [unit], bypass=True, concat_input=True)


class SPPF(nn.Module):
    """Equations 7 to 11. SlimSPPF pools half of the channels; the paper's baseline pools them all."""

    _POOLS = 3

    def __init__(self, channels: int, slim: bool = True) -> None:
        super().__init__()
        hidden_channels = channels // 2 if slim else channels
        self.enter = Conv(channels, hidden_channels)
        self.leave = Conv((1 + self._POOLS) * hidden_channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        pooled = [self.enter(x)]
        for _ in range(self._POOLS):
            pooled.append(F.max_pool2d(pooled[-1], kernel_size=5, stride=1, padding=2))
        return self.leave(torch.cat(pooled, dim=1))
