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


def paired_intersections(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The area that each box in `a` shares with the one in the same row of `b`."""
    sides = np.maximum(np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2]), 0)
    return sides[:, 0] * sides[:, 1]


def paired_ious(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    shared = paired_intersections(a, b)
    return shared / np.maximum(areas(a) + areas(b) - shared, 1e-9)


def expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (i, j) with starts[i] <= j < stops[i]. With sorted boxes, this pairs near ones and skips all others."""
    counts = np.maximum(stops - starts, 0)
    rows = np.arange(len(counts)).repeat(counts)
    return rows, np.arange(len(rows)) + (starts + counts - counts.cumsum()).repeat(counts)


def pairs_along_x(x1: np.ndarray, x2: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of boxes whose spans in x overlap, each once."""
    by_x = x1.argsort()
    one, other = expand_ranges(np.arange(1, len(by_x) + 1), x1.take(by_x).searchsorted(x2.take(by_x)))
    return by_x.take(one), by_x.take(other)


def survivors(count: int, better: np.ndarray, worse: np.ndarray) -> np.ndarray:
    """Greedy suppression, as a mask: a box lives unless it is the `worse` of a pair whose `better` lives.

    Each round settles at least the best unsettled box; real frames take two or three rounds.
    """
    alive, before = np.ones(count, bool), None
    while before != (before := alive.tobytes()):
        beaten = worse[alive[better]]
        alive[:] = True
        alive[beaten] = False
    return alive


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
