"""Who used the energy of a window: the rows and what is unallocated are the meters."""

import csv
import io
import random
from collections import Counter
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from joulemesh_collector.model import periods
from joulemesh_collector.model.naming import Naming
from joulemesh_collector.pipeline.runs.importing import ImportBacklog
from joulemesh_collector.pipeline.storage.sink import StoreSink
from joulemesh_collector.pipeline.usage import query
from joulemesh_collector.render.usage import markdown, spreadsheet
from joulemesh_collector.render.usage_page import usage_page
from joulemesh_collector.store import open_store
from joulemesh_proto.channels import SUPPLIES, UNSTATED, WORK
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1.marks_pb2 import Mark, RunClosed, RunOpened
from joulemesh_proto.v1.runs_pb2 import GetUsageRequest
from peers.builders.recordings import AgentLife, counter, gpu, ns, power, recording, system, trace
from peers.truth.tenants import END, Job, Site, crowded, true_j


@pytest.fixture
def folder(tmp_path):
    with closing(open_store(tmp_path / "store")) as store:
        yield store


def usage(site, *edges, by=("run",), **fields):
    asked = GetUsageRequest(edges_ns=map(ns, edges), by=by, **fields)
    return query.usage(site.store, query.resolve(site.store, site.book, asked), site.now_ns)


def joules(found, key="run"):
    sums = Counter({None: found.unallocated_j})
    for row in found.rows:
        sums[row.keys[key]] += row.energy_j
    assert sum(sums.values()) == pytest.approx(found.total_j)
    return {name: each for name, each in sums.items() if each > 1e-6}


def said(found):
    return {(each.code, each.severity) for each in found.findings}


def two_jobs(store, **factors):
    site = Site(store, **factors)
    site.node("n1")
    site.add(Job("a", 0, 100, gpus=[0], labels={"user": "ada"}, work={"tokens": 1000}))
    site.add(Job("b", 0, 100, gpus=[1, 2], labels={"user": "=bo"}))
    return site


def test_rows_have_energy_cost_and_work(store):
    site = two_jobs(store, price_per_kwh=0.36, currency="EUR", carbon_g_per_kwh=720, pue=1.5)
    found = usage(site, 0, 100, by=["user"])
    assert joules(found, "user") == pytest.approx({"ada": 5e4, "=bo": 1e5, None: 5e4})
    ada = found.rows[1]
    assert (ada.runs, ada.measured_j, ada.cost, ada.co2e_kg) == pytest.approx(
        (1, 5e4, 0.0075, 0.015)
    )
    assert ada.low_j < ada.energy_j < ada.high_j
    assert (ada.work, ada.efficiency["joules_per_token"]) == ({"tokens": 1000}, pytest.approx(50))
    assert (found.currency, found.findings) == ("EUR", [])
    [both] = usage(site, 0, 100, by=[]).rows
    assert (both.runs, both.efficiency) == (2, pytest.approx(ada.efficiency))


@pytest.mark.parametrize("seed", range(5))
def test_any_runs_and_any_cut_add_up_to_the_meters(folder, seed):
    site, jobs = crowded(folder, seed)
    expected = {name: each for name, each in true_j(jobs).items() if each > 1e-6}
    rng = random.Random(seed)
    cuts = [0, *sorted(rng.uniform(0, END) for _ in range(2)), END]
    assert joules(usage(site, 0, END)) == pytest.approx(expected)
    assert joules(usage(site, *cuts, by=["device", "run"])) == pytest.approx(expected)
    apart = sum((Counter(joules(usage(site, *each))) for each in pairwise(cuts)), Counter())
    assert apart == pytest.approx(expected)


def test_a_racks_meter_is_the_total(folder):
    site = Site(folder, {"name": "rack", "contains": "n[1-2]"})
    site.node("n1")
    site.node("n2")
    AgentLife(folder, "rack").send({power(device="rack"): 4400}, -70, 170)
    site.add(Job("both", 0, 50, nodes=("n1", "n2")))
    site.add(Job("one", 50, 100, gpus=[0]))
    assert joules(usage(site, 0, 100)) == pytest.approx({"both": 2.2e5, "one": 2.5e4, None: 1.95e5})


def test_a_rack_that_reads_less_than_its_nodes_is_named(folder):
    site = Site(folder, {"name": "rack", "contains": "n[1-2]"})
    site.node("n1")
    site.node("n2")
    AgentLife(folder, "rack").send({power(device="rack"): 2200}, -70, 170)
    found = usage(site, 0, 100)
    assert (found.total_j, said(found)) == (pytest.approx(4e5), {("below_parts", "error")})


