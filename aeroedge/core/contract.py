"""The one interface between a network and the runtime, whatever the model and the backend.

images     (batch, 3, height, width)   letterboxed and normalised as InputSpec says
logits     (batch, classes, cells)     before the sigmoid
distances  (batch, 4, cells)           left, top, right and bottom from the cell's centre, in strides

That is the plain contract, in float32. A prepared graph may differ from it: see `Head` and `Contract.float16`.
"""

from math import ceil, prod
from typing import Annotated, Literal

import msgspec
import numpy as np

from aeroedge.core.errors import InputError
from aeroedge.core.letterbox import Letterbox, Placement, fit

IMAGES = "images"
LOGITS = "logits"
DISTANCES = "distances"
MAX_INPUT_SIDE = 8192
MAX_BATCH = 64

ChannelOrder = Literal["rgb", "bgr"]
Triple = tuple[float, float, float]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
HeadKind = Literal["grid", "sparse", "boxes", "queries"]
AngleCoding = Literal["radians", "logit"]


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
    placement: Placement = "centre"

    def __post_init__(self) -> None:
        check_input_size(self.size_hw)
        all_finite = np.isfinite([self.scale, *self.mean, *self.std]).all()
        if not all_finite or min(self.scale, *self.std) <= 0:
            raise InputError(
                f"Found scale {self.scale}, mean {self.mean} and std {self.std}. "
                "All must be finite, and scale and std above zero."
            )
        if not all(0 <= value <= 255 for value in self.pad_color):
            raise InputError(f"The pad colour is {self.pad_color}. Each value must be from 0 to 255.")

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return (1, 3, *self.size_hw)

    def letterbox(self, frame_hw: tuple[int, int]) -> Letterbox:
        return fit(frame_hw, self.size_hw, self.placement)

    @property
    def from_rgb(self) -> tuple[int, int, int]:
        """For each network channel, its position in (R, G, B)."""
        return (0, 1, 2) if self.channel_order == "rgb" else (2, 1, 0)

    def gain_bias_pad(self) -> np.ndarray:
        """(3, 3) float32, a column a channel: input = pixel * gain + bias, and `pad` outside the picture."""
        gain = (self.scale / np.array(self.std)).astype(np.float32)
        bias = (-np.array(self.mean) / self.std).astype(np.float32)
        pad = np.array(self.pad_color, np.float32) * gain + bias
        return np.stack([gain, bias, pad])


