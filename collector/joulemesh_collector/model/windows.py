"""Unions and intersections of stretches of time."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

N = TypeVar("N", int, float)


def merged(windows: Iterable[tuple[N, N]]) -> list[tuple[N, N]]:
    """In order, with those that touch or overlap made one."""
    joined: list[tuple[N, N]] = []
    for start, end in sorted(windows):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def united(windows: Iterable[tuple[N, N]]) -> list[tuple[N, N]]:
    """As `merged`, without the empty ones."""
    return merged((start, end) for start, end in windows if end > start)


def common(these: Iterable[tuple[N, N]], those: Sequence[tuple[N, N]]) -> list[tuple[N, N]]:
    return united((max(a, c), min(b, d)) for a, b in these for c, d in those)


def length(windows: Iterable[tuple[N, N]]) -> N:
    return sum(end - start for start, end in windows)
