"""Tells whoever listens how far long work has come."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Listener = Callable[[str, int, int], None]
"""Takes a stage's name, its steps done, and its steps in all. Stages may nest."""

_Item = TypeVar("_Item")
_LISTENER: ContextVar[Listener] = ContextVar("listener", default=lambda *_: None)


@contextmanager
def reported_to(listener: Listener) -> Iterator[None]:
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


def steps(stage: str, items: Collection[_Item]) -> Iterator[_Item]:
    """The items, each of which counts as done once the next is asked for."""
    listener = _LISTENER.get()
    for done, item in enumerate(items):
        listener(stage, done, len(items))
        yield item
    listener(stage, len(items), len(items))
