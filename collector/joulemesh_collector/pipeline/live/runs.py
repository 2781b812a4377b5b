"""Each open run's energy and work, as the sum of the ledgers of its devices."""

import msgspec

from joulemesh_collector.analysis.accounting import tokens
from joulemesh_collector.analysis.report.efficiency import with_token_total
from joulemesh_collector.model.live import Amounts, RunState
from joulemesh_collector.model.marks import from_marks
from joulemesh_collector.model.membership import families
from joulemesh_collector.model.run import Run
from joulemesh_collector.model.stay import are_pods
from joulemesh_collector.pipeline.clocks.timebase import LineTime
from joulemesh_collector.pipeline.live import ledger
from joulemesh_collector.pipeline.live.agents import Agents, Fronts
from joulemesh_collector.pipeline.live.ledger import Ledger, Spare, Sums
from joulemesh_collector.pipeline.live.terms import POWER_S, Query
from joulemesh_collector.pipeline.query import delivery, pruned
from joulemesh_collector.pipeline.runs.run_registry import load_run
from joulemesh_collector.store.interface import StoreError
from joulemesh_proto import nodeset
from joulemesh_proto.errors import JoulemeshError
from joulemesh_proto.layouts import STAMP_LIMIT_NS

_LINGER_S = 300
_RELOADED_S = 60.0
"""A run is loaded when it is marked, and this often besides, since silence too can end it."""
_SPARE_S, _SPARE_SHARE = 1.0, 0.1
"""A look spends so long on pages, or this share of the time since the last."""


class _Marked:
    """A run as its marks tell it, with its times in the watch's seconds."""

    def __init__(self, query: Query, run_id: str, now_ns: LineTime) -> None:
        run, placer = load_run(query.store, run_id, now_ns)
        latest_ns = placer.from_collector(now_ns)
        self.query = Query(query.store, placer, query.zero_ns + latest_ns - now_ns)
        """On the run's own line."""
        edges = [
            (placer.mark_time(each), each.mark)
            for each in query.store.marks(run.id)
            if each.mark.WhichOneof("event") in ("opened", "closed")
        ]
        # Its span would not do: that shrinks to its performance phase once one is marked.
        start_ns, end_ns = from_marks(edges, run.span[1] if run.abandoned else latest_ns).span
        stays = tuple(
            msgspec.structs.replace(stay, window=(stay.window[0], STAMP_LIMIT_NS))
            if run.open and stay.window[1] >= latest_ns
            else stay
            for stay in run.stays
        )
        self.run = msgspec.structs.replace(run, stays=stays)
        self.start_unix_s = placer.wall.to_wall(start_ns) / 1e9
        self.start_s, self.loaded_s = self.query.seconds(start_ns), query.seconds(now_ns)
        self.end_s = float("inf") if run.open else self.query.seconds(end_ns)
        self.work = with_token_total(run.performance.work)

    def outline(self) -> object:
        """What the tails of its ledgers rest on. A new fit of a clock moves a mark a little."""
        stays = [(each.uid, each.window[1] == STAMP_LIMIT_NS) for each in self.run.stays]
        return stays, self.run.gpus, self.run.open, round(min(self.end_s, 1e18))


