"""The cluster's settled pages, each with what it rests on. They outlive their readings.

A page is made anew when its runs, readings, devices or method change. Once its readings are thinned
a new method leaves it alone, and once they are removed nothing changes it.
"""

import math
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import compress, pairwise
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32

from joulemesh_collector.model.run import Window
from joulemesh_collector.model.system import System
from joulemesh_collector.pipeline.clocks.clock_mapping import Placer
from joulemesh_collector.pipeline.query import result_basis
from joulemesh_collector.pipeline.runs import sharing
from joulemesh_collector.pipeline.storage.horizon import Horizon
from joulemesh_collector.pipeline.usage import amending, page, walk
from joulemesh_collector.pipeline.usage.known_runs import KnownRuns
from joulemesh_collector.pipeline.usage.page import Array, Note, Page, Table
from joulemesh_collector.pipeline.usage.pricing import Pricing
from joulemesh_collector.store.interface import PAGE_NS, Store, StoreError
from joulemesh_proto.layouts import STAMP_LIMIT_NS

_SETTLED_NS = 15 * 60 * 10**9
"""By then an agent has made all the clock exchanges that bear on an hour."""
MARGIN_NS = 120 * 10**9
"""Readings and runs this far from a page may bear on it."""
_SAME_S = 0.5
"""Later clock data moves a run by less."""
_NEW_READINGS_S = 2.0
_AWAITED = "incomplete"


class Basis(msgspec.Struct, kw_only=True):
    method: str
    devices: int
    """A checksum of the description, without its factors."""
    specs: Array
    """The same of each of the page's devices."""
    line: Window
    delivered_s: float
    """The time that all streams together covered, of the page and its margins."""
    streams: int
    stamps: Array
    """For each of the page's runs, a number that changes with its marks."""
    holdings: Array
    """For each, a checksum of what it held in the page, and the sums of its starts and of its ends."""


class Entry(msgspec.Struct, array_like=True):
    page: Page
    basis: Basis


class Settled(NamedTuple):
    page: Page
    detail: Table | None = None
    """None if it has not been fetched."""


_entry_in = msgspec.msgpack.Decoder(Entry, dec_hook=page.unpacked).decode


def summary_of(entry: Entry) -> bytes:
    body = page.encode(entry)
    return crc32(body).to_bytes(4) + body


def _entry_of(summary: bytes) -> Entry | None:
    """None if it is damaged."""
    body = memoryview(summary)[4:]
    with suppress(msgspec.DecodeError):
        return _entry_in(body) if summary[:4] == crc32(body).to_bytes(4) else None
    return None