class Head(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the cells of a network's outputs are, by `kind`:

    grid     They run level by level, then anchor by anchor, then row by row.
    sparse   The best `sparse` cells of each level of a grid. One more cell follows them, with no box: its logits are
             the best that was left out, and so tell whether a frame overflowed. If it `lists_cells`, three more rows of
             distances hold each cell's column, row and stride. If not, its cells sit at the origin.
    boxes    The model decodes them itself. Each sits at the origin with stride 1: its distances are (-x1, -y1, x2, y2).
    queries  As boxes, but in an order that changes with the picture, and with rounding.

    With more than one of `bins`, distances has 4 * bins rows: for each side, the logits of a distribution (DFL).
    With an `angle`, one row follows those: each box is turned about its cell's centre. See `radians_of`.
    """

    class_names: tuple[str, ...]
    cell_count: int
    strides: tuple[int, ...]
    needs_nms: bool
    sparse: tuple[int, ...] = ()
    bins: Annotated[int, msgspec.Meta(ge=1, le=256)] = 1
    lists_cells: bool = False
    kind: HeadKind = "grid"
    family: str = ""  # for people to read
    anchors: Annotated[int, msgspec.Meta(ge=1, le=64)] = 1  # cells at each place of a grid
    centre: Share = 0.5  # where in its square a cell's centre is
    angle: AngleCoding | None = None
    # The file's own settings, or its makers'. They are the runtime's defaults.
    confidence: Share | None = None
    iou: Share | None = None
    class_blind: bool = False  # NMS lets a box suppress those of other classes too

    def __post_init__(self) -> None:
        """Engine folders before version 5 store no kind."""
        if self.kind != "grid":
            return
        if self.sparse:
            msgspec.structs.force_setattr(self, "kind", "sparse")
        elif not self.strides:
            msgspec.structs.force_setattr(self, "kind", "boxes")

    @property
    def has_levels(self) -> bool:
        return self.kind in ("grid", "sparse")

    @property
    def is_sparse(self) -> bool:
        return self.kind == "sparse"

    @property
    def is_oriented(self) -> bool:
        return self.angle is not None

    @property
    def box_rows(self) -> int:
        """The rows of `distances` that describe a box: all but those that list the cells."""
        angle_rows = 1 if self.is_oriented else 0
        return 4 * self.bins + angle_rows

    def grid(self, size_hw: tuple[int, int]) -> np.ndarray:
        """Every cell of its levels at this input size."""
        return grid_cells(size_hw, self.strides, self.anchors, self.centre)


class Contract(msgspec.Struct, frozen=True, omit_defaults=True):
    input: InputSpec
    head: Head
    batch: Annotated[int, msgspec.Meta(ge=1, le=MAX_BATCH)] = 1
    float16: tuple[str, ...] = ()  # the names of the tensors that are not float32
    attention_window_hw: tuple[int, int] | None = None  # in input pixels, if attention is kept to windows

    def __post_init__(self) -> None:
        """The kernels size their buffers by this, and a manifest may have been edited."""
        head = self.head
        has_cells = 0 < head.cell_count <= MAX_INPUT_SIDE**2
        strides_are_positive = all(stride > 0 for stride in head.strides)
        if not (head.class_names and has_cells and strides_are_positive):
            raise InputError(
                f"The head has {len(head.class_names)} classes, {head.cell_count} cells, strides {head.strides}."
            )
        on_grids = head.anchors * sum(prod(map_size_hw(self.input.size_hw, stride)) for stride in head.strides)
        if head.kind == "grid" and head.cell_count != on_grids:
            raise InputError(f"The head has {head.cell_count} cells, and its strides give {on_grids}.")

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        cells = self.head.cell_count
        rows = self.head.box_rows + (3 if self.head.lists_cells else 0)
        of_one_image = {
            IMAGES: self.input.shape[1:],
            LOGITS: (len(self.head.class_names), cells),
            DISTANCES: (rows, cells),
        }
        return {name: (self.batch, *shape) for name, shape in of_one_image.items()}

    @property
    def dtypes(self) -> dict[str, np.dtype]:
        return {name: np.dtype(np.float16 if name in self.float16 else np.float32) for name in self.shapes}

    def size_bytes(self, name: str) -> int:
        return prod(self.shapes[name]) * self.dtypes[name].itemsize

    def cells(self) -> np.ndarray:
        """(3, cells) float32: see `grid_cells`."""
        if self.head.kind == "grid":
            return self.head.grid(self.input.size_hw)
        return np.repeat(np.array([[0], [0], [1]], np.float32), self.head.cell_count, axis=1)

    def plain(self) -> "Contract":
        """The contract of the float model at this size: dense, decoded, in float32, for one image."""
        if self.head.has_levels:
            return self.plain_at(self.input.size_hw)
        return Contract(self.input, self.head)

    def plain_at(self, size_hw: tuple[int, int]) -> "Contract":
        """The plain contract at another input size. The head must have levels."""
        cell_count = self.head.grid(size_hw).shape[1]
        head = msgspec.structs.replace(
            self.head, kind="grid", cell_count=cell_count, sparse=(), bins=1, lists_cells=False
        )
        return Contract(msgspec.structs.replace(self.input, size_hw=size_hw), head)


def map_size_hw(size_hw: tuple[int, int], stride: int) -> tuple[int, int]:
    """The size of the feature map at this stride."""
    height, width = size_hw
    return ceil(height / stride), ceil(width / stride)


def grid_cells(size_hw: tuple[int, int], strides: tuple[int, ...], anchors: int = 1, centre: float = 0.5) -> np.ndarray:
    """(3, cells) float32: each cell's centre x and y in strides, and its stride in input pixels."""
    levels = []
    for stride in strides:
        y, x = np.indices(map_size_hw(size_hw, stride)).reshape(2, -1) + centre
        levels += [[x, y, np.full_like(x, stride)]] * anchors
    return np.concatenate(levels, axis=1).astype(np.float32)


def boxes_xyxy(distances: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """(4, n) corners in input pixels, from decoded distances and their (3, n) cells. An angle is ignored."""
    centres = cells[:2]
    strides = cells[2]
    return np.concatenate([centres - distances[:2], centres + distances[2:4]]) * strides


def turned_corners(distances: np.ndarray, cells: np.ndarray, coding: AngleCoding) -> np.ndarray:
    """(n, 4, 2) corners in input pixels, from (5, n) decoded distances and their (3, n) cells."""
    left, top, right, bottom, angle = distances[:, :, None]
    x, y, stride = cells[:, :, None]
    radians = radians_of(angle, coding)
    cos, sin = np.cos(radians), np.sin(radians)
    # (n, 4): each corner's offset from the cell's centre, along the box's own axes.
    along = np.hstack([right, right, -left, -left])
    across = np.hstack([bottom, -top, -top, bottom])
    corners_x = (x + (along * cos - across * sin)) * stride
    corners_y = (y + (along * sin + across * cos)) * stride
    return np.dstack([corners_x, corners_y])


def radians_of(angle: np.ndarray, coding: AngleCoding) -> np.ndarray:
    """Clockwise in the picture. A logit spans half a turn, from -45 degrees."""
    if coding == "radians":
        return angle
    return (scores_of(angle) - np.float32(0.25)) * np.float32(np.pi)


def read_cells(
    distances: np.ndarray, positions: np.ndarray, head: Head, cells: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The decoded distances and the (3, n) cells at n positions of one image's output. `cells` is the contract's."""
    rows = distances.take(positions, axis=1).astype(np.float32)
    if head.lists_cells:
        to_centres = np.array([[0.5], [0.5], [0]], np.float32)  # from column, row and stride
        return decoded(rows, head), rows[-3:] + to_centres
    return decoded(rows, head), cells.take(positions, axis=1)


def decoded(rows: np.ndarray, head: Head) -> np.ndarray:
    """(4, n) distances; or (5, n), with the angle."""
    sides = mean_of_bins(rows[: 4 * head.bins])
    return np.vstack([sides, rows[4 * head.bins]]) if head.is_oriented else sides


def mean_of_bins(rows: np.ndarray) -> np.ndarray:
    """From (4 * bins, n) to (4, n): the mean of each side's distribution. A single bin holds the distance itself."""
    bins = len(rows) // 4
    if bins == 1:
        return rows
    logits = rows.reshape(4, bins, rows.shape[1])
    with np.errstate(invalid="ignore"):  # infinity gives NaN, which the caller reports
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    bin_values = np.arange(bins, dtype=np.float32)[:, None]
    return (weights * bin_values).sum(axis=1) / weights.sum(axis=1)


def scores_of(logits: np.ndarray) -> np.ndarray:
    """The sigmoid, in a form that cannot overflow."""
    return np.exp(-np.logaddexp(np.float32(0), -logits))
