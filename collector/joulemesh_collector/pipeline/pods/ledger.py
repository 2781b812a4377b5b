"""Keeps the store's runs in step with the pods. All that it knows can be read from the store."""

from collections.abc import Iterator, Mapping

from joulemesh_collector.model.marks import closing_marks
from joulemesh_collector.pipeline.clocks.clock_mapping import node_wall_to_line
from joulemesh_collector.pipeline.clocks.timebase import Line, LineTime
from joulemesh_collector.pipeline.pods.plan import ID_PREFIX, Planner, PodRun, Step
from joulemesh_collector.pipeline.pods.settings import KubernetesConfig
from joulemesh_collector.store.interface import Store
from joulemesh_proto.kubernetes.watch import Sighting
from joulemesh_proto.v1.marks_pb2 import Mark, RunOpened


class Ledger:
    def __init__(self, store: Store, line: Line, config: KubernetesConfig) -> None:
        self._store, self._line = store, line
        self.planner = Planner(config)
        self._seen = 0

    def update(self, pods: Mapping[str, Sighting], now_s: float) -> list[Step]:
        """`now_s` is this moment on the API server's clock. Gives the steps that it stored."""
        now_ns = self._line.now_ns()
        try:
            self._catch_up()
            steps = self.planner.steps(pods, now_s)
            if marks := [mark for step in steps for mark in self._marks(step, now_s, now_ns)]:
                self._line.note_running(self._store)
                self._store.add_marks(marks)
        except BaseException:
            self.reset()
            raise
        self.planner.forget(pods)
        return steps

    def reset(self) -> None:
        """Go by the store alone again."""
        self.planner.runs.clear()
        self._seen = 0

    def _catch_up(self) -> None:
        """With what another collector marked, or a user who stopped a run."""
        run_ids, self._seen = self._store.runs_marked_since(self._seen)
        for run_id in (each for each in run_ids if each.startswith(ID_PREFIX)):
            stored = self._store.marks(run_id)
            run = PodRun(run_id, "")
            for _, mark in stored:
                run.name = run.name or mark.opened.name
                run.closed |= mark.HasField("closed")
                if mark.HasField("pod"):
                    run.note(mark.pod)
            if run.begun:
                self.planner.runs[run_id] = run

    def _cpus_of(self, node: str) -> int:
        """As its agent last told, so that the collector needs no right to read Kubernetes' nodes."""
        told = [stream.origin.cpus for stream in self._store.agent_streams(node)]
        return next(filter(None, reversed(told)), 0)

    def _marks(self, step: Step, now_s: float, now_ns: LineTime) -> Iterator[Mark]:
        run, edge, own = step.run, step.edge, self._line.epoch.id
        at_ns: int = now_ns
        if edge is None:
            marks = closing_marks(run.id, at_ns, {})
        else:
            wall_ns = round(edge.unix_s * 1e3) * 10**6
            placed = step.by_node and node_wall_to_line(self._store, edge.node, wall_ns, own)
            at_ns = placed or now_ns - round((now_s - edge.unix_s) * 1e9)
            marks = [Mark(run_id=run.id, at_ns=at_ns, pod=edge)]
            if edge.begins:
                opened = RunOpened(name=run.name, devices=[edge.node], labels=step.labels)
                opened.scheduled = True
                if step.cpus and (of_node := self._cpus_of(edge.node)):
                    opened.cpus[edge.node] = min(1.0, step.cpus / of_node)
                marks.insert(0, Mark(run_id=run.id, at_ns=at_ns, opened=opened))
        for mark in marks:
            mark.epoch = (at_ns.epoch if isinstance(at_ns, LineTime) else 0) or own
            yield mark
