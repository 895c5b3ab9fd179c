"""MuSGD, AdamW, and the learning rate over a run."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from aeroedge.training.settings import Settings

MOMENTUM = 0.937
MUON_SHARE = 0.2  # the orthogonal step's learning rate, as a share of SGD's
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Muon's published ones
_NEWTON_SCHULZ_STEPS = 5
_NOMINAL_BATCH = 64  # YOLO's weight decay is stated for one step in this many images

_WARM_UP_SHARE = 0.03  # of the run
_FIRST_RATE_FACTOR = 0.02
_LAST_RATE_FACTOR = 0.01


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of (n, rows, columns) near 1, and keep their vectors."""
    if matrices.shape[1] > matrices.shape[2]:  # the Gram matrix is smaller the other way round
        return orthogonalize(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b * gram + c * gram @ gram
        x = torch.baddbmm(x, polynomial, x, beta=a)  # a * x + polynomial @ x
    return x


class MuSGD(torch.optim.Optimizer):
    """Nesterov SGD. Convolution weights also step along their update made orthogonal, as in Muon."""

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = group["params"]
            updates = self._nesterov_updates(weights, group["weight_decay"])
            torch._foreach_add_(weights, updates, alpha=-group["lr"])
            _take_orthogonal_step(weights, updates, rate=group["lr"] * MUON_SHARE)

    def _nesterov_updates(self, weights: list[Tensor], weight_decay: float) -> tuple[Tensor, ...]:
        """It also advances the velocities."""
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["velocity"] = torch.zeros_like(weight)
        velocities = [self.state[weight]["velocity"] for weight in weights]
        gradients: list[Any] = [weight.grad for weight in weights]
        decayed = torch._foreach_add(gradients, weights, alpha=weight_decay)
        torch._foreach_mul_(velocities, MOMENTUM)
        torch._foreach_add_(velocities, decayed)
        return torch._foreach_add(decayed, velocities, alpha=MOMENTUM)


def _take_orthogonal_step(weights: Sequence[Tensor], updates: Sequence[Tensor], rate: float) -> None:
    """For convolution weights only. Those of one shape are done in one batch."""
    indices_by_shape = defaultdict(list)
    for index, weight in enumerate(weights):
        if weight.ndim > 1:
            indices_by_shape[weight.shape].append(index)
    for shape, indices in indices_by_shape.items():
        matrices = torch.stack([updates[index] for index in indices]).flatten(2)
        _, rows, columns = matrices.shape
        aspect_gain = max(1, rows / columns) ** 0.5  # so that the rows of a tall matrix move as far as any
        directions = orthogonalize(matrices).reshape(-1, *shape).unbind()
        torch._foreach_add_([weights[index] for index in indices], directions, alpha=-rate * aspect_gain)


def make_optimizer(network: nn.Module, settings: Settings) -> torch.optim.Optimizer:
    """Biases and batch norms do not decay."""
    weight_decay = settings.weight_decay
    if settings.optimizer == "musgd":
        weight_decay *= settings.batch / _NOMINAL_BATCH
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    conv_weights = [parameter for parameter in trained if parameter.ndim > 1]
    biases_and_norms = [parameter for parameter in trained if parameter.ndim == 1]
    groups = [
        {"params": conv_weights, "weight_decay": weight_decay},
        {"params": biases_and_norms, "weight_decay": 0.0},
    ]
    if settings.optimizer == "musgd":
        return MuSGD(groups, lr=settings.learning_rate)
    return torch.optim.AdamW(groups, lr=settings.learning_rate, betas=(0.9, 0.99), fused=True)


def rate_factor(fraction_done: float) -> float:
    """What the learning rate is multiplied by: a short linear warm-up, and linear decay."""
    warm_up = min(1, _FIRST_RATE_FACTOR + fraction_done / _WARM_UP_SHARE)
    decay = 1 + fraction_done * (_LAST_RATE_FACTOR - 1)
    return warm_up * decay
