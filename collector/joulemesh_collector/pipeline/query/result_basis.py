"""What a run's result rests on, so that a stored one can be checked without its readings."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

import joulemesh_collector
from joulemesh_collector.model.run import Run
from joulemesh_collector.pipeline.clocks.clock_mapping import Placer
from joulemesh_collector.pipeline.clocks.peer_exchanges import Bridge
from joulemesh_collector.pipeline.query.delivery import Supplier
from joulemesh_collector.pipeline.query.reading import margin_s
from joulemesh_collector.pipeline.runs import sharing
from joulemesh_collector.store.interface import EXCHANGES_AROUND, Store, Stream
from joulemesh_proto import __version__

_SLACK_NS = 60 * 10**9
"""More than a clock is misjudged by, and than an exchange waits for its batch."""


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


_ROOT = Path(joulemesh_collector.__file__).parent
_CODE = [_ROOT / "analysis", _ROOT / "model", _ROOT / "pipeline"]
_FILES = sorted(file for folder in _CODE for file in folder.rglob("*.py"))
METHOD = f"{__version__} {_digest(file.read_bytes() for file in _FILES)}"
"""The code itself names the method, so no change to it can be forgotten."""


class Basis(msgspec.Struct, frozen=True):
    """It names streams by their spools, which stay the same when a store is moved."""

    method: str
    marks: str
    context: str
    """A digest of the run as it was placed, of the collector's wall clock and of the runs beside it."""
    bridges: list[tuple[int, int, Bridge]]
    """How times of other epochs were carried to its line."""
    cursors: dict[str, int | None]
    """None for a stream that is too far past the run to change it."""
    clocked: dict[str, int]
    """The agents whose later lives add no clock data, with how far past the run they are read."""


class Outset(NamedTuple):
    """A run as a store has it at one moment."""

    marks: str
    context: str
    streams: list[Stream]


def marks_digest(store: Store, run_id: str) -> str:
    return _digest(mark.SerializeToString(deterministic=True) for _, mark in store.marks(run_id))


def outset(store: Store, run: Run, placer: Placer, now_ns: int) -> Outset:
    marks, context = marks_digest(store, run.id), _context(store, run, placer, now_ns)
    return Outset(marks, context, placer.own_streams or store.device_streams(run.members()))


def take(store: Store, run: Run, placer: Placer, seen: Outset, found: Sequence[Supplier]) -> Basis:
    """Get `seen` before `found`, and this before the readings, so that no late write is missed."""
    cursors: dict[str, int | None] = {each.origin.spool_id: each.cursor for each in seen.streams}
    unread = {} if placer.own_streams else {each.key: each for each in seen.streams}
    clocked: dict[str, int] = {}
    borrowing: set[str] = set()
    carried: dict[int, list[int]] = defaultdict(list)
    for supplier in found:
        if (stream := unread.pop(supplier.stream.key, None)) is None:
            continue
        if stream.key not in supplier.clock.basis.streams:
            borrowing.add(stream.origin.agent)
            continue
        margin_ns = round(margin_s(supplier.layouts.values()) * 1e9) + _SLACK_NS
        clocked[stream.origin.agent] = max(margin_ns, clocked.get(stream.origin.agent, 0))
        start_ns, end_ns = map(supplier.clock.to_stamp, run.span)
        met, delivered_ns = list(supplier.clock.basis.carried), (stream.last_ns or 0) - margin_ns
        if delivered_ns > end_ns + _SLACK_NS:
            exchanges = store.exchanges(stream.key, start_ns - _SLACK_NS, end_ns + _SLACK_NS)
            met += [(e.epoch, e.received_ns) for e in exchanges if e.epoch != placer.home.epoch]
            # Its clock is fitted to that many exchanges after the run, and to no later ones.
            after = [each.sent_ns for each in exchanges if each.sent_ns > end_ns + _SLACK_NS]
            if len(after) >= EXCHANGES_AROUND and after[-1] < delivered_ns:
                cursors[stream.origin.spool_id] = None
        for epoch, at_ns in met:
            carried[epoch].append(at_ns)
    clocked = {agent: margin_ns for agent, margin_ns in clocked.items() if agent not in borrowing}
    for stream in unread.values():
        if not stream.final and _began_later(stream, run, placer, clocked):
            cursors[stream.origin.spool_id] = None
    bridges = [
        (epoch, at_ns, placer.home.bridge(epoch, at_ns))
        for epoch, times in carried.items()
        for at_ns in (min(times), max(times))
    ]
    return Basis(METHOD, seen.marks, seen.context, bridges, cursors, clocked)


def holds(basis: Basis, run: Run, placer: Placer, seen: Outset) -> bool:
    """Whether a report made now would come out the same."""
    return (
        (basis.method, basis.marks, basis.context) == (METHOD, seen.marks, seen.context)
        and all(placer.home.bridge(epoch, at_ns) == was for epoch, at_ns, was in basis.bridges)
        and all(
            basis.cursors.get(stream.origin.spool_id, 0) in (None, stream.cursor)
            or _began_later(stream, run, placer, basis.clocked)
            for stream in seen.streams
        )
    )


def _began_later(stream: Stream, run: Run, placer: Placer, clocked: dict[str, int]) -> bool:
    """So that restarting the agents leaves the results of all earlier runs as they are."""
    if stream.first_ns is None or (margin_ns := clocked.get(stream.origin.agent)) is None:
        return False
    return placer.clock(stream, run.span).to_line(stream.first_ns) > run.span[1] + margin_ns


def _context(store: Store, run: Run, placer: Placer, now_ns: int) -> str:
    start_ns, end_ns = run.span
    edges = {edge for phase in run.phases for window in phase.windows for edge in window}
    parts = (
        msgspec.structs.replace(run, name="", labels={}, system=run.system.without_factors()),
        [placer.edge_bound_s(edge, 0) for edge in sorted(edges)],
        placer.wall.shift_at(start_ns),
        [step for step in placer.home.wall_steps() if start_ns < step[0] <= end_ns],
        sharing.beside(store, run, placer, now_ns).company,
        sorted(
            agent
            for agent, (first_ns, last_ns) in store.refusals()
            if first_ns - _SLACK_NS <= end_ns and start_ns <= last_ns + _SLACK_NS
        ),
    )
    return _digest([msgspec.json.encode(parts, order="deterministic", enc_hook=int)])
