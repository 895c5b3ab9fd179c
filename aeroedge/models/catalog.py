"""The architectures by name, with their ablation switches. torch is loaded only when a network is made."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from aeroedge.core.errors import InputError, require

if TYPE_CHECKING:
    from aeroedge.models.network import Network

STARTER = "starter"
STARTER_FILE = Path(__file__).with_name("starter.safetensors")
BUNDLED = {STARTER: STARTER_FILE, "starter-thermal": STARTER_FILE.with_stem("starter-thermal")}

# What the papers state their figures for.
PAPERS_SIZE_HW = (640, 640)
_PAPERS_CLASS_COUNT = 10


class Entry(NamedTuple):
    switches: tuple[str, ...]  # all on in the published model
    pad_color: tuple[int, int, int]
    published_parameters: int
    published_gflops: float


_YOLO26_SWITCHES = ("ghost", "eeca", "slim_sppf")
_GREY = (114, 114, 114)
_BLACK = (0, 0, 0)
CATALOG = {
    "aero-yolo26n": Entry(_YOLO26_SWITCHES, pad_color=_GREY, published_parameters=1_990_000, published_gflops=22.5),
    "aero-yolo26s": Entry(_YOLO26_SWITCHES, pad_color=_GREY, published_parameters=9_160_000, published_gflops=89.9),
    "aerolight": Entry(
        ("fine_pyramid", "dff"), pad_color=_BLACK, published_parameters=1_830_000, published_gflops=11.5
    ),
}


class Architecture(msgspec.Struct, frozen=True):
    name: str
    without: tuple[str, ...] = ()  # the switches that are off
    nms: bool = False  # Aero-YOLO26 deploys a one-to-many head. AeroLight has no other kind, and ignores this.

    def __post_init__(self) -> None:
        if self.name not in CATALOG:
            raise InputError(f"There is no architecture {self.name!r}. The choices are {', '.join(CATALOG)}.")
        switches = CATALOG[self.name].switches
        unknown = set(self.without) - set(switches)
        if unknown:
            raise InputError(f"{self.name} has no switch {min(unknown)!r}. Its switches are {', '.join(switches)}.")

    def network(self, class_count: int, seed: int = 0) -> "Network":
        """Untrained, and the same for the same seed."""
        torch = require("torch", "torch")
        from aeroedge.models.aero_yolo26 import aero_yolo26
        from aeroedge.models.aerolight import aerolight

        switches = {switch: switch not in self.without for switch in CATALOG[self.name].switches}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            if self.name == "aerolight":
                return aerolight(class_count, **switches)
            switches["nms"] = self.nms
            if self.name == "aero-yolo26n":
                return aero_yolo26(class_count, width=16, backbone_depths=(3, 4, 4, 1), neck_depth=1, **switches)
            return aero_yolo26(class_count, width=32, backbone_depths=(2, 4, 4, 2), neck_depth=2, **switches)


def checkpoint_path(model: str | Path) -> Path | None:
    """The file, if `model` names a bundled checkpoint or looks like one of the user's."""
    path = Path(model)
    if isinstance(model, str) and model in BUNDLED and not path.exists():
        return BUNDLED[model]
    return path if path.suffix.lower() == ".safetensors" else None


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
        size = ModelSize(
            name=name,
            parameters=count_parameters(network),
            gflops=round(count_gflops(network), 2),
            published_parameters=entry.published_parameters,
            published_gflops=entry.published_gflops,
            needs_nms=network.needs_nms,
            switches=entry.switches,
        )
        sizes.append(size)
    return sizes
