"""Decodes what one stream holds of a run."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest

import numpy as np
from msgspec.structs import replace

from joulemesh_collector.analysis.integrate import rollup
from joulemesh_collector.analysis.integrate.series import Series
from joulemesh_collector.model import source_problems
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.run import Window
from joulemesh_collector.model.trace import Means, Stamps, Trace
from joulemesh_collector.pipeline.query import rollups
from joulemesh_collector.pipeline.query.delivery import Supplier
from joulemesh_collector.pipeline.storage import columns, thinning
from joulemesh_collector.store.interface import Store
from joulemesh_proto import layouts, nodeset
from joulemesh_proto.channels import Channel
from joulemesh_proto.codec import CodecError
from joulemesh_proto.layouts import STAMP_LIMIT_NS
from joulemesh_proto.v1 import ingest_pb2, readings_pb2
from joulemesh_proto.v1.ingest_pb2 import TIMEBASE_UNIX

_MARGIN_S = 60.0
"""Readings this far outside a run are loaded too, for its edges and for each sensor's pace."""
_NEAR_NS = 3 * 10**9
_LONG_NS = 2 * 3600 * 10**9
"""In a longer window that is partly thinned, the rest is taken by the minute too, to bound memory."""


def margin_s(of_stream: Iterable[readings_pb2.Layout]) -> float:
    return max([_MARGIN_S, *(3 * layout.interval_s for layout in of_stream)])


