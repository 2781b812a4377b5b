"""What every store must do. A store joins with one line in `STORES`."""

import multiprocessing
from contextlib import ExitStack, closing
from functools import partial

import pytest

from joulemesh_collector.store import open_store
from joulemesh_collector.store.interface import (
    ClockExchange,
    Compaction,
    Delivery,
    Epoch,
    Loss,
)
from joulemesh_collector.store.location import servers_at
from joulemesh_proto.v1.ingest_pb2 import Batch, Exchange
from joulemesh_proto.v1.marks_pb2 import Mark, RunOpened, WorkDone
from peers import store_writer
from peers.builders import wire
from peers.servers.clickhouse import ClickHouse, CurrentClickHouse

# From a test's request and its own folder to the location of a new store.
STORES = {
    "sqlite": lambda _, folder: folder / "store",
    "clickhouse": lambda request, _: servers_at(request.getfixturevalue("server").url()),
    "clickhouse-cluster": lambda request, _: servers_at(request.getfixturevalue("cluster").url()),
    "clickhouse-current": lambda request, _: servers_at(request.getfixturevalue("current").url()),
}
KINDS = [pytest.param(kind, marks=[pytest.mark.slow] * (kind != "sqlite")) for kind in STORES]
embedded = pytest.mark.parametrize("opener", ["sqlite"], indirect=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ClickHouse(tmp_path_factory.mktemp("server")) as house:
        yield house


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ClickHouse(tmp_path_factory.mktemp("cluster"), replicas=[2, 1]) as house:
        yield house


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    with CurrentClickHouse(tmp_path_factory.mktemp("current")) as house:
        yield house


@pytest.fixture(params=KINDS)
def opener(request, tmp_path):
    """Fit for pickling. It opens one and the same store each time."""
    return partial(open_store, STORES[request.param](request, tmp_path))


@pytest.fixture
def store(opener):
    with closing(opener()) as store:
        yield store


@pytest.fixture
def key(store):
    return store.open_stream(wire.origin()).key


def put(store, key, *items):
    store.append([Delivery(key, item) for item in items])


def sequences(store, key, span=wire.EVER):
    return [batch.sequence for batch in store.batches(key, *span)]


def test_streams_that_are_opened_together_are_those_opened_singly(store):
    origins = [wire.origin(f"spool {n}", f"n{n}") for n in range(9)]
    known = store.open_stream(origins[4]).key
    put(store, known, wire.layout(1), wire.batch(1))
    opened = store.open_streams([*origins, origins[0]])
    assert [each.stream for each in opened] == [
        store.open_stream(origin) for origin in [*origins, origins[0]]
    ]
    assert [each.stream.origin for each in opened[:9]] == origins
    assert len(store.all_streams()) == 9
    assert [(each.stream.key, each.layouts) for each in opened if each.layouts] == [
        (known, [wire.layout(1)])
    ]


@pytest.mark.slow
def test_the_current_clickhouse_takes_a_repeated_insert_anew(current):
    """One that it skipped would be confirmed without waiting for its quorum."""
    servers, [server] = servers_at(current.url()), current.servers
    with closing(open_store(servers)) as store:
        table = f"{servers.database}.records"
        server.sql(f"ALTER TABLE {table} MODIFY SETTING non_replicated_deduplication_window = 9")
        server.sql(f"SYSTEM STOP MERGES {table}")
        for _ in range(2):
            store.add_wall_pairs([(12345, 6)])
        assert server.sql(f"SELECT count() FROM {table} WHERE at = 12345") == "2"


def opening(run_id, name):
    return Mark(run_id=run_id, opened=RunOpened(name=name))


def test_what_is_stored_is_there_for_the_next_to_open_it(opener, store, key):
    put(store, key, wire.layout(), wire.batch(1), wire.batch(2, final=True))
    with closing(opener()) as other:
        assert other.id == store.id
        assert other.open_stream(wire.origin()) == (key, wire.origin(), 2, 10, 29, True)
        assert other.cursors(["spool", "unknown"]) == {"spool": 2}
        assert other.layouts(key) == [wire.layout()]
        readings = wire.series(other.batches(key, *wire.EVER), other.layouts(key))
        assert readings == {"wall": [(10, 1), (20, 2)]}
        assert other.last_batch(key).sequence == 2


def test_a_resend_doubles_nothing(store, key):
    work = Mark(run_id="r", work=WorkDone(amounts={"tokens": 5}))
    first = wire.batch(1, marks=[work], exchanges=[Exchange(sent_ns=3)])
    first.wall_pairs.add(clock_ns=1, wall_ns=2)
    items = [wire.layout(), first, wire.tombstone(2, 2), wire.batch(3)]
    put(store, key, *items, *items)
    put(store, key, *items, wire.batch(2), wire.tombstone(1, 3))
    assert sequences(store, key) == [1, 3]
    assert store.marks("r") == [(key, work)]
    assert store.wall_pairs(key) == [(1, 2)]
    assert store.exchanges(key, *wire.EVER) == [ClockExchange(sent_ns=3)]
    assert (len(store.layouts(key)), len(store.losses(key))) == (1, 1)


def test_tombstones_and_holes_move_the_cursor_and_are_placed_in_time(store, key):
    put(store, key, wire.tombstone(1, 2, "capped"), wire.batch(3), wire.batch(7))
    put(store, key, wire.tombstone(5, 9, "torn"))
    assert store.losses(key) == [
        Loss(2, None, 30, "capped"),
        Loss(3, 39, 70, "they never arrived"),
        Loss(2, 79, None, "torn"),
    ]
    assert store.stream(key)[2:] == (9, 30, 79, False)


def test_an_append_that_fails_stores_nothing(store, key):
    with pytest.raises(Exception):  # noqa: B017, PT011
        store.append([Delivery(key, wire.batch(1)), Delivery(key + 1, wire.batch(1))])
    assert (store.stream(key).cursor, sequences(store, key)) == (0, [])
    put(store, key, wire.batch(1))
    assert sequences(store, key) == [1]


@pytest.mark.parametrize(
    ("span", "expected"),
    [((19, 30), [1, 2, 3]), ((20, 29), [2]), ((50, 60), []), ((-(2**70), 2**70), [1, 2, 3, 4])],
)
def test_batches_are_found_by_time(store, key, span, expected):
    put(store, key, *map(wire.batch, range(1, 5)))
    put(store, store.open_stream(wire.origin("other")).key, wire.batch(2))
    assert sequences(store, key, span) == expected


def test_exchanges_come_with_their_neighbours_and_place_a_time(store, key):
    assert store.stamp_near(key, 0) is None
    sent = range(0, 100_000, 1000)
    put(store, key, wire.batch(1, exchanges=[Exchange(sent_ns=s, received_ns=s + 7) for s in sent]))
    found = [exchange.sent_ns for exchange in store.exchanges(key, 50_000, 52_000)]
    assert found == sorted(set(found))
    assert {49_000, 50_000, 51_000, 52_000, 53_000} <= set(found) < set(sent)
    assert store.stamp_near(key, 50_507) == 50_500


def test_the_extremes_that_ingest_lets_through_can_be_stored_and_asked_for(store, key):
    most = 2**62 - 1
    wild = Exchange(sent_ns=most, received_ns=-most, epoch=2**63 - 1)
    batch = wire.batch(1, 2**32 - 1, first_ns=-most, last_ns=most, exchanges=[wild])
    batch.sequence = most
    put(store, key, wire.layout(2**32 - 1), batch)
    stamp = store.stamp_near(key, most)
    assert store.exchanges(key, stamp, stamp) == [ClockExchange(most, -most, epoch=2**63 - 1)]
    assert store.losses(key)[0].batches == most - 1


def test_a_runs_own_streams_are_kept_apart(store):
    def add(spool, agent, device, role="node", run_id=""):
        key = store.open_stream(wire.origin(spool, agent, run_id=run_id)).key
        put(store, key, wire.layout(1, device, role))
        return key

    live = [add("a", "n1", "leaf1", "switch"), add("b", "n1", "n1"), add("c", "n2", "leaf1")]
    own = add("d", "n1", "imported", run_id="r")
    assert [stream.key for stream in store.device_streams(["leaf1"])] == live
    assert [stream.key for stream in store.run_streams("r")] == [own]
    assert store.device_streams(["imported"]) == []
    assert store.devices() == {"leaf1": "switch", "n1": "node"}


def test_a_run_is_found_by_id_before_name_and_the_newest_of_a_name(store):
    store.add_marks([opening("a", "x"), opening("b", "x"), opening("c", "a"), opening("a", "x")])
    assert [store.find_run(word) for word in ("a", "x", "%")] == ["a", "b", None]
    assert (store.run_ids(), store.run_ids(1)) == (["c", "b", "a"], ["c"])
    assert store.marks("b") == [(None, opening("b", "x"))]


def test_epochs_that_overlap_keep_their_wall_pairs_apart(store):
    newest = (1 << 63) - 1
    store.add_wall_pairs([(20, 7), (10, 5)], 1)
    store.add_wall_pairs([(10, 900)], newest)
    store.add_wall_pairs([(10, 3)])
    assert store.epoch_wall_pairs(1) == [(10, 5), (20, 7)]
    assert (store.epoch_wall_pairs(newest), store.epoch_wall_pairs(2)) == ([(10, 900)], [])
    assert (store.epoch_wall_pairs(0), store.wall_pairs(1)) == ([(10, 3)], [])


def test_runs_with_new_marks_are_told(store):
    store.add_marks([opening("a", "job"), opening("b", "job")])
    runs, seen = store.runs_marked_since(0)
    assert (sorted(runs), store.runs_marked_since(seen)) == (["a", "b"], ([], seen))
    store.delete_run("b")
    store.add_marks([opening("c", "job")])
    runs, newer = store.runs_marked_since(seen)
    assert ({"c"} <= set(runs) <= {"a", "c"}, newer > seen) == (True, True)


def test_names_are_only_text(store):
    name = "n'1\\\"`; DROP TABLE records --\t\n\u00fc%"
    key = store.open_stream(wire.origin(name, name)).key
    put(store, key, wire.layout(1, name), wire.batch(1, marks=[opening(name, name * 2)]))
    assert store.agent_streams(name) == store.device_streams([name]) == [store.stream(key)]
    assert (store.cursors([name]), store.find_run(name * 2)) == ({name: 1}, name)


def test_a_deleted_run_can_be_imported_again(store):
    for _ in range(2):
        store.delete_run("a")
        own = store.open_stream(wire.origin("own", run_id="a"))
        put(store, own.key, wire.batch(1, marks=[opening("a", "job")]))
        assert (own.cursor, sequences(store, own.key), store.run_ids()) == (0, [1], ["a"])
        assert store.marks("a") == [(own.key, opening("a", "job"))]


def test_an_epoch_lasts_for_one_boot(store):
    def claim(number, boot_id, uptime_s):
        shift_ns = number * 10**15
        return store.claim_epoch(Epoch(number, boot_id, shift_ns, shift_ns + uptime_s * 10**9)).id

    claims = [("a", 100), ("a", 200), ("b", 300), ("a", 10), ("", 400), ("", 500)]
    assert [claim(number, *each) for number, each in enumerate(claims, 1)] == [1, 1, 3, 4, 5, 6]
    assert [epoch.id for epoch in store.epochs()] == [1, 3, 4, 5, 6]


@pytest.mark.parametrize("kind", KINDS[:-1])  # chdb takes one query at a time.
def test_processes_that_create_and_fill_it_at_once_share_one_store(kind, request, tmp_path):
    context = multiprocessing.get_context("spawn")
    folders = [tmp_path / str(attempt) for attempt in range(10 if kind == "sqlite" else 2)]
    openers = [partial(open_store, STORES[kind](request, folder)) for folder in folders]
    arguments = openers, context.Barrier(4)
    with ExitStack() as stack:
        writers = [context.Process(target=store_writer.write, args=arguments) for _ in range(4)]
        for writer in writers:
            writer.start()
            stack.callback(writer.join)
    assert [writer.exitcode for writer in writers] == [0] * 4
    for opener in openers:
        with closing(opener()) as store:
            [stream] = store.device_streams(["n1"])
            assert stream.origin.spool_id == store.id
            assert sequences(store, stream.key) == [1, 2, 3]


def chunk(first, last):
    """In place of the batches of these numbers."""
    return Batch(first_ns=10 * first, last_ns=10 * last + 9, chunk=b"packed")


def spans(store, key):
    return [(batch.first_ns, batch.last_ns) for batch in store.batches(key, *wire.EVER)]


def test_chunks_replace_their_batches_once_and_a_resend_adds_nothing(store, key):
    put(store, key, *map(wire.batch, range(1, 7)))
    assert (store.compactable(5), store.compactable(6)) == ([key], [])
    assert [batch.sequence for batch in dict(store.loose_batches([key], 3))[key]] == [1, 2, 3]
    assert [batch.sequence for batch in dict(store.loose_batches([key], 99))[key]] == [
        1,
        2,
        3,
        4,
        5,
    ]
    assert store.replace_batches([Compaction(key, [1, 2, 3], [chunk(1, 3)])]) == 3
    assert store.replace_batches([Compaction(key, [3, 4], [chunk(3, 4)])]) == 0
    put(store, key, *map(wire.batch, range(1, 7)))
    assert spans(store, key) == [(10, 39), (40, 49), (50, 59), (60, 69)]
    assert list(store.batches(key, 20, 21)) == [chunk(1, 3)]


def test_an_outline_has_rollups_in_place_of_their_chunks(store, key):
    chunks = [
        Batch(
            first_ns=100 * number,
            last_ns=100 * number + 99,
            blocks=[{"layout_id": 3, "ticks": 100}],
            chunk=b"readings",
            rollup=rollup,
        )
        for number, rollup in enumerate([b"first", b"", b"third"])
    ]
    put(store, key, wire.batch(1), wire.batch(2, first_ns=700, last_ns=701))
    store.replace_batches([Compaction(key, [1], chunks)])
    rollups, batches = store.outline(key, wire.EVER)
    assert (rollups, batches) == (
        [(3, b"first"), (3, b"third")],
        [chunks[1], store.last_batch(key)],
    )
    assert store.outline(key, (250, 260)) == ([(3, b"third")], [])

    def renew(chunk):
        chunk.rollup += b"+"
        return True

    assert [store.renew_rollups(key, span, renew) for span in [(0, 250), (100, 800)]] == [2, 2]
    for chunk, rollup in zip(chunks, [b"first+", b"++", b"third+"], strict=True):
        chunk.rollup = rollup
    assert list(store.batches(key, *wire.EVER)) == [*chunks, store.last_batch(key)]
    assert store.outline(key, (0, 299)) == ([(3, chunk.rollup) for chunk in chunks], [])
    assert store.usage().chunks == 3


@embedded
def test_pruning_takes_what_lies_wholly_inside_and_remembers_it(store, key):
    put(store, key, *map(wire.batch, range(1, 10)))
    store.replace_batches([Compaction(key, [1, 2, 3, 4], [chunk(1, 2), chunk(3, 4)])])
    assert store.first_prunable(key, (10, 69)) == 49
    assert store.prune(key, (10, 69)) == 2
    assert store.pruned(key) == [(30, 59)]
    assert store.prune(key, (10, 1000)) == 3
    put(store, key, *map(wire.batch, range(1, 10)))
    assert spans(store, key) == [(10, 29), (90, 99)]
    assert (store.pruned(key), store.first_prunable(key, (10, 1000))) == ([(30, 89)], None)
    assert (store.first_stamp(key), store.usage()[2:]) == (10, (0, 1, 1, 1, 0))


def test_what_is_thinned_stands_for_its_chunks_until_it_is_pruned(store, key):
    put(store, key, *map(wire.batch, range(1, 8)))
    chunks = [chunk(1, 2), chunk(3, 4), chunk(5, 6)]
    store.replace_batches([Compaction(key, [1, 2, 3, 4, 5, 6], chunks)])
    means = Batch(first_ns=30, last_ns=69, thinned=True, means=b"few")
    assert store.thin(key, (10, 1000), lambda old: [means] * (old == chunks[1:])) == 2
    store.shrink()
    assert list(store.batches(key, *wire.EVER)) == [chunks[0], means, store.last_batch(key)]
    assert store.outline(key, (40, 50)) == ([], [means])
    ends = [store.first_prunable(key, (10, 1000), thinned=each) for each in (False, True)]
    assert (ends, store.pruned(key), store.usage().chunks) == ([None, 69], [], 2)
    assert store.prune(key, (10, 1000)) == 1
    store.shrink()
    assert (spans(store, key), store.pruned(key)) == ([(10, 29), (70, 79)], [(30, 69)])


def test_a_store_shrinks_after_streams_were_pruned_from_ever_and_from_a_kept_run_on(store):
    late, starts = 10**12, {}
    for number in range(6):
        key = store.open_stream(wire.origin(f"spool {number}", f"n{number // 2}")).key
        starts[key] = (-(2**63), 10 * late + 15)[number % 2]
        put(store, key, wire.batch(1), wire.batch(2, first_ns=99 * late, last_ns=99 * late))
        chunks = [chunk(late + n, late + n) for n in range(4)]
        store.replace_batches([Compaction(key, [1], chunks)])
        store.prune(key, (starts[key], 10 * late + 30))
    store.shrink()
    assert [len(spans(store, key)) for key in starts] == [2, 4] * 3


def test_pages_and_notes_are_replaced(store):
    for window, detail in ((0, 10), b"a"), ((10, 20), b"b"), ((10, 30), None):
        store.put_page(window, bytes(window), detail)
    assert list(store.pages((10, 11))) == [((10, 30), bytes((10, 30)))]
    assert (len(list(store.pages(wire.EVER))), store.page_detail(10)) == (2, b"b")
    for text in "ab":
        store.set_note("it's", text)
    assert (store.note("it's"), store.note("other")) == ("b", "")


def test_a_run_is_a_schedulers_if_its_first_opening_says_so(store, key):
    first, later = opening("a", "job"), opening("b", "job")
    first.opened.scheduled = True
    store.add_marks([first, later])
    later.opened.scheduled = True
    put(store, key, wire.batch(1, marks=[later]))
    found = {run.id: (run.scheduled, run.marks) for run in store.cluster_runs(*wire.EVER)}
    assert (found, store.marking_streams()) == ({"a": (True, 1), "b": (False, 2)}, {key})


def test_pruned_exchanges_are_none_that_a_span_outside_would_get(store, key):
    put(store, key, wire.batch(1, exchanges=[Exchange(sent_ns=at) for at in range(1000)]))
    before = store.exchanges(key, 50, 100), store.exchanges(key, 900, 950)
    store.prune_exchanges(key, (100, 900))
    assert (store.exchanges(key, 50, 100), store.exchanges(key, 900, 950)) == before
    assert store.usage().exchanges < 300


@embedded
def test_a_forgotten_stream_keeps_only_its_cursor(store, key):
    items = [wire.batch(1, exchanges=[Exchange(sent_ns=3)]), wire.batch(3)]
    put(store, key, wire.layout(), *items)
    assert not store.forget_stream(key, 1, (500, 600))
    assert store.forget_stream(key, 3, (500, 600))
    put(store, store.open_stream(wire.origin()).key, *items)
    assert store.cursors(["spool"]) == {"spool": 3}
    assert store.usage()[2:] == (0, 0, 0, 0, 0)
    assert store.layouts(key) == store.losses(key) == store.meetings(0) == []
    assert store.forgotten(["n1", "n2"], (0, 500)) == ["n1"]
    assert store.forgotten(["n1"], (601, 700)) == []


def test_a_deleted_run_takes_its_own_streams_and_no_others(store, key):
    own = store.open_stream(wire.origin("own", run_id="a")).key
    put(store, own, wire.batch(1, marks=[opening("a", "job")]))
    put(store, key, wire.batch(1, marks=[opening("b", "other")]))
    store.delete_run("a")
    store.delete_run("")
    put(store, own, wire.batch(2))
    assert (store.run_ids(), store.marks("a"), sequences(store, own)) == (["b"], [], [])
    assert ([each.key for each in store.all_streams()], sequences(store, key)) == ([key], [1])


def test_a_deleted_run_leaves_the_device_and_the_note_of_its_name(store):
    names = [f"n{number}" for number in range(4)]
    for name in names:
        key = store.open_stream(wire.origin(name, name)).key
        put(store, key, wire.layout(1, name), wire.batch(1, marks=[opening(name, "job")]))
        store.set_note(name, "text")
        store.delete_run(name)
    assert (store.run_ids(), sorted(store.devices()), store.note("n0")) == ([], names, "text")


def test_readings_are_never_newer_than_the_layouts_that_are_asked_for_next(opener, store):
    keys = [store.open_stream(wire.origin(f"spool {n}", f"n{n}")).key for n in range(3)]
    for key in keys:
        put(store, key, wire.layout(1), wire.batch(1))
    store.device_streams(["n1"])
    assert [len(store.layouts(key)) for key in keys] == [1, 1, 1]
    with closing(opener()) as other:
        for key in keys:
            put(other, key, wire.layout(2), wire.batch(2, 2))
    for key in keys:
        assert (sequences(store, key), len(store.layouts(key))) == ([1, 2], 2)


@embedded
def test_the_room_of_what_was_pruned_is_given_back(opener):
    with closing(opener()) as store:
        key = store.open_stream(wire.origin()).key
        batches = [
            Batch(sequence=n, first_ns=n, last_ns=n, columns=bytes(999)) for n in range(2500)
        ]
        put(store, key, *batches)
        full = store.room().used_bytes
        assert store.prune(key, wire.EVER) == 2498
        store.shrink()
    with closing(opener()) as store:
        assert store.usage().size_bytes < full / 10
