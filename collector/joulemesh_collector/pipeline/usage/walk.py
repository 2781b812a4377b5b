"""Makes pages from the readings, an hour and a device at a time, so that memory stays bounded."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec import structs

from joulemesh_collector.analysis.accounting import nesting
from joulemesh_collector.analysis.accounting.account import Account, account
from joulemesh_collector.analysis.attribution import work
from joulemesh_collector.analysis.attribution.split import Split
from joulemesh_collector.model.holder import Holder
from joulemesh_collector.model.membership import Member, membership
from joulemesh_collector.model.run import Run, Window, seconds_since
from joulemesh_collector.model.system import System
from joulemesh_collector.model.windows import common, length, united
from joulemesh_collector.pipeline.clocks.clock_mapping import Placer
from joulemesh_collector.pipeline.query import delivery, pruned, requested
from joulemesh_collector.pipeline.query.energy import energy
from joulemesh_collector.pipeline.runs import sharing
from joulemesh_collector.pipeline.runs.sharing import Loaded
from joulemesh_collector.pipeline.usage.known_runs import KnownRuns
from joulemesh_collector.pipeline.usage.page import UNALLOCATED, Array, Note, Page, Sheet
from joulemesh_collector.store.interface import Store
from joulemesh_proto.channels import SUPPLIES
from joulemesh_proto.layouts import STAMP_LIMIT_NS
from joulemesh_proto.v1.ingest_pb2 import TIMEBASE_UNIX
from joulemesh_proto.v1.runs_pb2 import GetReportRequest

_HOUR_NS = 3600 * 10**9


class _Scene(NamedTuple):
    """Readings, and the runs that held their devices."""

    placer: Placer
    members: Mapping[str, Member]
    holders: list[Holder]
    runs: Mapping[str, Loaded]
    """Those that are charged from these readings, or are near them."""
    factors: System
    readers: Sequence[Holder] = ()
    """The runs that each read the devices themselves, and so each see what is unallocated."""
    foreign: Sequence[Holder] = ()
    """Those that were beside an imported run, in its own store."""


def placed(store: Store, wall: Window, now_ns: int) -> tuple[Window, Placer]:
    """A window of Unix time, on the line of the collector that ran then."""
    asked = GetReportRequest(devices=["any"], start_ns=wall[0], end_ns=wall[1])
    run, placer = requested.window(store, asked, now_ns)
    return run.span, placer


def end_is_unseen(run: Run) -> bool:
    return run.abandoned or any(stay.end_unseen for stay in run.stays)


def is_noted(run: Run) -> bool:
    return bool(run.performance.work) or end_is_unseen(run)


class Walk:
    def __init__(
        self,
        store: Store,
        runs: KnownRuns,
        window: Window,
        selected: Collection[str] | None = None,
        *,
        rest: bool = True,
    ) -> None:
        """With `rest`, its pages also have what no run holds."""
        self._store, self._runs, self._window = store, runs, window
        self._selected, self._rest = selected, rest
        self._devices = sorted(store.devices())
        self.read_twice: set[str] = set()
        # A facility meter bears on the cost of every run behind it.
        self._everything = rest or any(each.facility for each in runs.site.device)

    @cached_property
    def logged(self) -> dict[str, list[str]]:
        """The selected runs that lie in a command's log, by command."""
        found, index = defaultdict(list), self._runs.index
        for run_id in sorted(self._selected or ()):
            if run_id not in index or not index[run_id].scheduled:
                commands = {mark.log.command_run_id for _, mark in self._store.marks(run_id)}
                for command in commands - {"", run_id}:
                    found[command].append(run_id)
        return dict(found)

    @cached_property
    def lives(self) -> Array:
        """Two rows: roughly when on the line each agent's stream began, and when it ends so far."""
        store, placer, found = self._store, Placer(self._store), []
        for stream in store.device_streams(self._devices):
            if stream.first_ns is None or stream.last_ns is None:
                continue
            # These are by its first and by its last exchange.
            early, late = (store.stamp_near(stream.key, at) for at in (0, STAMP_LIMIT_NS))
            if early is None or late is None:
                clock = placer.clock(stream, (0, 0))
                found.append((clock.to_line(stream.first_ns), clock.to_line(stream.last_ns)))
            else:
                found.append((stream.first_ns - early, stream.last_ns - late + STAMP_LIMIT_NS))
        return np.array(found, float).reshape(-1, 2).T

    def may_be_read(self, wall: Window) -> bool:
        """Whether an agent ran in that time, or near it."""
        (first_ns, last_ns), slack_ns = self.lives, self._runs.slack_ns
        return bool(((first_ns < wall[1] + slack_ns) & (last_ns > wall[0] - slack_ns)).any())

    def _read_by_agents(self, run: Run, times: Sequence[Window]) -> list[str]:
        wall = times[0][0], times[-1][1]
        if not self.may_be_read(wall):
            return []
        span, placer = placed(self._store, wall, self._runs.now_ns)
        shift_ns = placer.wall.shift_at(span[0])
        return [
            name
            for each in delivery.suppliers(self._store, run.members(), span, placer)
            if common(times, [(each.first_ns + shift_ns, each.last_ns + shift_ns)])
            for name in each.devices
        ]

    def is_wanted(self, run_id: str) -> bool:
        return self._selected is None or run_id in self._selected

    def cluster(self, edges_ns: Sequence[int]) -> Page:
        """From the agents' readings, between those Unix times of one hour."""
        wall, site = (edges_ns[0], edges_ns[-1]), self._runs.site
        window, placer = placed(self._store, wall, self._runs.now_ns)
        near = sharing.near(self._store, placer, window)
        near += [each for command in near for each in self.logged.get(command, ())]
        loaded = {each: self._runs.load(each) for each in near}
        runs = [
            each
            for run_id, each in loaded.items()
            if not each.placer.own_streams
            and (each.placer.run_id == run_id or run_id in (self._selected or ()))
        ]
        holders = sharing.holders(runs, placer)
        wanted = [h for h in holders if self.is_wanted(h.id) and common([h.window], [window])]
        named = [name for each in wanted for name in each.nodes]
        devices = tuple(dict.fromkeys([*(self._devices if self._everything else ()), *named]))
        used = {name for each in wanted for name in each.equipment}
        members = dict(membership(devices, site)) if devices and window[1] > window[0] else {}
        if members and (alone := sorted(used & {*self._devices, *site.by_name()} - members.keys())):
            members = dict(membership((*devices, *alone), site))
        present = [cut for each in holders if (cut := each.cut(window, members))]
        pace = (window[1] - window[0]) / (wall[1] - wall[0])
        line_ns = [*(window[0] + round(pace * (at - wall[0])) for at in edges_ns[:-1]), window[1]]
        scene = _Scene(placer, members, present, loaded, System())
        read = bool(members) and self.may_be_read(wall)
        page, lacking = self._charge(scene, edges_ns, line_ns, read=read)
        for each in wanted if members else ():
            if left_out := tuple(each.equipment.keys() - members.keys()):
                page.notes.append(Note("not_described", None, left_out, runs=(each.id,)))
        page.notes += self._explained(placer, line_ns, lacking)
        return page

    def _explained(
        self, placer: Placer, edges_ns: Sequence[int], lacking: Sequence[Collection[str]]
    ) -> Iterator[Note]:
        """Why those devices lack readings in each piece, where the store knows."""
        if not (every := {name for names in lacking for name in names}):
            return
        suppliers = delivery.suppliers(self._store, every, (edges_ns[0], edges_ns[-1]), placer)
        for piece, (window, names) in enumerate(zip(pairwise(edges_ns), lacking, strict=True)):
            found = [each for each in suppliers if any(name in names for name in each.devices)]
            lately = [each for each in found if each.last_ns > window[0] - _HOUR_NS]
            for code, own in (
                ("pruned", pruned.devices(self._store, names, window, found)),
                ("incomplete", delivery.behind(self._store, lately, lambda _: window[1])),  # noqa: B023
            ):
                if own:
                    yield Note(code, piece, tuple(sorted(own)))

    def own_readings(self) -> Iterator[tuple[Loaded, Sequence[Loaded], list[Window]]]:
        """The embedded and the imported runs, each with those beside it and its times."""
        whole, load = self._window, self._runs.load
        near = self._store.runs_near(whole[0] - _HOUR_NS, whole[1] + _HOUR_NS, embedded=True)
        for each in map(load, near):
            if times := common([each.run.span], [whole]):
                ids = {each.run.id, *sharing.near(self._store, each.placer, each.run.span)}
                if self._counts(each.run, times):
                    yield each, [load(other) for other in sorted(ids.intersection(near))], times
        imported: dict[str, list[Window]] = defaultdict(list)
        for stream in self._store.all_streams():
            run_id = stream.origin.run_id
            imports = stream.origin.timebase == TIMEBASE_UNIX
            needed = self._rest or self.is_wanted(run_id)
            if imports and needed and self._store.find_run(run_id) == run_id:
                each = load(run_id)
                # A benchmark's power files are of its timed phase.
                if timed := common(each.run.performance.windows, [whole]):
                    self.read_twice.update(
                        n for n in each.holder.nodes if common(timed, imported[n])
                    )
                    for name in each.holder.nodes:
                        imported[name] += timed
                    if self._counts(each.run, timed):
                        yield each, [each], timed

    def _counts(self, run: Run, times: Sequence[Window]) -> bool:
        """What is spread is borne by all runs, whichever of them are selected."""
        chosen = run.id in (self._selected or ()) or run.id in self.logged
        if not (chosen or self._rest):
            return False
        twice = self._read_by_agents(run, times)
        self.read_twice.update(twice)
        return chosen or not twice

    def own(
        self, own: Loaded, beside: Sequence[Loaded], times: Sequence[Window], cuts: Iterable[int]
    ) -> Page:
        """From a run's own readings, whose line is Unix time."""
        run, placer, in_log = own.run, own.placer, self.logged.get(own.run.id, ())
        logged = list(map(self._runs.load, in_log))
        near = sharing.holders([*beside, *logged], placer)
        holders = [cut for holder in near if (cut := holder.cut(run.span, run.members()))]
        readers = [holder for holder in holders if holder.id not in in_log]
        foreign = run.facts.company.others if run.facts.carried and run.facts.company else ()
        holders = [own.holder] if foreign else holders
        every = set(cuts).union(*times, *(each.window for each in readers))
        edges_ns = sorted(at for at in every if any(a <= at <= b for a, b in times))
        runs, factors = {each.run.id: each for each in (own, *logged)}, self._runs.frozen(run.id)
        scene = _Scene(placer, run.members(), holders, runs, factors, readers, foreign)
        return self._charge(scene, edges_ns, edges_ns, times=times)[0]

    def _charge(
        self,
        scene: _Scene,
        wall_ns: Sequence[int],
        line_ns: Sequence[int],
        *,
        read: bool = True,
        times: Sequence[Window] = (),
    ) -> tuple[Page, list[set[str]]]:
        """With the devices that were not read throughout each piece. Only `times` count, if given."""
        wanted = {each.id for each in scene.holders if self.is_wanted(each.id)}
        holders = [*scene.holders, *scene.foreign]
        by_id = {each.id: each for each in holders}
        tallies = [
            _Tally(piece, window, Split(holders, wanted, line_ns[0], rest=self._rest))
            for piece, window in enumerate(pairwise(line_ns))
            if not times or common([window], times)
        ]
        # A `share` is a run's. The meters are whole.
        members = {
            name: Member(structs.replace(spec, share=None), within)
            for name, (spec, within) in scene.members.items()
        }
        for family in energy(self._store, scene.placer, members, line_ns) if read else ():
            made = list(family)
            for tally in tallies:
                accounts, spans = family, [seconds_since(line_ns[0], tally.window)]
                if len(line_ns) > 2:
                    accounts = nesting.settled([account(each.device, spans) for each in family])
                    made += accounts
                tally.add(accounts, by_id)
            for each in made:
                each.release()
        sheet, payers = Sheet(wall_ns, scene.runs), _payers(scene, wanted, tallies)
        lacking = [self._note_unread(scene, tally, wanted) for tally in tallies]
        # Declared figures alone are no measurement.
        for tally in (each for each in tallies if each.read):
            _book(scene, tally, payers, sheet)
        table = sheet.table([scene.factors, *map(self._runs.frozen, scene.runs)])
        page = Page(
            table=table,
            payer=np.array([sheet.runs.get(payers.get(run, ""), -1) for run in scene.runs], "<i4"),
            noted=[n for n, each in enumerate(scene.runs.values()) if is_noted(each.run)],
            notes=_notes(tallies),
            drawn=table.drawn(),
        )
        return page, lacking

    def _note_unread(self, scene: _Scene, tally: "_Tally", wanted: Collection[str]) -> set[str]:
        lacking, window = set(tally.partly_read), tally.window
        for name, seconds in tally.split.unread_s.items():
            tally.note("unmetered", name, seconds)
        for name in tally.split.unknown_gpus:
            tally.note("unknown_gpu", name)
        unmetered = {n for n in scene.members if not (tally.read and n in tally.metered)}
        containers = {member.within for member in scene.members.values()}
        held: dict[str, dict[str, list[Window]]] = defaultdict(dict)
        for holder in (each for each in scene.holders if each.id in wanted):
            for name in unmetered & {*holder.nodes, *holder.equipment} if unmetered else ():
                # A run that has the rack has its energy, whatever is known of the trays.
                outer = scene.members[name].within
                if (outer not in holder.equipment or outer in unmetered) and (
                    there := common([holder.window], [window])
                ):
                    held[name][holder.id] = there
        for name in unmetered - containers:
            if scene.members[name].spec.declared_w:
                continue
            times = united(each for there in held[name].values() for each in there)
            if held_ns := length(times):
                tally.note("unmetered", name, held_ns / 1e9, tuple(held[name]))
            idle_ns = window[1] - window[0] - held_ns
            if idle_ns and self._rest and scene.members[name].within in (None, *unmetered):
                tally.note("unmetered", name, idle_ns / 1e9)
            lacking.add(name)
        return lacking


