"""Runs across collectors that serve one store side by side, each on clocks of its own."""

import pickle
import random

import pytest

from joulemesh_collector.pipeline.clocks.clock_mapping import node_wall_to_line
from joulemesh_collector.pipeline.clocks.epochs import HomeLine
from joulemesh_collector.pipeline.clocks.peer_exchanges import TieLog
from joulemesh_collector.pipeline.clocks.timebase import Line
from joulemesh_collector.pipeline.query import results, stored
from joulemesh_collector.pipeline.runs.run_registry import RunBook
from joulemesh_collector.pipeline.storage import retention
from joulemesh_collector.pipeline.storage.outlook import Limits
from joulemesh_proto.v1 import ingest_pb2, runs_pb2
from peers.builders.recordings import AgentLife, HandClock, findings, ns, power

RAMP = {power(): lambda t: 1000 + 2 * t}


class Machine(HandClock):
    """A collector whose clocks both run `drift` fast, as ntpd's slewing would have them."""

    def __init__(self, store, wall_error_s=0, drift=0.0, at_s=-1000):
        super().__init__(at_s)
        self.wall_error_s, self._drift, self._store = wall_error_s, drift, store
        self._boot_s = at_s - random.uniform(10, 10**6)
        self.line = Line(store, self)
        self.book, self.id = RunBook(store, self.line), self.line.epoch.id
        self._log = TieLog(store, self.id)

    def now_ns(self):
        return ns(self.at_s * (1 + self._drift)) - ns(self._boot_s)

    def wall_ns(self):
        return ns(self.at_s * (1 + self._drift) + self.wall_error_s)

    def boot_id(self):
        return str(self._boot_s)

    def stamp(self, at_s):
        self.at_s = at_s
        return self.line.now_ns()

    def answers(self, asker, times, there_s=1e-4, back_s=1e-4):
        return [
            ingest_pb2.Exchange(
                sent_ns=asker.stamp(t - there_s),
                received_ns=self.stamp(t),
                answered_ns=self.stamp(t),
                returned_ns=asker.stamp(t + back_s),
                epoch=self.id,
            )
            for t in times
        ]

    def tie(self, peer, times=range(-100, 110, 10), **delays):
        self._log.add(peer.answers(self, times, **delays))

    def start(self, at_s, name="job"):
        run = {"name": name, "devices": ["n1"]}
        self.book.start(runs_pb2.StartRunRequest(run=run), self.stamp(at_s))

    def stop(self, at_s, name="job"):
        self.book.stop(runs_pb2.StopRunRequest(run=name), self.stamp(at_s))

    def report(self, at_s=110):
        request = self.book.resolve(runs_pb2.GetReportRequest(runs=["job"]))
        now_ns = pickle.loads(pickle.dumps(self.stamp(at_s)))  # As it reaches a worker process.
        return stored.report(self._store, request, now_ns).runs[0]


@pytest.fixture
def three(store):
    return Machine(store), Machine(store, 3600, 200e-6), Machine(store, -7, -150e-6)


def deliver(store, *visits):
    """n1's ramp, with exchanges at these collectors and times."""
    life = AgentLife(store, pings=False)
    exchanges = [each for machine, times in visits for each in machine.answers(life, times)]
    life.send(RAMP, -5, 115, exchanges=exchanges)


def assert_true(run, start=0, end=100, within_s=1e-4):
    assert run.duration_s == pytest.approx(end - start, abs=within_s)
    true_j = 1000 * (end - start) + end**2 - start**2
    assert run.energy.total_j == pytest.approx(true_j, abs=1500 * within_s)


@pytest.mark.parametrize("asks", ["the opener", "the others"])
def test_one_opens_a_run_one_has_its_agent_and_one_closes_it(store, three, asks):
    a, b, c = three
    for other in b, c:
        a.tie(other) if asks == "the opener" else other.tie(a)
    deliver(store, (c, [-30, 0, 50, 100]))
    a.start(0)
    assert_true(b.report(50), 0, 50)
    b.stop(100)
    run = c.report()
    assert run == a.report() == b.report()
    assert_true(run)
    assert (run.start, run.complete) == ("2026-01-05T10:00:00.000Z", True)
    # 0.1 ms each for the agent's ping, its collector's tie, and that of the closing one.
    assert 3e-4 < run.devices[0].clock_bound_s < 4.5e-4
    assert not [code for code, _ in findings(run) if "clock" in code]


def test_a_third_collector_ties_two_that_never_met(store, three):
    a, b, c = three
    a.tie(b)
    c.tie(b)
    deliver(store, (c, [0, 100]))
    a.start(0)
    c.stop(100)
    run = b.report()
    assert_true(run)
    assert 5e-4 < run.devices[0].clock_bound_s < 7e-4


def test_the_bound_grows_once_the_opening_collector_is_dead(store, three):
    a, b, _ = three
    a.tie(b, range(-100, 30, 10))
    deliver(store, (a, [-30, 0]), (b, [25, 55, 100]))
    a.start(0)
    b.stop(100)
    run = b.report()
    assert_true(run)
    # 80 s at 500 ppm beside the 200 that were fitted, for the edge and for the readings.
    assert run.devices[0].clock_bound_s == pytest.approx(2 * 80 * 700e-6, rel=0.2)


