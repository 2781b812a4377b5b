"""Runs across drift, wall-clock steps, restarts, reboots and lost connections."""

import runpy
from pathlib import Path

import pytest

from joulemesh_collector.pipeline.clocks.clock_mapping import Placer, node_wall_to_line
from joulemesh_collector.pipeline.clocks.timebase import Line
from joulemesh_collector.pipeline.query import stored
from joulemesh_collector.pipeline.runs.run_registry import RunBook
from joulemesh_collector.pipeline.storage import retention
from joulemesh_collector.pipeline.storage.outlook import Limits
from joulemesh_collector.store.interface import StoreError
from joulemesh_proto.v1 import runs_pb2
from joulemesh_proto.v1.marks_pb2 import Mark
from peers.builders.recordings import AgentLife, HandClock, findings, ns, power

RAMP = {power(): lambda t: 1000 + 2 * t}


def ramp_j(start, end):
    return 1000 * (end - start) + end**2 - start**2


class Collector(HandClock):
    """One boot of the collector's machine."""

    def __init__(self, store, at_s, wall_error_s=0):
        super().__init__(at_s)
        self._boot_s, self.wall_error_s, self._store = at_s - 20, wall_error_s, store
        self.restart()

    def now_ns(self):
        return ns(self.at_s) - ns(self._boot_s)

    def boot_id(self):
        return str(self._boot_s)

    def restart(self):
        self.line = Line(self._store, self)
        self.book = RunBook(self._store, self.line)

    def time(self, at_s):
        self.at_s = at_s
        return self.line.now_ns()

    def pings(self, life, *times):
        return [
            {
                "sent_ns": life.stamp(t - 1e-4),
                "received_ns": self.time(t),
                "answered_ns": self.time(t),
                "returned_ns": life.stamp(t + 1e-4),
                "epoch": self.line.epoch.id,
            }
            for t in times
        ]

    def step(self, at_s, wall_error_s):
        self.at_s = at_s - 1
        self.line.note_wall(self._store)
        self.at_s, self.wall_error_s = at_s, wall_error_s
        self.line.note_wall(self._store)

    def start(self, at_s):
        run = {"name": "job", "devices": ["n1"]}
        self.book.start(runs_pb2.StartRunRequest(run=run), self.time(at_s))

    def stop(self, at_s):
        self.book.stop(runs_pb2.StopRunRequest(run="job"), self.time(at_s))

    def report(self):
        request = self.book.resolve(runs_pb2.GetReportRequest(runs=["job"]))
        return stored.report(self._store, request, self.line.now_ns()).runs[0]


class Drifting(AgentLife):
    def stamp(self, seconds):
        return super().stamp(seconds * (1 + 200e-6))


@pytest.fixture
def collector(store):
    return Collector(store, -1000)


def job(collector, start=0, end=100):
    collector.start(start)
    collector.stop(end)
    return collector.report()


def clock_findings(run):
    return {key: severity for key, severity in findings(run).items() if "clock" in key[0]}


def assert_true(run, start=0, end=100, within_s=1e-5):
    assert run.duration_s == pytest.approx(end - start, abs=within_s)
    assert run.energy.total_j == pytest.approx(ramp_j(start, end), abs=1500 * within_s)


def wall_step(life, at_s, error_s):
    return [{"clock_ns": life.stamp(at_s), "wall_ns": ns(at_s + error_s)}]


def test_simulated_clocks_stay_within_their_bounds():
    benchmark = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/accuracy_clocks.py"))
    assert benchmark["main"](seed=1, scenarios=15)


def test_drift_and_a_restart_of_the_collector_change_nothing(store, collector):
    life = Drifting(store, pings=False)
    collector.start(0)
    before = collector.pings(life, -30, 0, 30)
    collector.restart()
    life.send(RAMP, -5, 105, exchanges=before + collector.pings(life, 70, 100))
    collector.stop(100)
    run = collector.report()
    assert_true(run)
    assert run.devices[0].clock_bound_s < 2e-4


@pytest.mark.parametrize("step_s", [-3600, 2.5])
@pytest.mark.parametrize("pings", [True, False])
def test_a_step_on_a_node_is_only_noted(store, collector, step_s, pings):
    life = AgentLife(store, pings=pings)
    life.send(RAMP, -5, 205, wall_pairs=wall_step(life, 50, step_s))
    run = job(collector)
    assert_true(run)
    assert clock_findings(run)["clock_step", "n1"] == "info"
    assert ("clock_step", "n1") not in findings(job(collector, 110, 200))


