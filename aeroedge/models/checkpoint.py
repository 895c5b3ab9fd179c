"""A network with all that is needed to use it, and its file: safetensors, described by JSON in the header."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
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
from aeroedge.core.option_names import option
from aeroedge.models.catalog import CATALOG, PAPERS_SIZE_HW, Architecture
from aeroedge.models.network import Network

FORMAT_VERSION = 2  # 1 has no `nms` in its architecture
_HEADER_KEY = "aeroedge"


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
        spec = self.description.input
        head = Head(
            class_names=self.description.class_names,
            cell_count=grid_cells(spec.size_hw, self.network.strides).shape[1],
            strides=self.network.strides,
            needs_nms=self.network.needs_nms,
        )
        return Contract(spec, head)

    def at_size(self, size_hw: tuple[int, int] | None) -> "Checkpoint":
        """The same network for another input size. None keeps its own."""
        if size_hw is None:
            return self
        fitting_hw = fitting_size_hw(size_hw)
        if size_hw != fitting_hw:
            raise InputError(
                f"The size is {size_hw[1]}x{size_hw[0]}, and this model needs multiples of {SIDE_MULTIPLE}. "
                f"Use {option('size_hw', fitting_hw)}"
            )
        spec = msgspec.structs.replace(self.description.input, size_hw=size_hw)
        description = msgspec.structs.replace(self.description, input=spec)
        return Checkpoint(description, self.network)

    def save(self, path: Path) -> None:
        """Convolution weights are stored as FP16, which halves the file; batch norms and biases stay FP32."""
        tensors = {}
        for name, tensor in self.network.state_dict().items():
            is_conv_weight = tensor.ndim == 4
            tensors[name] = tensor.half() if is_conv_weight else tensor
        write_tensors(path, tensors, _HEADER_KEY, self.description)

    @staticmethod
    def untrained(name: str, class_names: tuple[str, ...]) -> "Checkpoint":
        """For timing. Its batch norms get biases: with none, activations shrink until FP16 loses them."""
        architecture = Architecture(name)
        # The same weights each time, so that a second build finds its own model in the engine folder.
        network = architecture.network(len(class_names), seed=0)
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.bias.data = torch.linspace(-0.5, 1.5, layer.num_features)
        spec = InputSpec(PAPERS_SIZE_HW, pad_color=CATALOG[name].pad_color)
        description = Description(architecture=architecture, class_names=class_names, input=spec)
        return Checkpoint(description, network.eval())

    @staticmethod
    def load(path: Path) -> "Checkpoint":
        tensors, header = read_tensors(path)
        if _HEADER_KEY not in header:
            raise ModelError(
                f"{path} holds weights, and the architecture is needed too. Give a checkpoint from aeroedge train; "
                f"or, to build an engine, give module:factory as the model and this file as {option('weights')}."
            )
        remedy = "Copy it again."
        description = decode_versioned(header[_HEADER_KEY], path, Description, FORMAT_VERSION, ModelError, remedy)
        network = description.architecture.network(len(description.class_names))
        try:
            network.load_state_dict(tensors)
        except RuntimeError as error:
            raise ModelError(f"The tensors in {path} are not {description.architecture.name}'s. {remedy}") from error
        return Checkpoint(description, network.eval())


def write_tensors(path: Path, tensors: Mapping[str, Tensor], key: str, description: object) -> None:
    """The description is stored as JSON, under `key` in the file's header."""
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    header = {key: msgspec.json.encode(description).decode()}
    with whole_file(path) as draft:
        draft.write_bytes(safetensors.torch.save(on_host, metadata=header))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The file's tensors and its header."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
            header = file.metadata()
    except (OSError, safetensors.SafetensorError) as error:
        raise ModelError(f"Cannot read {path}: {first_line(error)}. Give a whole .safetensors file.") from error
    return tensors, header or {}
