"""Loading a user's PyTorch module and its weights."""

import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from aeroedge.compiler.importing.checkpoints import refuse_ultralytics_checkpoint
from aeroedge.compiler.importing.options import ModelOptions
from aeroedge.core.contract import names_in_order
from aeroedge.core.errors import ModelError, first_line, require

_LONGEST_DETAIL = 400  # characters of PyTorch's error, which lists every key that does not fit


def load_module(module_name: str, factory: str, weights: Path | None) -> torch.nn.Module:
    """Call `factory` from an importable module or a .py file, and load `weights` into what it returns."""
    module = _call_factory(module_name, factory)
    if not isinstance(module, torch.nn.Module):
        raise ModelError(
            f"{module_name}:{factory} returned a {type(module).__name__}. It must return a torch.nn.Module."
        )
    if weights:
        try:
            module.load_state_dict(_read_weights(weights))
        except RuntimeError as error:
            detail = " ".join(str(error).split())[:_LONGEST_DETAIL]
            raise ModelError(
                f"{weights} does not fit the module. {detail}\nGive this architecture's weights."
            ) from error
    return module.float().cpu().eval()


def _call_factory(module_name: str, factory: str) -> object:
    """The user's code can import its neighbours: the file's folder, or the current one, is on the path meanwhile."""
    is_file = module_name.endswith(".py")
    folder = Path(module_name).parent if is_file else Path()
    search_path = str(folder.resolve())
    sys.path.insert(0, search_path)
    try:
        code = _import_file(Path(module_name)) if is_file else importlib.import_module(module_name)
        build = getattr(code, factory)
        return build()
    except Exception as error:  # the user's own code
        raise ModelError(
            f"{module_name}:{factory} failed with {type(error).__name__}: {first_line(error)}\n"
            "It must be importable from the current folder, take no arguments and return a torch.nn.Module."
        ) from error
    finally:
        sys.path.remove(search_path)


def _import_file(file: Path) -> ModuleType:
    """Import it under a name of its own, since another model.py may have been imported already."""
    spec: Any = importlib.util.spec_from_file_location(f"aeroedge_user_{file.stem}", file)
    code = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = code
    spec.loader.exec_module(code)
    return code


def _read_weights(path: Path) -> Mapping[str, Any]:
    refuse_ultralytics_checkpoint(path)
    safetensors = require("safetensors.torch", "torch")
    try:
        if path.suffix.lower() == ".safetensors":
            saved = safetensors.load_file(path)
        else:
            saved = torch.load(path, map_location="cpu", weights_only=True)
        for key in ("state_dict", "model"):  # where training scripts usually keep the weights
            if isinstance(saved.get(key), Mapping):
                return saved[key]
        return saved
    except Exception as error:
        problem = "it is cut off, or holds Python objects besides tensors" if path.exists() else "it does not exist"
        raise ModelError(
            f"Cannot read weights from {path}: {problem}. Save them with torch.save(model.state_dict(), FILE), "
            "or as safetensors."
        ) from error


def options_of(module: torch.nn.Module) -> ModelOptions:
    """What the module's attributes say. `mean` and `std` are not read: a module that has them applies them."""
    names = getattr(module, "class_names", None)
    if not names:
        names = getattr(module, "names", None)
    strides = getattr(module, "strides", None)
    try:
        return ModelOptions(
            class_names=names_in_order(names) if names else None,
            strides=None if strides is None else tuple(int(stride) for stride in strides),
            needs_nms=getattr(module, "needs_nms", None),
        )
    except (TypeError, ValueError, KeyError) as error:
        raise ModelError(
            f"The module's class_names or strides cannot be read ({error!r}). Make each a list."
        ) from error
