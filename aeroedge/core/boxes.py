"""How boxes overlap. All are (n, 4) corners: x1, y1, x2, y2."""

import numpy as np


def areas(xyxy: np.ndarray) -> np.ndarray:
    widths = xyxy[:, 2].astype(np.float64) - xyxy[:, 0]
    heights = xyxy[:, 3].astype(np.float64) - xyxy[:, 1]
    return widths * heights


def intersections(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """(len(a), len(b)) areas."""
    a = a.T[:, :, None].astype(np.float64)  # (4, len(a), 1)
    b = b.T[:, None].astype(np.float64)  # (4, 1, len(b))
    width, height = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0)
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
    first_pair_of_row = counts.cumsum() - counts
    columns = np.arange(len(rows)) + (starts - first_pair_of_row).repeat(counts)
    return rows, columns


def pairs_along_x(x1: np.ndarray, x2: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of boxes whose spans in x overlap, each once."""
    by_x = x1.argsort()
    # In that order, a box overlaps those from the next one up to the first that starts past its right edge.
    starts = np.arange(1, len(by_x) + 1)
    stops = x1.take(by_x).searchsorted(x2.take(by_x))
    first, second = expand_ranges(starts, stops)
    return by_x.take(first), by_x.take(second)


def survivors(count: int, better: np.ndarray, worse: np.ndarray) -> np.ndarray:
    """Greedy suppression, as a mask: a box lives unless it is the `worse` of a pair whose `better` lives.

    Each round settles at least the best unsettled box; real frames take two or three rounds.
    """
    alive = np.ones(count, bool)
    while True:
        suppressed = worse[alive[better]]
        next_alive = np.ones(count, bool)
        next_alive[suppressed] = False
        if next_alive.tobytes() == alive.tobytes():  # several times faster than array_equal on small arrays
            return alive
        alive = next_alive


def share_inside(xyxy: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """The share of each box's area that the regions cover. Where they overlap each other, it counts once."""
    if not len(regions):
        return np.zeros(len(xyxy))
    # The regions' edges cut the plane into a grid, each of whose cells is either wholly covered or not at all.
    xs = np.unique(regions[:, ::2])
    ys = np.unique(regions[:, 1::2])
    covered = np.zeros((len(ys) - 1, len(xs) - 1))
    for x1, y1, x2, y2 in regions:
        left, right = xs.searchsorted([x1, x2])
        top, bottom = ys.searchsorted([y1, y2])
        covered[top:bottom, left:right] = 1
    # How much of each of the grid's columns and rows lies within each box.
    widths = np.diff(xs.astype(np.float64).clip(xyxy[:, [0]], xyxy[:, [2]]))  # (n, columns)
    heights = np.diff(ys.astype(np.float64).clip(xyxy[:, [1]], xyxy[:, [3]]))  # (n, rows)
    covered_areas = (heights @ covered * widths).sum(axis=1)
    return covered_areas / np.maximum(areas(xyxy), 1e-9)