@pytest.mark.parametrize("step_s", [-3600, 2.5])
def test_a_step_on_the_collector_is_only_noted(store, collector, step_s):
    AgentLife(store).send(RAMP, -5, 105)
    collector.start(0)
    collector.step(50, step_s)
    collector.stop(100)
    run = collector.report()
    assert_true(run)
    assert clock_findings(run) == {("clock_step", None): "info"}


def test_a_step_outlasts_a_failed_write(store, collector, monkeypatch):
    def full(*_):
        raise StoreError("disk full")

    monkeypatch.setattr(store, "add_wall_pairs", full)
    with pytest.raises(StoreError):
        collector.step(50, 7)
    monkeypatch.undo()
    collector.time(51)
    collector.line.note_wall(store)
    assert store.epoch_wall_pairs(collector.line.epoch.id)[-1] == (ns(50), ns(57))


def test_each_life_of_a_rebooted_node_answers_for_its_own_time(store, collector):
    AgentLife(store, pings=False, boot_s=-90_000).send(RAMP, -80_000, -79_990)
    AgentLife(store).send(RAMP, 0, 40)
    AgentLife(store, boot_s=45, wall_error_s=-7200).send(RAMP, 60, 100)
    run = job(collector)
    assert_true(run)
    assert (run.devices[0].clock_bound_s < 2e-4, clock_findings(run)) == (True, {})


@pytest.mark.parametrize("wall_error_s", [-86_400, -4, 0, 4, 86_400])
@pytest.mark.parametrize("agent_restarts", [False, True])
def test_a_reboot_of_the_collector_is_bridged(store, collector, wall_error_s, agent_restarts):
    life = Drifting(store, pings=False, boot_id="b", wall_error_s=0)
    collector.start(0)
    life.send(RAMP, -5, 50, exchanges=collector.pings(life, -60, -30, 0, 30))
    rebooted = Collector(store, 68, wall_error_s)
    if agent_restarts:
        # Slewing moves its wall clock with its steady one.
        life = Drifting(store, pings=False, boot_id="b", wall_error_s=56 * 200e-6)
    life.send(RAMP, 51, 205, exchanges=rebooted.pings(life, 70, 100, 130, 160, 200))
    rebooted.time(90)
    assert_true(rebooted.report(), 0, 90)
    rebooted.stop(100)
    run = rebooted.report()
    assert_true(run)
    assert run.start == "2026-01-05T10:00:00.000Z"
    assert 40 * 500e-6 < run.devices[0].clock_bound_s < 0.1
    later = job(rebooted, 130, 200)
    assert_true(later, 130, 200)
    assert later.devices[0].clock_bound_s < 2e-4


@pytest.mark.parametrize("wall_error_s", [-86_400, 86_400])
@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_retention_leaves_the_witnesses_of_a_reboot(store, collector, wall_error_s):
    def live(name, server, first, last):
        life = Drifting(store, name, pings=False, boot_id=name, wall_error_s=first * 200e-6)
        pings = server.pings(life, *range(first, last, 2))
        life.send({power(device=name): 1}, first, last, exchanges=pings)

    life = Drifting(store, pings=False)
    for first in (-900, -600, -300, 0):
        live("n2", collector, first, first + 290)
    collector.start(0)
    collector.stop(100)
    rebooted = Collector(store, 348, wall_error_s)
    life.send(RAMP, -5, 350, exchanges=rebooted.pings(life, 350))
    for first in (350, 650, 950, 1250):
        live("n2", rebooted, first, first + 290)
    before = rebooted.report()
    assert before.devices[0].clock_bound_s is not None
    assert retention.prune(store, rebooted.time(9000), Limits(gb=1e-9)).forgotten == 4
    assert rebooted.report() == before


def test_another_agent_bridges_a_backlog_that_spans_a_reboot(store, collector):
    life, witness = AgentLife(store, pings=False), AgentLife(store, "n2", pings=False)
    collector.start(0)
    collector.stop(100)
    before = collector.pings(witness, 110)
    rebooted = Collector(store, 148, 5)
    life.send(RAMP, -5, 150, exchanges=rebooted.pings(life, 150))
    unbridged = rebooted.report()
    assert unbridged.devices[0].clock_bound_s is None
    assert clock_findings(unbridged) == {("clock_unaligned", "n1"): "warning"}
    witness.send({power(device="n2"): 1}, 0, 150, exchanges=before + rebooted.pings(witness, 150))
    run = rebooted.report()
    assert_true(run)
    assert run.devices[0].clock_bound_s == pytest.approx((150 + 40) * 500e-6, rel=0.02)


