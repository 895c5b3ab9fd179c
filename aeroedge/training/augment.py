"""Training pictures: zoomed, flipped and rotated windows of the images, alone or in a mosaic, mixed and recoloured.

A batch is planned from its labels alone, and then painted an image at a time. So each image is decoded once however
many windows show it, and only one is in memory.

A seed must always give the same batches, so the random numbers must be drawn in the same order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np

from aeroedge.core.boxes import areas
from aeroedge.core.letterbox import fit
from aeroedge.data.dataset import Sample
from aeroedge.training.settings import Settings

IGNORED = -1  # the class id of a region whose cells have no loss

# A box that is cut to less than either of these is ignored.
_MIN_VISIBLE_SHARE = 0.35
_MIN_SIDE_PX = 1.5

_SHARE_OVER_OBJECTS = 0.8  # of the windows, since most of a survey image is empty
_MIXUP_BETA = 32  # as in YOLO's recipes: the two pictures get nearly equal shares

_CLOCKWISE = np.array([[0, -1], [1, 0]])  # a quarter turn of (x, y), with y pointing down
_MAX_ROTATION_DEG = 45  # either way; with the quarter turns, that reaches every heading

_JITTER_GAINS = (1, 1.5, 0.4)  # for brightness, saturation, and hue in radians
_TO_GREY = np.full((3, 3), 1 / 3)
_QUARTER_TURN_ABOUT_GREY = np.cross(np.eye(3), np.ones(3)) / np.sqrt(3)

_Xyxy = tuple[int, int, int, int]


@dataclass(frozen=True)
class Window:
    """A part of the canvas that shows an image. The point xy lands at linear @ xy + shift, from its corner."""

    sample: Sample
    canvas_xyxy: _Xyxy
    linear: np.ndarray  # (2, 2): the zoom, flip, quarter turns and rotation
    shift_xy: np.ndarray
    color_matrix: np.ndarray  # (3, 3), from BGR to RGB

    def paint(self, image: np.ndarray, canvas: np.ndarray, pad_rgb: tuple[int, int, int]) -> None:
        x1, y1, x2, y2 = self.canvas_xyxy
        # OpenCV counts from the centres of pixels, and boxes from their edges.
        shift_xy = self.shift_xy + (self.linear.sum(axis=1) - 1) / 2
        matrix = np.column_stack([self.linear, shift_xy])
        warped = cv2.warpAffine(image, matrix, (x2 - x1, y2 - y1), borderValue=pad_rgb[::-1])
        cv2.transform(warped, self.color_matrix, dst=canvas[y1:y2, x1:x2])

    def labels(self) -> np.ndarray:
        """(n, 5): corners on the canvas, and class id."""
        sample = self.sample
        image_xyxy = np.vstack([sample.xyxy, sample.ignored_xyxy])
        class_id = np.full(len(image_xyxy), IGNORED)
        class_id[: len(sample.xyxy)] = np.where(sample.is_crowd, IGNORED, sample.class_id)

        top_left, bottom_right = np.reshape(self.canvas_xyxy, (2, 2))
        corners = self._corners_in_window(image_xyxy, is_object=class_id != IGNORED) + top_left
        whole_xyxy = corners.reshape(-1, 4)
        visible_xyxy = corners.clip(top_left, bottom_right).reshape(-1, 4)

        short_side = (visible_xyxy[:, 2:] - visible_xyxy[:, :2]).min(axis=1)
        is_mostly_cut_off = areas(visible_xyxy) < _MIN_VISIBLE_SHARE * areas(whole_xyxy)
        class_id[is_mostly_cut_off | (short_side < _MIN_SIDE_PX)] = IGNORED
        return np.column_stack([visible_xyxy, class_id])[short_side > 0]

    def _corners_in_window(self, image_xyxy: np.ndarray, is_object: np.ndarray) -> np.ndarray:
        """(n, 2, 2): each box's top left and bottom right. They are exact unless the window is rotated.

        The box around a rotated box is up to twice too large, since objects do not fill their corners. So an object is
        taken to be the capsule that fits its box: a line along the longer side, thickened by a radius.
        An ignored region keeps its corners.
        """
        centre_xy = (image_xyxy[:, :2] + image_xyxy[:, 2:]) / 2
        half_wh = (image_xyxy[:, 2:] - image_xyxy[:, :2]) / 2
        radius = np.where(is_object, half_wh.min(axis=1), 0)[:, None]
        core_half_wh = half_wh - radius

        centre_xy = centre_xy @ self.linear.T + self.shift_xy
        half_wh = core_half_wh @ np.abs(self.linear.T) + radius * np.linalg.norm(self.linear, axis=1)
        return np.stack([centre_xy - half_wh, centre_xy + half_wh], axis=1)


def augment(
    samples: Sequence[Sample],
    canvas_hw: tuple[int, int],
    settings: Settings,
    pad_color: tuple[int, int, int],
    rng: np.random.Generator,
    class_weights: np.ndarray | None = None,
) -> tuple[np.ndarray, list[np.ndarray]]:
    """A picture for each sample, as (batch, height, width, 3) uint8 RGB, and each picture's (n, 5) labels.

    Mosaic and mixup take their other images from `samples` too. Windows are placed over the objects of a class in
    proportion to its weight.
    """
    count = len(samples)
    # Each picture that gets mixup is blended with an extra one. The extras are made alike, after the others.
    mixup_targets = np.flatnonzero(rng.random(count) < settings.mixup)
    extras = [samples[index] for index in rng.integers(count, size=len(mixup_targets))]
    planner = _Planner(samples, canvas_hw, settings, rng, class_weights)
    plans = [planner.plan(sample) for sample in [*samples, *extras]]

    canvases = np.empty((len(plans), *canvas_hw, 3), np.uint8)
    for sample in dict.fromkeys(samples):  # each one once
        image = sample.read()
        for canvas, windows in zip(canvases, plans, strict=True):
            for window in windows:
                if window.sample is sample:
                    window.paint(image, canvas, pad_color)
    labels = [_labels_of(windows) for windows in plans]

    for extra, target in enumerate(mixup_targets, start=count):
        share = rng.beta(_MIXUP_BETA, _MIXUP_BETA)
        canvases[target] = cv2.addWeighted(canvases[target], share, canvases[extra], 1 - share, gamma=0)
        labels[target] = np.vstack([labels[target], labels[extra]])
    return canvases[:count], labels[:count]


def _labels_of(windows: Sequence[Window]) -> np.ndarray:
    return np.vstack([window.labels() for window in windows])


@dataclass(frozen=True)
class _Planner:
    """Makes the random choices for the pictures of one batch."""

    samples: Sequence[Sample]
    canvas_hw: tuple[int, int]
    settings: Settings
    rng: np.random.Generator
    class_weights: np.ndarray | None

    def plan(self, first: Sample) -> list[Window]:
        """Windows that cover the canvas: one, or a mosaic of four. The first shows `first`."""
        is_mosaic = self.rng.random() < self.settings.mosaic
        height, width = self.canvas_hw
        y_edges = self._edges(height, is_mosaic)
        x_edges = self._edges(width, is_mosaic)
        regions = []
        for y1, y2 in pairwise(y_edges):
            for x1, x2 in pairwise(x_edges):
                regions.append((x1, y1, x2, y2))
        others = [self.samples[index] for index in self.rng.integers(len(self.samples), size=len(regions) - 1)]
        return [self._window(sample, region) for sample, region in zip([first, *others], regions, strict=True)]

    def _edges(self, side: int, is_mosaic: bool) -> list[int]:
        if not is_mosaic:
            return [0, side]
        return [0, int(side * self.rng.uniform(0.25, 0.75)), side]

    def _window(self, sample: Sample, canvas_xyxy: _Xyxy) -> Window:
        """Its zoom is about that at which the runtime would show the image to the network, at one of the scales."""
        zoom = self.settings.zoom ** self.rng.uniform(-1, 1)
        zoom *= self.rng.choice(self.settings.scales)  # with one scale, this draws no number
        letterbox = fit(sample.size_hw, self.settings.size_hw)
        gain_xy = zoom / np.array(letterbox.to_frame_xy)
        window_wh = np.subtract(canvas_xyxy[2:], canvas_xyxy[:2])
        quarter_turns = self.rng.integers(1, 4) if self._happens(self.settings.turn) else 0
        if quarter_turns % 2:  # the window is planned as it is before the turns
            window_wh = window_wh[::-1]
        shift_xy = self._shift(sample, gain_xy, window_wh)
        if self.rng.random() < self.settings.flip:
            gain_xy[0] = -gain_xy[0]
            shift_xy[0] = window_wh[0] - shift_xy[0]
        linear = np.diag(gain_xy)
        for _ in range(quarter_turns):  # each takes (x, y) to (height - y, x)
            linear = _CLOCKWISE @ linear
            shift_xy = _CLOCKWISE @ shift_xy + (window_wh[1], 0)
            window_wh = window_wh[::-1]
        if self._happens(self.settings.rotate):
            angle_deg = self.rng.uniform(-_MAX_ROTATION_DEG, _MAX_ROTATION_DEG)
            rotation = cv2.getRotationMatrix2D(tuple(window_wh / 2), angle_deg, scale=1)  # (2, 3)
            linear = rotation[:, :2] @ linear
            shift_xy = rotation[:, :2] @ shift_xy + rotation[:, 2]
        return Window(sample, canvas_xyxy, linear, shift_xy, self._color_matrix())

    def _happens(self, share: float) -> bool:
        return share > 0 and self.rng.random() < share  # a share of 0 draws no number

    def _shift(self, sample: Sample, gain_xy: np.ndarray, window_wh: np.ndarray) -> np.ndarray:
        """Where the image's corner goes, such that the image fills the window or lies wholly inside it."""
        slack_xy = window_wh - gain_xy * sample.size_hw[::-1]  # negative where the image is the larger
        shift_xy = slack_xy * self.rng.random(2)
        if len(sample.xyxy) and self.rng.random() < _SHARE_OVER_OBJECTS:
            centre_xy = self._centre_of_an_object(sample)
            place_in_window_xy = window_wh * self.rng.random(2)
            shift_xy = place_in_window_xy - centre_xy * gain_xy
            shift_xy = shift_xy.clip(np.minimum(slack_xy, 0), np.maximum(slack_xy, 0))
        return shift_xy

    def _centre_of_an_object(self, sample: Sample) -> np.ndarray:
        weights = np.ones(len(sample.xyxy)) if self.class_weights is None else self.class_weights[sample.class_id]
        chosen = self.rng.choice(len(weights), p=weights / weights.sum())
        return sample.xyxy[chosen].reshape(2, 2).mean(axis=0)

    def _color_matrix(self) -> np.ndarray:
        """Brightness, saturation and hue as one matrix: grey is scaled, and the rest is scaled and turned about it."""
        brightness, saturation, hue = self.settings.color_jitter * self.rng.uniform(-1, 1, size=3) * _JITTER_GAINS
        chroma = np.cos(hue) * (np.eye(3) - _TO_GREY) + np.sin(hue) * _QUARTER_TURN_ABOUT_GREY
        bgr_to_bgr = (1 + brightness) * (_TO_GREY + max(1 + saturation, 0) * chroma)
        return bgr_to_bgr[::-1]
