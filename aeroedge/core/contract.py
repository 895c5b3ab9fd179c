"""The one interface between a network and the runtime, whatever the model and the backend.

images     (batch, 3, height, width)   letterboxed and normalised as InputSpec says
logits     (batch, classes, cells)     before the sigmoid
distances  (batch, 4, cells)           left, top, right and bottom from the cell's centre, in strides

That is the plain contract, in float32. A prepared graph may differ from it: see `Head` and `Contract.float16`.
"""

from math import prod
from typing import Annotated, Literal

import msgspec
import numpy as np

from aeroedge.core.errors import InputError

IMAGES, LOGITS, DISTANCES = "images", "logits", "distances"
MAX_INPUT_SIDE, MAX_BATCH = 8192, 64

ChannelOrder = Literal["rgb", "bgr"]
Triple = tuple[float, float, float]


def check_input_size(size_hw: tuple[int, int]) -> None:
    if not all(0 < side <= MAX_INPUT_SIDE for side in size_hw):
        raise InputError(f"The input size is {size_hw[1]}x{size_hw[0]}. Each side must be from 1 to {MAX_INPUT_SIDE}.")


def names_in_order(names: object) -> tuple[str, ...]:
    """Class names from a list, or from a dict by class id."""
    if isinstance(names, dict):
        by_id = {int(key): name for key, name in names.items()}
        names = [by_id[class_id] for class_id in range(len(by_id))]
    if not isinstance(names, list | tuple):
        raise TypeError(f"class names must be a list or a dict, not {names!r}")
    return tuple(map(str, names))


class InputSpec(msgspec.Struct, frozen=True):
    """A network input is (pixel * scale - mean) / std. Triples are in the network's own channel order."""

    size_hw: tuple[int, int]
    channel_order: ChannelOrder = "rgb"
    scale: float = 1 / 255
    mean: Triple = (0.0, 0.0, 0.0)
    std: Triple = (1.0, 1.0, 1.0)
    pad_color: tuple[int, int, int] = (114, 114, 114)

    def __post_init__(self) -> None:
        check_input_size(self.size_hw)
        if not (np.isfinite([self.scale, *self.mean, *self.std]).all() and min(self.scale, *self.std) > 0):
            raise InputError(
                f"Found scale {self.scale}, mean {self.mean} and std {self.std}. "
                "All must be finite, and scale and std above zero."
            )
        if not all(0 <= value <= 255 for value in self.pad_color):
            raise InputError(f"The pad colour is {self.pad_color}. Each value must be from 0 to 255.")

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return (1, 3, *self.size_hw)

    @property
    def from_rgb(self) -> tuple[int, int, int]:
        """For each network channel, its position in (R, G, B)."""
        return (0, 1, 2) if self.channel_order == "rgb" else (2, 1, 0)

    def gain_bias_pad(self) -> np.ndarray:
        """(3, 3) float32, a column a channel: input = pixel * gain + bias, and `pad` outside the picture."""
        gain = (self.scale / np.array(self.std)).astype(np.float32)
        bias = (-np.array(self.mean) / self.std).astype(np.float32)
        return np.stack([gain, bias, np.array(self.pad_color, np.float32) * gain + bias])


class Head(msgspec.Struct, frozen=True, omit_defaults=True):
    """Cells run level by level, then row by row.

    A model that decodes its own boxes has no `strides`: every cell then sits at the origin with stride 1, so that
    its distances are (-x1, -y1, x2, y2).

    With more than one of `bins`, distances has 4 * bins rows: for each side, the logits of a distribution (DFL).

    A sparse head gives only the best `sparse` cells of each level. One more cell follows them, with no box: its logits
    are the best that was left out, and so tell whether a frame overflowed. If it `lists_cells`, three more rows of
    distances hold each cell's column, row and stride. If not, its cells sit at the origin too.
    """

    class_names: tuple[str, ...]
    cell_count: int
    strides: tuple[int, ...]
    needs_nms: bool
    sparse: tuple[int, ...] = ()
    bins: Annotated[int, msgspec.Meta(ge=1, le=256)] = 1
    lists_cells: bool = False


