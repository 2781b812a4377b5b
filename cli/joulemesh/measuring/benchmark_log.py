"""`--log`: gives runs that agents measure the phases and work of a benchmark's own log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from pathlib import Path
from typing import Any

from joulemesh.backend import Backend
from joulemesh.options import common, parsing
from joulemesh_collector.model import marks
from joulemesh_collector.model.finding import Finding, Severity
from joulemesh_collector.model.run import Facts, Phase, Run
from joulemesh_proto import limits
from joulemesh_proto.errors import InputError, cause
from joulemesh_proto.v1 import marks_pb2, runs_pb2


@dataclass(frozen=True)
class BenchmarkLog:
    path: Path
    node: str
    zone: tzinfo | None
    here: bool = False
    """The node is this host, so the command has this process's zone, which its agent may not."""

    def add(
        self,
        backend: Backend,
        opened: marks_pb2.RunOpened,
        work: Mapping[str, float],
        start: str | None = None,
        end: str | None = None,
    ) -> list[runs_pb2.RunInfo]:
        """Record each run of the log after the fact."""
        from joulemesh_collector.pipeline.runs import live_logs

        clock = backend.node_clock(runs_pb2.GetNodeClockRequest(node=self.node))
        zone = live_logs.Zone(self.zone) if self.zone else live_logs.zone_of(self.node, clock)
        stated = (
            parsing.unix_ns(start, "--start", zone.info) if start else None,
            parsing.unix_ns(end, "--end", zone.info) if end else None,
        )
        runs = live_logs.past_runs(self.path, zone, clock, stated)
        if len(runs) > 1 and work:
            raise InputError(
                f"{self.path} holds {len(runs)} runs, but --work is about one; name one run's log"
            )
        added = []
        for run in runs:
            own = _part(opened, run) if len(runs) > 1 else opened
            own = common.with_factors_of(own, *run.span)
            added.append(self._send(backend, run.phases, run.facts, run=own, work=work))
        return added

    def attach(self, backend: Backend, run_id: str, opened: marks_pb2.RunOpened) -> list[str]:
        """Give a command that has ended its log. Returns the ids of the runs to report."""
        try:
            runs = self._of_command(backend, run_id)
            if len(runs) == 1:
                return [self._send(backend, runs[0].phases, runs[0].facts, run_id).id]
            parts = [
                self._send(backend, run.phases, run.facts, run_id, run=_part(opened, run)).id
                for run in runs
            ]
        except Exception as error:
            # No fault of a reader may cost the command its measurement.
            message = f"The log is not used, so the result is of the whole command: {cause(error)}."
            self._note(backend, run_id, "log_unused", "error", message)
            return [run_id]
        message = (
            f"This is the whole command. The {len(runs)} runs in its log are called"
            f" {opened.name}/...; `joulemesh runs list` shows them."
        )
        self._note(backend, run_id, "log_several_runs", "info", message)
        return parts

    def _of_command(self, backend: Backend, run_id: str) -> list[Run]:
        from joulemesh_collector.pipeline.runs import live_logs

        clock = backend.node_clock(runs_pb2.GetNodeClockRequest(node=self.node, run_id=run_id))
        zones = [live_logs.Zone(self.zone)] if self.zone or self.here else []
        if not self.zone:
            zones.append(live_logs.zone_of(self.node, clock))
        return live_logs.command_runs(self.path, zones, clock, here=self.here)

    def _note(
        self, backend: Backend, run_id: str, code: str, severity: Severity, text: str
    ) -> None:
        # A path need not be UTF-8.
        finding = Finding(code, severity, text.encode(errors="replace").decode())
        self._send(backend, (), Facts(findings=(finding,)), run_id)

    def _send(
        self, backend: Backend, phases: Sequence[Phase], facts: Facts, run_id: str = "", **new: Any
    ) -> runs_pb2.RunInfo:
        """`run_id` is the command's, and `new` describes a run of the log's own."""
        log = marks.log_read(self.node, phases, facts, run_id)
        return backend.change(runs_pb2.AddLogRequest(log=log, **new))


def _part(opened: marks_pb2.RunOpened, run: Run) -> marks_pb2.RunOpened:
    part = marks_pb2.RunOpened()
    part.CopyFrom(opened)
    part.name = f"{opened.name}/{run.name}"[-limits.NAME_LENGTH :]
    room = limits.LABELS_PER_RUN - len(opened.labels)
    part.labels.update(dict(list(run.labels.items())[:room]) | dict(opened.labels))
    return part
