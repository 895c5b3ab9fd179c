"""A minimum s-t cut, by Edmonds and Karp's maximum flow. That is fast enough for our few hundred vertices."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from typing import NamedTuple

_Capacities = dict[Hashable, dict[Hashable, float]]  # by an edge's start, then its end


class Edge(NamedTuple):
    start: Hashable
    end: Hashable
    capacity: float  # the cost of a cut that has `start` on the source's side and `end` on the sink's


def source_side(edges: Iterable[Edge], source: Hashable, sink: Hashable) -> set[Hashable]:
    """The smallest set of vertices, with `source` and without `sink`, whose outgoing edges cost least in all."""
    residual: _Capacities = defaultdict(lambda: defaultdict(float))
    for start, end, capacity in edges:
        residual[start][end] += capacity
    while True:
        parents = _breadth_first_search(residual, source)
        if sink not in parents:
            return set(parents)
        augmenting_path = []
        vertex = sink
        while vertex != source:
            augmenting_path.append((parents[vertex], vertex))
            vertex = parents[vertex]
        flow = min(residual[start][end] for start, end in augmenting_path)
        for start, end in augmenting_path:
            residual[start][end] -= flow
            residual[end][start] += flow


def _breadth_first_search(residual: _Capacities, source: Hashable) -> dict[Hashable, Hashable]:
    """The parent of each vertex that can be reached along edges with capacity left."""
    parents: dict[Hashable, Hashable] = {source: source}
    frontier = deque([source])
    while frontier:
        start = frontier.popleft()
        for end, capacity in residual[start].items():
            if capacity > 0 and end not in parents:
                parents[end] = start
                frontier.append(end)
    return parents