class _Watched:
    def __init__(self, agents: Agents, marked: _Marked, *, new: bool) -> None:
        self._agents, self.marked = agents, marked
        self._new = new
        """Of an older run, a collector may have counted the time until now before it restarted."""
        self._marked_before = {} if new else marked.work
        self._ledgers: dict[str, Ledger] = {}
        self._counted_s: float | None = None
        self._shown = Amounts()
        self._pruned = False
        """Retention has taken some of its earlier time, so its total cannot be known."""
        self._list_ledgers()

    def update(self, marked: _Marked) -> None:
        changed, self.marked = marked.outline() != self.marked.outline(), marked
        self._list_ledgers()
        for each in self._ledgers.values() if changed else ():
            each.forget_tail()

    def _list_ledgers(self) -> None:
        members, listed = self.marked.run.members(), {}
        for family in families(members):
            own, kept = {name: members[name] for name in family}, self._ledgers.get(family[0])
            if kept is None or kept.members != own:
                kept = Ledger(self._agents, own, self.marked.start_s)
            listed[family[0]] = kept
        self._ledgers = listed

    def advance(self, fronts: Fronts, now_s: float, spare: Spare) -> RunState:
        marked, run = self.marked, self.marked.run
        there = self._present(now_s)
        front = fronts.of(there or run.members())
        if front:
            ready_s = max(marked.start_s, front.ready_s, self._counted_s or marked.start_s)
            end_s = min(ready_s, marked.end_s)
            for each in self._ledgers.values():
                own = fronts.of(each.members)
                if not self._new and self._counted_s is None:
                    each.skip(min(end_s, each.final_s(own, end_s)))
                each.settle(marked.query, run, own, end_s, spare)
                each.advance(marked.query, run, own, end_s)
            self._counted_s = end_s
            self._catch_up(end_s, spare)
        watched, so_far = Sums(float), Sums(float)
        for each in self._ledgers.values():
            ledger.add(watched, each.watched)
            ledger.add(so_far, each.so_far)
        total, owed = _amounts(so_far, so_far, run), any(e.owed for e in self._ledgers.values())
        self._show(_amounts(watched, so_far, run))
        whole = run.open and self._counted_s is not None and not (owed or self._pruned)
        drawing = run.open and there and front and front.live and total.energy_j is not None
        partial = ledger.PARTIAL in so_far
        age_s = (
            None
            if self._counted_s is None
            else max(0.0, min(now_s, marked.end_s) - self._counted_s)
        )
        read = {name: fronts.by_device.get(name) for name in there if run.open}
        down = [name for name, own in read.items() if own and not all(each.live for each in own)]
        # The sums wait for an agent that is down, and would go on saying that all is measured.
        waited_s = (age_s or 0.0) if down else 0.0
        device_s = so_far[ledger.DEVICE_S] + waited_s * len(read)
        measured_s = so_far[ledger.MEASURED_S] + waited_s * (
            sum(map(bool, read.values())) - len(down)
        )
        return RunState(
            id=run.id,
            name=run.name,
            labels=run.labels,
            open=run.open,
            start_unix_s=marked.start_unix_s,
            devices=len(run.devices),
            simulated=ledger.SIMULATED in so_far,
            boundary=None if total.energy_j is None else "partial" if partial else "system",
            power_w=sum(each.power_w for each in self._ledgers.values()) if drawing else None,
            power_over_s=POWER_S if drawing else None,
            coverage=min(1.0, measured_s / device_s) if device_s else None,
            agents_down=nodeset.fold(down),
            watched=self._shown,
            so_far=msgspec.structs.replace(total, work=total.work | marked.work) if whole else None,
            adding_up=run.open and owed and not self._pruned,
            age_s=age_s,
        )

    def _present(self, now_s: float) -> list[str]:
        """The devices that it is waiting for: of a run of pods, the nodes that have or had one."""
        run, since_s = self.marked.run, min(now_s, self._counted_s or -float("inf"))
        if not run.stays:
            return list(run.members())
        return [s.node for s in run.stays if self.marked.query.seconds(s.window[1]) > since_s]

    def _show(self, counted: Amounts) -> None:
        """Prometheus takes a counter that falls for one that began again from 0."""
        shown = self._shown
        # Work that is marked goes before what was counted, as in a report.
        since = {u: n - self._marked_before.get(u, 0.0) for u, n in self.marked.work.items()}
        work = {u: max(n, shown.work.get(u, 0.0)) for u, n in (counted.work | since).items()}
        self._shown = Amounts(
            energy_j=_highest(shown.energy_j, counted.energy_j),
            own_gpus_j=_highest(shown.own_gpus_j, counted.own_gpus_j),
            work=shown.work | work,
        )

    def _catch_up(self, end_s: float, spare: Spare) -> None:
        query, run = self.marked.query, self.marked.run
        for each in self._ledgers.values() if run.open else ():
            while each.owed and not self._pruned and spare.left:
                start_s = each.owed[-1][0]
                with spare:
                    if not each.catch_up(query, run, end_s):
                        break
                window = query.line_ns(start_s), query.line_ns(start_s + ledger.PAGE_S)
                found = delivery.suppliers(query.store, each.members, window, query.placer)
                self._pruned = bool(pruned.devices(query.store, each.members, window, found))


