"""The clock exchanges between collectors: how they are stored, and what they say of two lines."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from joulemesh_collector.model.run import Window
from joulemesh_collector.pipeline.clocks.clock_fit import DRIFT_LIMIT, ClockFit
from joulemesh_collector.store.interface import ClockExchange, Delivery, Store, Stream
from joulemesh_proto.layouts import STAMP_LIMIT_NS
from joulemesh_proto.v1.ingest_pb2 import TIMEBASE_BOOT, Batch, Exchange, Origin

_PREFIX = "collector's line "
_STEP_NS = 1 << 26
_STEPS = 1 << 12
"""A report asks about each exchange of each agent, so a tie is worked out on a grid, in blocks."""
TIE_REACH_NS = _STEP_NS * _STEPS + 30 * 10**9
"""How far from a time the exchanges that carry it are asked for: a block, and some slack."""
_STEP_DOUBT_S = DRIFT_LIMIT * _STEP_NS / 2e9


class Bridge(NamedTuple):
    """From one epoch's line to another's."""

    shift_ns: int
    bound_s: float | None
    """None where only the wall clock joins the two."""


def is_tie(agent: str) -> bool:
    return agent.startswith(_PREFIX)


def _name(asking: int, answering: int) -> str:
    return f"{_PREFIX}{asking:x} to {answering:x}"


class TieLog:
    """Stores one collector's exchanges as an agent would: a stream for each peer's epoch."""

    def __init__(self, store: Store, epoch: int) -> None:
        self._store = store
        self._epoch = epoch
        self._streams: dict[int, Stream] = {}

    def add(self, exchanges: Iterable[Exchange]) -> None:
        deliveries = []
        for exchange in exchanges:
            stream = self._streams.get(exchange.epoch) or self._open(exchange.epoch)
            stream = self._streams[exchange.epoch] = stream._replace(cursor=stream.cursor + 1)
            batch = Batch(
                sequence=stream.cursor,
                first_ns=exchange.sent_ns,
                last_ns=exchange.returned_ns,
                exchanges=[exchange],
            )
            deliveries.append(Delivery(stream.key, batch))
        if deliveries:
            self._store.append(deliveries)

    def _open(self, peer: int) -> Stream:
        name = _name(self._epoch, peer)
        origin = Origin(spool_id=secrets.token_hex(16), agent=name, timebase=TIMEBASE_BOOT)
        return self._store.open_stream(origin)


class Tie:
    """Carries the times of one line to another that ran beside it, and so drifts against it."""

    def __init__(self, exchanges_around: Callable[[Window], Sequence[ClockExchange]]) -> None:
        self._exchanges_around = exchanges_around
        self._blocks: dict[int, tuple[list[int], list[float]]] = {}

    def at(self, line_ns: int) -> Bridge:
        line_ns = max(-STAMP_LIMIT_NS, min(line_ns, STAMP_LIMIT_NS))
        block, step = divmod(line_ns // _STEP_NS, _STEPS)
        if block not in self._blocks:
            grid = (block * _STEPS + np.arange(_STEPS)) * _STEP_NS + _STEP_NS // 2
            fit = ClockFit(self._exchanges_around((int(grid[0]), int(grid[-1]))))
            shifts, bounds = fit.place(grid) - grid, fit.bounds_s(grid) + _STEP_DOUBT_S
            self._blocks[block] = shifts.tolist(), bounds.tolist()
        shifts_ns, bounds_s = self._blocks[block]
        return Bridge(shifts_ns[step], bounds_s[step])


def stored_tie(store: Store, epoch: int, to: int) -> Tie | None:
    """From the pings of either collector to the other; None if there were none."""
    if epoch == to:
        return None
    asked, answered = (
        [s for s in store.agent_streams(name) if s.first_ns is not None]
        for name in (_name(epoch, to), _name(to, epoch))
    )

    def around(span: Window) -> list[ClockExchange]:
        found = [each for key in _near(asked, span) for each in store.exchanges(key, *span)]
        if answered:
            start_ns = store.stamp_near(answered[-1].key, span[0]) or 0
            there = start_ns, start_ns + span[1] - span[0]
            found += [
                _turned(e) for key in _near(answered, there) for e in store.exchanges(key, *there)
            ]
        return found

    return Tie(around) if asked or answered else None


def _near(lives: list[Stream], span: Window) -> list[int]:
    """Each start of a collector has a stream. Those in the span count, and one on each side."""
    spans = sorted((life.first_ns or 0, life.last_ns or 0, life.key) for life in lives)
    before = [key for _, last_ns, key in spans if last_ns < span[0]]
    after = [key for first_ns, _, key in spans if first_ns > span[1]]
    return [key for *_, key in spans if key not in {*before[:-1], *after[1:]}]


def _turned(exchange: ClockExchange) -> ClockExchange:
    """The same two limits on the offset, as the one who answered sees them."""
    return ClockExchange(
        sent_ns=exchange.answered_ns,
        received_ns=exchange.returned_ns,
        answered_ns=exchange.sent_ns,
        returned_ns=exchange.received_ns,
    )
