"""A stream's state, which is written with its batches, and the rows that a batch becomes."""

from collections.abc import Iterable, Iterator

import msgspec
from msgspec import msgpack

from joulemesh_collector.store.batches import body_of, ticks_of
from joulemesh_collector.store.clickhouse.records import Kind, Record, digest
from joulemesh_collector.store.interface import ClockExchange, Stream
from joulemesh_proto.v1 import ingest_pb2, readings_pb2


def owner_tag(agent: str, run_id: str = "") -> int:
    return digest("run", run_id) if run_id else digest("agent", agent)


class Head(msgspec.Struct, array_like=True):
    """It follows from the stream's batches alone, so two collectors write the same at one cursor."""

    key: int
    spool_id: str
    agent: str
    run_id: str
    origin: bytes
    order: int
    cursor: int = 0
    first_ns: int | None = None
    last_ns: int | None = None
    final: bool = False
    losing: bool = False
    """No batch has come since the last loss."""
    newest: tuple[int, int] | None = None
    """The `at` and `number` of its newest batch."""
    rising: bool = True
    """No batch has ended before an earlier one, so the next ones can be found by time."""
    batches: int = 0
    ticks: int = 0
    first_exchange: tuple[int, int] | None = None
    last_exchange: tuple[int, int] | None = None
    last_wall_pair: tuple[int, int] | None = None
    """These three are a stamp, and what to add to it for the other clock's time."""
    meetings: dict[int, tuple[int, int]] = {}

    @classmethod
    def of(cls, key: int, origin: ingest_pb2.Origin, order: int) -> "Head":
        names = origin.spool_id, origin.agent, origin.run_id
        return cls(key, *names, origin.SerializeToString(), order)

    @property
    def shift_ns(self) -> int | None:
        """From its clock to the line, roughly."""
        latest = self.last_exchange or self.last_wall_pair
        return latest[1] if latest else None

    def stream(self) -> Stream:
        origin = ingest_pb2.Origin.FromString(self.origin)
        return Stream(self.key, origin, self.cursor, self.first_ns, self.last_ns, self.final)

    def record(self) -> Record:
        tag, body = owner_tag(self.agent, self.run_id), msgpack.encode(self)
        return Record(Kind.STREAM, self.key, digest(self.spool_id), 0, self.cursor, 0, tag, body)

    def add_layout(self, layout: readings_pb2.Layout, order: int) -> Iterator[Record]:
        yield Record(Kind.LAYOUT, self.key, layout.id, body=layout.SerializeToString())
        for device in () if self.run_id else layout.devices:
            yield device_record(device.name, self.agent, device.role, order)

    def add_batch(self, batch: ingest_pb2.Batch) -> Iterator[Record]:
        """Its sequence is past the cursor."""
        dead = batch.HasField("tombstone")
        if dead or batch.sequence > self.cursor + 1:
            lost = batch.sequence - self.cursor - (not dead)
            loss = lost, self.last_ns, None, batch.tombstone.reason or "they never arrived"
            yield Record(Kind.LOSS, self.key, batch.sequence, body=msgpack.encode(loss))
            self.losing = True
        self.cursor = batch.sequence
        if dead:
            return
        if self.losing:
            yield Record(Kind.LOSS, self.key, batch.sequence, 1, first_ns=batch.first_ns)
        self.losing, self.final = False, batch.final
        if self.first_ns is None or batch.first_ns < self.first_ns:
            self.first_ns = batch.first_ns
        if self.last_ns is None or batch.last_ns > self.last_ns:
            self.last_ns = batch.last_ns
        yield self.add_readings(batch)
        yield from self.add_wall_pairs((p.clock_ns, p.wall_ns) for p in batch.wall_pairs)
        yield from self.add_exchanges(map(ClockExchange.of, batch.exchanges))

    def add_readings(self, batch: ingest_pb2.Batch) -> Record:
        if self.newest and (batch.last_ns < self.newest[0] or batch.sequence < self.newest[1]):
            self.rising = False
        self.newest = batch.last_ns, batch.sequence
        self.batches += 1
        self.ticks += ticks_of(batch)
        body = body_of(batch)
        return Record(Kind.BATCH, self.key, *self.newest, 0, batch.first_ns, ticks_of(batch), body)

    def add_wall_pairs(self, pairs: Iterable[tuple[int, int]]) -> Iterator[Record]:
        for clock_ns, wall_ns in pairs:
            if self.last_wall_pair is None or clock_ns > self.last_wall_pair[0]:
                self.last_wall_pair = clock_ns, wall_ns - clock_ns
            yield wall_pair_record(self.key, clock_ns, wall_ns)

    def add_exchanges(self, exchanges: Iterable[ClockExchange]) -> Iterator[Record]:
        for each in exchanges:
            sent_ns, pair = each.sent_ns, (each.sent_ns, each.received_ns - each.sent_ns)
            self.first_exchange = min(self.first_exchange or pair, pair)
            self.last_exchange = max(self.last_exchange or pair, pair)
            first_ns, last_ns = self.meetings.get(each.epoch, (sent_ns, sent_ns))
            self.meetings[each.epoch] = min(first_ns, sent_ns), max(last_ns, sent_ns)
            body = ingest_pb2.Exchange(**each._asdict()).SerializeToString()
            yield Record(Kind.EXCHANGE, self.key, sent_ns, body=body)


decode = msgpack.Decoder(Head).decode


def wall_pair_record(stream: int, clock_ns: int, wall_ns: int) -> Record:
    return Record(Kind.WALL_PAIR, stream, clock_ns, body=msgpack.encode(wall_ns))


def device_record(name: str, agent: str, role: str, order: int = 0) -> Record:
    body = msgpack.encode((name, agent, role))
    return Record(Kind.DEVICE, digest(name), digest(agent), version=order, body=body)
