"""Reports from a store that agents, imports and embedded runs have filled."""

import numpy as np
import pytest

from joulemesh_collector.analysis.report.build import build_report
from joulemesh_collector.pipeline.clocks.timebase import Line
from joulemesh_collector.pipeline.query import results, stored
from joulemesh_collector.pipeline.runs.importing import ImportBacklog
from joulemesh_collector.pipeline.runs.run_registry import RunBook, UnknownRunError
from joulemesh_collector.pipeline.storage.sink import StoreSink
from joulemesh_proto.v1 import runs_pb2
from joulemesh_proto.v1.marks_pb2 import Mark
from peers.builders import wire
from peers.builders.recordings import (
    AgentLife,
    HandClock,
    counter,
    findings,
    ns,
    power,
    recording,
    system,
    trace,
)

RAMP = {power(): lambda t: 100 + 2 * t}
FEED_A, FEED_B = (power(name, meter="pdu", feed=name) for name in "ab")


def ramp_j(start, end):
    return 100 * (end - start) + end**2 - start**2


@pytest.fixture
def clock():
    return HandClock(-10_000)


@pytest.fixture
def line(store, clock):
    return Line(store, clock)


@pytest.fixture
def book(store, line):
    return RunBook(store, line)


def add(book, start=0, end=100, devices=("n1",)):
    run = {"name": "job", "devices": devices}
    return book.add(runs_pb2.AddRunRequest(run=run, start_ns=ns(start), end_ns=ns(end))).id


def report(store, run_id, now_s=1000, **request):
    request = runs_pb2.GetReportRequest(runs=[run_id], **request)
    return stored.report(store, request, ns(now_s)).runs[0]


def awaited(store, run_id):
    return results.awaited_devices(store, runs_pb2.GetReportRequest(runs=[run_id]), ns(1000))


def split(run):
    return run.energy.measured_j, run.energy.estimated_j


def test_agents_with_wrong_clocks_are_aligned(store, book):
    AgentLife(store, "n1", wall_error_s=2.5).send(RAMP, -5, 105)
    second = AgentLife(store, "n2", boot_s=-77, wall_error_s=-3600)
    for first in range(-5, 105, 10):
        second.send({power(device="n2"): lambda t: 100 + 2 * t}, first, first + 9)
    run = report(store, add(book, 0.5, 99.25, ("n1", "n2")))
    assert split(run) == pytest.approx((2 * ramp_j(0.5, 99.25), 0))
    assert [device.clock_offset_s for device in run.devices] == pytest.approx(
        [2.5, -3600], abs=1e-6
    )
    assert all(0 < device.clock_bound_s < 0.01 for device in run.devices)
    assert (run.complete, findings(run)) == (True, {("no_interconnect", None): "warning"})


def test_without_exchanges_the_wall_clock_places_the_readings(store, book):
    AgentLife(store, pings=False, wall_error_s=2).send(RAMP, -5, 105)
    run = report(store, add(book))
    assert split(run) == pytest.approx((ramp_j(-2, 98), 0))
    assert run.devices[0].clock_bound_s is None
    assert findings(run) == {("clock_unaligned", "n1"): "warning"}


@pytest.mark.parametrize("final", [False, True])
def test_a_quick_restart_is_bridged_but_shows(store, book, final):
    AgentLife(store).send(RAMP, -5, 50, final=final)
    AgentLife(store).send(RAMP, 51, 105)
    run = report(store, add(book))
    assert split(run) == pytest.approx((ramp_j(0, 100), 0))
    assert (run.complete, findings(run)) == (False, {("agent_down", "n1"): "error"})


@pytest.mark.parametrize(
    ("before", "after", "estimated_j"),
    [
        pytest.param(1e6, 1e6, 0, id="the counter went on"),
        pytest.param(3000, -300 * 35, 4500, id="it restarted and passed its old value"),
    ],
)
def test_a_counter_across_a_reboot(store, book, before, after, estimated_j):
    AgentLife(store).send({counter(): lambda t: before + 300 * t}, -5, 20)
    AgentLife(store, boot_s=35).send({counter(): lambda t: after + 300 * t}, 80, 105)
    run = report(store, add(book))
    assert run.energy.estimated_j == pytest.approx(estimated_j, abs=1e-3)
    assert run.energy.total_j == pytest.approx(30_000 + after - before, abs=1e-3)
    assert run.energy.high_j > 30_000
    assert (run.complete, findings(run)["agent_down", "n1"]) == (False, "error")


@pytest.mark.parametrize(("final", "code"), [(False, "incomplete"), (True, "agent_down")])
def test_an_agent_that_ends_mid_run_is_named(store, book, final, code):
    AgentLife(store).send(RAMP, -5, 60, final=final)
    AgentLife(store, "n2").send({power(device="n2"): 100}, -5, 105)
    run_id = add(book, devices=("n1", "n2"))
    run = report(store, run_id)
    assert split(run) == pytest.approx((ramp_j(0, 60) + 10_000, 40 * 220))
    assert not run.complete
    assert findings(run) == {
        (code, "n1"): "error",
        ("gap", "n1"): "warning",
        ("no_interconnect", None): "warning",
    }
    assert awaited(store, run_id) == ([] if final else ["n1"])