def test_a_selection_has_its_runs_alone_and_their_part_of_what_is_spread(folder):
    site = two_jobs(folder)
    site.add(step := Job("a@1", 100, 150))
    site.add(Job("a.0@1", 110, 120))
    ada = {"selection": {"where": ["user=ada"]}}
    assert joules(usage(site, 0, 100, **ada)) == pytest.approx({"a": 5e4})
    assert joules(usage(site, 0, 100, spread=True, **ada)) == pytest.approx({"a": 2e5 / 3})
    spread = usage(site, 0, 100, 150, 160, spread=True)
    assert joules(spread) == pytest.approx({"a": 2e5 / 3, "b": 4e5 / 3, step.id: 1e5, None: 2e4})
    assert joules(usage(site, 0, 200, selection={"runs": ["a.0@1"]})) == pytest.approx(
        {"a.0@1": 2e4}
    )
    nobody = usage(site, 0, 100, selection={"where": ["user=cy"]})
    assert (nobody.rows, said(nobody)) == ([], {("no_runs", "warning")})


@pytest.mark.parametrize("by", [["run"], ["run", "device"]])
def test_a_selected_run_bears_as_much_of_what_is_spread_as_in_the_whole_bill(folder, by):
    cdu = {"name": "cdu", "role": "cooling", "declared_w": 1000}
    site = Site(folder, {"name": "rack", "contains": "n[1-2]"}, cdu, pue=1.2, price_per_kwh=3.6)
    site.node("n1")
    site.node("n2")
    AgentLife(folder, "rack").send({power(device="rack"): 4400}, -70, 170)
    for job in Job("a", 0, 25), Job("b@1", 25, 50), Job("b.0@1", 30, 40):
        site.add(replace(job, nodes=("n1", "n2")))

    def charged(run_id, rows):
        own = [(row.energy_j, row.cost) for row in rows if row.keys["run"] == run_id]
        return [sum(each) for each in zip(*own, strict=True)]

    # Each job holds half of what is held, and the step a fifth.
    energy_j, cost = charged("a", usage(site, 0, 100, by=by, spread=True).rows)
    assert energy_j == pytest.approx(5400 * 100 / 2)
    for run_id, part in ("a", 1), ("b.0@1", 0.4):
        alone = usage(site, 0, 100, by=by, spread=True, selection={"runs": [run_id]})
        assert charged(run_id, alone.rows) == pytest.approx([part * energy_j, part * cost])


def test_a_changed_price_or_label_takes_effect_at_once(folder):
    site = two_jobs(folder, price_per_kwh=0.36)
    folder.set_system(system(price_per_kwh=0.72).to_json())
    folder.edit_run("b", Naming(labels={"user": " ada "}))
    [row] = usage(site, 0, 100, by=["user"]).rows
    assert (row.keys, row.cost) == ({"user": "ada"}, pytest.approx(0.03))


def test_each_price_applies_to_the_energy_of_its_time(folder, tmp_path):
    rows = [f"2026-01-05T10:{minute:02}Z,{price}" for minute, price in ((0, 0.36), (5, -0.72))]
    (prices := tmp_path / "prices.csv").write_text("\n".join(["time,price", *rows]))
    site = Site(folder, now=1000, wue=3.6, price_per_kwh={"file": str(prices), "of_site": True})
    site.node("n1", span=(-70, 800))
    site.add(Job("a", 200, 330))
    found = usage(site, 0, 600, 700)
    [row], (_, late) = found.rows, found.unallocated
    assert (row.cost, row.water_l) == pytest.approx((2000 * (100 - 2 * 30) / 1e7, 0.26))
    assert (late.cost, said(found)) == (None, {("price_missing", "warning")})


def test_what_a_facility_meter_reads_is_paid_for_whatever_the_pue(folder):
    mains = {"name": "mains", "facility": True, "contains": "n[1-2]"}
    site = Site(folder, mains, pue=2, price_per_kwh=3.6)
    site.node("n1")
    site.node("n2")
    AgentLife(folder, "mains").send({power(device="mains"): 5000}, -70, 170)
    site.add(Job("a", 0, 100))
    found = usage(site, 0, 100)
    assert [row.cost for row in (*found.rows, *found.unallocated)] == pytest.approx([0.2, 0.3])
    assert usage(site, 0, 100, selection={"runs": ["a"]}).rows[0].cost == pytest.approx(0.2)


