"""How long jobs report progress without knowing who listens."""

from collections.abc import Callable

Progress = Callable[[str, int, int | None], None]
"""Called with a step's name, the units done, and the units in all (None if unknown)."""


def silent(step: str, done: int, total: int | None) -> None:
    """The default listener."""