def test_a_late_backlog_completes_the_report(store, book):
    agent, run_id = AgentLife(store), add(book)
    agent.send(RAMP, -5, 60)
    assert not report(store, run_id).complete
    agent.send(RAMP, 61, 105)
    run = report(store, run_id)
    assert (split(run), run.complete) == (pytest.approx((ramp_j(0, 100), 0)), True)


@pytest.mark.parametrize("damaged", [False, True])
def test_lost_batches_spoil_only_the_runs_that_they_touch(store, book, damaged):
    agent = AgentLife(store)
    agent.send(RAMP, -5, 30)
    if damaged:
        agent.send(RAMP, 31, 49, columns=b"torn")
    else:
        agent.lose(2)
    agent.send(RAMP, 50, 105)
    run = report(store, add(book))
    assert (run.energy.estimated_j, run.complete) == (pytest.approx(ramp_j(30, 50)), False)
    assert "n1" in next(each.message for each in run.findings if each.code == "lost_batches")
    assert report(store, add(book, 60, 100)).complete


def test_an_unknown_device_is_named(store, book):
    AgentLife(store).send(RAMP, -5, 105)
    run = report(store, add(book, devices=("n1", "n9")))
    assert (run.complete, run.energy.boundary) == (False, "partial")
    assert findings(run)["unknown_device", "n9"] == "error"


def test_a_declared_switch_is_not_waited_for(store, book):
    AgentLife(store).send(RAMP, -5, 105)
    described = system({"name": "leaf", "role": "switch", "declared_w": 50}).to_json()
    run = report(store, add(book), system_json=described)
    assert (run.complete, run.energy.total_j) == (True, pytest.approx(ramp_j(0, 100) + 5000))


def test_a_failing_source_is_no_zero_and_an_older_agents_words_are_withheld(store, book):
    AgentLife(store).send({power(): np.nan}, -5, 105, problem="ipmitool -P hunter2")
    run = report(store, add(book))
    assert "hunter2" not in str(run)
    assert run.energy is None
    assert findings(run) == {("no_meter", None): "error", ("source_error", "n1"): "warning"}


@pytest.mark.parametrize(("first_until", "second_from"), [(105, -4), (51, 50)])
def test_two_agents_of_one_name_are_flagged(store, book, first_until, second_from):
    AgentLife(store).send(RAMP, -5, first_until, final=True)
    AgentLife(store, boot_s=-99).send(RAMP, second_from, 105)
    assert findings(report(store, add(book))) == {("duplicate_agent", "n1"): "error"}


@pytest.mark.parametrize(
    ("last_s", "joules", "severity"),
    [(105, (100_000, 0), None), (-600, (40_000, 40_000), "error"), (-7200, (40_000, 0), "warning")],
)
def test_a_feed_whose_agent_is_gone_never_vanishes_silently(store, book, last_s, joules, severity):
    AgentLife(store, "pdu-a").send({FEED_A: 400}, -5, 105)
    AgentLife(store, "pdu-b", boot_s=-9000).send({FEED_B: 600}, last_s - 110, last_s)
    run = report(store, add(book))
    assert split(run) == pytest.approx(joules)
    assert findings(run).get(("feed_missing", "n1")) == severity


@pytest.mark.parametrize("lost", ["its first batches", "a whole start", "its last batches"])
def test_a_poller_s_loss_counts_although_another_agent_reads_the_node(store, book, lost):
    AgentLife(store).send({power("gpu0", boundary="gpu", part="gpu0"): 300}, -5, 105)
    poller = AgentLife(store, "poller", boot_s=-9000, generation=1)
    if lost == "its last batches":
        poller.send({power(): 1000}, -7300, -7200)
    poller.bury(2000)
    if lost != "its first batches":
        poller = AgentLife(store, "poller", boot_s=-9000, generation=2)
    poller.send({power(): 1000}, 500, 600)
    run = report(store, add(book))
    assert (run.complete, findings(run).get(("lost_batches", "n1"))) == (False, "error")


def test_a_poller_that_came_after_the_run_is_not_missed_whatever_it_lost_since(store, book):
    AgentLife(store).send(RAMP, -5, 105)
    poller = AgentLife(store, "poller", generation=1)
    poller.send({power("bmc"): 1000}, 500, 600)
    poller.bury(5)
    AgentLife(store, "poller", generation=2).bury(5)
    AgentLife(store, "poller", generation=3).send({power("bmc"): 1000}, 800, 900)
    run = report(store, add(book))
    assert (run.complete, run.findings) == (True, [])


