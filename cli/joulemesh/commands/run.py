"""`joulemesh run`."""

import logging
import os
import shlex
import sys
from dataclasses import replace
from datetime import tzinfo
from pathlib import Path

import click

from joulemesh.marks.journal import Journal
from joulemesh.measuring import enclosing, idling
from joulemesh.measuring.benchmark_log import BenchmarkLog
from joulemesh.measuring.child import Child, exit_like
from joulemesh.measuring.measurement import Measurement
from joulemesh.measuring.on_cluster import OnCluster
from joulemesh.measuring.planning import Setup
from joulemesh.options import common, parsing
from joulemesh.options.declaring import Command, flag, group, option
from joulemesh.slurm import allocation, job, ranks
from joulemesh.terminal.output import Output, say, start_logging
from joulemesh_collector.model.mark_findings import add_loss
from joulemesh_proto import limits
from joulemesh_proto.clock import Clock
from joulemesh_proto.errors import InputError, cause
from joulemesh_proto.v1.marks_pb2 import RunClosed
from joulemesh_proto.v1.runs_pb2 import GetReportRequest


@click.command("run", cls=Command, context_settings={"allow_interspersed_args": False})
def command(
    name: str | None = option("TEXT", "The run's name; by default, the command's."),
    setup: Setup = group(Setup),
    idle: float | None = option(
        "DURATION",
        "First measure this long at rest, for the energy above idle.",
        parse=parsing.positive_s,
    ),
    log: Path | None = common.log,
    log_node: str | None = option("NODE", "The node that writes the log; by default, this host."),
    timezone: tzinfo | None = common.timezone(
        "The zone of the log's times, if they have none; else its node's."
    ),
    rules: tuple[str, ...] = common.rules,
    wait: float = common.wait,
    output: Output = common.report_output,
    quiet: bool = flag("Do not show the report."),
    argv: tuple[str, ...] = common.argv,
) -> None:
    """Measure a command, and exit as it did. The report goes to standard error.

    Alone, this reads the sensors here and keeps the run in the embedded store. With --collector,
    the cluster's agents do the reading. With `--json -`, the command's standard output goes to
    standard error. Under srun, one rank measures for all on its node.
    """
    output, host = replace(output, quiet=quiet), setup.settings.node
    setup.check()
    if idle and allocation.has_ranks():
        raise InputError("--idle needs all ranks at rest; write `joulemesh run --idle ... -- srun`")
    if log is None and (log_node or timezone):
        raise InputError(
            "--log-node and --timezone are about a benchmark's log; name it with --log"
        )
    if log_node and log_node != host and not setup.place.collector:
        raise InputError("--log-node needs --collector: alone, `run` knows only this host's clock")
    peers = ranks.Ranks() if allocation.has_ranks() else None
    if peers and not peers.leads:
        exit_like(peers.follow(Child(argv, output=2 if output.takes_stdout else None)))
    work, writer, here = setup.stated.work, setup.agent_here, True
    if not setup.place.collector and job.one_node_only():
        work = {}
    if peers and peers.late:
        work = {}
        if not setup.place.collector:
            say("warning: this node's other ranks have ended, so this one has a run of its own")
    if peers and len(setup.agent_of) > 1:
        work = work if job.speaks_for_all() else {}
        # Any node may be the one that reports, but the first rank writes the log.
        writer, here = next(iter(setup.agent_of.values())), job.speaks_for_all()
    if log_node:
        writer, here = log_node, log_node == host
    logged = BenchmarkLog(log, writer, timezone, here) if log else None
    run_id = job.run_id(peers.suffix if peers else None)
    measurement = setup.plan(name or _name_of(argv[0]), run_id, shared=bool(peers))
    # A source's trouble is in the report; it need not interrupt the command's own output.
    start_logging(logging.ERROR)
    child = Child(argv, output=2 if output.takes_stdout else None)
    asked = GetReportRequest(wait_s=wait, rules=rules, timeline=output.timeline)
    exit_like(
        child.check() or _measure(child, peers, measurement, idle, logged, asked, work, output)
    )


def _name_of(program: str) -> str:
    name = os.fsencode(Path(program).name).decode(errors="replace")
    return name[: limits.NAME_LENGTH] or "command"


def _measure(
    child: Child,
    peers: ranks.Ranks | None,
    measurement: Measurement,
    idle_s: float | None,
    log: BenchmarkLog | None,
    asked: GetReportRequest,
    work: dict[str, float],
    output: Output,
) -> int:
    """No fault of ours keeps the command from running, or changes its status without --strict."""
    try:
        measurement.start()
        ended_by = idling.measure_idle(measurement, idle_s) if idle_s else None
    except Exception as error:
        say(f"error: {cause(error)}; the command runs unmeasured")
        status, _ = _run(child, peers, None)
        return status or int(output.strict)
    if ended_by is not None:
        say("interrupted while measuring idle power; the command was not started")
        try:
            measurement.stop({}, RunClosed(exit_status=-ended_by))
        except Exception as error:
            say(f"error: {cause(error)}")
        return -ended_by
    enclosure = enclosing.Enclosure(measurement.sender, measurement.ranks_gpus)
    child.add_variables(enclosure.variables)
    status, closed = _run(child, peers, enclosure.journal)
    ended_ns, stopped = Clock().now_ns(), False
    try:
        try:
            enclosure.close()
        finally:
            last = measurement.stop(work, closed, ended_ns)
        if not last:
            return status
        stopped = True
        child.release_signals()
        report = measurement.report(log, asked)
        for run in report.runs if measurement.lost else ():
            add_loss(run, measurement.lost)
        if work and len(report.runs) > 1:
            say("warning: the log holds several runs, so --work counts only for the whole command")
        failed = output.show(report, sys.stderr)
    except KeyboardInterrupt:
        say("interrupted; the run is kept, and `joulemesh report` shows it")
        failed = int(output.strict)
    except Exception as error:
        say(f"error: {cause(error)}")
        if log is not None and not stopped and isinstance(measurement, OnCluster):
            words = shlex.join(["--log", str(log.path), "--log-node", log.node])
            say(f"for the log's own phases, put {words} in place of --start and --end")
        failed = int(output.strict)
    return status or failed


def _run(child: Child, peers: ranks.Ranks | None, marks: Journal | None) -> tuple[int, RunClosed]:
    """The command's status, and how the job on this node ended."""
    if peers:
        peers.announce_start(marks)
    status = child.run()
    # Ranks may wait for a failed one for ever, and Slurm ends them only once it has exited.
    ending = (peers and peers.finish(wait=not status)) or {"exit_status": status}
    return status, RunClosed(interrupted_by=child.interrupted_by, **ending)
