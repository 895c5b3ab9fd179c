"""Which of a model's classes are scored as which of a dataset's."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.errors import InputError
from aeroedge.core.option_names import option
from aeroedge.data.dataset import name_key
from aeroedge.data.formats import visdrone

Groups = Sequence[Sequence[str]]  # each is one scored class: the names, from either side, that count as it
COCO_ON_VISDRONE = (("person", "pedestrian", "people"), ("car", "van"), ("truck",), ("bus",))
_COCO_SIGNATURE = ("person", "car", "motorcycle", "airplane", "bus", "truck")  # a model with these is taken as COCO's
_MAX_LISTED_NAMES = 12


@dataclass(frozen=True, eq=False)
class ClassMap:
    names: tuple[str, ...]
    from_model: np.ndarray  # for each of the model's classes, its position in `names`, or -1
    from_data: np.ndarray  # likewise for the dataset's

    def apply(self, found: Detections) -> Detections:
        """A model's detections with the ids of the scored classes. Those of other classes are dropped."""
        renumbered = replace(found, class_id=self.from_model[found.class_id])
        return renumbered[renumbered.class_id >= 0]


def map_classes(
    model_names: Sequence[str], data_names: Sequence[str], groups: Groups | None, needed: Collection[str]
) -> ClassMap:
    """With no `groups`, classes are matched by name.

    The model must then have all that are `needed`, since leaving one out unasked would raise its score. A COCO model
    on VisDrone is the exception, as that mapping is well known.
    """
    if groups is None:
        groups = _default_groups(model_names, data_names, needed)
    _check_names_exist(groups, model_names, data_names)
    group_of = _group_by_name_key(groups)
    from_model = np.array([group_of.get(name_key(name), -1) for name in model_names], np.int32)
    from_data = np.array([group_of.get(name_key(name), -1) for name in data_names], np.int32)
    for index, group in enumerate(groups):
        if index not in from_model or index not in from_data:
            raise InputError(
                f"The group {'+'.join(group)!r} needs a class of the model and one of the data. "
                f"{_describe_both(model_names, data_names)}"
            )
    return ClassMap(tuple(group[0] for group in groups), from_model, from_data)


def _default_groups(model_names: Sequence[str], data_names: Sequence[str], needed: Collection[str]) -> Groups:
    is_coco_on_visdrone = _has_all(model_names, _COCO_SIGNATURE) and _has_all(data_names, visdrone.CLASS_NAMES)
    if is_coco_on_visdrone and not _has_all(model_names, data_names):
        return COCO_ON_VISDRONE
    groups = [[name] for name in data_names if _has_all(model_names, [name])]
    missing = [name for name in needed if not _has_all(model_names, [name])]
    if groups and not missing:
        return groups
    raise InputError(
        f"The model has no class {_listed(missing if missing else data_names)}. "
        f"{_describe_both(model_names, data_names)} Give {option('class_map')} the classes to score, with names that "
        "mean the same in one group, such as person+pedestrian,car+van (in Python, a list of names for each group)."
    )


def _check_names_exist(groups: Groups, model_names: Sequence[str], data_names: Sequence[str]) -> None:
    known = _keys([*model_names, *data_names])
    for group in groups:
        for name in group:
            if name_key(name) not in known:
                raise InputError(
                    f"The mapping names {name!r}, which is no class. {_describe_both(model_names, data_names)}"
                )


def _group_by_name_key(groups: Groups) -> dict[str, int]:
    group_of = {}
    for index, group in enumerate(groups):
        for name in group:
            group_of[name_key(name)] = index
    has_class_in_two_groups = len(group_of) < sum(len(_keys(group)) for group in groups)
    if not groups or has_class_in_two_groups:
        raise InputError("The mapping is empty, or puts a class in two groups. Name each class once.")
    return group_of


def _keys(names: Collection[str]) -> set[str]:
    return {name_key(name) for name in names}


def _has_all(names: Sequence[str], wanted: Collection[str]) -> bool:
    return _keys(wanted) <= _keys(names)


def _describe_both(model_names: Sequence[str], data_names: Sequence[str]) -> str:
    return f"The model has {_listed(model_names)}; the data has {_listed(data_names)}."


def _listed(names: Sequence[str]) -> str:
    text = ", ".join(names[:_MAX_LISTED_NAMES])
    if len(names) > _MAX_LISTED_NAMES:
        text += f" and {len(names) - _MAX_LISTED_NAMES} more"
    return text
