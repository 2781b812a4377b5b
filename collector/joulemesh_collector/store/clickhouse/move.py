"""Copies an embedded store into an empty one in ClickHouse, and checks the copy by reading it back.

Every row's key follows from the source, so a move that was cut off is simply made again. Until it
has been checked, nothing else opens the target.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from msgspec import msgpack

from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.naming import Naming
from joulemesh_collector.model.run import Window
from joulemesh_collector.store import ownership
from joulemesh_collector.store.clickhouse import head as heads
from joulemesh_collector.store.clickhouse import runs
from joulemesh_collector.store.clickhouse.clocks import epoch_record
from joulemesh_collector.store.clickhouse.ledger import note_record, page_records
from joulemesh_collector.store.clickhouse.readings import chunk_records
from joulemesh_collector.store.clickhouse.records import LARGEST, Kind, Record, digest
from joulemesh_collector.store.clickhouse.shard import Shard
from joulemesh_collector.store.clickhouse.store import ClickHouseStore
from joulemesh_collector.store.interface import Result, Store, StoreError, Stream
from joulemesh_collector.store.location import Servers
from joulemesh_collector.store.sqlite.store import SqliteStore
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1 import ingest_pb2

_EVER = -LARGEST, LARGEST
_BYTES_PER_INSERT = 8 << 20
_SLICE_NS = 3600 * 10**9
_STREAMS_PER_CHECK = 512
_MOST_SLICES = 10_000


class Moved(NamedTuple):
    runs: int
    streams: int
    pieces: int
    """Batches and chunks."""
    already: bool
    """An earlier move had copied and checked the same."""


def move(folder: Path, servers: Servers) -> Moved:
    """The folder's store stays as it is."""
    advice = "stop it for the move; agents keep their readings meanwhile"
    with (
        closing(SqliteStore(folder)) as source,
        ownership.unserved(folder, advice),
        closing(ClickHouseStore(servers, moving=True)) as target,
    ):
        first, state, usage = target.shards[0], _state(source), source.usage()
        begun = Record(Kind.MOVE, body=msgpack.encode((source.id, state)))
        earlier = first.select(Kind.MOVE)
        others = f"SELECT kind FROM {first.table} WHERE kind != {Kind.FOUNDED:d} LIMIT 1"
        if earlier[0].body != begun.body if earlier else any(s.read(others) for s in target.shards):
            raise InputError(
                f"{servers} holds other data than the store in {folder} does now; name a new database"
            )
        if not (already := bool(earlier and earlier[0].version)):
            first.write([begun])
            marked = [row[0] for row in source.rows("SELECT DISTINCT run_id FROM marks")]
            _copy(source, target, marked)
            facts = zip(_facts(source, marked), _facts(target, marked), strict=True)
            if what := next((here[0] for here, there in facts if here != there), None):
                raise StoreError(f"the copy in {servers} differs from the source in {what}")
            if _state(source) != state:
                raise StoreError(
                    f"the store in {folder} changed during the move; end the commands that use it,"
                    " and move it to a new database"
                )
            first.write([begun._replace(version=1)])
        return Moved(usage.runs, usage.streams, usage.batches + usage.chunks, already)


def _state(source: SqliteStore) -> int:
    cursors = (f"{stream.key} {stream.cursor}" for stream in source.all_streams())
    return digest(*cursors, *source.usage()[2:], source.runs_marked_since(0)[1])


