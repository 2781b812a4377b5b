"""Decides which run a pod belongs to and when that run is over, from Kubernetes' times alone."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from joulemesh_collector.pipeline.pods.settings import KubernetesConfig
from joulemesh_proto import limits
from joulemesh_proto.kubernetes import PORT_ANNOTATION, RUN_ID_ANNOTATION
from joulemesh_proto.kubernetes.pod import Pod
from joulemesh_proto.kubernetes.watch import Sighting
from joulemesh_proto.v1.marks_pb2 import PodEdge

ID_PREFIX: Final = "k8s"


@dataclass
class PodRun:
    """A run as its marks have it."""

    id: str
    name: str
    namespace: str = ""
    closed: bool = False
    begun: dict[tuple[str, int], PodEdge] = field(default_factory=dict)
    ended: dict[tuple[str, int], PodEdge] = field(default_factory=dict)

    def note(self, edge: PodEdge) -> None:
        self.namespace = edge.name.partition("/")[0]
        (self.begun if edge.begins else self.ended).setdefault((edge.uid, edge.turn), edge)

    @property
    def busy(self) -> bool:
        return len(self.begun) > len(self.ended)

    def cpus_on(self, node: str) -> float:
        there = (edge for key, edge in self.begun.items() if key not in self.ended)
        return sum(edge.cpus for edge in there if edge.node == node)

    def retries(self) -> set[str]:
        """The Jobs whose last pod failed."""
        last = {edge.job: edge for edge in sorted(self.ended.values(), key=lambda e: e.unix_s)}
        return {job for job, edge in last.items() if job and edge.failed}

    def admits(self, created_s: float, job: str, config: KubernetesConfig) -> bool:
        if self.busy:
            return True
        idle_s = created_s - max((edge.unix_s for edge in self.ended.values()), default=0.0)
        return idle_s <= config.linger_s or (idle_s <= config.retry_s and job in self.retries())


class Step(NamedTuple):
    run: PodRun
    edge: PodEdge | None
    """None closes the run."""
    by_node: bool = False
    """The edge's time is on its node's clock, and not on the API server's."""
    labels: Mapping[str, str] = {}
    cpus: float = 0.0
    """Of a beginning: what the run's pods on that node then request together."""


class Planner:
    """Each step is noted in `runs` as it is given."""

    def __init__(self, config: KubernetesConfig) -> None:
        self._config = config
        self.runs: dict[str, PodRun] = {}
        self._idle_since_s: dict[str, float] = {}

    @property
    def waiting(self) -> bool:
        """Whether a run may be due to close, though no pod changes."""
        return bool(self._idle_since_s)

    def steps(self, pods: Mapping[str, Sighting], now_s: float) -> list[Step]:
        """`pods` are all that exist. Ends come first, as they decide what a new pod joins."""
        return [*self._ends(pods, now_s), *self._starts(pods, now_s), *self._closings(pods, now_s)]

    def forget(self, pods: Mapping[str, Sighting]) -> None:
        """The closed runs of which no pod is left."""
        for run in list(self.runs.values()):
            if run.closed and not any(uid in pods for uid, _ in run.begun):
                del self.runs[run.id]

    def _ends(self, pods: Mapping[str, Sighting], now_s: float) -> Iterator[Step]:
        for run in self.runs.values():
            for key in run.begun.keys() - run.ended.keys():
                seen = pods.get(key[0])
                if seen is None or seen.ended_s is not None or seen.pod.run != run.name:
                    yield _ending(run, run.begun[key], seen, now_s)

    def _starts(self, pods: Mapping[str, Sighting], now_s: float) -> Iterator[Step]:
        turns: dict[str, int] = {}
        staying = set()
        for run in self.runs.values():
            for uid, turn in run.begun:
                turns[uid] = max(turns.get(uid, 0), turn + 1)
            staying |= {uid for uid, _ in run.begun.keys() - run.ended.keys()}
        current = {(run.namespace, run.name): run for run in self.runs.values() if not run.closed}
        for uid, seen in sorted(pods.items(), key=lambda item: (item[1].pod.created_s, item[0])):
            pod, turn = seen.pod, turns.get(uid, 0)
            # The annotation keeps a run that was deleted from coming back.
            counted = turn or RUN_ID_ANNOTATION in pod.metadata.annotations
            done = uid in staying or (counted and seen.ended_s is not None)
            if done or not pod.run or pod.started_s is None:
                continue
            # A pod that was in a run before has been labelled anew, just now.
            created_s, start_s = (now_s, now_s) if turn else (pod.created_s, pod.started_s)
            group = pod.metadata.namespace, pod.run
            joined = current.get(group)
            if joined and not joined.admits(created_s, pod.job, self._config):
                yield _closing(joined)
            if joined is None or joined.closed:
                run_id = ID_PREFIX + hashlib.sha256(f"{uid} {turn}".encode()).hexdigest()[:13]
                joined = current[group] = self.runs[run_id] = PodRun(run_id, pod.run)
            edge = PodEdge(uid=uid, turn=turn, begins=True, name=pod.name, unix_s=start_s)
            edge.node, edge.job, edge.wants_gpus = pod.spec.node_name, pod.job, pod.wants_gpus
            edge.serves = PORT_ANNOTATION in pod.metadata.annotations
            edge.cpus = pod.cpus
            joined.note(edge)
            yield Step(joined, edge, not turn, self._labels(pod), joined.cpus_on(edge.node))
            if seen.ended_s is not None:
                yield _ending(joined, edge, seen, now_s)

    def _labels(self, pod: Pod) -> dict[str, str]:
        """A pod's own labels cannot stand in for its namespace or its owner."""
        found = {key: pod.metadata.labels.get(key, "") for key in self._config.labels}
        found |= {"namespace": pod.metadata.namespace, "owner": pod.owner}
        return {key: value[: limits.NAME_LENGTH] for key, value in found.items() if value}

    def _closings(self, pods: Mapping[str, Sighting], now_s: float) -> Iterator[Step]:
        config, earlier, self._idle_since_s = self._config, self._idle_since_s, {}
        pending = [s.pod for s in pods.values() if s.ended_s is None and s.pod.started_s is None]
        for run in self.runs.values():
            if run.closed or run.busy:
                continue
            own = [p for p in pending if (p.metadata.namespace, p.run) == (run.namespace, run.name)]
            if any(run.admits(pod.created_s, pod.job, config) for pod in own):
                continue
            # Counted from when it was seen, so that no node's clock can close a run early.
            since_s = earlier.get(f"{run.id} {len(run.ended)}", now_s)
            if now_s - since_s >= max(config.linger_s, config.retry_s if run.retries() else 0):
                yield _closing(run)
            else:
                self._idle_since_s[f"{run.id} {len(run.ended)}"] = since_s


def _closing(run: PodRun) -> Step:
    run.closed = True
    return Step(run, None)


def _ending(run: PodRun, start: PodEdge, seen: Sighting | None, now_s: float) -> Step:
    edge = PodEdge(uid=start.uid, turn=start.turn, name=start.name, node=start.node, job=start.job)
    finished_s = seen.pod.finished_s if seen else None
    edge.unix_s = finished_s or (seen.ended_s if seen else None) or now_s
    edge.unseen = seen is None or (seen.late and finished_s is None)
    edge.failed = seen is None or seen.pod.status.phase != "Succeeded"
    run.note(edge)
    return Step(run, edge, by_node=finished_s is not None)
