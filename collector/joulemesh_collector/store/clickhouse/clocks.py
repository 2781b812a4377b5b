"""The ClickHouse store's clock data: epochs, wall pairs and exchanges."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from msgspec import msgpack

from joulemesh_collector.store.clickhouse.base import ClickHouseBase, heads_in
from joulemesh_collector.store.clickhouse.cohort import overlapping
from joulemesh_collector.store.clickhouse.head import Head, wall_pair_record
from joulemesh_collector.store.clickhouse.records import Kind, Record, bounded
from joulemesh_collector.store.interface import EXCHANGES_AROUND, ClockExchange, Epoch, Meeting
from joulemesh_proto.v1 import ingest_pb2

_NEIGHBOURS_NS = 180 * 10**9
"""At an agent's usual pace, the exchanges around a span lie within this."""


def epoch_record(epoch: Epoch) -> Record:
    return Record(Kind.EPOCH, epoch.id, version=max(0, epoch.last_ns), body=msgpack.encode(epoch))


class ClickHouseClocks(ClickHouseBase):
    def claim_epoch(self, candidate: Epoch) -> Epoch:
        if stored := candidate.same_boot_in(self.epochs()):
            return stored
        self._write(self._first, [epoch_record(candidate)])
        return candidate

    def extend_epoch(self, epoch: int, line_ns: int) -> None:
        behind = [each for each in self.epochs() if each.id == epoch and each.last_ns < line_ns]
        self._write(self._first, [epoch_record(replace(each, last_ns=line_ns)) for each in behind])

    def epochs(self) -> list[Epoch]:
        self._end_cohort()
        found = (msgpack.decode(row.body, type=Epoch) for row in self._first.select(Kind.EPOCH))
        return sorted(found, key=lambda epoch: epoch.start_ns)

    def meetings(self, epoch: int) -> list[Meeting]:
        heads = heads_in(self._everywhere(Kind.STREAM))
        return [Meeting(h.key, h.agent, *h.meetings[epoch]) for h in heads if epoch in h.meetings]

    def add_wall_pairs(self, pairs: Sequence[tuple[int, int]], epoch: int = 0) -> None:
        self._write(self._first, [wall_pair_record(-epoch, *pair) for pair in pairs])

    def wall_pairs(self, stream: int) -> list[tuple[int, int]]:
        rows = self._of_stream(Kind.WALL_PAIR, stream)
        return [(row.at, msgpack.decode(row.body)) for row in rows]

    def exchanges(self, stream: int, start_ns: int, end_ns: int) -> list[ClockExchange]:
        head = self._cohort.heads.get(stream)
        rows = self._read_ahead(head, start_ns, end_ns) if head else None
        if rows is None:
            shard, start, end = self.shard_of(stream), bounded(start_ns), bounded(end_ns)
            own = f"kind = {Kind.EXCHANGE:d} AND owner = {stream:d} AND"
            parts = (
                f"{shard.query(f'{own} at < {start}')} ORDER BY at DESC LIMIT {EXCHANGES_AROUND}",
                shard.query(f"{own} at >= {start} AND at <= {end}"),
                f"{shard.query(f'{own} at > {end}')} ORDER BY at LIMIT {EXCHANGES_AROUND}",
            )
            rows = sorted(shard.rows(" UNION ALL ".join(f"SELECT * FROM ({p})" for p in parts)))
        return [ClockExchange.of(ingest_pb2.Exchange.FromString(row.body)) for row in rows]

    def stamp_near(self, stream: int, line_ns: int) -> int | None:
        head = self._head(stream)
        if not head or not head.first_exchange or not head.last_exchange:
            return None
        # Two steps from the newest exchange, since drift adds up over a long stream.
        rough_ns = line_ns - head.last_exchange[1]
        if rough_ns <= head.first_exchange[0]:
            return line_ns - head.first_exchange[1]
        if rough_ns < head.last_exchange[0]:
            for exchange in self.exchanges(stream, rough_ns, rough_ns):
                if exchange.sent_ns >= rough_ns:
                    return line_ns + exchange.sent_ns - exchange.received_ns
        return rough_ns

    def _read_ahead(self, head: Head, start_ns: int, end_ns: int) -> list[Record] | None:
        """None if their neighbours lie beyond what was read."""
        if not head.first_exchange or not head.last_exchange:
            return []
        first_ns, last_ns = head.first_exchange[0], head.last_exchange[0]
        span = min(start_ns, last_ns) - _NEIGHBOURS_NS, max(end_ns, first_ns) + _NEIGHBOURS_NS
        held, rows = self._cohort.window(
            "exchanges", head.key, span, _NEIGHBOURS_NS // 3, partial(overlapping, (Kind.EXCHANGE,))
        )
        rows.sort()
        sent = [row.at for row in rows]
        low = bisect_left(sent, start_ns) - EXCHANGES_AROUND
        high = bisect_right(sent, end_ns) + EXCHANGES_AROUND
        if (low < 0 and first_ns < held[0]) or (high > len(rows) and last_ns > held[1]):
            return None
        return rows[max(0, low) : high]
