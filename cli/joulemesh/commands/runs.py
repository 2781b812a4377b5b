"""`joulemesh runs`."""

import sys
import time
from datetime import tzinfo
from pathlib import Path
from typing import TextIO

import click

from joulemesh.backend import Place
from joulemesh.measuring.benchmark_log import BenchmarkLog
from joulemesh.measuring.gpu_choice import parse_gpus
from joulemesh.options import common, parsing
from joulemesh.options import selection as selecting
from joulemesh.options.common import Stated
from joulemesh.options.declaring import Commands, argument, group, option
from joulemesh.terminal import listing
from joulemesh.terminal.output import Output, say
from joulemesh_collector.render.runs import runs_json
from joulemesh_collector.store.ownership import is_served
from joulemesh_proto import nodeset
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1 import marks_pb2, runs_pb2

_Opening = tuple[marks_pb2.RunOpened, dict[str, float]]
"""With the run's work."""

_exit_status = option(
    "N",
    "Its job's, or minus the signal. Unless it is 0, --work was not done and is left out.",
    type=click.IntRange(-255, 255),
)


@click.group("runs", cls=Commands)
def command() -> None:
    """Start, stop, add, edit and list runs. RUN is an id, or a name for the newest of that name."""


def _opening(
    name: str = argument(),
    nodes: str = option("SET", "Its devices: n1,n2 or n[01-64].", required=True),
    gpus: str | None = option("LIST", "Its own GPUs: indices or UUIDs."),
    labels: dict[str, str] = common.label,
    stated: Stated = common.stated,
) -> _Opening:
    opened = marks_pb2.RunOpened(
        name=name,
        labels=labels,
        devices=nodeset.expand(nodes),
        gpus=parse_gpus(gpus or ""),
        system_json=stated.system.to_json(),
    )
    return opened, stated.work


def _done(verb: str, output: Output, *runs: runs_pb2.RunInfo) -> None:
    """The id alone goes to standard output, for scripts to keep."""

    def show(file: TextIO) -> None:
        for run in runs:
            say(f"{verb} the run {run.name}")
            print(run.id, file=file)

    output.result(runs_json(runs), show)


@command.command()
def start(
    opening: _Opening = group(_opening),
    place: Place = common.stored_place,
    output: Output = common.output,
) -> None:
    """Start a run now, and print its id."""
    opened, work = opening
    request = runs_pb2.StartRunRequest(
        run=common.with_factors_of(opened, time.time_ns()), work=work
    )
    with place.open() as backend:
        _done("started", output, backend.change(request))
    if not (place.collector or place.store) and not is_served(place.folder):
        say(
            f"warning: no collector is storing readings in {place.folder}; name the cluster's with"
            " --collector, or measure this machine with `joulemesh run`"
        )


@command.command()
def stop(
    run: str = common.run,
    end: str | None = option("T", "When its job ended, in ISO 8601 by the collector's clock."),
    exit_status: int | None = _exit_status,
    work: tuple[str, ...] = common.work,
    place: Place = common.stored_place,
    output: Output = common.output,
) -> None:
    """Stop a run now. One whose `joulemesh run` has died ends at its last sign of life."""
    request = runs_pb2.StopRunRequest(
        run=run,
        work=parsing.work(work),
        closed=marks_pb2.RunClosed(exit_status=exit_status),
        end_ns=None if end is None else parsing.unix_ns(end, "--end", None),
    )
    with place.open(existing=True) as backend:
        _done("stopped", output, backend.change(request))


