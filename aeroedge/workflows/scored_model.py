"""A checkpoint or an engine folder, opened for scoring."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from shlex import quote

from aeroedge.core.contract import Contract
from aeroedge.core.errors import InputError, require
from aeroedge.core.manifest import EngineFolder
from aeroedge.core.option_names import option
from aeroedge.core.prepared import Backend
from aeroedge.core.progress import silent
from aeroedge.evaluation.scores import FOR_SCORING, FOR_SCORING_IN_TILES, Detect
from aeroedge.models.catalog import BUNDLED, checkpoint_path
from aeroedge.runtime.backends.base import HostNetwork
from aeroedge.runtime.backends.select import host_network
from aeroedge.runtime.decode import DecodeOptions
from aeroedge.runtime.detector import Detector


@dataclass(frozen=True)
class ScoredModel:
    name: str
    ran_with: str
    contract: Contract
    detect: Detect
    load_network: Callable[[], HostNetwork]  # the dense float network, for the class scores of every cell
    tile: bool


@contextmanager
def open_for_scoring(
    model: str | Path, size_hw: tuple[int, int] | None, device: str, backend: Backend | None, tile: bool | None
) -> Iterator[ScoredModel]:
    if path := checkpoint_path(model):
        if backend:
            raise InputError(
                f"{model} is a checkpoint, which PyTorch runs. Leave {option('backend')} out, or build an engine."
            )
        yield _from_checkpoint(Path(model).stem, path, size_hw, device, bool(tile))
        return
    if not Path(model).is_dir():
        build = f" Build it first: aeroedge build-engine {quote(str(model))}" if Path(model).is_file() else ""
        raise InputError(f"{model} is not an engine folder, a .safetensors checkpoint, {' or '.join(BUNDLED)}.{build}")
    if size_hw or device != "auto":
        raise InputError(f"{model} is an engine, whose size is fixed and whose device {option('backend')} chooses.")
    if tile is None:
        tile = EngineFolder.open(model).manifest.tiles_by_default
    with Detector(model, backend=backend, tile=tile, **asdict(_scoring(tile))) as detector:
        manifest = detector.manifest
        yield ScoredModel(
            name=manifest.name,
            ran_with=f"{detector.backend}, {manifest.precision}",
            contract=manifest.contract.plain(),
            detect=detector,
            load_network=partial(_float_network, model),
            tile=tile,
        )


def _scoring(tile: bool) -> DecodeOptions:
    return FOR_SCORING_IN_TILES if tile else FOR_SCORING


def _float_network(engine: str | Path) -> HostNetwork:
    from aeroedge.compiler.importing.source import load_source

    source = load_source(engine, None, None, silent)
    return host_network("onnxruntime", source.model.SerializeToString())


def _from_checkpoint(
    name: str, path: Path, size_hw: tuple[int, int] | None, device_name: str, tile: bool
) -> ScoredModel:
    require("torch", "torch")
    require("safetensors", "torch")
    from aeroedge.models import detector
    from aeroedge.models.checkpoint import Checkpoint

    checkpoint = Checkpoint.load(path).at_size(size_hw)
    device = detector.choose_device(device_name)
    detect = detector.checkpoint_detector(checkpoint, _scoring(tile), device, tile)
    network = partial(detector.host_network, checkpoint, device)
    return ScoredModel(name, f"PyTorch on {device.type}, fp32", checkpoint.contract, detect, network, tile)