@pytest.mark.parametrize(("cooling_w", "costs"), [(600, [0.26, 0.22]), (1000, [0.3, 0.2])])
def test_cooling_is_not_paid_for_again_in_the_pue_of_idle_nodes(folder, cooling_w, costs):
    cdu = {"name": "cdu", "role": "cooling", "declared_w": cooling_w}
    site = Site(folder, cdu, pue=1.2, price_per_kwh=3.6)
    site.node("n1")
    site.node("n2")
    site.add(Job("a", 0, 100))
    found = usage(site, 0, 100)
    assert [row.cost for row in (*found.rows, *found.unallocated)] == pytest.approx(costs)
    assert site.report("a").facility.cost == pytest.approx(costs[0])
    assert said(found) == ({("pue_exceeded", "warning")} if cooling_w > 800 else set())


def test_a_serving_run_has_the_energy_of_the_quarter_hours_with_no_token(folder):
    site = Site(folder, now=4000)
    tokens = counter("tokens", UNSTATED, quantity=WORK, labels=(("unit", "output_tokens"),))
    site.node("n1", span=(-70, 3700), more={tokens: lambda t: t.clip(0, 800) + t.clip(2800)})
    site.node("n2", span=(-70, 3700))
    site.add(Job("serving", 0, 3600, nodes=("n1", "n2")))
    [hour] = usage(site, 0, 3600).rows
    assert (hour.work["output_tokens"], hour.tokenless_j) == pytest.approx((1600, 4000 * 1800))
    halves = usage(site, 0, 900, 3600)
    assert [row.tokenless_j for row in halves.rows] == pytest.approx([0, 4000 * 1800])
    assert "| 2.000 kWh |\n" in markdown(halves, None)


def test_sleds_that_each_report_their_enclosure_are_named(folder):
    site = Site(folder)
    for node in "n1", "n2", "n3", "n4":
        bmc = power(device=node, labels=((SUPPLIES, "A" if node < "n3" else "B"),))
        AgentLife(folder, node).send({bmc: 2000}, -70, 170)
    found = usage(site, 0, 50, 100).findings
    assert [(each.code, each.severity, each.message[:5]) for each in found] == [
        ("meter_shared", "error", "n1,n2"),
        ("meter_shared", "error", "n3,n4"),
    ]


def test_counted_work_is_cut_in_time_and_never_shared_out(folder):
    site = Site(folder)
    tokens = counter("tokens", UNSTATED, quantity=WORK, labels=(("unit", "tokens"),))
    site.node("n1", more={tokens: lambda t: 10 * (t + 70)})
    site.add(Job("serving", 0, 150, work={"samples": 3}))
    site.add(Job("other", 120, 150))
    found = usage(site, 0, 40, 100, 150)
    assert [row.work for row in found.rows] == [{"tokens": 400}, {"tokens": 600}, {}, {}]
    assert found.rows[0].efficiency["joules_per_token"] == pytest.approx(200)
    assert said(found) == {("work_not_split", "info")}


def test_time_without_readings_is_said_and_not_made_up(folder):
    site = Site(folder, now=9000)
    site.node("n1", span=(-70, 100))
    site.node("n1", span=(3500, 3700))
    whole = usage(site, 0, 3650)
    assert whole.total_j == pytest.approx(250 * 2000)
    assert said(whole) == {("unmetered", "warning")}
    assert usage(site, 0, 110, 2000, 3490, 3650).total_j == pytest.approx(whole.total_j)
    assert ("incomplete", "error") in said(usage(site, 3600, 3800))
    site.add(Job("unseen", 10, 20, nodes=("n9",)))
    assert ("unmetered", "error") in said(usage(site, 0, 100))
    nothing = usage(site, 8000, 8100)
    assert (nothing.total_j, nothing.has_errors()) == (None, True)


def test_pruned_time_and_a_partial_boundary_are_said(folder):
    site, agent = Site(folder, now=1000), AgentLife(folder)
    for first in range(-100, 900, 100):
        agent.send({gpu(0): 300}, first, first + 99)
    [stream] = folder.all_streams()
    assert folder.prune(stream.key, (agent.stamp(150), agent.stamp(650)))
    found = usage(site, 0, 800)
    assert found.total_j == pytest.approx(300 * (199 + 200))
    assert said(found) >= {("pruned", "error"), ("partial", "warning")}


