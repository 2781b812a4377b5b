"""Makes the rollups of a layout's readings, and gathers them for a query."""

from bisect import bisect, insort
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from joulemesh_collector.analysis.integrate import rolled, rollup
from joulemesh_collector.analysis.integrate.curve import Span
from joulemesh_collector.analysis.integrate.series import Series, likeness
from joulemesh_collector.model.trace import Stamps, Trace
from joulemesh_collector.pipeline.storage import columns
from joulemesh_proto import layouts
from joulemesh_proto.channels import Channel
from joulemesh_proto.v1 import readings_pb2

_NO_READINGS = np.empty(0, np.int64), np.empty(0)


def applies(layout: readings_pb2.Layout) -> bool:
    return 0 < layout.interval_s <= rollup.SLOWEST_S and len(layout.channels) > 0


class Unrolled(NamedTuple):
    """Readings that have no rollup."""

    layout: readings_pb2.Layout
    channels: Sequence[Channel]
    tables: Sequence[columns.Table]
    stamps: Stamps


class Gathered(NamedTuple):
    """What a store has of one layout in a window."""

    layout: readings_pb2.Layout
    stored: list[bytes]
    tables: list[columns.Table]
    """The readings that have no rollup yet."""
    edges_ns: Sequence[int]


def of_table(layout: readings_pb2.Layout, table: columns.Table) -> bytes:
    """Empty if it is not worth one."""
    return of_tables([(layout, table)])[0]


def of_tables(tables: Sequence[tuple[readings_pb2.Layout, columns.Table]]) -> list[bytes]:
    """The same for each. Those of like layouts are worked through at once."""
    worth = {
        n: each for n, (each, table) in enumerate(tables) if applies(each) and _worth_it(table[0])
    }
    found: dict[int, bytes] = {}
    for alike in _alike(worth):
        own = ((*tables[number], channels) for number, channels in alike.items())
        unrolled = [
            Unrolled(layout, channels, [table], table[0]) for layout, table, channels in own
        ]
        found |= zip(alike, _packed(unrolled), strict=True)
    return [found.get(number, b"") for number in range(len(tables))]


def _alike(numbered: Mapping[int, readings_pb2.Layout]) -> Iterable[dict[int, list[Channel]]]:
    """Their channels, in groups of layouts that are integrated in the same way."""
    groups: dict[object, dict[int, list[Channel]]] = defaultdict(dict)
    for number, layout in numbered.items():
        channels = layouts.channels_of(layout)
        kinds = tuple([(likeness(channel), channel.resolution) for channel in channels])
        groups[layout.interval_s, kinds][number] = channels
    return groups.values()


def _worth_it(stamps: Stamps) -> bool:
    if not len(stamps) or not (stamps[1:] > stamps[:-1]).all():
        return False
    # A wild stamp would stretch the rollup over any number of seconds.
    return 2 <= rollup.Stretch((), int(stamps[0]), int(stamps[-1])).knots <= len(stamps)


def _packed(alike: Sequence[Unrolled]) -> list[bytes]:
    stretches = [
        rollup.Stretch(each.channels, each.stamps.item(0), each.stamps.item(-1)) for each in alike
    ]
    shifts_s = rollup.starts_s(stretches) - [each.first_s for each in stretches]
    table = np.concatenate([table for each in alike for table in each.tables], axis=1)
    stamps_ns = table[0] + 10**9 * shifts_s.repeat([len(each.stamps) for each in alike])
    traces = columns.traces(alike[0].layout, alike[0].channels, stamps_ns, table[1:])
    return rollup.pack(stretches, traces) or [_packed([each])[0] for each in alike]


def series(
    gathered: Sequence[Gathered], phases: Sequence[Sequence[Span]]
) -> list[list[Series | None]]:
    """For each layout and channel; None where its readings are needed. The first phase spans all."""
    found: dict[int, list[Series | None]] = {}
    for stack in _alike(dict(enumerate(each.layout for each in gathered))):
        own = [(gathered[number], channels) for number, channels in stack.items()]
        _complete(own)
        found |= zip(stack, rolled.series([_node(*each) for each in own], phases), strict=True)
    return [found[number] for number in range(len(gathered))]


def _complete(alike: Sequence[tuple[Gathered, list[Channel]]]) -> None:
    """Adds to the stored rollups those of the readings between and after them."""
    lacking: list[tuple[list[bytes], Unrolled]] = []
    for (layout, stored, tables, _), channels in alike:
        read = [table for table in tables if table.shape[1]]
        begins_ns = [10**9 * rollup.first_second(each) for each in stored if read]
        for _, run in groupby(read, lambda table: bisect(begins_ns, table[0, 0])):  # noqa: B023
            own = list(run)
            if _worth_it(stamps := np.concatenate([table[0] for table in own])):
                lacking.append((stored, Unrolled(layout, channels, own, stamps)))
    made = _packed([each for _, each in lacking]) if lacking else []
    for (stored, _), packed in zip(lacking, made, strict=True):
        insort(stored, packed, key=rollup.first_second)


def _node(gathered: Gathered, channels: list[Channel]) -> rolled.Node:
    layout = gathered.layout
    about = *_NO_READINGS, layout.source, layout.interval_s, layout.simulated
    traces = [Trace(channel, *about) for channel in channels]
    return rolled.Node(gathered.stored, traces, gathered.edges_ns)
