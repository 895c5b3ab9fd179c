"""Training pictures: zoomed and flipped windows of the images, alone or in a mosaic, mixed and recoloured.

A batch is planned from its labels alone, and then painted an image at a time. So each image is decoded once however
many windows show it, and only one is in memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import cv2
import numpy as np

from aeroedge.core.boxes import areas
from aeroedge.core.letterbox import fit
from aeroedge.data.dataset import Sample
from aeroedge.training.settings import Settings

IGNORED = -1  # the class id of a region whose cells teach nothing
_LEAST_VISIBLE, _LEAST_SIDE = 0.35, 1.5  # a box cut to less than this share, or these pixels, is ignored
_AIMED_SHARE = 0.8  # of windows that are placed over an object, since most of a survey image is empty
_GREY, _QUARTER_TURN = np.full((3, 3), 1 / 3), np.cross(np.eye(3), np.ones(3)) / np.sqrt(3)


@dataclass(frozen=True)
class Window:
    """An image's pixel at x lands at x * gain + shift, counted from the corner of `place`."""

    sample: Sample
    place: tuple[int, int, int, int]  # x1, y1, x2, y2 on the canvas
    gain_xy: np.ndarray  # x is negative for a mirrored window
    shift_xy: np.ndarray
    colors: np.ndarray  # (3, 3), from BGR to RGB

    def paint(self, image: np.ndarray, canvas: np.ndarray, pad_color: tuple[int, int, int]) -> None:
        x1, y1, x2, y2 = self.place
        # OpenCV counts from the centres of pixels, and boxes from their edges.
        matrix = np.column_stack([np.diag(self.gain_xy), self.shift_xy + (self.gain_xy - 1) / 2])
        seen = cv2.warpAffine(image, matrix, (x2 - x1, y2 - y1), borderValue=pad_color[::-1])
        cv2.transform(seen, self.colors, canvas[y1:y2, x1:x2])

    def labels(self) -> np.ndarray:
        """(n, 5): corners on the canvas, and class id."""
        sample, (low, high) = self.sample, np.reshape(self.place, (2, 2))
        corners = np.vstack([sample.xyxy, sample.ignored_xyxy]).reshape(-1, 2, 2)
        corners = np.sort(corners * self.gain_xy + self.shift_xy + low, axis=1)
        visible = corners.clip(low, high).reshape(-1, 4)
        class_id = np.full(len(corners), IGNORED)
        class_id[: len(sample.xyxy)] = np.where(sample.is_crowd, IGNORED, sample.class_id)
        least_side = (visible[:, 2:] - visible[:, :2]).min(axis=1)
        class_id[(areas(visible) < _LEAST_VISIBLE * areas(corners.reshape(-1, 4))) | (least_side < _LEAST_SIDE)] = (
            IGNORED
        )
        return np.column_stack([visible, class_id])[least_side > 0]


def augment(
    samples: Sequence[Sample],
    canvas_hw: tuple[int, int],
    settings: Settings,
    pad_color: tuple[int, int, int],
    rng: np.random.Generator,
    class_weights: np.ndarray | None = None,
) -> tuple[np.ndarray, list[np.ndarray]]:
    """A picture led by each sample, as (batch, height, width, 3) uint8 RGB, and each picture's (n, 5) labels.

    Windows are placed over the objects of a class in proportion to its weight.
    """
    count = len(samples)
    mixed = np.flatnonzero(rng.random(count) < settings.mixup)
    leaders = [*samples, *(samples[one] for one in rng.integers(count, size=len(mixed)))]
    plans = [_plan(leader, samples, canvas_hw, settings, rng, class_weights) for leader in leaders]
    canvases = np.empty((len(plans), *canvas_hw, 3), np.uint8)
    for sample in dict.fromkeys(samples):
        image = sample.read()
        for canvas, windows in zip(canvases, plans, strict=True):
            for window in windows:
                if window.sample is sample:
                    window.paint(image, canvas, pad_color)
    labels = [np.vstack([window.labels() for window in windows]) for windows in plans]
    for extra, target in enumerate(mixed, count):
        share = rng.beta(32, 32)
        canvases[target] = cv2.addWeighted(canvases[target], share, canvases[extra], 1 - share, 0)
        labels[target] = np.vstack([labels[target], labels[extra]])
    return canvases[:count], labels[:count]


def _plan(
    leader: Sample,
    others: Sequence[Sample],
    canvas_hw: tuple[int, int],
    settings: Settings,
    rng: np.random.Generator,
    class_weights: np.ndarray | None,
) -> list[Window]:
    is_mosaic = rng.random() < settings.mosaic
    rows, columns = ([0, int(side * rng.uniform(0.25, 0.75)), side] if is_mosaic else [0, side] for side in canvas_hw)
    places = [(x1, y1, x2, y2) for (y1, y2), (x1, x2) in product(pairwise(rows), pairwise(columns))]
    shown = [leader, *(others[one] for one in rng.integers(len(others), size=len(places) - 1))]
    return [_window(sample, place, settings, rng, class_weights) for sample, place in zip(shown, places, strict=True)]


def _window(
    sample: Sample,
    place: tuple[int, int, int, int],
    settings: Settings,
    rng: np.random.Generator,
    class_weights: np.ndarray | None,
) -> Window:
    """Its zoom is about that at which the runtime would show the image to the network, at one of the scales."""
    zoom = settings.zoom ** rng.uniform(-1, 1) * rng.choice(settings.scales)  # a choice of one draws no number
    gain_xy = zoom / np.array(fit(sample.size_hw, settings.size_hw).to_frame_xy)
    place_xy = np.subtract(place[2:], place[:2])
    slack = place_xy - gain_xy * sample.size_hw[::-1]  # negative where the image is the larger
    shift_xy = slack * rng.random(2)
    if len(sample.xyxy) and rng.random() < _AIMED_SHARE:
        weights = np.ones(len(sample.xyxy)) if class_weights is None else class_weights[sample.class_id]
        aimed_at = rng.choice(len(weights), p=weights / weights.sum())
        centre = sample.xyxy[aimed_at].reshape(2, 2).mean(axis=0)
        shift_xy = (place_xy * rng.random(2) - centre * gain_xy).clip(np.minimum(slack, 0), np.maximum(slack, 0))
    if rng.random() < settings.flip:
        gain_xy[0], shift_xy[0] = -gain_xy[0], place_xy[0] - shift_xy[0]
    return Window(sample, place, gain_xy, shift_xy, _colors(settings.color_jitter, rng))


def _colors(jitter: float, rng: np.random.Generator) -> np.ndarray:
    """Brightness, saturation and hue as one matrix: grey is scaled, and the rest is scaled and turned about grey."""
    brightness, saturation, hue = jitter * rng.uniform(-1, 1, 3) * (1, 1.5, 0.4)
    chroma = np.cos(hue) * (np.eye(3) - _GREY) + np.sin(hue) * _QUARTER_TURN
    return ((1 + brightness) * (_GREY + max(1 + saturation, 0) * chroma))[::-1]
