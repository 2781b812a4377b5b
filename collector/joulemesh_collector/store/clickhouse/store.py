"""The ClickHouse store: its streams and their readings, joined with its other parts."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from msgspec import msgpack

from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.store.clickhouse.base import heads_in
from joulemesh_collector.store.clickhouse.chunks import ClickHouseChunks
from joulemesh_collector.store.clickhouse.clocks import ClickHouseClocks
from joulemesh_collector.store.clickhouse.cohort import Cohort
from joulemesh_collector.store.clickhouse.head import Head, owner_tag
from joulemesh_collector.store.clickhouse.ledger import ClickHouseLedger
from joulemesh_collector.store.clickhouse.readings import ClickHouseReadings
from joulemesh_collector.store.clickhouse.records import Kind, Record, digest
from joulemesh_collector.store.clickhouse.runs import ClickHouseRuns, NewMark
from joulemesh_collector.store.clickhouse.shard import Shard
from joulemesh_collector.store.clickhouse.upkeep import ClickHouseUpkeep
from joulemesh_collector.store.interface import Delivery, Loss, Opened, Store, StoreError, Stream
from joulemesh_collector.store.location import Servers
from joulemesh_proto.v1 import ingest_pb2, readings_pb2


class ClickHouseStore(
    ClickHouseClocks,
    ClickHouseRuns,
    ClickHouseReadings,
    ClickHouseChunks,
    ClickHouseUpkeep,
    ClickHouseLedger,
    Store,
):
    def __init__(self, servers: Servers, *, create: bool = True, moving: bool = False) -> None:
        super().__init__(servers, create=create)
        self._listed, self._emptied = {}, defaultdict(dict)
        self._written: dict[int, Head] = {}
        """As this object last wrote or read them. Another collector may have gone further since."""
        try:
            if not moving and any(row.version == 0 for row in self._first.select(Kind.MOVE)):
                raise StoreError(
                    f"a move into {servers} has not finished; run `joulemesh store move` again"
                )
        except StoreError:
            self.close()
            raise

    def open_streams(self, origins: Sequence[ingest_pb2.Origin]) -> list[Opened | StoreError]:
        self._end_cohort()
        by_home: dict[int, dict[int, ingest_pb2.Origin]] = defaultdict(dict)
        for place, origin in enumerate(origins):
            by_home[self.home(origin.agent, origin.run_id)][place] = origin
        found: dict[int, Opened | StoreError] = {}
        for home, own in by_home.items():
            try:
                found.update(zip(own, self._open_on(home, own.values()), strict=True))
            except StoreError as error:
                found.update(dict.fromkeys(own, error))
        return [found[place] for place in range(len(origins))]

    def cursors(self, spool_ids: Iterable[str]) -> dict[str, int]:
        wanted = set(spool_ids)
        found: dict[str, int] = {}
        for shard in self.shards:
            # One shard's fault must not keep out the agents of the others. A spool that is left out
            # here is only offered again.
            with suppress(StoreError):
                spools = map(digest, wanted - found.keys())
                heads = heads_in(shard.among(Kind.STREAM, "at", spools, confirmed=True))
                found |= {h.spool_id: h.cursor for h in heads if h.spool_id in wanted}
        return found

    def append(self, deliveries: Sequence[Delivery]) -> None:
        """All or nothing on each shard. Marks go first, so that no cursor passes one that is lost."""
        heads = self._heads_for(deliveries)
        rows: dict[Shard, list[Record]] = defaultdict(list)
        marks: list[NewMark] = []
        for stream, item in deliveries:
            if (head := heads.get(stream)) is None:
                continue  # Its run was deleted.
            if not isinstance(item, ingest_pb2.Batch):
                rows[self.shard_of(stream)] += head.add_layout(item, self._next_order())
            elif item.sequence > head.cursor:
                rows[self.shard_of(stream)] += head.add_batch(item)
                for index, mark in enumerate(() if item.HasField("tombstone") else item.marks):
                    marks.append(NewMark(mark, stream, digest(item.sequence, index), head.shift_ns))
        for head in heads.values():
            if self.shard_of(head.key) in rows:
                rows[self.shard_of(head.key)].append(head.record())
        rows[self._first] += self._mark_records(marks)
        failures = []
        for shard in self.shards:
            try:
                self._write(shard, rows[shard])
            except StoreError as error:
                if marks and shard is self._first:
                    raise
                failures.append(error)
        if failures:
            raise failures[0]
        self._written |= {key: head for key, head in heads.items() if not head.final}

    def stream(self, key: int) -> Stream:
        if (head := self._head(key)) is None:
            raise self._no_stream(key)
        return head.stream()

    def all_streams(self) -> list[Stream]:
        self._end_cohort()
        return [head.stream() for head in heads_in(self._everywhere(Kind.STREAM))]

    def agent_streams(self, agent: str) -> list[Stream]:
        if not (heads := self._cohort.by_agent.get(agent)):
            shard = self.shards[self.home(agent)]
            heads = heads_in(shard.select(Kind.STREAM, f"tag = {owner_tag(agent)}"))
        return [head.stream() for head in heads if (head.agent, head.run_id) == (agent, "")]

    def device_streams(self, devices: Collection[str]) -> list[Stream]:
        places, rows = {name: place for place, name in enumerate(devices)}, []
        readers: list[tuple[int, str]] = []
        for shard in self.shards:
            found = shard.among(Kind.DEVICE, "owner", map(digest, places))
            read = (msgpack.decode(row.body) for row in found)
            here = [(places[name], agent) for name, agent, _ in read if name in places]
            rows += shard.among(Kind.STREAM, "tag", (owner_tag(agent) for _, agent in here))
            readers += here
        heads = heads_in(rows)
        self._cohort = Cohort(heads, self.shard_of, (agent for _, agent in sorted(readers)))
        return [head.stream() for head in heads]

    def devices(self) -> dict[str, str]:
        read = sorted(msgpack.decode(row.body) for row in self._everywhere(Kind.DEVICE))
        return {name: role for name, _, role in sorted(read, key=lambda each: each[2] != "node")}

    def layouts(self, stream: int) -> list[readings_pb2.Layout]:
        rows = self._of_stream(Kind.LAYOUT, stream)
        return [readings_pb2.Layout.FromString(row.body) for row in rows]

    def losses(self, stream: int) -> list[Loss]:
        losses, next_ns = [], None
        for row in reversed(self._of_stream(Kind.LOSS, stream)):
            if row.number:
                next_ns = row.first_ns
            else:
                loss = Loss(*msgpack.decode(row.body))
                losses.append(loss._replace(before_ns=next_ns) if loss.before_ns is None else loss)
        return losses[::-1]

    def _open_on(
        self, home: int, origins: Collection[ingest_pb2.Origin]
    ) -> list[Opened | StoreError]:
        shard, spools = self.shards[home], (digest(origin.spool_id) for origin in origins)
        found = shard.among(Kind.STREAM, "at", spools, removed=True, confirmed=True)
        stored = grouped(found, lambda row: row.at)
        heads = {at: alive[0] for at, rows in stored.items() if (alive := heads_in(rows))}
        layouts = defaultdict(list)
        for row in self._of_streams(Kind.LAYOUT, (head.key for head in heads.values())):
            layouts[row.owner].append(readings_pb2.Layout.FromString(row.body))
        # Or the batches of its agents would fail the commits that they share with other shards'.
        unwritten = list(heads.values()) if shard.refuses_writes else []
        for origin in origins:
            if (at := digest(origin.spool_id)) not in heads:
                key = self.new_key(origin.spool_id, home, len(stored[at]))
                heads[at] = Head.of(key, origin, self._next_order())
                unwritten.append(heads[at])
        self._write(shard, [head.record() for head in unwritten])
        self._written |= {head.key: head for head in heads.values()}
        clash = StoreError(f"two spool ids have one digest in {self.servers}; restart the agent")
        return [
            Opened(head.stream(), layouts[head.key]) if head.spool_id == origin.spool_id else clash
            for origin in origins
            for head in [heads[digest(origin.spool_id)]]
        ]

    def _heads_for(self, deliveries: Sequence[Delivery]) -> dict[int, Head]:
        """Takes them out of memory, so that after a failure they are read again.

        One that is out of date only writes rows that are there already. Before a loss is recorded it
        is read again, and so is that of a run's own stream, which may have been deleted.
        """
        streams = {stream for stream, _ in deliveries}
        heads = {key: self._written.pop(key) for key in streams if key in self._written}
        cursors = {key: head.cursor for key, head in heads.items() if not head.run_id}
        for stream, item in deliveries:
            if stream in cursors and isinstance(item, ingest_pb2.Batch):
                if item.sequence > cursors[stream] + 1 or item.HasField("tombstone"):
                    del cursors[stream]
                else:
                    cursors[stream] = max(cursors[stream], item.sequence)
        doubtful = streams - cursors.keys()
        rows = self._of_streams(Kind.STREAM, doubtful, removed=True, confirmed=True)
        for stream in doubtful - {row.owner for row in rows}:
            raise self._no_stream(stream)
        return {key: heads[key] for key in cursors} | {head.key: head for head in heads_in(rows)}
