"""The one query: what a store's devices drew over a window. Every figure from a store comes from it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise

from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.integrate.series import Series
from joulemesh_collector.analysis.report.devices import device_of, sound_accounts
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.membership import Member, families
from joulemesh_collector.model.run import Window, seconds_since
from joulemesh_collector.model.trace import Trace
from joulemesh_collector.pipeline.clocks import alignment
from joulemesh_collector.pipeline.clocks.clock_mapping import Placer
from joulemesh_collector.pipeline.query import delivery, rollups
from joulemesh_collector.pipeline.query.delivery import Supplier
from joulemesh_collector.pipeline.query.reading import Reader, any_within, identity, joined
from joulemesh_collector.store.interface import Store
from joulemesh_proto import layouts
from joulemesh_proto.channels import Role
from joulemesh_proto.errors import InputError

LARGE_READINGS = 5_000_000
"""A window with more is read from rollups, where those do."""

_MOST_AT_ONCE, _VALUES_AT_ONCE = 64, 4e6
"""Streams, and their channels' seconds, whose rollups are worked through together."""

Phases = Sequence[Sequence[Window]]


def energy(
    store: Store,
    placer: Placer,
    members: Mapping[str, Member],
    edges_ns: Sequence[int],
    *,
    parts: int = 1,
) -> Iterator[list[Account]]:
    """The account of each device from the first edge to the last, with those that lie in it.

    Its curves are in seconds since the first edge, and are as good between any two edges.
    A question that is one of many `parts` is read from rollups if all of them together are large.
    """
    window = edges_ns[0], edges_ns[-1]
    found = [s for s in delivery.suppliers(store, members, window, placer) if not s.retired]
    readers = [Reader(store, supplier, window) for supplier in found]
    readings = Readings(readers, members, window, [[e] for e in pairwise(edges_ns)], parts=parts)
    span, read_as = (0.0, (window[1] - window[0]) / 1e9), roles(found)
    bounds_s = alignment.bounds_s([each for each in found if each.live], window, placer)
    for names in families(members):
        family = [device_of(members[n], read_as.get(n), readings.of(n), window[0]) for n in names]
        for device in family:
            device.clock_bound_s = bounds_s.get(device.name)
        yield from sound_accounts(family, span, [span])


class Readings:
    """Those of a window, device by device. A stream's are held only until its devices have had them."""

    def __init__(
        self,
        readers: Sequence[Reader],
        devices: Iterable[str],
        window: Window,
        phases: Phases = (),
        own_phases: Mapping[str, Phases] | None = None,
        parts: int = 1,
    ) -> None:
        """The devices are in the order in which they will be asked for.

        The phases are what will be integrated, of all devices and of single ones. With none, every
        reading is decoded.
        """
        self._window, self._phases, self._own_phases = window, phases, own_phases or {}
        seconds = (window[1] - window[0]) / 1e9
        self._large = phases and parts * seconds * _readings_per_s(readers) > LARGE_READINGS
        self._by_device: dict[str, list[Reader]] = defaultdict(list)
        for reader in readers:
            for name in reader.supplier.devices:
                self._by_device[name].append(reader)
        width = sum(len(each.channels) for one in readers[:1] for each in one.layouts.values())
        self._at_once = max(1, min(_MOST_AT_ONCE, int(_VALUES_AT_ONCE / max(1, width * seconds))))
        in_turn = dict.fromkeys(each for name in devices for each in self._by_device[name])
        self._waiting = iter(in_turn)
        self._rolled: dict[Reader, dict[int, Sequence[Series | None]]] = {}
        self._held: dict[Reader, dict[str, list[Trace | Series]]] = {}

    def of(self, device: str) -> Sequence[Trace | Series]:
        """One for each of its channels. Ask once."""
        own: list[Trace | Series] = []
        for reader in self._by_device[device]:
            if reader not in self._held:
                self._held[reader] = grouped(self._read(reader), lambda each: each.channel.device)
            own += self._held[reader].pop(device, ())
        if (readings := _joined(own, self._window)) is not None:
            return readings
        traces = (trace for reader in self._by_device[device] for trace in reader.traces())
        return list(joined(trace for trace in traces if trace.channel.device == device))

    def traces(self, device: str) -> list[Trace]:
        """The same, for those who have named no phases and need every reading."""
        found = [each for each in self.of(device) if isinstance(each, Trace)]
        if any(reader.thinned for reader in self._by_device[device]):
            raise InputError(
                f"retention has thinned the readings of {device} in that time, so only `joulemesh"
                " report` and `joulemesh usage` can give it; the label keep=yes spares a run's readings"
            )
        return found

    def _read(self, reader: Reader) -> list[Trace | Series]:
        if self._large and reader not in self._rolled:
            own = [p for name in reader.supplier.devices for p in self._own_phases.get(name, ())]
            ahead = (each for each in self._waiting if self._may_go_ahead(each))
            together = [] if own else islice(ahead, self._at_once - 1)
            self._roll([reader, *together], [[self._window], *self._phases, *own])
        return reader.readings(self._rolled.pop(reader, {}))

    def _may_go_ahead(self, reader: Reader) -> bool:
        begun = reader in self._held or reader in self._rolled
        return not begun and self._own_phases.keys().isdisjoint(reader.supplier.devices)

    def _roll(self, readers: Sequence[Reader], phases: Phases) -> None:
        edges_ns = [edge for windows in phases for window in windows for edge in window]
        found = {reader: reader.rollups(edges_ns) for reader in readers}
        spans = [[seconds_since(self._window[0], each) for each in windows] for windows in phases]
        gathered = [each for own in found.values() for each in own.values()]
        made = iter(rollups.series(gathered, spans))
        self._rolled |= {reader: {key: next(made) for key in own} for reader, own in found.items()}


def roles(found: Sequence[Supplier]) -> dict[str, Role]:
    """As the devices' sources give them."""
    known: dict[str, Role] = {}
    for layout in (layout for supplier in found for layout in supplier.layouts.values()):
        # "node" is also what a source says that was told no role.
        stated = layouts.roles_of(layout).items()
        known |= {name: role for name, role in stated if role != "node" or name not in known}
    return known


def _readings_per_s(readers: Sequence[Reader]) -> float:
    """That their sources were asked for. Files have no pace."""
    return sum(
        len(layout.channels) / layout.interval_s
        for reader in readers
        for layout in {each.source: each for each in reader.layouts.values()}.values()
        if layout.interval_s
    )


def _joined(readings: Sequence[Trace | Series], span: Window) -> Sequence[Trace | Series] | None:
    """One for each channel. None if a channel's rollups are not all that was read of it in the span."""
    if len({each.channel.name for each in readings}) == len(readings):
        return readings
    found: list[Trace | Series] = []
    for same in grouped(readings, lambda each: identity(each.channel)).values():
        traces = [each for each in same if isinstance(each, Trace)]
        rolled = [each for each in same if isinstance(each, Series)]
        rivals = (trace.thinned or any_within(trace.stamps_ns, span) for trace in traces)
        if len(rolled) > 1 or (rolled and any(rivals)):
            return None
        found += rolled or joined(traces)
    return found
