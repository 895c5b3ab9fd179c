"""Objects whose options are settled when they are made."""

from aeroedge.core.errors import InputError


class FixedOptions:
    """Assigning to an option afterwards would change nothing, so it is refused."""

    _options: frozenset[str] = frozenset()

    def _fix(self, **options: object) -> None:
        """Make each readable under its name."""
        vars(self).update(options)
        self._options = frozenset(options)

    def __setattr__(self, name: str, value: object) -> None:
        if name in self._options:
            kind = type(self).__name__
            raise InputError(f"A {kind}'s {name} is fixed when it is made. Make another: {kind}(..., {name}={value!r})")
        super().__setattr__(name, value)