def _payers(scene: _Scene, wanted: Collection[str], tallies: Sequence["_Tally"]) -> dict[str, str]:
    """The outermost that is wanted. A step's few moments outside its job are the job's too."""
    return {
        holder.id: run_id
        for holder in scene.holders
        for inside in [max((tally.split.inside(holder.id) for tally in tallies), key=len)]
        for run_id in (holder.id, *inside)
        if run_id in wanted and run_id in scene.runs and holder.id in scene.runs
    }


def _book(scene: _Scene, tally: "_Tally", payers: Mapping[str, str], sheet: Sheet) -> None:
    for part in tally.split.parts():
        if part.run is None:
            device = [part.account.device.name]
            among = sum(each.cut(tally.window, device) is not None for each in scene.readers)
            sheet.add(tally.piece, UNALLOCATED, part, 1 / max(1, among))
        elif (payer := payers.get(part.run, part.run)) in sheet.runs:
            sheet.add(tally.piece, sheet.runs[payer], part)
    sheet.work += [
        (tally.piece, sheet.runs[payers[run_id]], unit, amount)
        for run_id, unit, amount in tally.work
        if run_id in payers
    ]


def _notes(tallies: Sequence["_Tally"]) -> list[Note]:
    """One that holds for every piece stands once."""
    pieces: dict[Note, list[int]] = defaultdict(list)
    for tally in tallies:
        for sleds, finding in nesting.of_shared_supplies(tally.sleds):
            tally.notes[Note(finding.code, None, (), finding=finding)].update(sleds)
        for note, names in tally.notes.items():
            pieces[structs.replace(note, devices=tuple(sorted(names)))].append(tally.piece)
    return [
        structs.replace(note, piece=piece)
        for note, own in pieces.items()
        for piece in ([None] if len(own) == len(tallies) and not note.seconds else own)
    ]


