"""AeroLight's attention: YOLOv12's area attention in the backbone, and Dynamic Feature Fusion in the neck."""

from torch import Tensor, nn
from torch.nn import functional as F

from aeroedge.models.blocks import Chain, Conv, Residual, c3k, channel_means

HEAD_WIDTH = 32


class AreaAttention(nn.Module):
    """Self-attention within each of `areas` equal runs of cells, in reading order: bands across the picture."""

    def __init__(self, channels: int, areas: int) -> None:
        super().__init__()
        self.query_key = Conv(channels, 2 * channels, activate=False)
        self.value = Conv(channels, channels, activate=False)
        self.position = Conv(channels, channels, 7, groups=channels, activate=False)
        self.project = Conv(channels, channels, activate=False)
        self.areas = areas

    def forward(self, x: Tensor) -> Tensor:
        value = self.value(x)
        query, key = self._heads(self.query_key(x)).chunk(2, 1)
        mixed = F.scaled_dot_product_attention(query, key, self._heads(value))
        batch, channels, height, width = x.shape
        mixed = mixed.transpose(1, 2).reshape(batch, height, width, channels).permute(0, 3, 1, 2)
        return self.project(mixed + self.position(value))

    def _heads(self, x: Tensor) -> Tensor:
        """To (batch * areas, heads, cells of an area, HEAD_WIDTH)."""
        batch, channels = x.shape[:2]
        return x.permute(0, 2, 3, 1).reshape(batch * self.areas, -1, channels // HEAD_WIDTH, HEAD_WIDTH).transpose(1, 2)


def _attention_block(channels: int, areas: int) -> nn.Module:
    mlp = Residual(Conv(channels, 2 * channels), Conv(2 * channels, channels, activate=False))
    return nn.Sequential(Residual(AreaAttention(channels, areas)), mlp)


def a2c2f(inputs: int, outputs: int, depth: int = 1, areas: int | None = None) -> Chain:
    """Without `areas` its units are convolutional, as in YOLOv12's neck."""
    hidden = outputs // 2
    units: list[nn.Module] = [
        nn.Sequential(_attention_block(hidden, areas), _attention_block(hidden, areas)) if areas else c3k(hidden)
        for _ in range(depth)
    ]
    return Chain(inputs, outputs, hidden, units, bypass=False, join_input=True)


class DFF(nn.Module):
    """Two joined maps are merged, then multiplied by a channel gate and a spatial gate, computed side by side."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.merge = nn.Sequential(Conv(inputs, outputs // 2), Conv(outputs // 2, outputs, 3))
        self.channel_gate = nn.Sequential(
            nn.Conv2d(outputs, outputs // 8, 1), nn.SiLU(), nn.Conv2d(outputs // 8, outputs, 1), nn.Sigmoid()
        )
        self.spatial_gate = nn.Sequential(
            Conv(outputs, outputs // 8), nn.Conv2d(outputs // 8, 1, 3, 1, 1), nn.Sigmoid()
        )

    def forward(self, joined: Tensor) -> Tensor:
        x = self.merge(joined)
        return x * self.channel_gate(channel_means(x)) * self.spatial_gate(x)