@command.command()
def add(
    opening: _Opening = group(_opening),
    start: str | None = option(
        "T", "In ISO 8601, by the collector's clock, or with --log its node's."
    ),
    end: str | None = option("T", "Likewise."),
    log: Path | None = common.log,
    log_node: str | None = option(
        "NODE", "The node that writes the log; by default, the only one of --nodes."
    ),
    timezone: tzinfo | None = common.timezone(
        "The zone of times that have none; else local, or the log node's."
    ),
    exit_status: int | None = _exit_status,
    place: Place = common.stored_place,
    output: Output = common.output,
) -> None:
    """Record a run after the fact, and print its id. A log with several runs adds each."""
    opened, work = opening
    if log is not None:
        if exit_status is not None:
            raise InputError("--exit-status is of a whole command; leave it out with --log")
        if not log_node and len(opened.devices) != 1:
            raise InputError(
                f"the log's times are on one node's clock; name which of"
                f" {nodeset.fold(opened.devices)} wrote it with --log-node"
            )
        logged = BenchmarkLog(log, log_node or opened.devices[0], timezone)
        with place.open(existing=True) as backend:
            _done("added", output, *logged.add(backend, opened, work, start, end))
        return
    if start is None or end is None or log_node:
        raise InputError("give the run either --start and --end, or --log and perhaps --log-node")
    start_ns = parsing.unix_ns(start, "--start", timezone)
    end_ns = parsing.unix_ns(end, "--end", timezone)
    request = runs_pb2.AddRunRequest(
        run=common.with_factors_of(opened, start_ns, end_ns),
        start_ns=start_ns,
        end_ns=end_ns,
        work=work,
        closed=marks_pb2.RunClosed(exit_status=exit_status),
    )
    with place.open() as backend:
        _done("added", output, backend.change(request))


@command.command()
def phase(
    run: str = common.run,
    phase: str = argument(),
    edge: str = argument(click.Choice(["begin", "end"])),
    place: Place = common.stored_place,
    output: Output = common.output,
) -> None:
    """Begin or end a phase of an open run now. The one called `performance` is the headline."""
    event = marks_pb2.PhaseEdge(name=phase, begins=edge == "begin")
    with place.open(existing=True) as backend:
        info = backend.change(runs_pb2.MarkRunRequest(run=run, phase=event))
    output.result(runs_json([info]), lambda _: None)


@command.command()
def edit(
    request: runs_pb2.EditRunRequest = selecting.change,
    place: Place = common.stored_place,
    output: Output = common.output,
) -> None:
    """Change a run's name or labels. Its reports show that at once, and its energy stays."""
    with place.open(existing=True) as backend:
        _done("edited", output, backend.change(request))


@command.command()
def delete(
    selection: runs_pb2.RunSelection = selecting.selection,
    place: Place = common.stored_place,
    output: Output = common.output,
) -> None:
    """Delete closed runs for good, and let retention remove the readings that they kept.

    RUN may be a quoted pattern of names. Open runs that a pattern or a filter takes are left.
    """
    if not selection.ByteSize():
        raise InputError("name the runs to delete, or select them with --where, --since or --until")
    with place.open(existing=True) as backend:
        plain = selecting.is_plain(selection)
        if plain and len(selection.runs) == 1:
            _done(
                "deleted", output, backend.change(runs_pb2.DeleteRunRequest(run=selection.runs[0]))
            )
            return
        runs = []
        for run in selecting.find(backend, selection):
            if plain or run.HasField("end_ns"):
                runs.append(run)
            else:
                say(f"warning: the run {run.name} ({run.id}) is open, and is left")
        if runs:
            first, *more = (run.id for run in runs)
            backend.change(runs_pb2.DeleteRunRequest(run=first, more=more))
        _done("deleted", output, *runs)


@command.command("list")
def list_runs(
    request: runs_pb2.ListRunsRequest = selecting.listing,
    place: Place = common.stored_place,
    output: Output = common.output,
) -> None:
    """List the runs. Here a name, like a quoted pattern, stands for all runs that have it."""
    unlimited = click.get_current_context().params["limit"] is None
    if paged := unlimited and sys.stdout.isatty() and not output.json:
        request.limit = selecting.PAGE + 1
    with place.open() as backend:
        runs = backend.runs(request)
    shown = runs[: selecting.PAGE] if paged else runs
    none = "No such runs." if request.selection.ByteSize() else "No runs yet."
    output.result(runs_json(shown), lambda file: listing.print_runs(shown, file, none))
    if len(shown) < len(runs):
        say(f"these are the first {len(shown)}; --limit 0 lists all")