class Reader:
    def __init__(self, store: Store, supplier: Supplier, window: Window) -> None:
        self.supplier, self.layouts = supplier, supplier.layouts
        self.start_ns, self.end_ns = map(supplier.clock.to_stamp, window)
        self._store = store
        self.damage: dict[tuple[int, ...], Finding] = {}
        self._all_rolled = False
        self._problems: dict[int, str] = {}
        self.thinned = False
        """Some of what it has read are means, in place of readings."""

    def traces(self) -> list[Trace]:
        """With every reading."""
        return [each for each in self._decoded({}) if isinstance(each, Trace)]

    def rollups(self, edges_ns: Sequence[int]) -> dict[int, rollups.Gathered]:
        """By layout. The edges are on the line."""
        if not any(rollups.applies(layout) for layout in self.layouts.values()):
            return {}
        near = self.start_ns - _NEAR_NS, self.end_ns + _NEAR_NS
        outline = self._store.outline(self.supplier.stream.key, near)
        if not outline.rollups or not all(rollup.is_current(each) for _, each in outline.rollups):
            return {}
        if any(each.means for each in outline.batches):
            return {}
        stored: dict[int, list[bytes]] = defaultdict(list)
        for key, each in outline.rollups:
            stored[key].append(each)
        self._know(stored)
        tables, own_ns = self._blocks(outline.batches), self.supplier.clock.to_stamps(edges_ns)
        unrolled = tables.keys() - stored.keys()
        self._all_rolled = not any(self.layouts[key].channels for key in unrolled)
        return {
            key: rollups.Gathered(self.layouts[key], stored[key], tables[key], own_ns)
            for key in sorted(stored)
        }

    def readings(self, made: Mapping[int, Sequence[Series | None]]) -> list[Trace | Series]:
        """The series that its rollups gave, by layout, and all other channels decoded."""
        found = [each for of_layout in made.values() for each in of_layout]
        if not self._all_rolled or None in found:
            return self._decoded(made)
        devices = set(self.supplier.devices)
        return [each for each in found if each and each.channel.device in devices]

    def _decoded(self, made: Mapping[int, Sequence[Series | None]]) -> list[Trace | Series]:
        """What is not among the series that each layout's rollups gave."""
        stream, devices = self.supplier.stream, set(self.supplier.devices)
        done = {key for key, series in made.items() if None not in series}
        by_ns = round(margin_s(self.layouts.values()) * 1e9)
        by_ns = STAMP_LIMIT_NS if stream.origin.run_id else by_ns
        batches = list(self._store.batches(stream.key, self.start_ns - by_ns, self.end_ns + by_ns))
        # A silent agent's last batch still tells which feeds are missing.
        batches = batches or list(filter(None, [self._store.last_batch(stream.key)]))
        needed = [each for each in batches if not (each.chunk and each.blocks[0].layout_id in done)]
        if self.end_ns - self.start_ns > _LONG_NS and any(each.means for each in needed):
            rest = [each for each in needed if not each.thinned]
            needed = [each for each in needed if each.thinned] + thinning.thin(self.layouts, rest)
        blocks, means = self._blocks(needed), self._means(needed)
        tables = {key: np.concatenate(blocks[key], axis=1) for key in blocks.keys() - done}
        window = self.start_ns, self.end_ns
        seen = done | {key for key, table in tables.items() if any_within(table[0], window)}
        seen |= {each.blocks[0].layout_id for each in needed if each.means and self._inside(each)}
        in_force = self._in_force(seen) if stream.origin.timebase != TIMEBASE_UNIX else {}
        found: list[Trace | Series] = []
        # Layouts are numbered in the order in which they appeared, or of an import's traces.
        for key in sorted(tables.keys() | done):
            layout, own = self.layouts[key], list[Trace | Series | None](made.get(key, ()))
            if key in tables:
                table, channels = tables.pop(key), layouts.channels_of(layout)
                stamps_ns = self.supplier.clock.place(table[0])
                traces = columns.traces(layout, channels, stamps_ns, table[1:])
                for row, of_row in enumerate(zip(*means.get(key, ()), strict=True)):
                    traces[row] = replace(traces[row], thinned=tuple(filter(None, of_row)))
                own = [series or trace for trace, series in zip_longest(traces, own)]
            names = in_force.get(layout.source)
            found += (
                each
                for each in own
                if each and each.channel.device in devices
                if names is None or (each.channel.device, each.channel.name) in names
            )
        return found

    def _means(self, batches: list[ingest_pb2.Batch]) -> dict[int, list[list[Means | None]]]:
        """By layout, those of each stretch that was thinned, on the line."""
        found, place = defaultdict(list), self.supplier.clock.place
        for batch in (each for each in batches if each.means):
            self.thinned = True
            try:
                own = thinning.means_in(batch)
                placed = [m and m._replace(knots_ns=place(m.knots_ns)) for m in own]
                found[batch.blocks[0].layout_id].append(placed)
            except CodecError as error:
                self._note_damage(batch, error)
        return found

    def _know(self, keys: Iterable[int]) -> None:
        """Readings may have come with a new layout just now."""
        if not self.layouts.keys() >= set(keys):
            self.layouts = {each.id: each for each in self._store.layouts(self.supplier.stream.key)}

    def _blocks(self, batches: list[ingest_pb2.Batch]) -> dict[int, list[columns.Table]]:
        """By layout. What is damaged, or tells of a problem, is noted."""
        self._know(block.layout_id for batch in batches for block in batch.blocks)
        blocks: dict[int, list[columns.Table]] = defaultdict(list)
        for batch, block, table in columns.pieces(batches, self.layouts, self._note_damage):
            blocks[block.layout_id].append(table)
            if block.problem and self._inside(batch):
                layout = self.layouts[block.layout_id]
                self._problems[layout.id] = source_problems.problem_of(block, layout)
        return blocks

    def _note_damage(self, batch: ingest_pb2.Batch, error: CodecError) -> None:
        if self._inside(batch):
            names = nodeset.fold(self.supplier.devices)
            message = f"A stored batch of readings of {names} is unreadable: {error}."
            key = batch.sequence, batch.first_ns, *(block.layout_id for block in batch.blocks)
            self.damage[key] = Finding("lost_batches", "error", message)

    def _inside(self, batch: ingest_pb2.Batch) -> bool:
        return batch.last_ns >= self.start_ns and batch.first_ns <= self.end_ns

    def problems(self) -> list[Finding]:
        return [
            Finding(
                source_problems.CODE,
                "info" if layout.optional and not layout.channels else "warning",
                f"{layout.source}: {problem}",
                device.name,
            )
            for layout_id, problem in self._problems.items()
            for layout in [self.layouts[layout_id]]
            for device in layout.devices
            if device.name in self.supplier.devices
        ]

    def _in_force(self, keys: Iterable[int]) -> dict[str, set[tuple[str, str]]]:
        """Each source's channels in those layouts. A supply pulled before is no missing feed."""
        names: dict[str, set[tuple[str, str]]] = defaultdict(set)
        for layout in (self.layouts[key] for key in keys):
            names[layout.source] |= {(c.device, c.name) for c in layout.channels}
        return names


def any_within(stamps_ns: Stamps, window: Window) -> bool:
    return bool(((stamps_ns >= window[0]) & (stamps_ns <= window[1])).any())


def identity(c: Channel) -> tuple[str, ...]:
    """What stays the same of a channel that goes on in another layout."""
    return c.device, c.name, c.part, c.quantity, c.kind, c.boundary, c.feed


def joined(traces: Iterable[Trace]) -> Iterator[Trace]:
    """One trace for each channel, across layouts and restarts. Its newest description holds."""
    for same in grouped(traces, lambda trace: identity(trace.channel)).values():
        if len(same) == 1:
            yield same[0]
            continue
        yield replace(
            same[-1],
            stamps_ns=np.concatenate([trace.stamps_ns for trace in same]),
            values=np.concatenate([trace.values for trace in same]),
            simulated=any(trace.simulated for trace in same),
            thinned=tuple(each for trace in same for each in trace.thinned),
        )
