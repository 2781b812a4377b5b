"""Retention frees room, and leaves the readings of kept runs as they are."""

from contextlib import closing

import numpy as np
import pytest

from joulemesh_collector.model import marks
from joulemesh_collector.pipeline.clocks.timebase import Line
from joulemesh_collector.pipeline.query import stored
from joulemesh_collector.pipeline.runs.run_registry import RunBook
from joulemesh_collector.pipeline.storage import compaction, retention
from joulemesh_collector.pipeline.storage.outlook import Limits
from joulemesh_collector.store import open_store
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1 import runs_pb2
from joulemesh_proto.v1.marks_pb2 import Mark, PodEdge, RunClosed, RunOpened
from peers.builders.recordings import AgentLife, HandClock, findings, ns, phase, power, system

NOW_S = 10_000
NOISE = np.random.default_rng(1)


@pytest.fixture
def store(tmp_path):
    with closing(open_store(tmp_path)) as opened:
        yield opened


@pytest.fixture
def book(store):
    return RunBook(store, Line(store, HandClock(-100)))


def live(store, name, first=0, last=NOW_S, channels=1, **options):
    """An agent's life in batches of 50 s, with about 1,000 W on each channel."""
    agent = AgentLife(store, name, **options)
    curves = {
        power(f"psu{n}", device=name, feed=str(n)): lambda t: NOISE.normal(1000, 8, len(t))
        for n in range(channels)
    }
    for at in range(first, last, 50):
        agent.send(curves, at, at + 49)
    while compaction.compact(store, 100):
        pass
    return agent


def add(book, start, end, devices=("n1",), **fields):
    opened = RunOpened(name="job", devices=devices, **fields)
    return book.add(runs_pb2.AddRunRequest(run=opened, start_ns=ns(start), end_ns=ns(end))).id


def report(store, *runs):
    return stored.report(store, runs_pb2.GetReportRequest(runs=runs or store.run_ids()), ns(NOW_S))


def prune(store, keep_s=None, size=None, open_s=86400):
    limits = keep_s and keep_s / 86400, size and size / 1e9, open_s / 86400
    return retention.prune(store, ns(NOW_S), Limits(*limits, reserve_gb=0))


def kept(store, agent):
    """The seconds at which its chunks and batches begin, but for those that are thinned."""
    return [
        round(batch.first_ns / 1e9) - 5000
        for stream in store.agent_streams(agent)
        for batch in store.batches(stream.key, 0, 1 << 62)
        if not batch.thinned
    ]


@pytest.mark.slow
def test_every_kind_of_run_reports_the_same_afterwards(store, book):
    for name in ("n1", "n2", "leaf", "idle"):
        live(store, name)
    live(store, "head", wall_error_s=4000)
    add(book, 1000, 1200, system_json=system({"name": "leaf", "role": "switch"}).to_json())
    book.start(runs_pb2.StartRunRequest(run=RunOpened(name="open", devices=["n2"])), ns(7000))
    log = marks.log_read("head", [phase("performance", (8000, 8100))], marks.Facts())
    book.add_log(runs_pb2.AddLogRequest(run=RunOpened(name="logged", devices=["n1"]), log=log))
    own = AgentLife(store, "laptop", run_id="own")
    opened = Mark(run_id="own", at_ns=own.stamp(10), opened=RunOpened(name="own", devices=["n1"]))
    own.send({power(): 50}, 0, 49, marks=[opened])
    own.send({power(): 50}, 50, 99, marks=[Mark(run_id="own", at_ns=own.stamp(90), closed={})])
    before, exchanges = report(store), store.usage().exchanges
    watts = [run.mean_power_w for run in before.runs]
    assert watts == pytest.approx([50, 1000, 1000, 2000], rel=0.01)

    assert prune(store, keep_s=1000).thinned > 300
    assert report(store).to_json() == before.to_json()
    assert kept(store, "idle")[0] == kept(store, "head")[0] == 9000
    assert kept(store, "n2")[0] == 6800
    assert kept(store, "leaf")[:7] == [800, 900, 1000, 1100, 1200, 1300, 9000]
    assert 4000 in kept(store, "n1")
    assert prune(store, keep_s=1000).thinned == 0
    assert prune(store, size=1).removed
    assert store.usage().exchanges < exchanges * 0.6
    assert report(store).to_json() == before.to_json()


def test_a_run_added_over_a_pruned_stretch_says_so(store, book):
    live(store, "n1")
    prune(store, size=1)
    gone, partly, whole = report(
        store, add(book, 500, 600), add(book, 9300, 9405), add(book, 9410, 9500)
    ).runs
    for run in (gone, partly):
        assert (findings(run)["pruned", "n1"], run.complete) == ("error", False)
    assert (whole.complete, findings(whole)) == (True, {})


