"""The options that select stored runs, alike in every command, and that list or edit them."""

import glob

import click

from joulemesh.backend import Backend
from joulemesh.options import common, parsing
from joulemesh.options.declaring import choice, group, option
from joulemesh_proto import labels
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1.runs_pb2 import (
    EditRunRequest,
    GetReportRequest,
    ListRunsRequest,
    RunInfo,
    RunSelection,
)

PAGE = 100


def _selection(
    where: tuple[str, ...], since: str | None, until: str | None, runs: tuple[str, ...] = ()
) -> RunSelection:
    zone = click.get_current_context().params.get("timezone")
    return RunSelection(
        runs=runs,
        where=["=".join(labels.pair(text)) for text in where],
        since_ns=None if since is None else parsing.unix_ns(since, "--since", zone),
        until_ns=None if until is None else parsing.unix_ns(until, "--until", zone),
    )


_FILTERS = {
    "where": option(
        "KEY=VALUE",
        "Only runs with that label. Of several values of one key, any will do.",
        multiple=True,
    ),
    "since": option("T", "Only runs that started then or later."),
    "until": option("T", "Only runs that started before then."),
}
filters = group(_selection, **_FILTERS)
selection = group(_selection, runs=common.runs, **_FILTERS)


def _listing(
    asked: RunSelection = selection,
    limit: int | None = option(
        "N",
        f"Only the first so many; by default {PAGE} on a terminal. 0 is all.",
        type=click.IntRange(0, 10**9),
    ),
    sort: str = choice(
        ["newest", "energy"],
        "Which come first: the newest, or those of the most energy.",
        default="newest",
    ),
) -> ListRunsRequest:
    return ListRunsRequest(
        limit=limit or 0, energy=True, selection=asked, by_energy=sort == "energy"
    )


listing = group(_listing)
change = group(
    EditRunRequest,
    run=common.run,
    name=option("TEXT", "Its new name."),
    labels=common.label,
    unlabel=option("KEY", "Remove that label.", multiple=True),
)


def is_plain(asked: RunSelection) -> bool:
    """It only names runs one by one, which every request about runs can do itself."""
    return asked == RunSelection(runs=asked.runs) and not any(map(glob.has_magic, asked.runs))


def find(backend: Backend, asked: RunSelection, repeats: int = 1, limit: int = 0) -> list[RunInfo]:
    """At least one, the newest first. A name stands for its newest `repeats` runs, or with 0 all."""
    request = ListRunsRequest(selection=asked, limit=limit)
    request.selection.repeats, request.selection.required = repeats, True
    if not (found := backend.runs(request)):
        raise _none(asked, "")
    return found


def name_runs(backend: Backend, asked: RunSelection, request: GetReportRequest) -> None:
    """Puts the selected runs into the request, the oldest first, without those outside its window."""
    if is_plain(asked):
        request.runs[:] = asked.runs
        return
    request.runs[:] = [
        run.id
        for run in reversed(find(backend, asked))
        if not (request.HasField("end_ns") and request.end_ns <= run.start_ns)
        and not (run.HasField("end_ns") and run.end_ns <= request.start_ns)
    ]
    if not request.runs:
        raise _none(asked, " in that window")


def _none(asked: RunSelection, when: str) -> InputError:
    told = [*map(repr, asked.runs), *(f"--where {text!r}" for text in asked.where)]
    told += ["those dates"] * (asked.HasField("since_ns") or asked.HasField("until_ns"))
    return InputError(
        f"no run{when} fits {' and '.join(told)}; `joulemesh runs list` shows the runs and their labels"
    )
