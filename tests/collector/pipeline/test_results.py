"""Reports of any window, and stored results."""

import asyncio
from contextlib import closing
from itertools import pairwise

import pytest

from joulemesh_collector.pipeline.clocks.timebase import Line
from joulemesh_collector.pipeline.query import requested, result_basis, results, stored
from joulemesh_collector.pipeline.runs.run_registry import RunBook
from joulemesh_collector.service.grpc.writer import StoreThread
from joulemesh_collector.service.jobs.background import in_background
from joulemesh_collector.service.jobs.settling import settle_runs
from joulemesh_collector.store import backups, open_store
from joulemesh_collector.store.clickhouse import move
from joulemesh_collector.store.interface import StoreError
from joulemesh_collector.store.location import servers_at
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1 import runs_pb2
from peers.builders.recordings import AgentLife, HandClock, ns, power, system
from peers.servers.clickhouse import ClickHouse

RAMP = {power(): lambda t: 100 + 2 * t}
NOW = ns(5000)


def ramp_j(start, end):
    return 100 * (end - start) + end**2 - start**2


class Site:
    """A store, with a note of whether the last report looked at readings."""

    def __init__(self, store):
        self.store, self.book = store, RunBook(store, Line(store, HandClock(-10_000)))
        self.read, batches = False, store.batches

        def watched(*asked):
            self.read = True
            return batches(*asked)

        store.batches = watched

    def add(self, start=0, end=100, **fields):
        run = {"name": "job", "devices": ["n1"]}
        asked = runs_pb2.AddRunRequest(run=run, start_ns=ns(start), end_ns=ns(end), **fields)
        return self.book.add(asked).id

    def report(self, *runs, start=None, end=None, **fields):
        edges = {
            key: ns(at) for key, at in (("start_ns", start), ("end_ns", end)) if at is not None
        }
        asked = runs_pb2.GetReportRequest(runs=runs, **edges, **fields)
        self.read = False
        asked = requested.resolve(self.store, self.book, asked)
        return results.report(self.store, asked, NOW).runs[0]

    def anew(self, run):
        return stored.report(self.store, runs_pb2.GetReportRequest(runs=[run]), NOW).runs[0]

    def listed_j(self, run):
        [info] = results.with_totals(self.store, [self.book.info(run)], NOW)
        return info.energy.total_j if info.HasField("energy") else None


@pytest.fixture(scope="module")
def house(tmp_path_factory):
    with ClickHouse(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("clickhouse", marks=pytest.mark.slow)])
def site(request, tmp_path):
    embedded = request.param == "sqlite"
    location = (
        tmp_path / "store" if embedded else servers_at(request.getfixturevalue("house").url())
    )
    with closing(open_store(location)) as store:
        yield Site(store)


embedded = pytest.mark.parametrize("site", ["sqlite"], indirect=True)


def live(site, first=-100, last=200, agent=None):
    agent = agent or AgentLife(site.store)
    for at in range(first, last, 50):
        agent.send(RAMP, at, at + 49)
    return agent


def codes(report):
    return {finding.code for finding in report.findings}


def test_adjacent_windows_add_up_and_store_nothing(site):
    live(site, -40)
    run, edges = site.add(), (0, 0.3, 33.25, 50, 100)
    for asked in ({"devices": ["n1"]}, {"runs": [run]}, {"runs": []}):
        runs = asked.pop("runs", ())
        parts = [site.report(*runs, start=a, end=b, **asked) for a, b in pairwise(edges)]
        assert [part.energy.total_j for part in parts] == pytest.approx(
            [ramp_j(*each) for each in pairwise(edges)]
        )
        assert all(part.complete and "shared_device" not in codes(part) for part in parts)
    assert (site.store.run_ids(), site.store.result(run)) == ([run], None)


def test_a_window_has_the_collectors_system_description(site):
    live(site, -40)
    site.store.set_system(system({"name": "leaf", "role": "switch", "declared_w": 40}).to_json())
    window = site.report(devices=["n1"], start=0, end=100)
    assert window.energy.total_j == pytest.approx(ramp_j(0, 100) + 4000)
    assert window.energy == site.report(site.add()).energy


