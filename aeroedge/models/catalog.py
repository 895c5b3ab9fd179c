"""The architectures by name, with their ablation switches. Naming one loads no torch; making one does."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from aeroedge.core.errors import InputError, require

if TYPE_CHECKING:
    from aeroedge.models.network import Network

STARTER, STARTER_FILE = "starter", Path(__file__).with_name("starter.safetensors")
BUNDLED = {STARTER: STARTER_FILE, "starter-thermal": STARTER_FILE.with_stem("starter-thermal")}
PAPERS_SIZE_HW, _PAPERS_CLASS_COUNT = (640, 640), 10


class Entry(NamedTuple):
    switches: tuple[str, ...]  # all on in the published model
    pad_color: tuple[int, int, int]
    published_parameters: int
    published_gflops: float


CATALOG = {
    "aero-yolo26n": Entry(("ghost", "eeca", "slim_sppf"), (114, 114, 114), 1_990_000, 22.5),
    "aero-yolo26s": Entry(("ghost", "eeca", "slim_sppf"), (114, 114, 114), 9_160_000, 89.9),
    "aerolight": Entry(("fine_pyramid", "dff"), (0, 0, 0), 1_830_000, 11.5),
}
_YOLO26_WIDTH_DEPTHS = {"aero-yolo26n": (16, (3, 4, 4, 1, 1)), "aero-yolo26s": (32, (2, 4, 4, 2, 2))}


class Architecture(msgspec.Struct, frozen=True):
    name: str
    without: tuple[str, ...] = ()  # the switches that are off

    def __post_init__(self) -> None:
        if self.name not in CATALOG:
            raise InputError(f"There is no architecture {self.name!r}. The choices are {', '.join(CATALOG)}.")
        switches = CATALOG[self.name].switches
        if unknown := set(self.without) - set(switches):
            raise InputError(f"{self.name} has no switch {min(unknown)!r}. Its switches are {', '.join(switches)}.")

    def network(self, class_count: int, seed: int = 0) -> "Network":
        """Untrained, and the same for the same seed."""
        torch = require("torch", "torch")
        from aeroedge.models.aero_yolo26 import aero_yolo26
        from aeroedge.models.aerolight import aerolight

        on = {switch: switch not in self.without for switch in CATALOG[self.name].switches}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            if self.name in _YOLO26_WIDTH_DEPTHS:
                width, depths = _YOLO26_WIDTH_DEPTHS[self.name]
                return aero_yolo26(class_count, width, depths, **on)
            return aerolight(class_count, **on)


def checkpoint_path(model: str | Path) -> Path | None:
    """The file, if `model` names a bundled checkpoint or looks like one of the user's."""
    if isinstance(model, str) and model in BUNDLED and not Path(model).exists():
        return BUNDLED[model]
    return Path(model) if Path(model).suffix.lower() == ".safetensors" else None


class ModelSize(msgspec.Struct, frozen=True):
    name: str
    parameters: int
    gflops: float
    published_parameters: int
    published_gflops: float
    needs_nms: bool
    switches: tuple[str, ...]


def list_models() -> list[ModelSize]:
    """Each architecture's size with ten classes at 640x640, beside its paper's."""
    require("torch", "torch")
    from aeroedge.models.size import count_gflops, count_parameters

    sizes = []
    for name, entry in CATALOG.items():
        network = Architecture(name).network(_PAPERS_CLASS_COUNT)
        counted = count_parameters(network), round(count_gflops(network), 2)
        published = entry.published_parameters, entry.published_gflops
        sizes.append(ModelSize(name, *counted, *published, network.needs_nms, entry.switches))
    return sizes
