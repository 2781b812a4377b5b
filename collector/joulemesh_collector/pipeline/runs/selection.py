"""Selects runs by name, pattern, label and date, from the store's index and not from their marks."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from fnmatch import translate
from itertools import islice

from joulemesh_collector.model.marks import key_of
from joulemesh_collector.pipeline.clocks.epochs import farthest_wall_ns
from joulemesh_collector.pipeline.runs.run_registry import RunBook, UnknownRunError
from joulemesh_collector.store.interface import RunEntry, Store
from joulemesh_proto import labels, limits
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1.runs_pb2 import ListRunsRequest, RunInfo, RunSelection

_FIRST_PAGE = 2048
_SLACK_NS = 60 * 10**9
"""More than the index misjudges a time on a collector's line by."""


def select(store: Store, book: RunBook, asked: RunSelection) -> Iterator[RunEntry]:
    """The newest first. Only runs that lie across one of its dates have their marks read."""
    labelled, dated = _has_labels(asked.where), has_dates(store, book, asked)
    if not asked.runs:
        return (run for run in _newest_first(store) if labelled(run) and dated(run))
    every = store.run_entries()
    chosen: set[str] = set()
    for word, (named, alike) in _meanings(asked.runs, every).items():
        if asked.required and not named:
            raise UnknownRunError(
                f"no run has the id or name {word!r}; `joulemesh runs list` shows the runs"
            )
        fitting = (run.id for run in named if labelled(run) and dated(run))
        chosen.update(islice(fitting, asked.repeats if alike and asked.repeats else None))
    return (run for run in every if run.id in chosen)


def page(store: Store, book: RunBook, request: ListRunsRequest) -> list[RunInfo]:
    return infos(book, select(store, book, request.selection), request)


def infos(book: RunBook, runs: Iterable[RunEntry], request: ListRunsRequest) -> list[RunInfo]:
    """Of those on the request's page."""
    if request.by_energy:
        runs = sorted(runs, key=lambda run: (run.attributed_j is None, -(run.attributed_j or 0)))
    found = filter(None, (info(book, run) for run in runs))
    return list(islice(found, request.limit or None))


def ranked(runs: list[RunInfo], request: ListRunsRequest) -> list[RunInfo]:
    """Once they have their energy: those whose result proved stale come last."""
    return sorted(runs, key=lambda run: request.by_energy and not run.energy.HasField("total_j"))


def info(book: RunBook, run: RunEntry) -> RunInfo | None:
    try:
        return book.info(run.id)
    except UnknownRunError:
        return None  # It was deleted just now.


def _newest_first(store: Store) -> Iterator[RunEntry]:
    yield from (first := store.run_entries(_FIRST_PAGE))
    if len(first) == _FIRST_PAGE:
        given = {run.id for run in first}
        yield from (run for run in store.run_entries() if run.id not in given)


def _meanings(
    words: Iterable[str], every: list[RunEntry]
) -> dict[str, tuple[list[RunEntry], bool]]:
    """Each word's runs, and whether they are repeats. It is a pattern only if it is nothing else."""
    wanted = dict.fromkeys(words)
    by_id, by_name, by_key = ({word: list[RunEntry]() for word in wanted} for _ in range(3))
    for run in every:
        if run.id in wanted:
            by_id[run.id].append(run)
        if run.name in wanted:
            by_name[run.name].append(run)
        if "@" in run.id and (key := key_of(run.id)) in wanted:
            by_key[key].append(run)
    return {
        word: (named, True)
        if (named := by_id[word] or by_name[word] or by_key[word])
        else (_matching(word, every), False)
        for word in wanted
    }


def _matching(pattern: str, every: list[RunEntry]) -> list[RunEntry]:
    if len(pattern) > 4 * limits.NAME_LENGTH:
        raise InputError(f"a pattern of names may have {4 * limits.NAME_LENGTH:,} characters")
    matches = re.compile(translate(pattern)).match
    return [run for run in every if matches(run.name)]


def _has_labels(where: Iterable[str]) -> Callable[[RunEntry], bool]:
    """One of the values of each key. A label that is absent has the empty value."""
    wanted: dict[str, set[str]] = defaultdict(set)
    for key, value in map(labels.pair, where):
        wanted[key].add(value)

    def fits(run: RunEntry) -> bool:
        return all(run.labels.get(key, "") in values for key, values in wanted.items())

    return fits if wanted else lambda _: True


def has_dates(store: Store, book: RunBook, asked: RunSelection) -> Callable[[RunEntry], bool]:
    if not (asked.HasField("since_ns") or asked.HasField("until_ns")):
        return lambda _: True
    since_ns, until_ns = asked.since_ns, asked.until_ns if asked.HasField("until_ns") else 1 << 64
    if until_ns <= since_ns:
        raise InputError("no run can start between those times; put since before until")
    slack_ns = _SLACK_NS + farthest_wall_ns(store)

    def fits(run: RunEntry) -> bool:
        if run.start_ns is not None and run.end_ns is not None:
            earliest_ns, latest_ns = run.start_ns - slack_ns, run.end_ns + slack_ns
            if latest_ns < since_ns or until_ns <= earliest_ns:
                return False
            if since_ns <= earliest_ns and latest_ns < until_ns:
                return True
        exact = info(book, run)
        return exact is not None and since_ns <= exact.start_ns < until_ns

    return fits
