"""One training step, and all the tensors that it changes."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from aeroedge.models.network import Network
from aeroedge.training.batches import Batch, Phase
from aeroedge.training.distributed import World
from aeroedge.training.loss import DetectionLoss
from aeroedge.training.optimizers import make_optimizer, rate_factor
from aeroedge.training.settings import Precision, Settings

_MAX_GRADIENT_NORM = 10.0
_MAX_EMA_DECAY = 0.9999
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# It takes a batch, the number of steps so far and the fraction of the run that is done. It returns the LOSS_PARTS.
Step = Callable[[Batch, int, float], Tensor]


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """`auto` takes bf16 only where the hardware has it: emulated, it is several times slower than FP32."""
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


class TrainingForward(nn.Module):
    """From (batch, height, width, 3) uint8 pictures to the outputs that DetectionLoss takes."""

    def __init__(self, network: Network, dtype: torch.dtype) -> None:
        super().__init__()
        self.network = network
        self.dtype = dtype

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        network = self.network
        is_mixed = self.dtype != torch.float32
        # A CUDA graph cannot be captured with autocast's cache on.
        with torch.autocast(images.device.type, dtype=self.dtype, enabled=is_mixed, cache_enabled=False):
            levels = network.features(images.permute(0, 3, 1, 2) / 255)  # still channels last, which is the fastest
            if network.teacher is None:
                outputs = [*network.head(levels)]
            else:
                # Only the teacher trains the features: the one-to-one head's few positives would disturb them.
                detached = [level.detach() for level in levels]
                outputs = [*network.head(detached), *network.teacher(levels)]
        return tuple(_concat_levels(maps) for maps in outputs)


def _concat_levels(maps: Sequence[Tensor]) -> Tensor:
    """From each level's (batch, channels, h, w) to (batch, cells, channels)."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps], dim=1)


class Learner:
    """`averaged` is the network to keep: the exponential moving average (EMA) of the one that is trained."""

    def __init__(self, network: Network, settings: Settings, world: World) -> None:
        network.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        network.stages[: settings.freeze].requires_grad_(False)
        self.network = network.train()
        self.averaged = copy.deepcopy(network).eval()
        self._settings = settings
        self._world = world
        self._dtype = choose_dtype(settings.precision, world.device)
        self._optimizer = make_optimizer(network, settings)
        self._scaler = torch.amp.GradScaler(world.device.type, enabled=self._dtype == torch.float16)

    def start_phase(self, phase: Phase) -> Step:
        """Set the network up for the phase, and return the function that trains on one of its batches."""
        for layer in self.network.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.train(not phase.frozen_norms)
        self.network.stages[: self._settings.freeze].eval()
        forward = self._forward_for(phase)
        loss_of = DetectionLoss(phase.canvas_hw, self.network.strides, self._settings.box_loss, self._world.device)
        parameters = list(self.network.parameters())
        current = _float_tensors(self.network)
        averaged = _float_tensors(self.averaged)

        def step(batch: Batch, steps_done: int, fraction_done: float) -> Tensor:
            for group in self._optimizer.param_groups:
                group["lr"] = self._settings.learning_rate * rate_factor(fraction_done)
            loss_parts = loss_of(forward(batch.images), batch.targets, fraction_done)
            loss = loss_parts.sum() * phase.batch_size * self._world.size  # YOLO's rates are for a sum over the batch
            self._scaler.scale(loss).backward()
            self._scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM)
            self._scaler.step(self._optimizer)
            self._scaler.update()
            self._optimizer.zero_grad()
            torch._foreach_lerp_(averaged, current, 1 - self._ema_decay(steps_done))
            return loss_parts.detach()

        return step

    def _ema_decay(self, steps_done: int) -> float:
        """It averages over about the last tenth of the steps so far, so it suits a run of any length."""
        if not self._settings.ema:
            return 0
        return min(steps_done / (steps_done + 9), _MAX_EMA_DECAY)

    def _forward_for(self, phase: Phase) -> Callable[[Tensor], tuple[Tensor, ...]]:
        module = TrainingForward(self.network, self._dtype)
        device = self._world.device
        if self._world.size > 1:
            device_ids = [device] if device.type == "cuda" else None
            return nn.parallel.DistributedDataParallel(module, device_ids=device_ids)
        if device.type != "cuda":
            return module
        # The layers are so small that a GPU would mostly wait for Python to launch them, so they replay as a graph.
        norm_statistics = [buffer.clone() for buffer in module.buffers()]
        example = torch.zeros(phase.batch_size, *phase.canvas_hw, 3, dtype=torch.uint8, device=device)
        graphed = torch.cuda.make_graphed_callables(module, (example,))
        torch._foreach_copy_(list(module.buffers()), norm_statistics)  # the warm-up runs have changed them
        return graphed  # type: ignore[return-value]

    def state_tensors(self) -> dict[str, Tensor]:
        """All that a run resumes from, under keys of the form group/name.

        The groups are network, averaged and scaler; and, for the optimiser's state, each parameter's index.
        """
        groups: dict[str, Mapping[str, Tensor]] = {
            "network": self.network.state_dict(),
            "averaged": self.averaged.state_dict(),
            "scaler": {name: torch.tensor(value) for name, value in self._scaler.state_dict().items()},
        }
        for index, parameter_state in self._optimizer.state_dict()["state"].items():
            groups[str(index)] = parameter_state
        tensors = {}
        for group, members in groups.items():
            for name, tensor in members.items():
                tensors[f"{group}/{name}"] = tensor
        return tensors

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """From what `state_tensors` gave."""
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            group, name = key.split("/")
            groups[group][name] = tensor
        self.network.load_state_dict(groups.pop("network"))
        self.averaged.load_state_dict(groups.pop("averaged"))
        scaler_state = groups.pop("scaler", None)  # only a run in FP16 has one
        if scaler_state:
            self._scaler.load_state_dict({name: value.item() for name, value in scaler_state.items()})
        self._restore_optimizer({int(index): members for index, members in groups.items()})

    def _restore_optimizer(self, saved: Mapping[int, Mapping[str, Tensor]]) -> None:
        parameters = []
        for group in self._optimizer.param_groups:
            parameters += group["params"]
        state = {}
        for index, members in saved.items():
            state[index] = {name: _laid_out_like(parameters[index], tensor) for name, tensor in members.items()}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})


def _float_tensors(network: Network) -> list[Tensor]:
    """The parameters and the batch norms' statistics, without their counters."""
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]


def _laid_out_like(parameter: Tensor, tensor: Tensor) -> Tensor:
    """The fused optimiser reads memory in order, so its state must be laid out as the parameter is: channels last."""
    if tensor.ndim == 0:  # a count of steps
        return tensor
    return torch.empty_like(parameter).copy_(tensor)