@pytest.mark.parametrize("of_pods", [False, True])
def test_an_endless_run_keeps_its_last_days_and_says_what_is_gone(store, book, of_pods):
    for name in ("n1", "n2"):
        live(store, name, first=5000)
    opened = RunOpened(name="chat", devices=["n1", "n2"])
    run = book.start(runs_pb2.StartRunRequest(run=opened), ns(5100)).id
    edges = [(5100, "n1", True), (5100, "n2", True), (6000, "n2", False)] * of_pods
    for at, node, begins in edges:
        edge = PodEdge(uid=node, name=f"ml/{node}", node=node, begins=begins)
        store.add_marks([Mark(run_id=run, at_ns=ns(at), pod=edge)])

    def last(seconds):
        request = runs_pb2.GetReportRequest(runs=[run], last_s=seconds)
        return stored.report(store, request, ns(NOW_S - 1))

    before, exchanges = last(1990).to_json(), store.usage().exchanges
    assert prune(store, keep_s=700, open_s=6000).thinned == 0
    assert prune(store, keep_s=700, open_s=2000).thinned
    assert (kept(store, "n1")[0], kept(store, "n2")[0]) == (7800, 9300 if of_pods else 7800)
    assert prune(store, size=1, open_s=2000).removed
    assert store.usage().exchanges < exchanges
    assert last(1990).to_json() == before
    for seconds in (0, 3000):
        found = findings(last(seconds).runs[0])
        assert [severity for (code, _), severity in found.items() if code == "pruned"] == ["error"]


def test_ended_streams_go_unless_a_run_rests_on_them(store, book):
    for first in range(0, NOW_S, 2000):
        live(store, "n1", first, first + 2000)
    add(book, 2500, 2600)
    before = report(store)
    assert prune(store, size=1).forgotten == 3
    assert (store.usage().streams, report(store).to_json()) == (2, before.to_json())
    late = report(store, add(book, 4500, 4600)).runs[0]
    assert (findings(late)["pruned", "n1"], late.complete) == ("error", False)


@pytest.mark.slow
def test_a_size_limit_takes_the_oldest_first_whatever_their_clocks(store, book):
    live(store, "n1", channels=8)
    live(store, "n2", channels=8, wall_error_s=-(10**6))
    limit = store.room().used_bytes * 0.8
    assert prune(store, size=limit).excess_bytes == 0
    assert 0.9 * limit < store.room().used_bytes <= limit
    assert kept(store, "n1") == kept(store, "n2")
    assert 2000 < kept(store, "n1")[0] < 9000


@pytest.mark.slow
def test_runs_outrank_a_size_limit_until_they_are_deleted(store, book):
    live(store, "n1", channels=16)
    run = add(book, 0, 9000)
    before, limit = report(store), store.room().used_bytes / 2
    assert prune(store, size=limit).excess_bytes > limit / 2
    assert report(store).to_json() == before.to_json()
    assert kept(store, "n1")[-7:-5] == [9400, 9500]
    book.delete(run)
    assert prune(store, size=limit).excess_bytes == 0


def test_a_run_added_while_pruning_is_under_way_is_spared(store, book, monkeypatch):
    live(store, "n1", last=6000)
    thin = store.thin

    def overtaken(*arguments):
        if not store.run_ids():
            add(book, 5000, 5100)
        return thin(*arguments)

    monkeypatch.setattr(store, "thin", overtaken)
    assert prune(store, keep_s=1000).thinned
    run = report(store).runs[0]
    assert (findings(run), run.energy.total_j) == ({}, pytest.approx(100_000, rel=0.01))


def test_an_open_run_and_a_command_that_others_rest_on_are_not_deleted(store, book):
    live(store, "n1", last=500)
    opened = RunOpened(name="command", devices=["n1"])
    command = book.start(runs_pb2.StartRunRequest(run=opened), ns(100)).id
    with pytest.raises(InputError, match="is open"):
        book.delete("command")
    store.add_marks([Mark(run_id=command, at_ns=ns(400), closed=RunClosed())])
    log = marks.log_read("n1", [phase("performance", (200, 300))], marks.Facts(), command)
    opened.name = "part"
    part = book.add_log(runs_pb2.AddLogRequest(run=opened, log=log)).id
    with pytest.raises(InputError, match=f"the run {part} is part of"):
        book.delete("command")
    assert [book.delete(name).id for name in ("part", "command")] == [part, command]
