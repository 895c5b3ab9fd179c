"""How boxes overlap. All are (n, 4) corners: x1, y1, x2, y2."""

import numpy as np


def areas(xyxy: np.ndarray) -> np.ndarray:
    return (xyxy[:, 2].astype(np.float64) - xyxy[:, 0]) * (xyxy[:, 3].astype(np.float64) - xyxy[:, 1])


def intersections(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """(len(a), len(b)) areas."""
    one, other = a.T[:, :, None].astype(np.float64), b.T[:, None].astype(np.float64)
    width, height = (np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2])).clip(0)
    return width * height


def ious(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    shared = intersections(a, b)
    return shared / np.maximum(areas(a)[:, None] + areas(b) - shared, 1e-9)


def share_inside(xyxy: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """The share of each box's area that the regions cover. Where they overlap each other, it counts once."""
    if not len(regions):
        return np.zeros(len(xyxy))
    # The regions' edges cut the plane into a grid, each of whose cells is either wholly covered or not at all.
    xs, ys = np.unique(regions[:, ::2]), np.unique(regions[:, 1::2])
    covered = np.zeros((len(ys) - 1, len(xs) - 1))
    for x1, y1, x2, y2 in regions:
        covered[slice(*ys.searchsorted([y1, y2])), slice(*xs.searchsorted([x1, x2]))] = 1
    widths, heights = (
        np.diff(edges.astype(np.float64).clip(xyxy[:, [axis]], xyxy[:, [axis + 2]]))
        for axis, edges in enumerate((xs, ys))
    )
    return (heights @ covered * widths).sum(axis=1) / np.maximum(areas(xyxy), 1e-9)
