"""`joulemesh compare`."""

import click

from joulemesh.backend import Place
from joulemesh.options import common, comparing, completion
from joulemesh.options.declaring import Command, argument, group, option
from joulemesh.options.selection import filters
from joulemesh.terminal import progress
from joulemesh.terminal.output import Output
from joulemesh_collector.model.comparison import Terms
from joulemesh_proto import labels
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1.runs_pb2 import RunSelection

_GATE_STATUS = {None: 0, "pass": 0, "fail": 1, "unclear": 3}


def _repeats(value: str) -> int | None:
    if value != "all" and not (value.isdecimal() and len(value) < 10 and int(value)):
        raise InputError(f"--repeats: {value!r} must be a count, or all")
    return None if value == "all" else int(value)


def _keys(texts: tuple[str, ...]) -> list[str]:
    keys = list(dict.fromkeys(key.strip() for text in texts for key in text.split(",")))
    for key in keys:
        labels.check_key(key)
    return keys


_terms = group(
    Terms,
    metric=comparing.metric("total_j"),
    per=option("UNIT", "Compare for each unit of work, such as tokens."),
    fail_above=comparing.percentage(
        100, "Exit with 1 if a group is clearly more than this worse than the base; 3 if unclear."
    ),
    meters=comparing.meters,
    spread=comparing.spread,
    anyway=comparing.anyway,
)


@click.command("compare", cls=Command)
def command(
    groups: tuple[str, ...] = argument(
        nargs=-1, metavar="[LABEL=]RUN[,RUN...]...", shell_complete=completion.runs_or_files
    ),
    by: tuple[str, ...] = option(
        "KEY[,KEY]", "Group the runs by these labels, or by name.", multiple=True
    ),
    repeats: str | None = option(
        "N|all",
        "The newest N runs of a name, by default one; with --by, of a group, by default all.",
    ),
    terms: Terms = _terms,
    selection: RunSelection = filters,
    wait: float = common.wait,
    place: Place = common.stored_place,
    output: Output = common.report_output,
) -> int:
    """Put runs, or groups of repeats, side by side.

    Each argument is one group, and the first is the base. RUN is a stored run's id or name, a
    pattern of names or files, a report saved with --json, a bundle, or a benchmark's result folder.
    A pattern alone makes a group of each name. --where, --since and --until narrow the stored runs.
    """
    from joulemesh.options.groups import gather
    from joulemesh_collector.analysis.compare.verdicts import compare

    most = _repeats(repeats or ("all" if by else "1"))
    with progress.shown():
        result = compare(gather(groups, _keys(by), most, selection, place, wait, output), terms)
    return output.show(result) or _GATE_STATUS[result.gate]
