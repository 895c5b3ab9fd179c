"""Pictures in which a model finds objects, made from the model alone.

A plan is checked on a machine that has none of the user's frames. On noise a detector finds nothing, its class branches
rest near zero, and there is no box to lose. So we evolve an object for it. The picture is a grid of copies, each with
one more random stroke of paint. One run of the network scores them all, and the best is the next generation's parent.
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
_BLOCK_SIDES = (48, 64, 128)  # a picture for each, so that each level of the head has objects
_FEWEST_GENERATIONS, _MOST_GENERATIONS, _CLEAR_SCORE = 30, 150, 0.6
_GROUND, _GRAIN = 115, 2  # grey levels


def check_inputs(source: Source, patterns: list[np.ndarray]) -> list[np.ndarray]:
    """Network inputs: a generated scene, for its texture, and each pattern repeated at its own scale."""
    height, width = source.size_hw
    rng = np.random.default_rng(0)
    pictures = [next(generate_flight(1, source.size_hw, seed=0)).image]
    for pattern in patterns:
        repeats = (math.ceil(height / pattern.shape[0]), math.ceil(width / pattern.shape[1]), 1)
        grain = rng.integers(-_GRAIN, _GRAIN + 1, (height, width, 3))  # or else every copy would round alike
        pictures.append((np.tile(pattern, repeats)[:height, :width] + grain).clip(0, 255).astype(np.uint8))
    return network_inputs(pictures, source.contract.input)


def find_patterns(source: Source) -> list[np.ndarray]:
    """BGR pictures. The same model always gives the same ones."""
    small = source.no_larger_than(_SEARCH_HW)
    network = cpu_network(small.model.SerializeToString())
    return [_Evolution(network, small.contract, side).run() for side in _BLOCK_SIDES]


class _Evolution:
    def __init__(self, network: HostNetwork, contract: Contract, block_side: int) -> None:
        self._network, self._cells, self._size_hw = network, contract.cells(), contract.input.size_hw
        self._preprocess = Preprocessor(contract.input)
        self._side = min(block_side, *self._size_hw)
        self._rows, self._columns = (length // self._side for length in self._size_hw)
        self._rng = np.random.default_rng(block_side)

    def run(self) -> np.ndarray:
        parent = np.full((self._side, self._side, 3), _GROUND, np.uint8)
        count = self._rows * self._columns
        parent_logits = self._logits([parent] * count)
        # A model that cannot be made smaller has more children in each generation, and gets fewer generations.
        affordable = _MOST_GENERATIONS * math.prod(_SEARCH_HW) // math.prod(self._size_hw)
        for _ in range(int(np.clip(affordable, _FEWEST_GENERATIONS, _MOST_GENERATIONS))):
            children = [self._with_a_stroke(parent) for _ in range(count)]
            if np.median(scores_of(parent_logits)) > _CLEAR_SCORE:
                break
            # Each is held against the parent in its own place, since a network favours some places over others.
            best = children[np.argmax(self._logits(children) - parent_logits)]
            best_logits = self._logits([best] * count)
            if best_logits.mean() > parent_logits.mean():
                parent, parent_logits = best, best_logits
        # Half of the blocks get a stroke, so that a plan which mixes places up cannot pass.
        return self._picture([child if self._rng.random() < 0.5 else parent for child in children])

    def _picture(self, blocks: list[np.ndarray]) -> np.ndarray:
        picture, side = np.full((*self._size_hw, 3), _GROUND, np.uint8), self._side
        for (row, column), block in zip(np.ndindex(self._rows, self._columns), blocks, strict=True):
            picture[row * side : (row + 1) * side, column * side : (column + 1) * side] = block
        return picture

    def _logits(self, blocks: list[np.ndarray]) -> np.ndarray:
        """For each block, the highest logit among the boxes that are centred in it and no larger than it."""
        self._preprocess(as_frame(self._picture(blocks)))
        logits, distances = (np.nan_to_num(output[0]) for output in self._network(self._preprocess.images))
        xyxy = boxes_xyxy(distances, self._cells)
        column, row = (xyxy[:2] + xyxy[2:]) / 2 // self._side
        fits = (xyxy[2:] - xyxy[:2]).max(axis=0) <= self._side
        fits &= (row >= 0) & (row < self._rows) & (column >= 0) & (column < self._columns)
        best = np.full(len(blocks), logits.min())
        np.maximum.at(best, (row * self._columns + column)[fits].astype(int), logits.max(axis=0)[fits])
        return best

    def _with_a_stroke(self, parent: np.ndarray) -> np.ndarray:
        cv2, rng, block = require("cv2", "opencv"), self._rng, parent.copy()
        centre = (self._side * rng.uniform(0.3, 0.7, 2)).astype(int)
        radii = (self._side * rng.uniform(0.1, 0.5, 2) ** 2).astype(int)
        colour = rng.integers(0, 256, 3).tolist()
        if rng.random() < 0.5:
            cv2.rectangle(block, (centre - radii).tolist(), (centre + radii).tolist(), colour, -1)
        else:
            cv2.ellipse(block, centre.tolist(), radii.tolist(), rng.uniform(0, 180), 0, 360, colour, -1)
        return block
