"""The ClickHouse store on real servers: several writers, faults, whole reports, and the move."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import pytest

from joulemesh_collector.analysis.integrate import rollup
from joulemesh_collector.pipeline.clocks.timebase import Line
from joulemesh_collector.pipeline.query import energy, stored
from joulemesh_collector.pipeline.runs.run_registry import RunBook
from joulemesh_collector.pipeline.storage import compaction, retention
from joulemesh_collector.pipeline.storage.outlook import Limits
from joulemesh_collector.store import open_store
from joulemesh_collector.store.clickhouse import move, records, shard
from joulemesh_collector.store.clickhouse.connection import Connection
from joulemesh_collector.store.interface import Compaction, Delivery, StoreError
from joulemesh_collector.store.location import servers_at
from joulemesh_proto.v1 import runs_pb2
from joulemesh_proto.v1.ingest_pb2 import Batch
from peers.builders import wire
from peers.builders.certificates import make_certificate
from peers.builders.recordings import AgentLife, HandClock, ns, power
from peers.servers.clickhouse import PASSWORD, ClickHouse
from peers.servers.cluster import joulemesh, result, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("keys"), "IP:127.0.0.1")


@pytest.fixture(scope="module")
def house(tmp_path_factory, certificate):
    """A shard of three replicas, and one of a single server."""
    folder = tmp_path_factory.mktemp("house")
    with ClickHouse(folder, replicas=[3, 1], certificate=certificate) as running:
        yield running


@pytest.fixture
def opened():
    with ExitStack() as stack:
        yield lambda place: stack.enter_context(
            closing(open_store(servers_at(place) if isinstance(place, str) else place))
        )


@pytest.fixture
def single(house):
    """The URL of a new store on one server, where writes are quick."""
    return f"clickhouse://{house.shards[1][0].address}/{house.url().rpartition('/')[2]}"


def agent_on(store, number):
    return next(name for n in range(99) if store.home(name := f"n{n}") == number)


def put(store, key, *sequences):
    store.append([Delivery(key, wire.batch(sequence)) for sequence in sequences])


def held(store, key):
    """The batches that a stream's batches and chunks stand for."""
    spans = (
        (batch.first_ns // 10, batch.last_ns // 10) for batch in store.batches(key, *wire.EVER)
    )
    return sorted(n for first, last in spans for n in range(first, last + 1))


def packed(key, sequences):
    chunk = Batch(first_ns=10 * sequences[0], last_ns=10 * sequences[-1] + 9, chunk=b"packed")
    return Compaction(key, list(sequences), [chunk])


def fill(store, nodes, seconds=400, step=100):
    """Node k draws 100 k + 2 t watts, of which a GPU draws a noisy part. Returns a run's id."""
    book = RunBook(store, Line(store, HandClock(-10_000)))
    names = [f"n{k}" for k in range(nodes)]
    for k, name in enumerate(names):
        life = AgentLife(store, name, boot_s=-5000 - 977 * k, wall_error_s=k)
        gpu = power("gpu0", device=name, boundary="gpu", part="g")
        curves = {power(device=name): lambda t, k=k: 100 * k + 2 * t, gpu: lambda t: 5 + t * t % 7}
        for first in range(0, seconds, step):
            life.send(curves, first, first + step - 1)
    run = {"name": "job", "devices": names[::2] + names[1::2]}
    return book.add(runs_pb2.AddRunRequest(run=run, start_ns=ns(50), end_ns=ns(350))).id


def true_j(nodes):
    return sum(100 * k * 300 + 350**2 - 50**2 for k in range(nodes))


def reported(store, run_id):
    report = stored.report(store, runs_pb2.GetReportRequest(runs=[run_id]), ns(1000))
    return json.loads(report.to_json())["runs"][0]


def compact(store):
    while compaction.compact(store, 100):
        pass


def test_a_chunk_with_a_summary_of_the_first_release_gets_a_rollup_in_its_place(single, opened):
    store = opened(single)
    key = store.open_stream(wire.origin()).key
    chunk = Batch(first_ns=1, last_ns=9, blocks=[{"layout_id": 3, "ticks": 9}], chunk=b"readings")
    row = records.Record(records.Kind.CHUNK, key, 9, 77, 0, 1, 3, chunk.SerializeToString())
    shard = store.shard_of(key)
    shard.write([row, row._replace(kind=records.Kind.SUMMARY, body=b"summary")])
    assert store.outline(key, wire.EVER) == ([], [chunk])

    def renew(each):
        each.rollup = b"rollup"
        return True

    def beside_another(each):
        assert opened(single).renew_rollups(key, wire.EVER, renew) == 1
        return renew(each)

    store.renew_rollups(key, wire.EVER, beside_another)
    assert store.outline(key, wire.EVER) == ([(3, b"rollup")], [])
    assert [each.chunk for each in store.batches(key, *wire.EVER)] == [b"readings"]
    assert shard.select(records.Kind.SUMMARY) == []


def test_a_collector_that_is_behind_another_doubles_nothing_and_sees_no_loss(single, opened):
    old, new = opened(single), opened(single)
    key = old.open_stream(wire.origin()).key
    put(old, key, 1, 2)
    assert new.open_stream(wire.origin()).cursor == 2
    put(new, key, 3, 4, 5, 6)
    assert new.replace_batches([packed(key, [1, 2, 3, 4])]) == 4
    put(old, key, 3, 4)
    assert (old.stream(key).cursor, held(old, key)) == (6, [1, 2, 3, 4, 5, 6])
    put(old, key, 7)
    assert (held(new, key), new.losses(key)) == ([1, 2, 3, 4, 5, 6, 7], [])


@pytest.mark.parametrize("writes_before", [0, 1])
@pytest.mark.parametrize("rival", [[1, 2], [1, 2, 3], [1, 2, 3, 4], [4, 5]])
def test_a_compaction_in_the_midst_of_another_repeats_no_reading(
    single, opened, monkeypatch, writes_before, rival
):
    slow, quick = opened(single), opened(single)
    key = slow.open_stream(wire.origin()).key
    put(slow, key, *range(1, 9))
    write, writes = slow.shards[0].write, []

    def overtaken(rows):
        if len(writes) == writes_before:
            quick.replace_batches([packed(key, rival)])
        writes.append(write(rows))

    monkeypatch.setattr(slow.shards[0], "write", overtaken)
    slow.replace_batches([packed(key, [1, 2, 3])])
    assert len(writes) == 2
    assert held(quick, key) == [*range(1, 9)]
    rest = [batch.sequence for batch in dict(quick.loose_batches([key], 99))[key]]
    assert quick.replace_batches([packed(key, rest)]) == len(rest) > 0
    assert held(quick, key) == [*range(1, 9)]


def test_collectors_write_and_compact_one_stream_at_once(house, opened):
    url = house.url()
    first = opened(url)
    origin = wire.origin(agent=agent_on(first, 0))

    def collect(ticks):
        with closing(open_store(servers_at(url))) as store:
            key = store.open_stream(origin).key
            for sequence in range(1, 9, 2):
                put(store, key, sequence, sequence + 1)
                if loose := [
                    batch.sequence for batch in dict(store.loose_batches([key], ticks))[key]
                ]:
                    store.replace_batches([packed(key, loose)])
                now = held(store, key)
                assert now == [*range(1, max(sequence + 1, len(now)) + 1)]
        return key

    with ThreadPoolExecutor() as pool:
        [key] = set(pool.map(collect, (2, 3)))
    assert (held(first, key), first.losses(key)) == ([*range(1, 9)], [])


def test_pruned_rows_leave_the_disk_by_statements_of_bounded_size(
    house, single, opened, monkeypatch
):
    monkeypatch.setattr(shard, "_DELETE_BYTES", 700)
    store, server = opened(single), house.shards[1][0]
    key, database = store.open_stream(wire.origin()).key, store.servers.database
    put(store, key, *range(1, 11))
    chunks = [packed(key, [number]).chunks[0] for number in range(1, 10)]
    store.replace_batches([Compaction(key, [*range(1, 10)], chunks)])
    assert [store.prune(key, (10 * n - 1, 10 * n + 10)) for n in (2, 4, 6, 8)] == [1] * 4
    store.shrink()
    mutations = f"FROM system.mutations WHERE database = '{database}'"
    wait_for(lambda: server.sql(f"SELECT min(is_done) {mutations}") == "1", "the deletes", 60)
    chunk_rows = f"SELECT count() FROM {database}.records WHERE kind = {records.Kind.CHUNK:d}"
    assert (server.sql(f"SELECT count() {mutations}"), server.sql(chunk_rows)) == ("2", "5")
    assert held(store, key) == [1, 3, 5, 7, 9, 10]


def test_a_chunk_across_two_pruned_spans_stays_on_the_disk(house, single, opened):
    store, server = opened(single), house.shards[1][0]
    key, database = store.open_stream(wire.origin()).key, store.servers.database
    put(store, key, *range(1, 7))
    chunks = [packed(key, each).chunks[0] for each in ([1, 2], [2, 3, 4], [5])]
    store.replace_batches([Compaction(key, [*range(1, 6)], chunks)])
    # A run that is kept between two steps of retention makes the second span begin later.
    assert [store.prune(key, span) for span in ((0, 30), (25, 60))] == [1, 1]
    store.shrink()
    done = f"SELECT min(is_done) FROM system.mutations WHERE database = '{database}'"
    wait_for(lambda: server.sql(done) == "1", "the deletes", 60)
    assert held(store, key) == [2, 3, 4, 6]


def test_an_insert_that_is_cut_short_stores_nothing(house, single, opened):
    store, server = opened(single), house.shards[1][0]
    block = records.to_native([records.Record(99, n, body=bytes(100)) for n in range(10)])
    table = f"{store.servers.database}.records"
    head = f"POST /?query=INSERT+INTO+{table}+FORMAT+Native HTTP/1.1\r\nConnection: close\r\n"
    for missing, count in ((101, 0), (0, 10)):
        with socket.create_connection(("127.0.0.1", server.port)) as link:
            link.sendall(f"{head}Content-Length: {len(block)}\r\n\r\n".encode())
            link.sendall(block[: len(block) - missing])
            link.shutdown(socket.SHUT_WR)
            while link.recv(4096):
                pass
        assert server.sql(f"SELECT count() FROM {table} WHERE kind = 99") == str(count)


@pytest.mark.parametrize("large", [False, True])
def test_a_report_is_that_of_the_embedded_store_and_asks_in_bulk(
    single, opened, tmp_path, monkeypatch, large
):
    embedded, nodes = opened(tmp_path / "store"), 100
    if large:
        monkeypatch.setattr(energy, "LARGE_READINGS", 0)
    run_id = fill(embedded, nodes)
    compact(embedded)
    move.move(tmp_path / "store", servers_at(single))
    store, ask, asked = opened(single), Connection.ask, []
    monkeypatch.setattr(Connection, "ask", lambda *a, **k: asked.append(a[1]) or ask(*a, **k))
    run = reported(store, run_id)
    assert (run["energy"]["total_j"], run["complete"]) == (pytest.approx(true_j(nodes)), True)
    assert rounded(run) == rounded(reported(embedded, run_id))
    assert len(asked) < nodes * 0.6


@pytest.fixture(autouse=True)
def rollups_at_1_hz(monkeypatch):
    monkeypatch.setattr(rollup, "SLOWEST_S", 1.0)


def rounded(run):
    return json.loads(json.dumps(run), parse_float=lambda text: f"{float(text):.9g}")


def test_outlines_that_were_read_ahead_are_those_of_the_batches(single, opened):
    store, plain = opened(single), opened(single)
    fill(store, 5, 700)
    compact(store)
    for stream in store.device_streams([f"n{k}" for k in range(5)]):
        start = stream.first_ns
        span = start + 110 * 10**9, start + 690 * 10**9
        batches = list(plain.batches(stream.key, *span))
        rollups = [(each.blocks[0].layout_id, each.rollup) for each in batches if each.rollup]
        assert rollups
        assert store.outline(stream.key, span) == (rollups, [b for b in batches if not b.rollup])


def test_a_move_is_checked_can_be_resumed_and_keeps_resends_out(
    house, opened, tmp_path, monkeypatch
):
    folder, url = tmp_path / "store", house.url()
    embedded = opened(folder)
    run_id = fill(embedded, 4)
    key = embedded.open_stream(wire.origin(agent="other")).key
    embedded.append([Delivery(key, wire.batch(1)), Delivery(key, wire.tombstone(2, 3))])
    AgentLife(embedded, "spare").send({power(device="spare"): lambda t: 1}, -9000, -8990)
    AgentLife(embedded, "spare").send({power(device="spare"): lambda t: 1}, 0, 9)
    compact(embedded)
    assert retention.prune(embedded, ns(1000), Limits(gb=1e-9)).forgotten == 1

    write = shard.Shard.write
    with monkeypatch.context() as patch:
        lossy = lambda self, rows: write(self, [r for r in rows if r.kind != records.Kind.ROLLUP])  # noqa: E731
        patch.setattr(shard.Shard, "write", lossy)
        with pytest.raises(StoreError, match="differs from the source in the readings of 'n0'"):
            move.move(folder, servers_at(url))
    with pytest.raises(StoreError, match="has not finished"):
        opened(url)
    moved = result("store", "move", url, "--data-dir", folder)
    assert (moved["runs"], moved["streams"], moved["already"]) == (1, 6, False)
    assert move.move(folder, servers_at(url)).already
    assert result("store", "info", "--store", url)["streams"] == 6

    store = opened(url)
    assert reported(store, run_id)["energy"]["total_j"] == pytest.approx(true_j(4))
    moved_key = store.open_stream(wire.origin(agent="other")).key
    put(store, moved_key, 1, 2, 3, 4)
    assert held(store, moved_key) == [1, 4]
    assert store.losses(moved_key) == [(2, 19, 40, "it was dropped")]
    put(embedded, key, 4)
    refusal = joulemesh("store", "move", url, "--data-dir", folder, status=2).stderr
    assert "name a new database" in refusal


def test_tls_and_a_password(house, certificate, opened, monkeypatch):
    url = f"clickhouses://meter@127.0.0.1:{house.shards[1][0].tls_port}/guarded"
    monkeypatch.setenv("JOULEMESH_STORE_PASSWORD", PASSWORD)
    assert opened(f"{url}?ca_file={certificate.ca_file}").run_ids() == []
    with pytest.raises(StoreError, match="certificate verify failed"):
        opened(url)
    monkeypatch.setenv("JOULEMESH_STORE_PASSWORD", "hunter2")
    with pytest.raises(StoreError, match=r"(?i)password") as refusal:
        opened(f"{url}?ca_file={certificate.ca_file}")
    assert "hunter2" not in str(refusal.value)


def test_a_url_that_leaves_out_a_shard_or_a_shard_that_lost_its_data_is_refused(house, opened):
    servers = servers_at(house.url())
    opened(servers)
    for shards in (servers.shards[:1], servers.shards[::-1]):
        with pytest.raises(StoreError, match="name all shards, in their order"):
            opened(replace(servers, shards=shards))
    house.shards[1][0].sql(f"DROP DATABASE {servers.database}")
    with pytest.raises(StoreError, match="holds no part of this store"):
        opened(servers).all_streams()


def test_a_replica_that_is_behind_is_never_read(house, opened, monkeypatch):
    servers = servers_at(house.url())
    store, (ahead, _, behind) = opened(servers), servers.shards[0]
    key = store.open_stream(wire.origin(agent=agent_on(store, 0))).key
    stale = opened(replace(servers, shards=((behind,), servers.shards[1])))
    either = opened(replace(servers, shards=((behind, ahead), servers.shards[1])))
    monkeypatch.setattr(shard, "_CATCH_UP_S", 0.3)
    monkeypatch.setattr(shard, "_MOST_SHUNNED_S", 0)
    house.shards[0][2].sql(f"SYSTEM STOP FETCHES {servers.database}.records")
    put(store, key, 1, 2)
    assert held(either, key) == [1, 2]
    with monkeypatch.context() as patch:
        patch.setattr(shard, "_PATIENCE_S", 0)
        with pytest.raises(StoreError, match="lacks recent writes"):
            held(stale, key)
    house.shards[0][2].sql(f"SYSTEM START FETCHES {servers.database}.records")
    put(store, key, 3)
    assert held(stale, key) == [1, 2, 3]


def test_a_replica_can_be_replaced(house, opened):
    servers = servers_at(house.url())
    store, (model, _, new), database = opened(servers), house.shards[0], servers.database
    key = store.open_stream(wire.origin(agent=agent_on(store, 0))).key
    put(store, key, 1, 2)
    new.sql(f"DROP DATABASE {database}")
    new.sql(f"CREATE DATABASE {database}")
    for table in ("records", "identity", "ready"):
        shown = model.sql(f"SHOW CREATE TABLE {database}.{table} FORMAT TabSeparatedRaw")
        new.sql(shown.replace("'0', version", "'new', version"))
    alone = opened(replace(servers, shards=(servers.shards[0][2:], servers.shards[1])))
    assert held(alone, key) == [1, 2]


def eventually(action):
    def done():
        with suppress(StoreError):
            return [action()]

    return wait_for(done, "the servers", 90)[0]


def test_a_replica_may_die_but_without_a_shard_there_is_no_report(house, opened, monkeypatch):
    monkeypatch.setattr(shard, "_MOST_SHUNNED_S", 0)
    store = opened(house.url())
    run_id = fill(store, 4, step=200)
    assert {store.home(f"n{k}") for k in range(4)} == {0, 1}
    origin = wire.origin(agent=agent_on(store, 0))
    key = store.open_stream(origin).key
    house.shards[0][0].kill()
    eventually(lambda: put(store, key, 1, 2))
    eventually(lambda: compact(store))
    whole = reported(store, run_id)
    assert (whole["energy"]["total_j"], whole["complete"]) == (pytest.approx(true_j(4)), True)

    house.shards[1][0].kill()
    with pytest.raises(StoreError, match=r"cannot read shard 2 .*Connection refused"):
        reported(store, run_id)
    lost, reached = store.open_streams([wire.origin("lost", agent_on(store, 1)), origin])
    assert "cannot read shard 2" in str(lost)
    put(store, reached.stream.key, 3)
    house.shards[1][0].start()
    assert eventually(lambda: reported(store, run_id)) == whole

    other = store.open_stream(wire.origin("other", agent_on(store, 1))).key
    house.shards[0][1].kill()
    with pytest.raises(StoreError, match="cannot write to shard 1"):
        store.append([Delivery(key, wire.batch(4)), Delivery(other, wire.batch(1))])
    assert held(store, other) == [1]
    with pytest.raises(StoreError, match="shard 1"):
        store.open_stream(origin)
    house.shards[0][0].start()
    house.shards[0][1].start()
    eventually(lambda: put(store, key, 4))
    assert held(store, key) == [1, 2, 3, 4]
