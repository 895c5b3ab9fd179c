"""A network with all that is needed to use it, and its file: safetensors, described by JSON in the header."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from shlex import quote
from typing import Any

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from aeroedge.core.contract import Contract, Head, InputSpec, grid_cells
from aeroedge.core.errors import InputError, ModelError, first_line
from aeroedge.core.files import decode_versioned, whole_file
from aeroedge.core.letterbox import SIDE_MULTIPLE, fitting_size_hw
from aeroedge.models.catalog import CATALOG, PAPERS_SIZE_HW, Architecture
from aeroedge.models.network import Network

FORMAT_VERSION = 1
_KEY = "aeroedge"


class Description(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    architecture: Architecture
    class_names: tuple[str, ...]
    input: InputSpec
    training: dict[str, Any] = {}  # for people: the settings, and what was measured


@dataclass(frozen=True)
class Checkpoint:
    description: Description
    network: Network

    @property
    def contract(self) -> Contract:
        described, network = self.description, self.network
        cell_count = grid_cells(described.input.size_hw, network.strides).shape[1]
        return Contract(described.input, Head(described.class_names, cell_count, network.strides, network.needs_nms))

    def at_size(self, size_hw: tuple[int, int] | None) -> "Checkpoint":
        if size_hw is None:
            return self
        if size_hw != (fitting := fitting_size_hw(size_hw)):
            raise InputError(
                f"The size is {size_hw[1]}x{size_hw[0]}, and this model needs multiples of {SIDE_MULTIPLE}. "
                f"Use --size {fitting[1]}x{fitting[0]}"
            )
        spec = msgspec.structs.replace(self.description.input, size_hw=size_hw)
        return Checkpoint(msgspec.structs.replace(self.description, input=spec), self.network)

    def save(self, path: Path) -> None:
        """Convolution weights are stored as FP16, which halves the file; batch norms and biases stay FP32."""
        tensors = {name: x.half() if x.ndim == 4 else x for name, x in self.network.state_dict().items()}
        write_tensors(path, tensors, _KEY, self.description)

    @staticmethod
    def untrained(name: str, class_names: tuple[str, ...]) -> "Checkpoint":
        """For timing. Its batch norms get biases: with none, values dwindle until FP16 loses them."""
        architecture = Architecture(name)
        with torch.random.fork_rng(devices=[]):  # the same weights each time, so that it may be built over itself
            torch.manual_seed(0)
            network = architecture.network(len(class_names))
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.bias.data = torch.linspace(-0.5, 1.5, layer.num_features)
        spec = InputSpec(PAPERS_SIZE_HW, pad_color=CATALOG[name].pad_color)
        return Checkpoint(Description(architecture=architecture, class_names=class_names, input=spec), network.eval())

    @staticmethod
    def load(path: Path) -> "Checkpoint":
        tensors, header = read_tensors(path)
        if _KEY not in header:
            raise ModelError(
                f"{path} holds weights, and the architecture is needed too. Give a checkpoint from aeroedge train; "
                f"or, to build an engine, pass module:factory as MODEL, with --weights {quote(str(path))}"
            )
        remedy = "Copy it again."
        description = decode_versioned(header[_KEY], path, Description, FORMAT_VERSION, ModelError, remedy)
        network = description.architecture.network(len(description.class_names))
        try:
            network.load_state_dict(tensors)
        except RuntimeError as error:
            raise ModelError(f"The tensors in {path} are not {description.architecture.name}'s. {remedy}") from error
        return Checkpoint(description, network.eval())


def write_tensors(path: Path, tensors: Mapping[str, Tensor], key: str, description: object) -> None:
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with whole_file(path) as draft:
        draft.write_bytes(safetensors.torch.save(on_host, {key: msgspec.json.encode(description).decode()}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name).clone() for name in names}, file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise ModelError(f"Cannot read {path}: {first_line(error)}. Give a whole .safetensors file.") from error
