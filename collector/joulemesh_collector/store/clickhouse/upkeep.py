"""What the ClickHouse store holds in all, and its part in retention.

A row is removed by a later version of it, which gives room back only when ClickHouse merges their
parts. It never merges large ones, so `shrink` has it rewrite them without those rows.
"""

import struct
from collections import defaultdict
from collections.abc import Collection, Iterable

from msgspec import msgpack

from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.run import Window
from joulemesh_collector.store.clickhouse import records, schema
from joulemesh_collector.store.clickhouse.base import ClickHouseBase, heads_in
from joulemesh_collector.store.clickhouse.connection import literal
from joulemesh_collector.store.clickhouse.readings import chunk_records
from joulemesh_collector.store.clickhouse.records import Kind, Record, bounded, digest
from joulemesh_collector.store.interface import EXCHANGES_AROUND, Room, Thinning, Usage
from joulemesh_proto.v1 import ingest_pb2

_READINGS = Kind.BATCH, Kind.CHUNK, Kind.ROLLUP
_ALL = *_READINGS, Kind.THINNED
_STREAMS_AT_ONCE = 4000


class ClickHouseUpkeep(ClickHouseBase):
    _released_bytes = 0
    """Of the rows that this object has removed since it last shrank the store."""
    _emptied: dict[tuple[tuple[Kind, ...], int], dict[int, int]]
    """By kinds and stream, the start and end of each span in which every such row is dead since
    then. Two that overlap are never joined: a chunk that stays may reach from one into the other."""

    def usage(self) -> Usage:
        streams = sum(h.first_ns is not None for h in heads_in(self._everywhere(Kind.STREAM)))
        runs = len({row.owner for row in self._first.select(Kind.RUN)})
        counts = (
            sum(sum(shard.numbers("count()", kinds)) for shard in self.shards)
            for kinds in (Kind.BATCH, (Kind.CHUNK, Kind.THINNED), Kind.EXCHANGE)
        )
        return Usage(schema.FORMAT, self.room().used_bytes, runs, streams, *counts)

    def room(self) -> Room:
        """Of one replica of each shard. Before version 20, ClickHouse tells nothing of its disks."""
        parts = (
            "SELECT sumIf(bytes_on_disk, active), sumIf(bytes_on_disk, NOT active),"
            " maxIf(bytes_on_disk, active) FROM system.parts"
            f" WHERE database = {literal(self.servers.database)} AND table = 'records'"
        )
        disk = "SELECT free_space, total_space FROM system.disks WHERE name = 'default'"
        used_bytes, disks = -self._released_bytes, []
        for shard in self.shards:
            active, replaced, largest = struct.unpack("<3Q", shard.read(parts))
            used_bytes += active
            if shard.read("EXISTS TABLE system.disks") == b"\1":
                free, total = struct.unpack("<2Q", shard.read(disk))
                coming = replaced + self._released_bytes // len(self.shards)
                # It takes as much again to rewrite the largest part.
                disks.append((max(0, free - largest) + coming, total))
        return Room(max(0, used_bytes), *(min(disks) if len(disks) == len(self.shards) else ()))

    def first_stamp(self, stream: int) -> int | None:
        return self._least("first_ns", _ALL, stream, "1")

    def first_prunable(self, stream: int, span: Window, *, thinned: bool = False) -> int | None:
        kinds = Kind.THINNED if thinned else _READINGS
        return self._least("at", kinds, stream, self._inside(stream, span))

    def thin(self, stream: int, span: Window, convert: Thinning) -> int:
        """Of collectors that do so at once, each writes its own. Where those overlap, one counts."""
        found = self.shard_of(stream).select(_READINGS, self._inside(stream, span))
        rows = sorted(found, key=lambda row: row.at)
        if not (read := [row for row in rows if row.kind != Kind.ROLLUP]):
            return 0
        made = convert([ingest_pb2.Batch.FromString(row.body) for row in read])
        new = [
            r
            for each in made
            for r in chunk_records(stream, each, digest(each.SerializeToString()))
        ]
        self._remove(_READINGS, stream, span, rows, new)
        return len(read)

    def prune(self, stream: int, span: Window) -> int:
        if not (rows := self.shard_of(stream).select(_ALL, self._inside(stream, span))):
            return 0
        # One record stands for all that has gone from this span, now and earlier.
        earlier = [each for each in self.pruned(stream) if span[0] < each[0] and each[1] < span[1]]
        firsts, lasts = zip(*earlier, *((row.first_ns, row.at) for row in rows), strict=True)
        whole = min(firsts), max(lasts)
        new = [Record(Kind.PRUNED, stream, *each).removal() for each in earlier if each != whole]
        self._remove(_ALL, stream, span, rows, [*new, Record(Kind.PRUNED, stream, *whole)])
        return sum(row.kind != Kind.ROLLUP for row in rows)

    def prune_exchanges(self, stream: int, span: Window) -> None:
        inside = f"owner = {stream:d} AND at > {bounded(span[0])} AND at < {bounded(span[1])}"
        # Twice as many stay as a fit takes, since its span moves a little as a stream grows.
        spared = 2 * EXCHANGES_AROUND
        if rows := self.shard_of(stream).select(Kind.EXCHANGE, inside)[spared:-spared]:
            self._remove((Kind.EXCHANGE,), stream, (rows[0].at - 1, rows[-1].at + 1), rows, [])

    def forget_stream(self, stream: int, cursor: int, on_line: Window) -> bool:
        """No write can be made to depend on its cursor, so an ended stream keeps its few rows."""
        return False

    def pruned(self, stream: int) -> list[Window]:
        return [(row.at, row.number) for row in self._of_stream(Kind.PRUNED, stream)]

    def forgotten(self, devices: Collection[str], span: Window) -> list[str]:
        where = f"number >= {bounded(span[0])} AND at <= {bounded(span[1])}"
        agents = {row.owner for row in self._first.select(Kind.FORGOTTEN, where)}
        rows = [row for shard in self.shards for row in shard.among(Kind.DEVICE, "at", agents)]
        return sorted({msgpack.decode(row.body)[0] for row in rows} & set(devices))

    def shrink(self) -> None:
        for shard, own in grouped(self._emptied, lambda key: self.shard_of(key[1])).items():
            # A condition takes one span of each stream, so a stream's nth goes into the nth.
            layers: dict[tuple[tuple[Kind, ...], int, int], dict[int, Window]] = defaultdict(dict)
            for index, (kinds, stream) in enumerate(own):
                for nth, span in enumerate(self._emptied[kinds, stream].items()):
                    layers[kinds, nth, index // _STREAMS_AT_ONCE][stream] = span
            shard.delete(_within(kinds, spans) for (kinds, _, _), spans in layers.items())
        self._emptied.clear()
        self._released_bytes = 0

    def _inside(self, stream: int, span: Window) -> str:
        """Batches that no compaction has claimed are left to it, and with them the newest."""
        start, end = map(bounded, span)
        claimed = max((row.version for row in self._of_stream(Kind.FRONTIER, stream)), default=0)
        return (
            f"owner = {stream:d} AND first_ns > {start} AND at > {start}"
            f" AND at < {end} AND (kind != {Kind.BATCH:d} OR number <= {claimed:d})"
        )

    def _remove(
        self,
        kinds: tuple[Kind, ...],
        stream: int,
        span: Window,
        rows: list[Record],
        new: list[Record],
    ) -> None:
        self._write(self.shard_of(stream), [*(row.removal() for row in rows), *new])
        self._released_bytes += sum(len(r.body) for r in rows) - sum(len(r.body) for r in new)
        # Up to the first row that stays: one that came meanwhile, or a batch that is not claimed.
        start, end = bounded(span[0]), max(row.at for row in rows) + 1
        inside = f"{records.first_stamp(kinds)} > {start} AND at > {start} AND at < {end}"
        stays = self._least("at", kinds, stream, inside)
        self._emptied[kinds, stream][start] = end if stays is None else stays

    def _least(self, column: str, kinds: records.Kinds, stream: int, where: str) -> int | None:
        own, first = f"owner = {stream:d} AND {where}", f"ORDER BY {column} LIMIT 1"
        return min(self.shard_of(stream).numbers(column, kinds, own, first), default=None)


def _within(kinds: tuple[Kind, ...], spans: dict[int, Window]) -> str:
    """The rows strictly inside a span of each stream."""

    def array(numbers: Iterable[int]) -> str:
        # From text, since ClickHouse finds no one type for a large number and a negative one.
        return f"CAST('[{','.join(f'{each:d}' for each in numbers)}]' AS Array(Int64))"

    starts, ends = (
        f"transform(owner, {array(spans)}, {array(edges)}, toInt64(0))"
        for edges in zip(*spans.values(), strict=True)
    )
    return (
        f"({records.of_kinds(kinds)} AND {records.first_stamp(kinds)} > {starts} AND at < {ends})"
    )