@pytest.mark.parametrize("goes_back", [False, True])
def test_an_agent_that_met_both_ties_them_and_they_go_on_drifting(store, three, goes_back):
    a, b, _ = three
    witness = AgentLife(store, "n2", pings=False)
    exchanges = a.answers(witness, [-931, -901]) + b.answers(witness, [-900])
    exchanges += a.answers(witness, [-870] * goes_back)
    witness.send({power(device="n2"): 1}, -940, -860, exchanges=exchanges)
    deliver(store, (b, [0, 100]))
    a.start(0)
    b.stop(100)
    run = a.report()
    # By 200 ppm, the lines have moved 0.2 s apart since.
    assert_true(run, within_s=0.21)
    assert 0.2 < run.devices[0].clock_bound_s < 1.1


def test_a_late_tie_corrects_a_stored_result(store, three):
    a, _, c = three
    deliver(store, (c, [0, 100]))
    a.start(0)
    a.stop(100)
    asked = runs_pb2.GetReportRequest(runs=store.run_ids())
    assert_true(results.report(store, asked, a.stamp(110)).runs[0], 7, 107, within_s=0.2)
    assert store.result(asked.runs[0])
    a.tie(c)
    assert_true(results.report(store, asked, a.stamp(110)).runs[0], 0, 100, within_s=0.2)


def test_collectors_that_nothing_ties_give_a_finding_and_no_bound(store, three):
    a, _, c = three
    deliver(store, (c, [0, 100]))
    a.start(0)
    a.stop(100)
    run = a.report()
    assert_true(run, 7, 107, within_s=0.2)
    [said] = [each for each in run.findings if each.code == "clock_unaligned"]
    assert (said.severity, "`peers`" in said.message) == ("warning", True)
    assert run.devices[0].clock_bound_s is None


@pytest.mark.parametrize("seed", range(10))
def test_a_tie_holds_the_truth_however_lopsided_its_pings(store, seed):
    chance = random.Random(seed)
    a, b = (Machine(store, chance.uniform(-1e5, 1e5), chance.uniform(-2e-4, 2e-4)) for _ in "ab")
    for at_s in sorted(chance.uniform(0, 2000) for _ in range(40)):
        asker, peer = chance.sample([a, b], 2)
        asker.tie(peer, [at_s], there_s=chance.uniform(0, 0.01), back_s=chance.uniform(0, 1e-4))
    home = HomeLine(store, a.id)
    for at_s in range(-500, 2500, 7):
        shift_ns, bound_s = home.bridge_at(b.stamp(at_s))
        assert abs(b.stamp(at_s) + shift_ns - a.stamp(at_s)) <= bound_s * 1e9 < 10**9


def test_each_collector_keeps_its_own_wall_clock(store, three):
    a, b, c = three
    a.tie(b)
    a.tie(c)
    deliver(store, (b, [0, 100]))
    for at_s, c.wall_error_s in (-51, -7), (-50, 500):
        c.stamp(at_s)
        c.line.note_wall(store)
    run = {"name": "job", "devices": ["n1"]}
    a.stamp(105)
    a.book.add(runs_pb2.AddRunRequest(run=run, start_ns=ns(0), end_ns=ns(100)))
    assert_true(b.report())
    assert b.report().start == "2026-01-05T10:00:00.000Z"
    b.book.add(runs_pb2.AddRunRequest(run=run, start_ns=ns(3610.002), end_ns=ns(3620.004)))
    assert_true(a.report(), 10, 20, within_s=0.003)


def test_a_nodes_wall_time_names_the_line_that_it_is_on(store, three):
    _, b, c = three
    deliver(store, (c, [0, 100]))
    line_ns = node_wall_to_line(store, "n1", ns(40), b.id)
    assert (line_ns.epoch, abs(line_ns - c.stamp(40)) < 10**4) == (c.id, True)


@pytest.mark.parametrize(("start_s", "shares"), [(90, True), (101, False)])
def test_runs_of_two_collectors_are_seen_to_share_a_device(store, three, start_s, shares):
    a, b, _ = three
    a.tie(b)
    deliver(store, (a, [0, 100]))
    a.start(0)
    b.start(start_s, "other")
    a.stop(100)
    b.stop(105, "other")
    assert (("shared_device", "n1") in findings(a.report())) == shares


def test_a_preflight_looks_at_the_present_of_the_collector_that_is_asked(store, three):
    a, b, c = three
    a.tie(b)
    a.tie(c)
    b.tie(c)
    deliver(store, (a, [0, 100]))
    request = runs_pb2.GetReportRequest(devices=["n1"], last_s=1)
    for machine in three:
        assert results.awaited_devices(store, request, machine.stamp(114)) == []
        assert results.awaited_devices(store, request, machine.stamp(116)) == ["n1"]


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_retention_thins_the_ties_and_leaves_what_a_run_rests_on(store, three):
    a, b, _ = three
    a.tie(b, range(-900, -500, 10))
    for first, last in (-500, 5000), (5000, 9000):
        TieLog(store, a.id).add(b.answers(a, range(first, last, 10)))
    deliver(store, (b, [0, 100]))
    a.start(0)
    b.stop(100)
    before, exchanges = a.report(), store.usage().exchanges
    retention.prune(store, b.stamp(9000), Limits(gb=1e-9))
    assert store.usage().exchanges < exchanges - 300
    assert a.report() == before