def test_embedded_runs_that_overlap_count_their_node_once(folder):
    site = Site(folder)
    for name, start, end, index in ("a", 0, 60, "0"), ("b", 40, 100, "1"):
        life = AgentLife(folder, run_id=name)
        opened = RunOpened(name=name, devices=["n1"], gpus=[index])
        marks = [
            Mark(run_id=name, at_ns=life.stamp(start), opened=opened),
            Mark(run_id=name, at_ns=life.stamp(end), closed=RunClosed()),
        ]
        curves = {power(): 2000} | {gpu(n): 300 for n in range(4)}
        life.send(curves, start, end, marks=marks, final=True)
    assert joules(usage(site, -50, 50, 150)) == pytest.approx({"a": 3e4, "b": 3e4, None: 1.4e5})
    # Of the 180 kJ by then it holds 30 and the other 25, also when it is asked about alone.
    alone = usage(site, -50, 90, spread=True, selection={"runs": ["a"]})
    assert joules(alone) == pytest.approx({"a": 1.8e5 * 30 / 55})


def test_an_imported_run_counts_with_its_own_readings(folder):
    backlog = ImportBacklog(recording(trace(power(device="n9"), 700, interval_s=0)))
    sink = StoreSink(folder, backlog.origin)
    for layout in backlog.layouts:
        sink.add_layout(layout)
    for batch in backlog.batches(0):
        sink.append(batch)
    rows = usage(Site(folder), -100, 30, 200).rows
    assert [row.energy_j for row in rows] == pytest.approx([21_000, 49_000])
    # The runs hold 220 kJ, and bear another 50 kJ in proportion.
    spread = usage(two_jobs(folder), 0, 100, spread=True, selection={"runs": ["a"]})
    assert joules(spread) == pytest.approx({"a": 5e4 * 270 / 220})


def test_labels_stay_text_and_the_csv_adds_up(folder):
    found = usage(two_jobs(folder), 0, 100, by=["user"])
    rows = list(csv.DictReader(io.StringIO(spreadsheet(found))))
    assert [(row["user"], row["unallocated"]) for row in rows] == [
        ("'=bo", "false"),
        ("ada", "false"),
        ("", "true"),
    ]
    assert sum(float(row["energy_j"]) for row in rows) == pytest.approx(2e5)
    assert "| ada | 1 | 13.89 Wh |" in markdown(found, None)
    folder.edit_run("a", Naming(labels={"user": "<b>"}))
    page = usage_page(usage(Site(folder), 0, 50, 100, by=["user"]), None)
    assert page.count("&lt;b&gt;") == 3


def unix_ns(text):
    return int(datetime.fromisoformat(text).timestamp()) * 10**9


@pytest.mark.parametrize(
    ("zone", "month", "first", "odd_day", "hours"),
    [
        ("Europe/Berlin", "2026-03", "2026-02-28T23:00Z", 29, 23),
        ("America/New_York", "2026-11", "2026-11-01T04:00Z", 1, 25),
        ("America/Santiago", "2026-09", "2026-09-01T04:00Z", 6, 23),
        ("Asia/Kathmandu", "2026-12", "2026-11-30T18:15Z", 5, 24),
    ],
)
def test_periods_follow_the_zone(zone, month, first, odd_day, hours):
    where = ZoneInfo(zone)
    window = periods.month_ns(month, where)
    assert window[0] == unix_ns(first)
    days = [(b - a) / 3.6e12 for a, b in pairwise(periods.edges_ns(*window, "day", where))]
    assert (days.pop(odd_day - 1), set(days)) == (hours, {24})
    for every, seconds in ("1h", 3600), ("15m", 900):
        edges = periods.edges_ns(window[0] - 1, window[1], every, where)
        assert {(b - a) / 1e9 for a, b in pairwise(edges[1:])} == {seconds}
    assert periods.edges_ns(window[0] - 5, window[1] + 5, "month", where)[1:3] == list(window)


@pytest.mark.parametrize(
    ("edges", "by", "message"),
    [((5, 5), [], "empty"), ((500, 600), [], "it is only"), ((0, 5), ["a b"], "no key")],
)
def test_bad_questions_are_refused(folder, edges, by, message):
    with pytest.raises(InputError, match=message):
        usage(Site(folder), *edges, by=by)