@embedded
def test_a_run_is_cut_to_the_window_and_its_work_is_not_split(site):
    live(site, -40)
    run = site.add(work={"tokens": 7})
    around, head = site.report(run, start=-30, end=130), site.report(run, end=40)
    assert (around.energy.total_j, around.work) == (pytest.approx(ramp_j(0, 100)), {"tokens": 7})
    assert (head.energy.total_j, head.work) == (pytest.approx(ramp_j(0, 40)), {})
    assert "work_not_split" in codes(head) - codes(around)
    assert site.report(run, end=40, last_s=10).energy.total_j == pytest.approx(ramp_j(30, 40))
    assert site.report(run, end=40, work={"tokens": 2}).work == {"tokens": 2}


@embedded
def test_a_window_that_has_not_ended_stops_now_and_says_so(site):
    live(site, 4800, 5050)
    window = site.report(devices=["n1"], start=4900, end=9000)
    assert window.energy.total_j == pytest.approx(ramp_j(4900, 5000))
    assert (window.complete, "run_open" in codes(window)) == (False, True)
    assert site.report(devices=["n1"], last_s=100).energy == window.energy


@embedded
@pytest.mark.parametrize(
    ("runs", "asked", "said"),
    [
        (["job"], {"start": 100, "end": 120}, "has no time of the run 'job'"),
        (["job"], {"start": 50, "end": 50}, "is empty"),
        (["job"], {"start": 50, "last_s": 5}, "give one"),
        (["job"], {"start": 50, "devices": ["n1"]}, "either runs or nodes"),
        ([], {"devices": ["n1"], "end": 50}, "needs a start"),
        ([], {"devices": ["n1"], "start": 6000}, "it is only"),
    ],
)
def test_an_impossible_window_is_refused(site, runs, asked, said):
    site.add()
    with pytest.raises(InputError, match=said):
        site.report(*runs, **asked)


def test_the_same_report_again_reads_no_readings_and_goes_with_its_run(site):
    live(site, -40)
    run = site.add()
    assert site.listed_j(run) is None
    first = site.report(run)
    assert site.read
    assert (site.report(run), site.read) == (first, False)
    assert site.listed_j(run) == pytest.approx(ramp_j(0, 100))
    site.book.delete(run)
    assert site.store.result(run) is None


@embedded
def test_an_incomplete_run_is_not_stored(site):
    agent, run = live(site, -40, 10), site.add()
    assert not site.report(run).complete
    assert site.store.result(run) is None
    live(site, 10, 200, agent)
    assert site.report(run).energy.total_j == pytest.approx(ramp_j(0, 100))


def late_meter(site, run, agent):
    AgentLife(site.store, "pdu").send({power("outlet", meter="pdu"): lambda t: 900}, -40, 160)


def late_work(site, run, agent):
    site.book.mark(runs_pb2.MarkRunRequest(run=run, work={"amounts": {"tokens": 5}}), ns(200))


def late_neighbour(site, run, agent):
    site.add(50, 150)


def first_exchanges(site, run, agent):
    AgentLife(site.store, wall_error_s=3, boot_id="b", generation=2).send(RAMP, 1000, 1010)


def late_readings(site, run, agent):
    agent.send({power("other", "gpu", part="g"): lambda t: 50}, 0, 110)


@pytest.mark.parametrize(
    "change", [late_meter, late_work, late_neighbour, first_exchanges, late_readings]
)
def test_what_comes_late_makes_the_result_stale(site, change):
    agent = AgentLife(site.store, wall_error_s=3, boot_id="b", pings=change is not first_exchanges)
    live(site, -40, 110, agent)
    before = site.report(run := site.add())
    assert site.listed_j(run) == before.energy.total_j
    change(site, run, agent)
    assert site.listed_j(run) is None
    assert before != site.report(run) == site.anew(run)


@embedded
def test_a_new_method_makes_the_result_stale(site, monkeypatch):
    live(site, -40)
    site.report(run := site.add())
    monkeypatch.setattr(result_basis, "METHOD", "9.0 other")
    assert site.listed_j(run) is None
    site.report(run)
    assert site.read