def cut(window: Window, step_ns: int) -> list[int]:
    """Its ends, and the multiples of the step between them."""
    return [window[0], *range((window[0] // step_ns + 1) * step_ns, window[1], step_ns), window[1]]


def settle(
    store: Store, window: Window, now_ns: int, seconds: float = math.inf, *, hurry: bool = False
) -> int | None:
    """Make its pages current, in about that time. Returns where to go on, if it did not finish.

    In a hurry the last may be less than an hour, and is made as soon as its time is over.
    """
    deadline = time.monotonic() + seconds
    present_ns = Placer(store, now_ns=now_ns).home.wall_time(now_ns)
    until_ns = present_ns - (2 * MARGIN_NS if hurry else _SETTLED_NS)
    until_ns = min(
        -(-window[1] // PAGE_NS) * PAGE_NS, until_ns if hurry else until_ns // PAGE_NS * PAGE_NS
    )
    if (since_ns := max(0, window[0]) // PAGE_NS * PAGE_NS) >= until_ns:
        return None
    hours = since_ns, until_ns
    ledger = Ledger(store, KnownRuns(store, hours, now_ns, System()), hours)
    for span, entry in ledger.stretches():
        if time.monotonic() > deadline and span[0] >= since_ns + PAGE_NS:
            return span[0]
        ledger.current(span, entry, make=True, refresh=True)
    return None


class Ledger:
    def __init__(self, store: Store, runs: KnownRuns, window: Window) -> None:
        """The window is in Unix time."""
        self._store, self._runs, self._window = store, runs, window
        self._horizon = Horizon.of(store)
        self._devices = crc32(runs.site.without_factors().to_json().encode())
        self.step_ns = Pricing(store).step_ns(runs.site)
        self._walk = walk.Walk(store, runs, window)
        self._present_ns = Placer(store, now_ns=runs.now_ns).home.wall_time(runs.now_ns)

    def stretches(self) -> Iterator[tuple[Window, Entry | None]]:
        """The stored pages that reach into the window, and the rest of it by the hour."""
        at_ns = self._window[0]
        for span, summary in self._store.pages(self._window):
            yield from self._hours(at_ns, span[0])
            if span[1] > at_ns:
                yield span, _entry_of(summary)
                at_ns = span[1]
        yield from self._hours(at_ns, self._window[1])

    @staticmethod
    def _hours(start_ns: int, end_ns: int) -> Iterator[tuple[Window, None]]:
        edges = cut((start_ns, end_ns), PAGE_NS) if start_ns < end_ns else []
        return ((each, None) for each in pairwise(edges))

    def is_due(self, span: Window) -> bool:
        """Whether it is an hour that anyone may settle."""
        whole = span[1] - span[0] == PAGE_NS and span[1] < self._present_ns - _SETTLED_NS
        return whole and self._runs.stated == System()

    def detail(self, of: Settled) -> Table | None:
        return of.detail or page.unpack_detail(self._store.page_detail(of.page.table.edges_ns[0]))

    def current(
        self, span: Window, entry: Entry | None, *, make: bool, refresh: bool = False
    ) -> Settled | None:
        """With `make`, one that is stale or missing is made and stored. None if there is none."""
        changed = self._changed_runs(span, entry) if entry else set()
        if entry and span[0] < self._horizon.removed_ns:
            return Settled(self._as_it_was(entry, changed))
        if entry and not changed and self._holds(span, entry):
            stamps = self._index[0][self._runs.places(entry.page.table.runs)]
            if refresh and not np.array_equal(stamps, entry.basis.stamps):
                # So that the next look need not load the runs that have had marks since.
                entry.basis.stamps = stamps
                self._store.put_page(span, summary_of(entry), None)
            return Settled(entry.page)
        if not (make and (entry or self._walk.may_be_read(span))):
            return None
        # The basis is of the moment before the readings, so that no late write is missed.
        line, placer = walk.placed(self._store, span, self._runs.now_ns)
        delivered_s, stamps = self._delivered_s(line), self._index[0]
        made = self._walk.cluster(cut(span, self.step_ns))
        thinned = span[0] < self._horizon.thinned_ns
        if entry and thinned and (detail := self.detail(Settled(entry.page))):
            awaited = (
                n for each in entry.page.notes if each.code == _AWAITED for n in each.devices
            )
            made = amending.amended(made, detail, changed, {*awaited, *self._redescribed(entry)})
        basis = Basis(
            method=result_basis.METHOD,
            devices=self._devices,
            specs=self._specs(made.table),
            line=line,
            delivered_s=delivered_s,
            streams=self._walk.lives.shape[1],
            stamps=stamps[self._runs.places(made.table.runs)],
            holdings=self._holdings(made.table.runs.listed, line, placer),
        )
        summary = replace(made, table=made.table.by_run())
        try:
            # Retention may have begun on its readings meanwhile, after settling it.
            if thinned or Horizon.of(self._store).thinned_ns <= span[0]:
                packed = summary_of(Entry(summary, basis)), page.pack_detail(made.table)
                self._store.put_page(span, *packed)
        except StoreError:
            # A store that is full or read-only still bills.
            if refresh:
                raise
        return Settled(summary, made.table)

    def _holds(self, span: Window, entry: Entry) -> bool:
        basis, steps = entry.basis, cut(span, self.step_ns)
        as_new = basis.method == result_basis.METHOD and (
            self._runs.stated != System() or set(steps) <= set(entry.page.table.edges_ns)
        )
        # An agent that has started again will deliver no more of its earlier life.
        awaited = any(note.code == _AWAITED for note in entry.page.notes)
        return (
            (as_new or span[0] < self._horizon.thinned_ns)
            and basis.devices == self._devices
            and not self._has_new_readings(basis)
            and not (awaited and basis.streams < self._walk.lives.shape[1])
        )

    @cached_property
    def _described(self) -> dict[str, int]:
        specs = self._runs.site.by_name().items()
        return {name: crc32(msgspec.json.encode(spec)) for name, spec in specs}

    def _specs(self, table: Table) -> Array:
        return np.array([self._described.get(name, 0) for name in table.devices], "<u4")

    def _redescribed(self, entry: Entry) -> set[str]:
        if entry.basis.devices == self._devices:
            return set()
        table = entry.page.table
        return set(compress(table.devices, self._specs(table) != entry.basis.specs))

    def _has_new_readings(self, basis: Basis) -> bool:
        return self._delivered_s(basis.line) > basis.delivered_s + _NEW_READINGS_S

    def _as_it_was(self, entry: Entry, changed: set[str]) -> Page:
        """A deleted run's part is unallocated, which needs no readings."""
        still_there = changed & self._runs.index.keys()
        nodes = {name for run in still_there for name in self._runs.load(run).holder.nodes}
        nodes |= self._redescribed(entry)
        if self._has_new_readings(entry.basis):
            nodes.update(entry.page.table.devices)
        if nodes:
            entry.page.notes.append(Note("bill_kept", None, tuple(nodes)))
        return entry.page

    def _delivered_s(self, line: Window) -> float:
        first_ns, last_ns = self._walk.lives.clip(line[0] - MARGIN_NS, line[1] + MARGIN_NS)
        return float((last_ns - first_ns).sum() / 1e9)

    @cached_property
    def _index(self) -> tuple[Array, Array, Array, Array]:
        """For each run of the index, and last for any other: its stamp, start, end, and if it may
        end with no mark, as one does whose signs of life cease."""
        rows = [
            (
                # That label puts a run inside a pod.
                run.marks + (crc32(pod.encode()) << 30 if pod else 0),
                run.start_ns,
                STAMP_LIMIT_NS if run.end_ns is None else run.end_ns,
                run.end_ns is None and not run.scheduled,
            )
            for run in self._runs.index.values()
            for pod in [run.labels.get(sharing.POD_LABEL)]
        ]
        rows.append((-1, STAMP_LIMIT_NS, 0, False))
        stamps, starts, ends, loose = np.array(rows, np.int64).T.copy()
        return stamps, starts, ends, loose > 0

    def _changed_runs(self, span: Window, entry: Entry) -> set[str]:
        """Those that hold other things in its time now. It updates the page's `noted` runs."""
        (stamps, starts, ends, loose), basis, runs = self._index, entry.basis, entry.page.table.runs
        places, held = self._runs.places(runs), basis.holdings[:, 0] != 0
        doubted = np.flatnonzero((stamps[places] != basis.stamps) | (loose[places] & held))
        near = (starts <= basis.line[1] + MARGIN_NS // 4) & (ends >= basis.line[0] - MARGIN_NS // 4)
        near[places] = False
        new = [self._runs.ids[place] for place in np.flatnonzero(near)]
        if not (run_ids := [*(runs[number] for number in doubted.tolist()), *new]):
            return set()
        now = self._holdings(run_ids, *walk.placed(self._store, span, self._runs.now_ns))
        then = np.concatenate([basis.holdings[doubted], np.zeros((len(new), 3))])
        noted = set(entry.page.noted).difference(doubted.tolist())
        there = (n for n in doubted.tolist() if runs[n] in self._runs.index)
        entry.page.noted = sorted(
            noted | {n for n in there if walk.is_noted(self._runs.load(runs[n]).run)}
        )
        return {run_ids[n] for n in np.flatnonzero((np.abs(now - then) > _SAME_S).any(axis=1))}

    def _holdings(self, run_ids: Collection[str], line: Window, placer: Placer) -> Array:
        found = np.zeros((len(run_ids), 3))
        for row, run_id in zip(found, run_ids, strict=True):
            loaded = self._runs.load(run_id) if run_id in self._runs.index else None
            if loaded is None or loaded.placer.own_streams or loaded.placer.run_id != run_id:
                continue
            [holder] = sharing.holders([loaded], placer)
            if own := holder.cut(line, {*holder.nodes, *holder.equipment}):
                stays = [(each.uid, each.node, each.wants_gpus) for each in own.stays]
                what = (
                    replace(own, window=(0, 0), stays=()),
                    stays,
                    loaded.run.labels.get(sharing.POD_LABEL),
                )
                times = [own.window, *(each.window for each in own.stays)]
                row[0] = 1 + crc32(msgspec.msgpack.encode(what, order="deterministic"))
                row[1:] = (np.array(times) - line[0]).sum(axis=0) / 1e9
        return found