@pytest.mark.parametrize("of", [{"devices": ["n1"]}, {"runs": ["job"]}])
def test_a_window_that_ends_past_an_unbridged_reboot_has_no_bound(store, collector, of):
    life = AgentLife(store, pings=False)
    collector.start(0)
    life.send(RAMP, -5, 205, exchanges=collector.pings(life, 0, 30))
    collector.line.note_running(store)
    rebooted = Collector(store, 68)
    rebooted.stop(200)

    def bound_s(end_s):
        request = runs_pb2.GetReportRequest(start_ns=ns(10), end_ns=ns(end_s), **of)
        request = rebooted.book.resolve(request) if request.runs else request
        [run] = stored.report(store, request, rebooted.time(300)).runs
        return run.devices[0].clock_bound_s

    assert (bound_s(20) < 0.01, bound_s(100)) == (True, None)


def test_the_bound_grows_at_a_phase_edge_while_cut_off(store, collector):
    life = Drifting(store, pings=False)
    life.send(RAMP, -5, 1005, exchanges=collector.pings(life, 0, 1000))
    collector.start(0)
    for at_s, begins in ((400, True), (1000, False)):
        edge = runs_pb2.MarkRunRequest(run="job", phase={"name": "eval", "begins": begins})
        collector.book.mark(edge, collector.time(at_s))
    collector.stop(1000)
    run = collector.report()
    assert_true(run, 0, 1000)
    # The exchange 600 s later allows 500 ppm, of which the drift takes 200.
    assert run.devices[0].clock_bound_s == pytest.approx(600 * 300e-6, rel=0.01)


@pytest.mark.parametrize(
    ("boot_id", "boot_s", "borrows"), [("b", -5000, True), ("c", -5000, False), ("b", -60, False)]
)
def test_a_life_without_exchanges_borrows_from_the_same_boot(
    store, collector, boot_id, boot_s, borrows
):
    AgentLife(store, boot_id=boot_id, boot_s=boot_s, wall_error_s=2).send(RAMP, -50, -20)
    AgentLife(store, boot_id="b", pings=False, wall_error_s=2).send(RAMP, -5, 105)
    run = job(collector)
    assert_true(run, *((0, 100) if borrows else (-2, 98)))
    assert (("clock_unaligned", "n1") in findings(run)) != borrows
    assert run.devices[0].clock_bound_s == (pytest.approx(0.06, rel=0.01) if borrows else None)


def test_marks_of_a_stream_carry_its_bound_to_other_devices(store, collector):
    life, marker = AgentLife(store, pings=False), Drifting(store, "n2", pings=False, boot_s=-99)
    first = collector.pings(marker, -60, -30), collector.pings(life, 0)
    rebooted = Collector(store, 60, 9)
    life.send(RAMP, -5, 105, exchanges=first[1] + rebooted.pings(life, 100))
    marks = [
        Mark(run_id="r", at_ns=marker.stamp(0), opened={"name": "job", "devices": ["n1"]}),
        Mark(run_id="r", at_ns=marker.stamp(100), closed={}),
    ]
    exchanges = first[0] + rebooted.pings(marker, 300)
    marker.send({power(device="n2"): 1}, -5, 300, marks=marks, exchanges=exchanges)
    run = rebooted.report()
    assert_true(run)
    assert run.devices[0].clock_bound_s > 130 * 500e-6


def test_a_step_does_not_move_an_embedded_run(store, collector):
    life = AgentLife(store, run_id="r")
    marks = [
        Mark(run_id="r", at_ns=life.stamp(0), opened={"name": "job"}),
        Mark(run_id="r", at_ns=life.stamp(100), closed={}),
    ]
    life.send(RAMP, -1, 101, marks=marks, wall_pairs=wall_step(life, 50, -3600), final=True)
    run = collector.report()
    assert_true(run)
    assert run.start == "2026-01-05T10:00:00.000Z"
    assert clock_findings(run) == {("clock_step", "n1"): "info"}


@pytest.mark.parametrize(("wall_s", "true_s"), [(7220, 20), (3680, 80), (-300, 200)])
def test_a_nodes_wall_time_finds_its_place_on_the_line(store, collector, wall_s, true_s):
    life = AgentLife(store, wall_error_s=7200)
    life.send(RAMP, 0, 100, wall_pairs=wall_step(life, 50, 3600))
    AgentLife(store, boot_s=120, wall_error_s=-500).send(RAMP, 150, 250)
    assert abs(node_wall_to_line(store, "n1", ns(wall_s)) - ns(true_s)) < 1000
    assert Placer(store).from_node("n1", [ns(wall_s)])[ns(wall_s)].bound_s < 0.03
    assert node_wall_to_line(store, "n9", ns(wall_s)) is None
