"""Picking frames evenly."""


def spread(total: int, count: int) -> list[int]:
    """Up to `count` different positions, from the middles of equal parts of range(total)."""
    count = min(count, total)
    return [(2 * part + 1) * total // (2 * count) for part in range(count)]
