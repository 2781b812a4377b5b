"""Measures with a cluster's agents. They read all the time, so this only marks the run."""

import shlex
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from joulemesh.backend import Place
from joulemesh.marks.sender import Sender
from joulemesh.marks.to_collector import ToCollector
from joulemesh.measuring.benchmark_log import BenchmarkLog
from joulemesh.measuring.measurement import FIRST_SIGN_S, Measurement
from joulemesh.slurm import job
from joulemesh.terminal.output import say
from joulemesh_collector.model.marks import closing_marks
from joulemesh_collector.model.run import iso_time
from joulemesh_proto import nodeset
from joulemesh_proto.clock import Clock
from joulemesh_proto.errors import InputError, JoulemeshError
from joulemesh_proto.gpu_lists import UNKNOWN
from joulemesh_proto.v1 import runs_pb2
from joulemesh_proto.v1.marks_pb2 import Alive, Mark, RunClosed, RunOpened

if TYPE_CHECKING:
    from joulemesh_collector.model.report import Report


class OnCluster(ToCollector, Measurement):
    def __init__(
        self, opened: RunOpened, node: str, place: Place, run_id: str, *, shared: bool
    ) -> None:
        """With `shared`, other nodes open and close the run of that id too."""
        ToCollector.__init__(self, place, run_id)
        Measurement.__init__(self, opened, Sender(self, node))
        self._shared = shared
        self._start_ns = 0

    def start(self) -> None:
        request = runs_pb2.StartRunRequest(run=self._opened, id=self.run_id)
        if not self._shared or job.gives_signs():
            request.alive.next_s = FIRST_SIGN_S
        try:
            with self.place.connect() as backend:
                self.run_id, self.started = backend.change(request).id, True
            if request.HasField("alive"):
                self._keep_alive()
        except InputError:
            raise
        except JoulemeshError as error:
            say(f"warning: {error}; the run will be added when the command ends")
        self._start_ns = time.time_ns()

    def report(self, log: BenchmarkLog | None, asked: runs_pb2.GetReportRequest) -> "Report":
        with self.place.connect() as backend:
            return self._report(backend, log, asked)

    def _give_sign(self, next_s: float) -> None:
        sign = Mark(alive=Alive(next_s=next_s))
        with self.place.connect() as backend:
            backend.add_marks(runs_pb2.AddMarksRequest(run_id=self.run_id, marks=[sign]))

    def _close(self, work: Mapping[str, float], closed: RunClosed, ended_ns: int) -> bool:
        now_ns, wall_ns = Clock().pair()
        end_ns = wall_ns + ended_ns - now_ns
        try:
            with self.place.connect() as backend:
                if self.started:
                    stop = runs_pb2.StopRunRequest(run=self.run_id, work=work, closed=closed)
                    stop.shared = self._shared
                    run = backend.stop(stop, ended_ns)
                else:
                    add = runs_pb2.AddRunRequest(run=self._opened, work=work, closed=closed)
                    add.id, add.start_ns, add.end_ns = self.run_id, self._start_ns, end_ns
                    run = backend.change(add)
                    say(
                        "warning: the run's start and end are by this machine's wall clock, unchecked"
                    )
        except InputError:
            raise
        except JoulemeshError as error:
            meanwhile = "agents keep their readings, so"
            if self.started:
                last = closing_marks(self.run_id, ended_ns, work, closed, shared=self._shared)
                self.sender.add(last)
                if self.sender.hand_over():
                    meanwhile = (
                        "the run's end is sent in the background for an hour, and after that"
                    )
            recovery = self._recovery(work, closed, end_ns)
            raise JoulemeshError(f"{error}; {meanwhile} {recovery}") from None
        self.run_id = run.id
        return not (self._shared and run.holders)

    def _recovery(self, work: Mapping[str, float], closed: RunClosed, end_ns: int) -> str:
        words, described = ["stop", self.run_id], ""
        if not self.started:
            words = ["add", self._opened.name, "--nodes", nodeset.fold(self._opened.devices)]
            gpus = [gpu for gpu in self._opened.gpus if gpu != UNKNOWN]
            words += ["--gpus", ",".join(gpus)] if gpus else []
            words += [f"--label={key}={text}" for key, text in sorted(self._opened.labels.items())]
            words += ["--start", iso_time(self._start_ns)]
            described = " with the same --system" if self._opened.system_json != "{}" else ""
        words += ["--end", iso_time(end_ns)]
        if closed.HasField("exit_status"):
            words.append(f"--exit-status={closed.exit_status or -closed.interrupted_by}")
        words += [f"--work={unit}={amount!r}" for unit, amount in work.items()]
        command = f"joulemesh runs {shlex.join(words)}{self.place.option()}"
        return f"this recovers the run{described}: {command}"
