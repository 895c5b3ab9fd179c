"""One step of learning, and all the tensors that it changes."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from aeroedge.models.network import Network
from aeroedge.training.batches import Batch, Phase
from aeroedge.training.loss import DetectionLoss
from aeroedge.training.optimizers import make_optimizer, rate_factor
from aeroedge.training.settings import Precision, Settings
from aeroedge.training.team import Team

_MAX_GRADIENT_NORM = 10.0
_SLOWEST_AVERAGE = 0.9999
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """`auto` takes bf16 only where the hardware has it: emulated, it is several times slower than FP32."""
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


class TrainingOutputs(nn.Module):
    """From uint8 pictures to what DetectionLoss takes."""

    def __init__(self, network: Network, dtype: torch.dtype) -> None:
        super().__init__()
        self.network, self.dtype = network, dtype

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        network = self.network
        with torch.autocast(images.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False):
            levels = network.features(images.permute(0, 3, 1, 2) / 255)  # channels last, which is the fastest
            if network.teacher:  # the one-to-one head's few positives would only disturb the features
                outputs = *network.head([level.detach() for level in levels]), *network.teacher(levels)
            else:
                outputs = network.head(levels)
        return tuple(torch.cat([x.permute(0, 2, 3, 1).flatten(1, 2) for x in maps], 1) for maps in outputs)


class Learner:
    """`averaged` is the network to keep: the exponential moving average of the one that is trained."""

    def __init__(self, network: Network, settings: Settings, team: Team) -> None:
        self.network = network.to(team.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.averaged: Network = copy.deepcopy(network).eval()
        self._settings, self._team = settings, team
        self._dtype = choose_dtype(settings.precision, team.device)
        self._optimizer = make_optimizer(network, settings)
        self._scaler = torch.amp.GradScaler(team.device.type, enabled=self._dtype == torch.float16)

    def stepper(self, phase: Phase) -> Callable[[Batch, int, float], Tensor]:
        """A function that learns from a batch, given the steps so far and the share of the run. It returns the loss."""
        for layer in self.network.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.train(not phase.frozen_norms)
        outputs_of, optimizer, settings = self._outputs_for(phase), self._optimizer, self._settings
        loss_of = DetectionLoss(phase.canvas_hw, self.network.strides, settings.box_loss, self._team.device)
        parameters = list(self.network.parameters())
        current, averaged = (
            [x for x in one.state_dict().values() if x.is_floating_point()] for one in (self.network, self.averaged)
        )

        def step(batch: Batch, steps: int, done: float) -> Tensor:
            for group in optimizer.param_groups:
                group["lr"] = settings.learning_rate * rate_factor(done)
            parts = loss_of(outputs_of(batch.images), batch.targets, done)
            self._scaler.scale(parts.sum() * phase.batch * self._team.size).backward()  # YOLO's rates are for a sum
            self._scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM)
            self._scaler.step(optimizer)
            self._scaler.update()
            optimizer.zero_grad()
            # This averages over about the last tenth of the steps so far, so it suits a run of any length.
            kept = min(steps / (steps + 9), _SLOWEST_AVERAGE) if settings.ema else 0
            torch._foreach_lerp_(averaged, current, 1 - kept)
            return parts.detach()

        return step

    def _outputs_for(self, phase: Phase) -> Callable[[Tensor], tuple[Tensor, ...]]:
        module, device = TrainingOutputs(self.network, self._dtype), self._team.device
        if self._team.size > 1:
            return nn.parallel.DistributedDataParallel(module, [device] if device.type == "cuda" else None)
        if device.type != "cuda":
            return module
        # The layers are so small that a GPU would mostly wait for Python to launch them; so replay them as a graph.
        statistics = [buffer.clone() for buffer in module.buffers()]
        example = torch.zeros(phase.batch, *phase.canvas_hw, 3, dtype=torch.uint8, device=device)
        graphed = torch.cuda.make_graphed_callables(module, (example,))
        torch._foreach_copy_(list(module.buffers()), statistics)  # the trial runs have moved the batch norms
        return graphed  # type: ignore[return-value]

    def tensors(self) -> dict[str, Tensor]:
        groups: dict[str, Mapping[str, Tensor]] = {
            "network": self.network.state_dict(),
            "averaged": self.averaged.state_dict(),
            "scaler": {name: torch.tensor(value) for name, value in self._scaler.state_dict().items()},
            **{str(index): state for index, state in self._optimizer.state_dict()["state"].items()},
        }
        return {f"{group}/{name}": x for group, members in groups.items() for name, x in members.items()}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, x in tensors.items():
            group, name = key.split("/")
            groups[group][name] = x
        self.network.load_state_dict(groups.pop("network"))
        self.averaged.load_state_dict(groups.pop("averaged"))
        if scaler := groups.pop("scaler", None):
            self._scaler.load_state_dict({name: value.item() for name, value in scaler.items()})
        # The fused optimiser reads memory in order, so each tensor must be laid out as its weight is: channels last.
        weights = [weight for group in self._optimizer.param_groups for weight in group["params"]]
        state = {
            int(index): {
                name: torch.empty_like(weights[int(index)]).copy_(x) if x.ndim else x for name, x in members.items()
            }
            for index, members in groups.items()
        }
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})
