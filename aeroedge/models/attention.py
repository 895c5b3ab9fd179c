"""AeroLight's attention: YOLOv12's area attention in the backbone, and Dynamic Feature Fusion in the neck."""

from torch import Tensor, nn
from torch.nn import functional as F

from aeroedge.models.blocks import Conv, CSPBlock, Residual, c3k, channel_means

_CHANNELS_PER_HEAD = 32
_GATE_REDUCTION = 8  # how many times fewer channels a gate has inside


class AreaAttention(nn.Module):
    """Self-attention within each of `areas` equal runs of cells, in row-major order: bands across the picture."""

    def __init__(self, channels: int, areas: int) -> None:
        super().__init__()
        self.query_key = Conv(channels, 2 * channels, activate=False)
        self.value = Conv(channels, channels, activate=False)
        self.position = Conv(channels, channels, kernel=7, groups=channels, activate=False)
        self.project = Conv(channels, channels, activate=False)
        self.areas = areas

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        value = self.value(x)
        query, key = self._split_heads(self.query_key(x)).chunk(2, dim=1)
        attended = F.scaled_dot_product_attention(query, key, self._split_heads(value))
        channels_last = attended.transpose(1, 2).reshape(batch, height, width, channels)
        return self.project(channels_last.permute(0, 3, 1, 2) + self.position(value))

    def _split_heads(self, x: Tensor) -> Tensor:
        """From (batch, channels, height, width) to (batch * areas, heads, cells of an area, channels of a head)."""
        batch, channels = x.shape[:2]
        heads = channels // _CHANNELS_PER_HEAD
        channels_last = x.permute(0, 2, 3, 1)
        return channels_last.reshape(batch * self.areas, -1, heads, _CHANNELS_PER_HEAD).transpose(1, 2)


def _attention_block(channels: int, areas: int) -> nn.Module:
    # The MLP runs second and is made first. Making it second would change the weights that a seed gives.
    mlp = Residual(Conv(channels, 2 * channels), Conv(2 * channels, channels, activate=False))
    attention = Residual(AreaAttention(channels, areas))
    return nn.Sequential(attention, mlp)


def a2c2f(in_channels: int, out_channels: int, depth: int = 1, areas: int | None = None) -> CSPBlock:
    """Without `areas` its units are convolutional, as in YOLOv12's neck."""
    hidden_channels = out_channels // 2

    def make_unit() -> nn.Module:
        if areas is None:
            return c3k(hidden_channels)
        return nn.Sequential(_attention_block(hidden_channels, areas), _attention_block(hidden_channels, areas))

    units = [make_unit() for _ in range(depth)]
    return CSPBlock(in_channels, out_channels, hidden_channels, units, bypass=False, concat_input=True)


class DFF(nn.Module):
    """Dynamic Feature Fusion. It merges two concatenated maps, and applies a channel and a spatial gate in parallel."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        gate_channels = out_channels // _GATE_REDUCTION
        self.merge = nn.Sequential(
            Conv(in_channels, out_channels // 2),
            Conv(out_channels // 2, out_channels, kernel=3),
        )
        self.channel_gate = nn.Sequential(
            nn.Conv2d(out_channels, gate_channels, kernel_size=1),
            nn.SiLU(),
            nn.Conv2d(gate_channels, out_channels, kernel_size=1),
            nn.Sigmoid(),
        )
        self.spatial_gate = nn.Sequential(
            Conv(out_channels, gate_channels),
            nn.Conv2d(gate_channels, 1, kernel_size=3, padding=1),
            nn.Sigmoid(),
        )

    def forward(self, concatenated: Tensor) -> Tensor:
        x = self.merge(concatenated)
        return x * self.channel_gate(channel_means(x)) * self.spatial_gate(x)
