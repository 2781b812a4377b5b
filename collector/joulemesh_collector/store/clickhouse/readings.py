"""The ClickHouse store's readings, whole or in outline.

A rollup is a row beside its chunk, with the same key and the layout as its tag. Such a chunk has a
negative number, by which a report leaves it out. Collectors that know no rollups still read it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter

from joulemesh_collector.model.run import Window
from joulemesh_collector.store.batches import parsed, without_rollup
from joulemesh_collector.store.clickhouse.base import ClickHouseBase
from joulemesh_collector.store.clickhouse.cohort import overlapping
from joulemesh_collector.store.clickhouse.records import Kind, Record, bounded, digest
from joulemesh_collector.store.interface import Outline, Renewal
from joulemesh_proto.v1 import ingest_pb2

_KINDS = Kind.BATCH, Kind.CHUNK, Kind.ROLLUP, Kind.THINNED
_NO_SUMMARY = -1
_place = attrgetter("at", "first_ns", "number")
_SLACK_NS = 2 * 10**9
"""How far a stream's latest clock data may misplace a run, for its readings to be read ahead."""


def chunk_records(stream: int, chunk: ingest_pb2.Batch, *place: int) -> list[Record]:
    return _records(stream, chunk, digest(stream, *place))


def _records(stream: int, chunk: ingest_pb2.Batch, number: int, version: int = 0) -> list[Record]:
    kind = Kind.THINNED if chunk.thinned else Kind.CHUNK
    row = Record(kind, stream, chunk.last_ns, number, version, chunk.first_ns, _NO_SUMMARY)
    if not chunk.rollup:
        return [row._replace(body=chunk.SerializeToString())]
    row = row._replace(number=min(number, ~number), body=without_rollup(chunk))
    return [row, row._replace(kind=Kind.ROLLUP, tag=chunk.blocks[0].layout_id, body=chunk.rollup)]


class ClickHouseReadings(ClickHouseBase):
    """Each read is one statement, so that a compaction meanwhile neither hides nor repeats a reading."""

    def batches(self, stream: int, start_ns: int, end_ns: int) -> Iterator[ingest_pb2.Batch]:
        rows = self._pieces("batches", stream, (start_ns, end_ns), partial(overlapping, _KINDS))
        for row, rollup in _paired(rows):
            yield parsed(row.body, rollup and rollup.body)

    def outline(self, stream: int, span: Window) -> Outline:
        rows = self._pieces("outline", stream, span, _without_rolled_chunks)
        return Outline(
            [(row.tag, row.body) for row in rows if row.kind == Kind.ROLLUP],
            [parsed(row.body) for row in rows if row.kind != Kind.ROLLUP],
        )

    def _pieces(
        self, what: str, stream: int, span: Window, where: Callable[[dict[int, Window]], str]
    ) -> list[Record]:
        if stream in self._cohort.heads:
            _, rows = self._cohort.window(what, stream, span, _SLACK_NS, where)
        else:
            shard = self.shard_of(stream)
            rows = shard.rows(shard.query(where({stream: span})))
        return sorted((r for r in rows if r.at >= span[0] and r.first_ns <= span[1]), key=_place)

    def renew_rollups(self, stream: int, span: Window, renew: Renewal) -> int:
        """Collectors that do so at once write the same keys."""
        shard, new = self.shard_of(stream), []
        where = overlapping((Kind.CHUNK, Kind.ROLLUP), {stream: span})
        rows = shard.rows(shard.query(f"{where} AND at <= {bounded(span[1])}"))
        for row, rollup in _paired(rows):
            if renew(chunk := parsed(row.body, rollup and rollup.body)):
                new += _records(stream, chunk, row.number, rollup.version + 1 if rollup else 0)
                if row.number >= 0:
                    new.append(row.removal())
                if row.tag != _NO_SUMMARY:
                    new.append(row._replace(kind=Kind.SUMMARY).removal())
        self._write(shard, new)
        return sum(row.kind == Kind.ROLLUP for row in new)

    def last_batch(self, stream: int) -> ingest_pb2.Batch | None:
        head = self._head(stream)
        if not head or not head.newest:
            return None
        if stream in self._cohort.heads and (row := self._cohort.newest_batch(stream)):
            return parsed(row.body)
        shard, since = self.shard_of(stream), f" AND at >= {head.newest[0]:d}" * head.rising
        query = shard.query(f"kind = {Kind.BATCH:d} AND owner = {stream:d}{since}")
        rows = shard.rows(f"{query} ORDER BY number DESC LIMIT 1")
        self._cohort.forget_layouts([stream])
        return parsed(rows[0].body) if rows else None


def _paired(rows: list[Record]) -> list[tuple[Record, Record | None]]:
    """Each batch or chunk, with its rollup."""
    rollups = {_place(row): row for row in rows if row.kind == Kind.ROLLUP}
    return [(row, rollups.get(_place(row))) for row in rows if row.kind != Kind.ROLLUP]


def _without_rolled_chunks(spans: dict[int, Window]) -> str:
    return f"{overlapping(_KINDS, spans)} AND (kind != {Kind.CHUNK:d} OR number >= 0)"