@pytest.mark.parametrize(
    ("tries_s", "told"),
    [([-90, -60], False), ([-60, -5], True), ([-60, 160], True), ([104], True), ([160], False)],
)
def test_a_second_agent_that_was_refused_around_the_run_is_named(store, book, tries_s, told):
    AgentLife(store).send(RAMP, -5, 105)
    for agent in ("n1", "n2"):
        key = store.open_stream(wire.origin(f"second {agent}", agent)).key
        for at_s in tries_s:
            store.note_refusal(key, ns(at_s))
    expected = {("agent_refused", "n1"): "warning"} if told else {}
    assert findings(report(store, add(book))) == expected


def test_a_supply_pulled_before_the_run_is_no_missing_feed(store, book):
    agent = AgentLife(store)
    agent.send({FEED_A: 500, FEED_B: 500}, -50, -20)
    agent.send({FEED_A: 1000}, -19, 105)
    run = report(store, add(book))
    assert (split(run), run.findings) == (pytest.approx((100_000, 0)), [])


@pytest.mark.parametrize("read", ["last_batch", "batches"])
def test_a_layout_may_arrive_while_a_report_is_made(store, book, monkeypatch, read):
    agent, run_id, original = AgentLife(store), add(book), getattr(store, read)
    agent.send({power(): 100}, -5, 98)

    def deliver_first(*arguments):
        agent.send({power(): 100, counter(): np.nan}, 99, 99)
        return original(*arguments)

    monkeypatch.setattr(store, read, deliver_first)
    assert findings(report(store, run_id)) == {("incomplete", "n1"): "error"}


def test_runs_are_added_by_the_wall_clock_of_their_day(store, clock, line, book):
    AgentLife(store).send(RAMP, -5, 205)
    for clock.at_s, clock.wall_error_s in ((110, 0), (111, 3600)):
        line.note_wall(store)
    before, after = report(store, add(book, 0, 100)), report(store, add(book, 3720, 3800))
    assert (before.energy.total_j, before.start) == (
        pytest.approx(20_000),
        "2026-01-05T10:00:00.000Z",
    )
    assert after.energy.total_j == pytest.approx(ramp_j(120, 200))
    assert after.start == "2026-01-05T11:02:00.000Z"
    assert report(store, add(book, 100, 3720)).duration_s == pytest.approx(20)


def test_a_wall_step_does_not_stretch_an_open_run(store, clock, line, book):
    AgentLife(store).send(RAMP, -5, 105)
    clock.at_s = 0
    opened = runs_pb2.StartRunRequest(run={"name": "job", "devices": ["n1"]})
    run_id = book.start(opened, line.now_ns()).id
    clock.at_s, clock.wall_error_s = 50, -3600
    line.note_wall(store)
    so_far = report(store, run_id, now_s=50)
    assert (so_far.energy.total_j, so_far.complete) == (pytest.approx(ramp_j(0, 50)), False)
    clock.at_s = 100
    book.stop(runs_pb2.StopRunRequest(run="job", work={"tokens": 40_000}), line.now_ns())
    assert report(store, run_id).efficiency["tokens_per_joule"] == pytest.approx(2)
    tail = report(store, run_id, last_s=10)
    assert (tail.energy.total_j, tail.work) == (pytest.approx(ramp_j(90, 100)), {})


def test_an_unknown_run_is_named(book):
    with pytest.raises(UnknownRunError, match="'nope'"):
        book.find("nope")


def test_imported_runs_that_overlap_keep_their_own_readings(store, book):
    AgentLife(store).send({power(): 7}, -5, 105)
    recordings = {
        watts: recording(trace(power(), watts, interval_s=0, source="n1.txt"), id=f"r{watts}")
        for watts in (500, 900)
    }
    for each in [*recordings.values()] * 2:
        backlog = ImportBacklog(each)
        sink = StoreSink(store, backlog.origin)
        for layout in backlog.layouts:
            sink.add_layout(layout)
        for batch in backlog.batches(0):
            sink.append(batch)
    for watts, each in recordings.items():
        run = report(store, each.run.id)
        assert run.energy.total_j == pytest.approx(100 * watts)
        assert [run] == build_report([each]).runs
    assert report(store, add(book)).energy.total_j == pytest.approx(700)


@pytest.mark.parametrize("stopped_later", [False, True])
def test_a_killed_embedded_run_ends_with_its_last_reading(store, book, stopped_later):
    AgentLife(store, run_id="other").send({power(): 7}, -5, 105)
    recorder = AgentLife(store, run_id="mine")
    opened = Mark(run_id="mine", at_ns=recorder.stamp(0), opened={"name": "job"})
    recorder.send(RAMP, -1, 40, marks=[opened])
    if stopped_later:
        book.stop(runs_pb2.StopRunRequest(run="mine"), ns(900))
    run = report(store, "mine")
    assert (run.duration_s, *split(run)) == pytest.approx((40, ramp_j(0, 40), 0))
    assert not run.complete
    assert {("agent_down", "n1"), ("run_abandoned", None)} <= set(findings(run))