class Contract(msgspec.Struct, frozen=True, omit_defaults=True):
    input: InputSpec
    head: Head
    batch: Annotated[int, msgspec.Meta(ge=1, le=MAX_BATCH)] = 1
    float16: tuple[str, ...] = ()  # the names of the tensors that are not float32
    attention_window_hw: tuple[int, int] | None = None  # in input pixels, if attention is kept to windows

    def __post_init__(self) -> None:
        """The kernels size their buffers by this, and a manifest may have been edited."""
        head = self.head
        if not (head.class_names and 0 < head.cell_count <= MAX_INPUT_SIDE**2 and min(head.strides, default=1) > 0):
            raise InputError(
                f"The head has {len(head.class_names)} classes, {head.cell_count} cells, strides {head.strides}."
            )
        on_grids = sum(prod(-(-side // stride) for side in self.input.size_hw) for stride in head.strides)
        if head.strides and not head.sparse and head.cell_count != on_grids:
            raise InputError(f"The head has {head.cell_count} cells, and its strides give {on_grids}.")

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        cells = self.head.cell_count
        rows = 4 * self.head.bins + (3 if self.head.lists_cells else 0)
        of_one = {IMAGES: self.input.shape[1:], LOGITS: (len(self.head.class_names), cells), DISTANCES: (rows, cells)}
        return {name: (self.batch, *shape) for name, shape in of_one.items()}

    @property
    def dtypes(self) -> dict[str, np.dtype]:
        return {name: np.dtype(np.float16 if name in self.float16 else np.float32) for name in self.shapes}

    def size_bytes(self, name: str) -> int:
        return prod(self.shapes[name]) * self.dtypes[name].itemsize

    def cells(self) -> np.ndarray:
        """(3, cells) float32: see `grid_cells`."""
        if self.head.strides and not self.head.sparse:
            return grid_cells(self.input.size_hw, self.head.strides)
        return np.repeat(np.array([[0], [0], [1]], np.float32), self.head.cell_count, axis=1)

    def plain(self) -> "Contract":
        """That of the float model at this size: dense, decoded, in float32, for one image."""
        if not self.head.strides:
            return Contract(self.input, self.head)
        return dense_contract(self.input, self.head.class_names, self.head.strides, self.head.needs_nms)


def dense_contract(
    spec: InputSpec, class_names: tuple[str, ...], strides: tuple[int, ...], needs_nms: bool
) -> Contract:
    return Contract(spec, Head(class_names, grid_cells(spec.size_hw, strides).shape[1], strides, needs_nms))


def grid_cells(size_hw: tuple[int, int], strides: tuple[int, ...]) -> np.ndarray:
    """(3, cells) float32: each cell's centre x and y in strides, and its stride in input pixels."""
    levels = []
    for stride in strides:
        y, x = np.indices([-(-side // stride) for side in size_hw]).reshape(2, -1) + 0.5
        levels.append([x, y, np.full_like(x, stride)])
    return np.concatenate(levels, axis=1).astype(np.float32)


def boxes_xyxy(distances: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """(4, n) corners in input pixels, from (4, n) distances and their (3, n) cells."""
    return np.concatenate([cells[:2] - distances[:2], cells[:2] + distances[2:]]) * cells[2]


def read_boxes(distances: np.ndarray, positions: np.ndarray, head: Head, cells: np.ndarray) -> np.ndarray:
    """(4, n) corners in input pixels of n cells, from one image's distances. `cells` is the contract's."""
    rows = distances.take(positions, axis=1).astype(np.float32)
    if head.lists_cells:
        own_cells = rows[-3:] + np.array([[0.5], [0.5], [0]], np.float32)
    else:
        own_cells = cells.take(positions, axis=1)
    return boxes_xyxy(mean_of_bins(rows[: 4 * head.bins]), own_cells)


def mean_of_bins(rows: np.ndarray) -> np.ndarray:
    """From (4 * bins, n) to (4, n): the mean of each side's distribution. A single bin holds the distance itself."""
    bins = len(rows) // 4
    if bins == 1:
        return rows
    logits = rows.reshape(4, bins, rows.shape[1])
    with np.errstate(invalid="ignore"):  # infinity gives NaN, which the caller reports
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return (weights * np.arange(bins, dtype=np.float32)[:, None]).sum(axis=1) / weights.sum(axis=1)


def scores_of(logits: np.ndarray) -> np.ndarray:
    """The sigmoid, in a form that cannot overflow."""
    return np.exp(-np.logaddexp(np.float32(0), -logits))