def _slices(stream: Stream) -> list[Window]:
    """So that a long stream is never in memory whole."""
    first_ns, last_ns = stream.first_ns or 0, stream.last_ns or 0
    if last_ns - first_ns < _SLICE_NS:
        return [_EVER]
    step_ns = max(_SLICE_NS, (last_ns - first_ns) // _MOST_SLICES)
    return [(at, at + step_ns - 1) for at in range(first_ns, last_ns + 1, step_ns)]


def _ending_in(store: Store, stream: int, span: Window) -> Iterator[ingest_pb2.Batch]:
    return (batch for batch in store.batches(stream, *span) if batch.last_ns <= span[1])


def _copy(source: SqliteStore, target: ClickHouseStore, marked: list[str]) -> None:
    streams = source.all_streams()
    keys = {
        s.key: target.new_key(s.origin.spool_id, target.home(s.origin.agent, s.origin.run_id))
        for s in streams
    }
    _write(target.shards[0], chain(_shared_records(source, marked, keys), _ledger_records(source)))
    devices = source.rows("SELECT name, agent, role FROM devices")
    for home, own in grouped(devices, lambda device: target.home(device[1])).items():
        _write(target.shards[home], (heads.device_record(*device) for device in own))
    meetings: dict[int, dict[int, Window]] = {key: {} for key in keys}
    for epoch, key, *span in source.rows("SELECT epoch, stream, first_ns, last_ns FROM meetings"):
        meetings[key][epoch] = span[0], span[1]
    for shard, held in grouped(streams, lambda stream: target.shard_of(keys[stream.key])).items():
        rows = (_stream_records(source, each, keys[each.key], meetings[each.key]) for each in held)
        _write(shard, chain.from_iterable(rows))


def _write(shard: Shard, rows: Iterable[Record]) -> None:
    waiting, size = [], 0
    for row in rows:
        waiting.append(row)
        size += len(row.body) + 64
        if size > _BYTES_PER_INSERT:
            shard.write(waiting)
            waiting, size = [], 0
    shard.write(waiting)


def _shared_records(
    source: SqliteStore, marked: list[str], keys: dict[int, int]
) -> Iterator[Record]:
    yield from map(epoch_record, source.epochs())
    for epoch in (0, *(each.id for each in source.epochs())):
        yield from (heads.wall_pair_record(-epoch, *p) for p in source.epoch_wall_pairs(epoch))
    for run_id in marked:
        for order, (key, mark) in enumerate(source.marks(run_id)):
            new = runs.NewMark(mark, keys.get(key or 0, 0), order, None)
            yield runs.mark_record(new, order)
        yield from _naming_records(source, run_id)
        if kept := _result(source, run_id):
            yield from runs.result_records(run_id, *kept, 0)
    yield Record(Kind.SYSTEM, body=source.system().encode())
    for run in source.rows("SELECT id, name, system, number, id IN scheduled_runs FROM runs"):
        yield runs.run_record(*run)
    for run_id, own, *edges in source.rows(
        "SELECT run_id, embedded, start_ns, end_ns FROM run_spans"
    ):
        for end, line_ns in enumerate(edges):
            if line_ns is not None:
                yield runs.edge_record(run_id, line_ns, 0, end=bool(end), embedded=bool(own))
    for agent, *span in source.rows("SELECT agent, first_ns, last_ns FROM forgotten"):
        yield Record(Kind.FORGOTTEN, digest(agent), *span)
    for key, span in source.rows(
        "SELECT CAST(substr(key, 9) AS INTEGER), value FROM meta WHERE key GLOB 'refused *'"
    ):
        if key in keys:
            yield from runs.refusal_records(keys[key], *json.loads(span))


def _stream_records(
    source: SqliteStore, stream: Stream, key: int, meetings: dict[int, Window]
) -> Iterator[Record]:
    head = heads.Head.of(key, stream.origin, stream.key)
    for layout in source.layouts(stream.key):
        yield next(head.add_layout(layout, 0))
    loose = {
        row[0] for row in source.rows("SELECT sequence FROM batches WHERE stream = ?", stream.key)
    }
    for part, span in enumerate(_slices(stream)):
        for index, batch in enumerate(_ending_in(source, stream.key, span)):
            # A damaged batch that compaction kept as it came has a number, but is a chunk.
            if batch.sequence in loose:
                yield head.add_readings(batch)
            else:
                yield from chunk_records(key, batch, -1, part, index)
    yield from head.add_wall_pairs(source.wall_pairs(stream.key))
    yield from head.add_exchanges(source.exchanges(stream.key, *_EVER))
    losses = source.losses(stream.key)
    for index, loss in enumerate(losses, -len(losses)):
        yield Record(Kind.LOSS, key, index, body=msgpack.encode(loss))
    yield from (Record(Kind.PRUNED, key, *span) for span in source.pruned(stream.key))
    if newest := source.last_batch(stream.key):
        head.newest = newest.last_ns, newest.sequence
    head.cursor, head.first_ns, head.last_ns, head.final = stream[2:]
    head.losing, head.meetings = any(loss.before_ns is None for loss in losses), meetings
    yield head.record()


def _ledger_records(source: SqliteStore) -> Iterator[Record]:
    for window, summary in source.pages(_EVER):
        yield from page_records(window, summary, source.page_detail(window[0]), 0)
    for key, text in source.rows("SELECT substr(key, 6), value FROM meta WHERE key GLOB 'note *'"):
        yield note_record(key, text, 0)


def _result(store: Store, run_id: str) -> tuple[Result, bytes] | None:
    result = store.result(run_id)
    return (result, store.result_report(run_id, result)) if result else None


def _naming_records(store: Store, run_id: str) -> Iterator[Record]:
    now, first = store.naming(run_id), (m.opened.name for _, m in store.marks(run_id))
    name = None if now.name == next(filter(None, first), None) else now.name
    if name or now.labels:
        yield runs.naming_record(run_id, Naming(name, now.labels), 0, 0, 0)


def _facts(store: Store, marked: list[str]) -> Iterator[tuple[str, object]]:
    """What a report would ask, and a name for each. Streams go by their spools, not their keys."""
    streams, epochs = store.all_streams(), sorted(store.epochs(), key=lambda epoch: epoch.id)
    yield "its streams", [stream[1:] for stream in streams]
    yield "its counts", store.usage()[2:]
    yield "its devices", (store.devices().keys(), store.forgotten(store.devices(), _EVER))
    yield "its refused agents", sorted(store.refusals())
    yield "its epochs", epochs
    yield "its clocks", [store.epoch_wall_pairs(id_) for id_ in (0, *(each.id for each in epochs))]
    yield "its clocks", [[met[1:] for met in store.meetings(epoch.id)] for epoch in epochs]
    yield "its runs", (store.run_ids(), store.run_entries())
    yield "its runs", [sorted(store.runs_near(*_EVER, embedded=own)) for own in (False, True)]
    yield "its runs", sorted(run.id for run in store.cluster_runs(*_EVER) if run.scheduled)
    pages = store.pages(_EVER)
    yield "its ledger", [(at, digest(page, store.page_detail(at[0]))) for at, page in pages]
    spools = {stream.key: stream.origin.spool_id for stream in streams}
    for run_id in marked:
        marks = [(spools.get(key or 0), mark) for key, mark in store.marks(run_id)]
        yield f"the run {run_id}", (marks, store.run_system(run_id), _result(store, run_id))
    asked = store.layouts, store.losses, store.pruned, store.wall_pairs, store.last_batch
    for index, stream in enumerate(streams):
        if index % _STREAMS_PER_CHECK == 0 and isinstance(store, ClickHouseStore):
            coming = streams[index:][:_STREAMS_PER_CHECK]
            store.read_ahead(each.key for each in coming if _slices(each) == [_EVER])
        what, key = f"the readings of {stream.origin.agent!r}", stream.key
        yield what, ([ask(key) for ask in asked], store.exchanges(key, *_EVER))
        for span in _slices(stream):
            yield what, sorted(each.SerializeToString() for each in _ending_in(store, key, span))
