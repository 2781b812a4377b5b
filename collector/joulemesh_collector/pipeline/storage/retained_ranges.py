"""What of a store the reports of its kept runs rest on, so that retention can leave it."""

from collections import defaultdict
from collections.abc import Iterable

import msgspec

from joulemesh_collector.model.run import PERFORMANCE, Phase, Run, Window
from joulemesh_collector.pipeline.clocks.clock_mapping import Placer
from joulemesh_collector.pipeline.clocks.peer_exchanges import TIE_REACH_NS, is_tie
from joulemesh_collector.pipeline.clocks.stream_clock import Basis
from joulemesh_collector.pipeline.query import delivery
from joulemesh_collector.pipeline.query.reading import margin_s
from joulemesh_collector.pipeline.runs.run_registry import load_run
from joulemesh_collector.pipeline.storage.horizon import is_kept, run_is_kept
from joulemesh_collector.store.interface import Store, Stream

EVER = 1 << 63
_SLACK_NS = 60 * 10**9
"""Beyond a report's own margin, since later clock data moves a run a little."""


class Spared:
    """Spans are by stream, on its own clock. A run's own streams are never pruned at all."""

    def __init__(self, store: Store, now_ns: int, open_ns: int) -> None:
        """An open run may never end, so it holds only its last `open_ns`."""
        self.readings: dict[int, set[Window]] = defaultdict(set)
        self.exchanges: dict[int, set[Window]] = defaultdict(set)
        self.streams: set[int] = set()
        self.device_runs: dict[str, set[Window]] = defaultdict(set)
        """When each device was in a run, on the line."""
        self._store = store
        self._now_ns, self._open_ns = now_ns, open_ns
        self._ties: set[int] = set()
        self._spare_bridges()
        run_ids, self._seen = store.runs_marked_since(0)
        runs = store.cluster_runs(-EVER, EVER)
        self._released = {r.id for r in runs if not is_kept(r.labels, scheduled=r.scheduled)}
        self._spare_runs(run_id for run_id in run_ids if run_id not in self._released)

    def catch_up(self, window: Window) -> None:
        """Add the runs that have new marks, and those near that time that are now to be kept."""
        run_ids, self._seen = self._store.runs_marked_since(self._seen)
        near = (run for run in self._store.cluster_runs(*window) if run.id in self._released)
        run_ids += [run.id for run in near if is_kept(run.labels, scheduled=run.scheduled)]
        self._spare_runs(run_id for run_id in run_ids if run_is_kept(self._store, run_id))

    def _spare_runs(self, run_ids: Iterable[str]) -> None:
        for run_id in run_ids:
            if not self._store.run_streams(run_id):
                self._spare_run(run_id)
        # Every run, kept or not, is placed by the clock of the stream that carried its marks.
        for key in self._store.marking_streams():
            self.streams.add(key)
            self.exchanges[key].add((-EVER, EVER))

    def _spare_bridges(self) -> None:
        """The collector's boots are joined through each agent's first and last meeting with them."""
        epochs = self._store.epochs()
        for epoch in epochs:
            lives = defaultdict(list)
            for stream, agent, first_ns, last_ns in self._store.meetings(epoch.id):
                self.exchanges[stream] |= {(first_ns, first_ns), (last_ns, last_ns)}
                lives[agent].append(stream)
                if is_tie(agent):
                    self.streams.add(stream)
                    self._ties.add(stream)
            if len(epochs) > 1:
                self.streams.update(keys[end] for keys in lives.values() for end in (0, -1))

    def _spare_run(self, run_id: str) -> None:
        store = self._store
        if not store.marks(run_id):
            return  # Deleted just now.
        run, placer = load_run(store, run_id, self._now_ns)
        if placer.own_streams:
            return
        if run.open:
            run = _since(run, placer.from_collector(self._now_ns) - self._open_ns)
        if placer.log is not None:
            # A life with no exchange may have placed a log by its wall clock alone.
            lives = store.agent_streams(placer.log.node)
            self.streams.update(s.key for s in lives if store.stamp_near(s.key, 0) is None)
        # A report places every life of the run's agents, most of them only to pass them over.
        for stream in store.device_streams(run.members()):
            self._spare_exchanges(placer.clock(stream, run.span).basis)
        needed = {each.basis for placed in placer.edges.values() for each in placed}
        for supplier in delivery.suppliers(store, run.members(), run.span, placer):
            needed.add(supplier.clock.basis)
            start, end = map(supplier.clock.to_stamp, run.span)
            around = round(margin_s(supplier.layouts.values()) * 1e9) + _SLACK_NS
            span = start - around, EVER if run.open else end + around
            self.readings[supplier.stream.key].add(span)
            self.exchanges[supplier.stream.key].add(span)
            self.streams.add(supplier.stream.key)
            if supplier.last_ns < run.span[1]:
                self._spare_successor(supplier.stream)
        for basis in needed:
            self._spare_exchanges(basis)
            self.streams.update(basis.streams)
        marked = placer.edges.keys() - {placer.from_collector(self._now_ns)}
        times = [*run.span, *marked, *(at for basis in needed for at in basis.reach)]
        self._spare_ties(placer, (min(times), max(times)))
        for name in run.members():
            self.device_runs[name].add((run.span[0], EVER if run.open else run.span[1]))

    def _spare_successor(self, stream: Stream) -> None:
        """It tells which of the agent's lost spools fell into the run."""
        later = [
            (life.origin.generation, life.key)
            for life in self._store.agent_streams(stream.origin.agent)
            if life.first_ns is not None and life.origin.generation > stream.origin.generation
        ]
        if later:
            self.streams.add(min(later)[1])

    def _spare_exchanges(self, basis: Basis) -> None:
        for stream in basis.streams:
            self.exchanges[stream].update(basis.asked)

    def _spare_ties(self, placer: Placer, window: Window) -> None:
        """The exchanges between collectors, which carry that time of their lines to the run's."""
        for key in self._ties:
            start, end = map(placer.clock(self._store.stream(key), window).to_stamp, window)
            self.exchanges[key].add((start - TIE_REACH_NS, end + TIE_REACH_NS))


def _since(run: Run, since_ns: int) -> Run:
    """A run whose phases are over is finite, though nobody has closed it."""
    start_ns, end_ns = run.span
    if not start_ns < since_ns < end_ns:
        return run
    phases = (Phase(PERFORMANCE, ((since_ns, end_ns),)),)
    return msgspec.structs.replace(run, phases=phases).with_present_pods()


def between(spared: Iterable[Window], before_ns: int) -> list[Window]:
    """The stretches before that stamp that none of the spans touches, the oldest first."""
    free, since = [], -EVER
    for start, end in sorted([*spared, (before_ns, EVER)]):
        if start > since:
            free.append((since, start))
        since = max(since, end)
    return free
