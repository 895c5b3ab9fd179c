"""Oversampling: showing rare classes more often than the data holds them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from aeroedge.data.dataset import Sample

_MAX_WEIGHT = 10.0  # so that one stray label cannot take over a run


@dataclass(frozen=True)
class ClassBalance:
    class_weights: np.ndarray  # 1 for the class that the most images show
    image_weights: np.ndarray  # that of each image's rarest class

    @classmethod
    def of(cls, samples: Sequence[Sample], balance: float) -> "ClassBalance":
        """A class in a hundredth as many images as the commonest has a weight of 100 ** balance."""
        classes_by_image = [np.unique(sample.class_id[~sample.is_crowd]) for sample in samples]
        class_count = 1 + max(int(sample.class_id.max(initial=0)) for sample in samples)
        image_counts = np.bincount(np.concatenate(classes_by_image), minlength=class_count).clip(min=1)
        rarity = image_counts.max() / image_counts
        class_weights = np.minimum(rarity**balance, _MAX_WEIGHT)
        image_weights = np.array([class_weights[classes].max(initial=1) for classes in classes_by_image])
        return cls(class_weights, image_weights)

    def epoch_order(self, rng: np.random.Generator) -> np.ndarray:
        """As many indices as there are images, by systematic resampling. With equal weights, each comes once."""
        count = len(self.image_weights)
        # Each image has a stretch of the line from 0 to `count`, and is taken once for each point that falls in it.
        stretch_ends = np.cumsum(self.image_weights) * count / self.image_weights.sum()
        points = np.arange(count) + rng.uniform(0.001, 0.999)  # clear of the ends, where rounding would decide
        return rng.permutation(stretch_ends.searchsorted(points))
