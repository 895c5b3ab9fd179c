"""The cheapest way to part a network in two, by Edmonds and Karp's maximum flow. Ours have a few hundred vertices."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable

Edge = tuple[Hashable, Hashable, float]  # from, to, and the price of having the first on the source's side alone


def source_side(edges: Iterable[Edge], source: Hashable, sink: Hashable) -> set[Hashable]:
    """The smallest set of vertices, with `source` and without `sink`, whose outgoing edges cost least in all."""
    room: dict[Hashable, dict[Hashable, float]] = defaultdict(lambda: defaultdict(float))
    for start, end, capacity in edges:
        room[start][end] += capacity
    while True:
        came_from = _search(room, source)
        if sink not in came_from:
            return set(came_from)
        path = []
        end = sink
        while end != source:
            path.append((came_from[end], end))
            end = came_from[end]
        flow = min(room[start][end] for start, end in path)
        for start, end in path:
            room[start][end] -= flow
            room[end][start] += flow


def _search(room: dict[Hashable, dict[Hashable, float]], source: Hashable) -> dict[Hashable, Hashable]:
    """Breadth first, along edges that have room: for each vertex reached, the one before it."""
    came_from: dict[Hashable, Hashable] = {source: source}
    frontier = deque([source])
    while frontier:
        start = frontier.popleft()
        for end, capacity in room[start].items():
            if capacity > 0 and end not in came_from:
                came_from[end] = start
                frontier.append(end)
    return came_from
