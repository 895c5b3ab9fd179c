"""Pictures drawn on the frames themselves: where a detector went wrong, and where it responds."""

from collections.abc import Sequence

import cv2
import numpy as np

from aeroedge.core.contract import LOGITS, Contract, map_size_hw, scores_of
from aeroedge.core.detections import Detections
from aeroedge.core.frame import as_frame
from aeroedge.core.oriented import corners_of
from aeroedge.data.dataset import Sample
from aeroedge.evaluation.matching import HIT, Matches
from aeroedge.runtime.backends.base import HostNetwork
from aeroedge.runtime.preprocess import Preprocessor

_GREEN, _YELLOW, _RED, _GREY = (80, 220, 80), (0, 220, 255), (60, 60, 255), (170, 170, 170)


def worst_frames(matches: Sequence[Matches], confidence: float, count: int) -> list[Matches]:
    """By missed objects plus false detections."""
    return sorted(matches, key=lambda one: -sum(map(len, one.errors(confidence))))[:count]


def draw_errors(matches: Matches, confidence: float) -> np.ndarray:
    sample, found, (missed, false) = matches.sample, matches.found, matches.errors(confidence)
    labelled, detected = _outlines(sample), _outlines(found)
    kinds = {
        "ignored": (np.vstack([corners_of(sample.ignored_xyxy), labelled[sample.is_crowd]]), _GREY),
        "found": (detected[(matches.outcome[0, 0] == HIT) & (found.confidence >= confidence)], _GREEN),
        "missed": (labelled[missed], _YELLOW),
        "false": (detected[false], _RED),
    }
    image = sample.read()
    scale = max(image.shape[1] / 1400, 0.3)
    thickness, legend = max(1, round(scale)), np.zeros((round(30 * scale), image.shape[1], 3), np.uint8)

    def write(text: str, x: int, colour: tuple[int, int, int]) -> None:
        at = round(x * scale), round(21 * scale)
        cv2.putText(legend, text, at, cv2.FONT_HERSHEY_SIMPLEX, 0.6 * scale, colour, thickness, cv2.LINE_AA)

    for position, (kind, (outlines, colour)) in enumerate(kinds.items()):
        write(f"{len(outlines)} {kind}", 10 + 150 * position, colour)
        cv2.polylines(image, list(np.rint(outlines).astype(np.int32)), True, colour, thickness)
    write(sample.path.name.encode("ascii", "replace").decode(), 10 + 150 * len(kinds), (255, 255, 255))
    return np.vstack([legend, image])


def _outlines(boxes: Sample | Detections) -> np.ndarray:
    return corners_of(boxes.xyxy) if boxes.xyxyxyxy is None else boxes.xyxyxyxy


def class_activation(network: HostNetwork, contract: Contract, image: np.ndarray) -> np.ndarray:
    """(height, width) of the image: the highest score of any class at any level. The head must have levels."""
    preprocess = Preprocessor(contract.input)
    box = preprocess(as_frame(image))
    scores = scores_of(network(preprocess.images)[0].reshape(contract.shapes[LOGITS])[0].max(axis=0))
    heat, stride_of_cell = np.zeros(contract.input.size_hw, np.float32), contract.cells()[2]
    for stride in contract.head.strides:
        level = scores[stride_of_cell == stride].reshape(-1, *map_size_hw(contract.input.size_hw, stride)).max(axis=0)
        heat = np.maximum(heat, cv2.resize(level, None, fx=stride, fy=stride)[: heat.shape[0], : heat.shape[1]])
    height, width = box.content_hw
    return cv2.resize(heat[box.top : box.top + height, box.left : box.left + width], image.shape[1::-1])


def draw_heat(image: np.ndarray, heat: np.ndarray) -> np.ndarray:
    strength = np.sqrt(heat)  # so that faint responses show too
    colours = cv2.applyColorMap((strength * 255).astype(np.uint8), cv2.COLORMAP_TURBO)
    cover = (1.6 * strength).clip(0, 0.85)
    grey = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
    return cv2.blendLinear(colours, grey, cover, 1 - cover)
