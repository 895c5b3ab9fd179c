"""Which of a model's classes are scored as which of a dataset's."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from aeroedge.core.detections import Detections
from aeroedge.core.errors import InputError
from aeroedge.data.dataset import ids_by_name, name_key
from aeroedge.data.formats import visdrone

Groups = Sequence[Sequence[str]]  # each is one scored class: the names, from either side, that count as it
COCO_ON_VISDRONE = (("person", "pedestrian", "people"), ("car", "van"), ("truck",), ("bus",))
_OF_COCO = ("person", "car", "motorcycle", "airplane", "bus", "truck")


@dataclass(frozen=True, eq=False)
class ClassMap:
    names: tuple[str, ...]
    from_model: np.ndarray  # for each of the model's classes, its position in `names`, or -1
    from_data: np.ndarray

    def apply(self, found: Detections) -> Detections:
        renumbered = replace(found, class_id=self.from_model[found.class_id])
        return renumbered[renumbered.class_id >= 0]


def map_classes(
    model_names: Sequence[str], data_names: Sequence[str], groups: Groups | None, needed: Collection[str]
) -> ClassMap:
    """With no `groups`, classes go by name, and the model must have all that are `needed`: to leave one out unasked
    would flatter it. A COCO model on VisDrone is the exception, as that mapping is well known.
    """
    if groups is None and _has_all(model_names, _OF_COCO) and _has_all(data_names, visdrone.CLASS_NAMES):
        groups = None if _has_all(model_names, data_names) else COCO_ON_VISDRONE
    both = f"The model has {_listed(model_names)}; the data has {_listed(data_names)}."
    if groups is None:
        groups = [[name] for name in data_names if _has_all(model_names, [name])]
        if (lacking := [name for name in needed if not _has_all(model_names, [name])]) or not groups:
            raise InputError(
                f"The model has no class {_listed(lacking or data_names)}. {both} "
                "List the classes to score, joining names that mean the same, as in --map person+pedestrian,car+van"
            )
    members = [name for group in groups for name in group]
    if unknown := [name for name in members if not _has_all([*model_names, *data_names], [name])]:
        raise InputError(f"The mapping names {unknown[0]!r}, which is no class. {both}")
    if not groups or sum(len(set(map(name_key, group))) for group in groups) > len(set(map(name_key, members))):
        raise InputError("The mapping is empty, or puts a class in two groups. Name each class once.")
    group_of = np.array([*(index for index, group in enumerate(groups) for _ in group), -1], np.int32)
    from_model, from_data = (group_of[ids_by_name(names, members)] for names in (model_names, data_names))
    for index, group in enumerate(groups):
        if index not in from_model or index not in from_data:
            raise InputError(f"The group {'+'.join(group)!r} needs a class of the model and one of the data. {both}")
    return ClassMap(tuple(group[0] for group in groups), from_model, from_data)


def _has_all(names: Sequence[str], wanted: Collection[str]) -> bool:
    return set(map(name_key, wanted)) <= set(map(name_key, names))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
