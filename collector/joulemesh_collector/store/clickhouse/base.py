"""The ClickHouse store's shards, and how its parts find their rows on them."""

import time
from collections.abc import Iterable

from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.store.clickhouse import head, schema
from joulemesh_collector.store.clickhouse.cohort import Cohort
from joulemesh_collector.store.clickhouse.head import Head
from joulemesh_collector.store.clickhouse.records import Kind, Record, digest
from joulemesh_collector.store.clickhouse.shard import Shard
from joulemesh_collector.store.interface import StoreError
from joulemesh_collector.store.location import Servers


class ClickHouseBase:
    shared = True

    def __init__(self, servers: Servers, *, create: bool = True) -> None:
        self.servers = servers
        self.id = schema.store_id(servers, create=create)
        self.shards = [Shard(servers, number, self.id) for number in range(len(servers.shards))]
        self._first = self.shards[0]
        """It also holds what belongs to no agent: runs, their own streams, the collectors' clocks."""
        self._cohort = Cohort([], self.shard_of)
        self._order = 0

    def close(self) -> None:
        for shard in self.shards:
            shard.close()

    def shard_of(self, stream: int) -> Shard:
        """In place of a stream's key, an epoch's wall pairs have a negative one."""
        return self.shards[max(0, stream) % len(self.shards)]

    def home(self, agent: str, run_id: str = "") -> int:
        """The number of the shard that holds such a stream."""
        return 0 if run_id else digest(agent) % len(self.shards)

    def new_key(self, spool_id: str, home: int, deleted: int = 0) -> int:
        """Every collector gives a spool the same key, and the key tells its shard."""
        count = len(self.shards)
        return (digest(spool_id, deleted) // count + 1) * count + home

    def read_ahead(self, streams: Iterable[int]) -> None:
        """These will be asked about in turn."""
        self._cohort = Cohort(heads_in(self._of_streams(Kind.STREAM, streams)), self.shard_of)

    def _next_order(self, after: int = 0) -> int:
        self._order = max(time.time_ns(), self._order + 1, after + 1)
        return self._order

    def _order_after(self, kind: Kind, where: str = "1") -> int:
        """Another collector's wall clock may be ahead of this one's."""
        earlier = self._first.select(kind, where, bare=True)
        return self._next_order(max((row.version for row in earlier), default=0))

    def _end_cohort(self) -> None:
        self._cohort = Cohort([], self.shard_of)

    def _write(self, shard: Shard, rows: list[Record]) -> None:
        self._end_cohort()
        shard.write(rows)

    def _everywhere(self, kind: Kind) -> list[Record]:
        return [row for shard in self.shards for row in shard.select(kind)]

    def _of_stream(self, kind: Kind, stream: int) -> list[Record]:
        if stream in self._cohort.heads:
            return self._cohort.rows(kind, stream)
        return self.shard_of(stream).select(kind, f"owner = {stream:d}")

    def _of_streams(self, kind: Kind, streams: Iterable[int], **how: bool) -> list[Record]:
        by_shard = grouped(streams, self.shard_of).items()
        return [row for shard, keys in by_shard for row in shard.among(kind, "owner", keys, **how)]

    def _head(self, stream: int) -> Head | None:
        if found := self._cohort.heads.get(stream):
            return found
        return next(iter(heads_in(self._of_stream(Kind.STREAM, stream))), None)

    def _no_stream(self, stream: int) -> StoreError:
        return StoreError(f"the store {self.servers} has no stream {stream}")


def heads_in(rows: Iterable[Record]) -> list[Head]:
    """The oldest first."""
    return sorted(
        (head.decode(row.body) for row in rows if row.body), key=lambda h: (h.order, h.key)
    )