class Runs:
    def __init__(self, agents: Agents, began_s: float) -> None:
        self._agents, self._began_s = agents, began_s
        self._watched: dict[str, _Watched] = {}
        self._passed_s: dict[str, float] = {}
        """When each run was loaded that is not shown."""
        self._looked_s = began_s
        self._seen, self._stale = 0, set[str]()

    def advance(
        self, query: Query, fronts: Fronts, now_ns: LineTime, errors: list[str]
    ) -> list[RunState]:
        store, linger_ns, states = query.store, _LINGER_S * 10**9, []
        marked, self._seen = store.runs_marked_since(self._seen)
        self._stale.update(marked)
        ids = store.runs_near(now_ns - linger_ns, now_ns + linger_ns, embedded=False)
        self._stale.intersection_update(ids)
        self._watched = {key: self._watched[key] for key in self._watched.keys() & ids}
        self._passed_s = {key: self._passed_s[key] for key in self._passed_s.keys() & ids}
        now_s = query.seconds(now_ns)
        spare = Spare(max(_SPARE_S, _SPARE_SHARE * min(now_s - self._looked_s, _LINGER_S)))
        self._looked_s = now_s
        for run_id in ids:
            try:
                if watched := self._loaded(query, run_id, now_ns):
                    states.append(watched.advance(fronts, now_s, spare))
            except StoreError:
                raise
            except JoulemeshError as error:
                errors.append(f"the run {run_id}: {error}")
        return states

    def _loaded(self, query: Query, run_id: str, now_ns: LineTime) -> _Watched | None:
        """None if it is not shown."""
        watched, now_s = self._watched.get(run_id), query.seconds(now_ns)
        loaded_s = watched.marked.loaded_s if watched else self._passed_s.get(run_id, -float("inf"))
        if run_id not in self._stale and now_s - loaded_s < _RELOADED_S:
            return watched
        marked = _Marked(query, run_id, now_ns) if query.store.find_run(run_id) == run_id else None
        self._stale.discard(run_id)
        if marked and watched and not (marked.run.abandoned and marked.end_s < now_s - _LINGER_S):
            watched.update(marked)
        elif marked and marked.run.open:
            new = marked.start_s >= self._began_s
            self._watched[run_id] = _Watched(self._agents, marked, new=new)
        else:
            self._watched.pop(run_id, None)
            self._passed_s[run_id] = now_s
        return self._watched.get(run_id)


def _amounts(sums: Sums, facts: Sums, run: Run) -> Amounts:
    work = tokens.once({unit: done for (kind, unit), done in sums.items() if kind == ledger.WORK})
    # What a node reads from a storage server passes that server's drives too.
    if moved := max((n for (kind, _), n in sums.items() if kind == ledger.BYTES), default=0.0):
        work["bytes"] = moved
    if ledger.READ not in facts:
        return Amounts(work=with_token_total(work))
    named = are_pods(run.stays) or all((ledger.GPU_READ, gpu) in facts for gpu in run.gpus)
    own = named and ledger.OWN_GPUS in facts and ledger.GPU_UNREAD not in facts
    return Amounts(
        energy_j=sums.get(ledger.ENERGY, 0.0),
        estimated_j=max(0.0, sums.get(ledger.ESTIMATED, 0.0)),
        own_gpus_j=sums.get(ledger.OWN_GPUS, 0.0) if own else None,
        work=with_token_total(work),
    )


def _highest(shown: float | None, counted: float | None) -> float | None:
    return shown if counted is None else max(shown or 0.0, counted)