class _Tally:
    """Of one piece of time. Its window is on the line of the readings."""

    def __init__(self, piece: int, window: Window, split: Split) -> None:
        self.piece, self.window, self.split, self.read = piece, window, split, False
        self.metered: set[str] = set()
        self.partly_read: set[str] = set()
        self.work: list[work.Done] = []
        self.sleds: list[Account] = []
        self.notes: dict[Note, set[str]] = defaultdict(set)

    def note(self, code: str, device: str, seconds: float = 0, runs: tuple[str, ...] = ()) -> None:
        self.notes[Note(code, None, (), seconds, runs)].add(device)

    def add(self, family: Sequence[Account], holders: Mapping[str, Holder]) -> None:
        self.split.add(family)
        inside = nesting.contents(family)
        for each in family:
            name = each.device.name
            self.read |= each.read
            if any(series.trace.simulated for series in each.device.series):
                self.note("simulated", name)
            if each.counts and each.counted and not each.whole:
                self.note("partial", name)
            said = *each.findings, *nesting.of_container(each, inside.get(name, []))
            for finding in (found for found in said if found.severity != "info"):
                self.notes[Note(finding.code, None, (), finding=finding)].add(name)
            if any(channel.label(SUPPLIES) for channel in each.device.channels):
                self.sleds.append(each)
            if each.metered:
                self.metered.add(name)
            if each.counted and each.coverage < 1 - 1e-6:
                self.partly_read.add(name)
            if division := self.split.divisions.get(name):
                self.work += work.counted(each, division, holders)
