"""Warnings and details for the user, from any thread. They go to the `aeroedge` logger, and to a build's log."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Listener = Callable[[int, str], None]  # given one of logging's levels, and the text

# Not a logging handler: one of those would hide warnings from a program that has set up no logging of its own.
_listeners: list[Listener] = []


def warn(text: str) -> None:
    _notify(logging.WARNING, text)


def detail(text: str) -> None:
    _notify(logging.DEBUG, text)


def _notify(level: int, text: str) -> None:
    for listener in list(_listeners):
        listener(level, text)
    logging.getLogger("aeroedge").log(level, text)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