def test_the_result_stays_current_while_agents_go_on_and_restart(site):
    agent = live(site, -40, 800)
    site.report(run := site.add())
    live(site, 810, 900, agent)
    live(site, 1000, 1100, AgentLife(site.store, generation=2))
    site.add(200, 300)
    again = site.report(run)
    assert not site.read
    assert again == site.anew(run)


@embedded
@pytest.mark.parametrize(
    "option",
    [
        {"work": {"tokens": 9}},
        {"last_s": 10},
        {"rules": ["green500"]},
        {"timeline": True},
        {"system_json": system({"name": "n1", "share": 0.5}).to_json()},
    ],
)
def test_options_are_neither_answered_from_the_result_nor_stored(site, option):
    live(site, -40)
    run = site.add()
    with_option = site.report(run, **option)
    assert with_option != site.report(run) == site.anew(run)
    assert site.report(run, **option) == with_option


@embedded
def test_the_result_outlives_its_readings_but_not_a_late_mark(site, monkeypatch):
    live(site, -40, 400)
    first, [stream] = site.report(run := site.add()), site.store.all_streams()
    assert site.store.prune(stream.key, (0, 1 << 62))
    assert site.report(run) == first
    monkeypatch.setattr(result_basis, "METHOD", "9.0 other")
    for kept in site.report(run), site.report(run, timeline=True):
        assert (kept.energy, codes(kept) - codes(first)) == (first.energy, {"result_kept"})
    late_work(site, run, None)
    assert "pruned" in codes(site.report(run))


@embedded
def test_a_collector_stores_results_that_nobody_asked_for(site, tmp_path):
    live(site, -40)
    old, recent = site.add(), site.add(110, 190)

    async def serve():
        with closing(StoreThread(tmp_path / "store", "runs")) as thread:
            line = Line(site.store, HandClock(1050))
            async with in_background(settle_runs(thread, line, 0.01)):
                while site.store.result(old) is None:
                    await asyncio.sleep(0.05)

    asyncio.run(asyncio.wait_for(serve(), 120))
    assert site.listed_j(old) == pytest.approx(ramp_j(0, 100))
    assert not results.settle(site.store, recent, ns(1050))
    assert site.listed_j(recent) is None


@embedded
def test_a_store_that_takes_nothing_still_reports(site, monkeypatch):
    def refuse(*_):
        raise StoreError("database or disk is full")

    live(site, -40)
    monkeypatch.setattr(site.store, "put_result", refuse)
    assert site.report(site.add()).energy.total_j == pytest.approx(ramp_j(0, 100))


@embedded
@pytest.mark.parametrize("way", ["backup", pytest.param("move", marks=pytest.mark.slow)])
def test_results_are_copied_with_the_store(site, way, tmp_path, request):
    live(site, -40)
    first = site.report(run := site.add())
    if way == "move":
        move.move(tmp_path / "store", there := servers_at(request.getfixturevalue("house").url()))
    else:
        backups.back_up(tmp_path / "store", tmp_path / "copy", force=False)
        backups.restore(there := tmp_path / "restored", tmp_path / "copy", force=False)
    with closing(open_store(there)) as store:
        copy = Site(store)
        assert (copy.report(run), copy.read) == (first, False)


def test_a_changed_price_applies_to_a_stored_result_without_its_readings(site, tmp_path):
    def prices(first, second):
        rows = f"2026-01-05T10:00Z,{first}\n2026-01-05T10:01Z,{second}\n"
        (tmp_path / "prices.csv").write_text(f"time,price\n{rows}")

    named = {"file": str(tmp_path / "prices.csv"), "of_site": True}
    site.store.set_system(system(price_per_kwh=named).to_json())
    prices(3.6, 3.6)
    live(site)
    run = site.add()
    assert site.report(run).facility.cost == pytest.approx(ramp_j(0, 100) / 1e6)
    prices(36, -3.6)
    cost = site.report(run).facility.cost
    assert (cost, site.read) == (pytest.approx((10 * ramp_j(0, 60) - ramp_j(60, 100)) / 1e6), False)
    cost = site.report(run, system_json='{"price_per_kwh": 7.2, "pue": 1.5}').facility.cost
    assert (cost, site.read) == (pytest.approx(3 * ramp_j(0, 100) / 1e6), False)
