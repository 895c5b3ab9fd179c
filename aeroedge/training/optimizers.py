"""MuSGD, AdamW, and the learning rate over a run."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from aeroedge.training.settings import Settings

MOMENTUM = 0.937
MUON_SHARE = 0.2
_NEWTON_SCHULZ, _NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5  # Muon's published coefficients
_NOMINAL_BATCH = 64  # YOLO's weight decay is stated for one step in this many images
_WARM_UP, _LAST_RATE = 0.03, 0.01


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of (n, rows, columns) near 1, and keep their vectors."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class MuSGD(torch.optim.Optimizer):
    """Nesterov SGD. Convolution weights also step along their update made orthogonal, as in Muon."""

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights, rate = group["params"], group["lr"]
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
            velocities = [self.state[weight]["velocity"] for weight in weights]
            gradients = torch._foreach_add([weight.grad for weight in weights], weights, alpha=group["weight_decay"])
            torch._foreach_mul_(velocities, MOMENTUM)
            torch._foreach_add_(velocities, gradients)
            updates = torch._foreach_add(gradients, velocities, alpha=MOMENTUM)
            torch._foreach_add_(weights, updates, alpha=-rate)
            alike = defaultdict(list)  # weights of one shape are done at once
            for weight, update in zip(weights, updates, strict=True):
                if weight.ndim > 1:
                    alike[weight.shape].append((weight, update))
            for shape, pairs in alike.items():
                stacked = torch.stack([update for _, update in pairs]).flatten(2)
                tallness = max(1, stacked.shape[1] / stacked.shape[2]) ** 0.5
                directions = orthogonalize(stacked).reshape(-1, *shape).unbind()
                torch._foreach_add_([weight for weight, _ in pairs], directions, alpha=-rate * MUON_SHARE * tallness)


def make_optimizer(network: nn.Module, settings: Settings) -> torch.optim.Optimizer:
    """Biases and batch norms do not decay."""
    decay = settings.weight_decay * (settings.batch / _NOMINAL_BATCH if settings.optimizer == "musgd" else 1)
    groups = [
        {"params": [one for one in network.parameters() if one.ndim > 1], "weight_decay": decay},
        {"params": [one for one in network.parameters() if one.ndim == 1], "weight_decay": 0.0},
    ]
    if settings.optimizer == "musgd":
        return MuSGD(groups, settings.learning_rate)
    return torch.optim.AdamW(groups, settings.learning_rate, betas=(0.9, 0.99), fused=True)


def rate_factor(done: float) -> float:
    """A short climb, then a straight descent. `done` is the share of the run."""
    return min(1, 0.02 + done / _WARM_UP) * (1 + done * (_LAST_RATE - 1))
