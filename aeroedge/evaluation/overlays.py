"""Pictures drawn on the frames themselves: where a detector went wrong, and where it responds."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from aeroedge.core.contract import LOGITS, Contract, map_size_hw, scores_of
from aeroedge.core.detections import Detections
from aeroedge.core.frame import as_frame
from aeroedge.core.oriented import corners_of
from aeroedge.data.dataset import Sample
from aeroedge.evaluation.matching import Matches
from aeroedge.runtime.backends.base import HostNetwork
from aeroedge.runtime.preprocess import Preprocessor

_Bgr = tuple[int, int, int]
_GREEN = (80, 220, 80)
_YELLOW = (0, 220, 255)
_RED = (60, 60, 255)
_GREY = (170, 170, 170)
_WHITE = (255, 255, 255)

# The legend, in pixels for an image of _REFERENCE_WIDTH. It is scaled with the image, down to _MIN_SCALE.
_REFERENCE_WIDTH = 1400
_MIN_SCALE = 0.3
_LEGEND_HEIGHT = 30
_LEGEND_BASELINE = 21
_LEGEND_MARGIN = 10
_LEGEND_COLUMN_WIDTH = 150
_FONT_SCALE = 0.6

_HEAT_OPACITY_GAIN = 1.6
_MAX_HEAT_OPACITY = 0.85


class _BoxGroup(NamedTuple):
    name: str
    corners: np.ndarray  # (n, 4, 2)
    colour: _Bgr


def worst_frames(matches: Sequence[Matches], confidence: float, count: int) -> list[Matches]:
    """By missed objects plus false positives."""

    def error_count(frame: Matches) -> int:
        errors = frame.errors(confidence)
        return len(errors.missed) + len(errors.false_positives)

    return sorted(matches, key=error_count, reverse=True)[:count]


def draw_errors(matches: Matches, confidence: float) -> np.ndarray:
    """The image with its boxes coloured by outcome, under a legend."""
    image = matches.sample.read()
    scale = max(image.shape[1] / _REFERENCE_WIDTH, _MIN_SCALE)
    thickness = max(1, round(scale))
    legend = np.zeros((round(_LEGEND_HEIGHT * scale), image.shape[1], 3), np.uint8)

    def write(text: str, column: int, colour: _Bgr) -> None:
        x = _LEGEND_MARGIN + _LEGEND_COLUMN_WIDTH * column
        origin = (round(x * scale), round(_LEGEND_BASELINE * scale))
        cv2.putText(legend, text, origin, cv2.FONT_HERSHEY_SIMPLEX, _FONT_SCALE * scale, colour, thickness, cv2.LINE_AA)

    groups = _box_groups(matches, confidence)
    for column, group in enumerate(groups):
        write(f"{len(group.corners)} {group.name}", column, group.colour)
        polygons = list(np.rint(group.corners).astype(np.int32))
        cv2.polylines(image, polygons, isClosed=True, color=group.colour, thickness=thickness)
    ascii_name = matches.sample.path.name.encode("ascii", "replace").decode()  # the font has no other characters
    write(ascii_name, len(groups), _WHITE)
    return np.vstack([legend, image])


def _box_groups(matches: Matches, confidence: float) -> list[_BoxGroup]:
    sample = matches.sample
    labelled = _corners(sample)
    detected = _corners(matches.found)
    ignored = np.vstack([corners_of(sample.ignored_xyxy), labelled[sample.is_crowd]])
    errors = matches.errors(confidence)
    return [
        _BoxGroup("ignored", ignored, _GREY),
        _BoxGroup("found", detected[matches.true_positives(confidence)], _GREEN),
        _BoxGroup("missed", labelled[errors.missed], _YELLOW),
        _BoxGroup("false", detected[errors.false_positives], _RED),
    ]


def _corners(boxes: Sample | Detections) -> np.ndarray:
    return corners_of(boxes.xyxy) if boxes.xyxyxyxy is None else boxes.xyxyxyxy


def class_activation(network: HostNetwork, contract: Contract, image: np.ndarray) -> np.ndarray:
    """(height, width) of the image: the highest score of any class at any level. The head must have levels."""
    preprocess = Preprocessor(contract.input)
    letterbox = preprocess(as_frame(image))
    outputs = network(preprocess.images)
    logits = outputs[0].reshape(contract.shapes[LOGITS])[0]  # (classes, cells)
    cell_scores = scores_of(logits.max(axis=0))
    _, _, cell_strides = contract.cells()

    input_h, input_w = contract.input.size_hw
    heat = np.zeros((input_h, input_w), np.float32)
    for stride in contract.head.strides:
        map_h, map_w = map_size_hw(contract.input.size_hw, stride)
        by_anchor = cell_scores[cell_strides == stride].reshape(-1, map_h, map_w)
        enlarged = cv2.resize(by_anchor.max(axis=0), dsize=None, fx=stride, fy=stride)
        heat = np.maximum(heat, enlarged[:input_h, :input_w])

    content_h, content_w = letterbox.content_hw
    unpadded = heat[letterbox.top : letterbox.top + content_h, letterbox.left : letterbox.left + content_w]
    image_h, image_w = image.shape[:2]
    return cv2.resize(unpadded, (image_w, image_h))


def draw_heat(image: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """`heat`, from 0 to 1, in colour over the image in grey."""
    strength = np.sqrt(heat)  # so that faint responses show too
    colours = cv2.applyColorMap((strength * 255).astype(np.uint8), cv2.COLORMAP_TURBO)
    opacity = (_HEAT_OPACITY_GAIN * strength).clip(0, _MAX_HEAT_OPACITY)
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    return cv2.blendLinear(colours, cv2.cvtColor(grey, cv2.COLOR_GRAY2BGR), opacity, 1 - opacity)
