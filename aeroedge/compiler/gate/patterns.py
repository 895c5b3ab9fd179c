"""Pictures in which a model finds objects, made from the model alone.

A plan is checked on a machine that has none of the user's frames. On noise a detector finds nothing, its class branches
rest near zero, and there is no box to lose. So we evolve an object for it. The picture is a grid of copies of one
block, each with one more random shape drawn on it. One run of the network scores them all, and the best is the next
generation's parent.
"""

import math

import numpy as np

from aeroedge.compiler.importing.source import Source
from aeroedge.core.contract import Contract, boxes_xyxy, scores_of
from aeroedge.core.errors import require
from aeroedge.core.frame import as_frame
from aeroedge.data.scenes import generate_flight
from aeroedge.runtime.backends.base import HostNetwork
from aeroedge.runtime.backends.onnxruntime import cpu_network
from aeroedge.runtime.preprocess import Preprocessor, network_inputs

_SEARCH_HW = (256, 384)  # so that the search takes no longer for a larger input
_BLOCK_SIDES_PX = (48, 64, 128)  # a picture for each, so that each level of the head has objects
_MIN_GENERATIONS = 30
_MAX_GENERATIONS = 150
_TARGET_SCORE = 0.6  # the search ends when the median block scores more
_BACKGROUND_GREY = 115
_NOISE_LEVELS = 2  # grey levels either way
_SHAPE_CENTRE_RANGE = (0.3, 0.7)  # as shares of the block's side
_SHAPE_ROOT_RADIUS_RANGE = (0.1, 0.5)  # squared, it is a share of the block's side, so most shapes are small


def check_inputs(source: Source, patterns: list[np.ndarray]) -> list[np.ndarray]:
    """Network inputs: a generated scene, for its texture, and each pattern repeated at its own scale."""
    height, width = source.size_hw
    rng = np.random.default_rng(0)
    scene = next(generate_flight(1, source.size_hw, seed=0))
    pictures = [scene.image]
    for pattern in patterns:
        repeats = (math.ceil(height / pattern.shape[0]), math.ceil(width / pattern.shape[1]), 1)
        tiled = np.tile(pattern, repeats)[:height, :width]
        noise = rng.integers(-_NOISE_LEVELS, _NOISE_LEVELS + 1, tiled.shape)  # or else every copy would round alike
        pictures.append((tiled + noise).clip(0, 255).astype(np.uint8))
    return network_inputs(pictures, source.contract.input)


def find_patterns(source: Source) -> list[np.ndarray]:
    """BGR pictures. The same model always gives the same ones."""
    small = source.no_larger_than(_SEARCH_HW)
    network = cpu_network(small.model.SerializeToString())
    return [_PatternSearch(network, small.contract, side_px).run() for side_px in _BLOCK_SIDES_PX]


class _PatternSearch:
    """An evolutionary search for a square block in which the network finds an object."""

    def __init__(self, network: HostNetwork, contract: Contract, block_side_px: int) -> None:
        self._network = network
        self._cells = contract.cells()
        self._size_hw = contract.input.size_hw
        self._preprocess = Preprocessor(contract.input)
        self._rng = np.random.default_rng(block_side_px)
        height, width = self._size_hw
        self._side_px = min(block_side_px, height, width)
        self._rows = height // self._side_px
        self._columns = width // self._side_px

    def run(self) -> np.ndarray:
        block_count = self._rows * self._columns
        parent = np.full((self._side_px, self._side_px, 3), _BACKGROUND_GREY, np.uint8)
        parent_logits = self._block_logits([parent] * block_count)
        for _ in range(self._generation_count()):
            children = [self._mutate(parent) for _ in range(block_count)]
            if np.median(scores_of(parent_logits)) > _TARGET_SCORE:
                break
            # Each is compared with the parent in its own place, since a network favours some places over others.
            gains = self._block_logits(children) - parent_logits
            best_child = children[np.argmax(gains)]
            best_child_logits = self._block_logits([best_child] * block_count)
            if best_child_logits.mean() > parent_logits.mean():
                parent = best_child
                parent_logits = best_child_logits
        # Half of the blocks differ from the parent, so that a plan which mixes places up cannot pass.
        blocks = [child if self._rng.random() < 0.5 else parent for child in children]
        return self._picture(blocks)

    def _generation_count(self) -> int:
        """A model that cannot be made smaller has more children in each generation, and so gets fewer generations."""
        affordable = _MAX_GENERATIONS * math.prod(_SEARCH_HW) // math.prod(self._size_hw)
        return int(np.clip(affordable, _MIN_GENERATIONS, _MAX_GENERATIONS))

    def _picture(self, blocks: list[np.ndarray]) -> np.ndarray:
        picture = np.full((*self._size_hw, 3), _BACKGROUND_GREY, np.uint8)
        for index, block in enumerate(blocks):
            row, column = divmod(index, self._columns)
            top = row * self._side_px
            left = column * self._side_px
            picture[top : top + self._side_px, left : left + self._side_px] = block
        return picture

    def _block_logits(self, blocks: list[np.ndarray]) -> np.ndarray:
        """For each block, the highest logit among the boxes that are centred in it and no larger than it."""
        self._preprocess(as_frame(self._picture(blocks)))
        batch_logits, batch_distances = self._network(self._preprocess.images)
        logits = np.nan_to_num(batch_logits[0])
        xyxy = boxes_xyxy(np.nan_to_num(batch_distances[0]), self._cells)

        centres_xy = (xyxy[:2] + xyxy[2:]) / 2
        column, row = centres_xy // self._side_px
        is_in_grid = (row >= 0) & (row < self._rows) & (column >= 0) & (column < self._columns)
        is_small_enough = (xyxy[2:] - xyxy[:2]).max(axis=0) <= self._side_px
        counted = is_in_grid & is_small_enough
        block_indices = (row * self._columns + column)[counted].astype(int)

        block_logits = np.full(len(blocks), logits.min())
        np.maximum.at(block_logits, block_indices, logits.max(axis=0)[counted])
        return block_logits

    def _mutate(self, parent: np.ndarray) -> np.ndarray:
        """A copy with one random rectangle or ellipse drawn on it."""
        cv2 = require("cv2", "opencv")
        rng = self._rng
        child = parent.copy()
        centre = (self._side_px * rng.uniform(*_SHAPE_CENTRE_RANGE, size=2)).astype(int)
        radii = (self._side_px * rng.uniform(*_SHAPE_ROOT_RADIUS_RANGE, size=2) ** 2).astype(int)
        colour = rng.integers(0, 256, size=3).tolist()
        if rng.random() < 0.5:
            cv2.rectangle(child, (centre - radii).tolist(), (centre + radii).tolist(), colour, cv2.FILLED)
        else:
            cv2.ellipse(
                child,
                center=centre.tolist(),
                axes=radii.tolist(),
                angle=rng.uniform(0, 180),
                startAngle=0,
                endAngle=360,
                color=colour,
                thickness=cv2.FILLED,
            )
        return child
