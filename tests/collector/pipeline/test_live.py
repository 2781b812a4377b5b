"""The live state of a store whose readings follow formulas."""

from contextlib import ExitStack, closing

import pytest

from joulemesh_agent.recorder import Recorder, new_origin
from joulemesh_collector.model.live import Missing
from joulemesh_collector.model.system import System
from joulemesh_collector.pipeline.live import devices, dismissals
from joulemesh_collector.pipeline.live.watch import Watch
from joulemesh_collector.pipeline.storage import retention
from joulemesh_collector.pipeline.storage.outlook import Limits, note_size
from joulemesh_collector.pipeline.storage.sink import StoreSink
from joulemesh_collector.store import open_store
from joulemesh_collector.store.interface import StoreError
from joulemesh_collector.store.location import servers_at
from joulemesh_proto.v1 import marks_pb2, runs_pb2
from peers.builders import wire
from peers.builders.calibrations import cited
from peers.builders.recordings import AgentLife, counter, gpu, ns, power, system
from peers.builders.watching import Rig
from peers.servers.clickhouse import ClickHouse
from peers.servers.delivery import opened, until
from peers.servers.scraping import values

TOKENS = counter("served", "unstated", quantity="work", labels=(("unit", "tokens"),))
NODE = {power(): lambda t: 100 + 2 * t, gpu(0): 60, TOKENS: lambda t: 50 * (t + 100)}
LAG_S = 2
"""Twice the interval of these sources."""


def ramp_j(start, end):
    return 100 * (end - start) + end**2 - start**2


@pytest.fixture
def rig(tmp_path):
    with opened(tmp_path) as store:
        yield Rig(store)


def test_a_device_counts_once_and_its_stretches_add_up(rig):
    life = AgentLife(rig.store)
    life.send(NODE, 0, 20)
    rig.watch(20)
    assert rig.joules() == {"n1": 0}
    for end in (30, 40, 50):
        life.send(NODE, end - 9, end)
        rig.look(end)
        state = rig.look(end + 1)
        assert rig.joules() == {"n1": pytest.approx(ramp_j(20 - LAG_S, end - LAG_S))}
    assert state.total.by_role_w == {"node": pytest.approx(ramp_j(43, 48) / 5)}
    assert 'watts{boundary="wall",device="n1",role="node",simulated="false"}' in rig.page


def test_a_calibration_corrects_power_energy_and_history(rig):
    life, node = AgentLife(rig.store), {power(): 800}
    life.send(node, 0, 20)
    rig.with_history = True
    rig.watch(20, system({"name": "n1"} | cited()))
    life.send(node, 21, 40)
    state = rig.look(40)
    assert rig.watts() == {"n1": pytest.approx(930)}
    assert rig.joules() == {"n1": pytest.approx(930 * 20)}
    assert state.history.power_w[-1] == pytest.approx(930)


def test_a_silent_device_has_no_power_and_its_backlog_counts_when_it_comes(rig):
    life = AgentLife(rig.store)
    life.send(NODE, 0, 20)
    rig.watch(20)
    (agent,) = rig.look(500).agents
    assert (agent.state, agent.behind_s) == ("silent", pytest.approx(480))
    assert (rig.watts(), rig.joules()) == ({}, {"n1": 0})
    assert values(rig.page, "agent_up") == [0]
    life.send(NODE, 21, 510)
    rig.look(510)
    assert rig.joules() == {"n1": pytest.approx(ramp_j(18, 508))}


@pytest.mark.parametrize(("at_s", "state"), [(170, "live"), (190, "silent")])
def test_a_flushed_agent_is_silent_only_after_three_of_its_own_batches(rig, at_s, state):
    rig.at(0)
    sink = StoreSink(rig.store, new_origin("n1", rig.clock))
    with Recorder("n1", [], sink, rig.clock, batch_s=60) as recorder:
        recorder.flush()
        until(lambda: any(each.last_ns is not None for each in rig.store.all_streams()))
        assert [agent.state for agent in rig.watch(at_s).agents] == [state]


def test_time_without_readings_adds_nothing(rig):
    life = AgentLife(rig.store)
    life.send({power(): 100}, 0, 20)
    rig.watch(20)
    life.send({power(): 100}, 21, 30, final=True)
    assert rig.look(31).agents[0].state == "stopped"
    assert (rig.watts(), rig.joules()) == ({}, {"n1": pytest.approx(1200)})
    AgentLife(rig.store).send({power(): 100}, 200, 222)
    rig.look(222)
    assert rig.joules() == {"n1": pytest.approx(1200 + 2000)}


def test_a_device_without_a_meter_is_absent(rig):
    AgentLife(rig.store).send({TOKENS: 5}, 0, 20, problem="the BMC refuses")
    rig.watch(20)
    assert (rig.watts(), rig.joules()) == ({}, {})
    assert values(rig.page, "source_failing", "source") == {"meter": 1}


def test_a_rack_or_its_trays_count_and_never_both(rig):
    curves = {name: {power(device=name): w} for name, w in {"r": 330, "n1": 100, "n2": 200}.items()}
    lives = {name: AgentLife(rig.store, name) for name in curves}

    def send(names, first, last):
        for name in names:
            lives[name].send(curves[name], first, last)

    send(curves, 0, 20)
    state = rig.watch(20, system({"name": "r", "contains": "n[1-2]"}))
    assert state.total.by_role_w == {"rack": pytest.approx(330)}
    assert values(rig.page, "device_uncounted_power_watts", "device") == {"n1": 100, "n2": 200}
    send(["n1", "n2"], 21, 30)
    rig.look(30)
    assert rig.joules() == {"r": 0}
    send(["r"], 21, 30)
    rig.look(30)
    assert rig.joules() == {"r": pytest.approx(3300)}
    send(["n1", "n2"], 31, 330)
    rig.look(330)
    assert rig.watts() == {"n1": pytest.approx(100), "n2": pytest.approx(200)}
    assert rig.joules() == pytest.approx({"r": 3300, "n1": 30_000, "n2": 60_000})


def test_a_run_is_the_sum_of_its_stretches_whatever_its_phases(rig):
    life = AgentLife(rig.store)
    life.send(NODE, 0, 20)
    rig.watch(20)
    rig.start(25, gpus=["0"])
    assert rig.look(26).runs[0].watched.energy_j is None
    assert "joulemesh_run" not in rig.page
    for at_s, begins in ((27, True), (29, False)):
        rig.mark(at_s, phase=marks_pb2.PhaseEdge(name="performance", begins=begins))
    for end in (30, 40, 50):
        life.send(NODE, end - 9, end)
        (run,) = rig.look(end).runs
    assert run.watched.energy_j == pytest.approx(run.so_far.energy_j)
    assert (run.so_far.energy_j, run.so_far.own_gpus_j) == pytest.approx((ramp_j(25, 48), 60 * 23))
    assert (run.power_w, run.coverage) == pytest.approx((ramp_j(43, 48) / 5, 1))
    assert (run.power_over_s, run.age_s) == pytest.approx((5, LAG_S))
    assert values(rig.page, "run_work_total", "unit") == {"tokens": pytest.approx(50 * 23)}

    rig.book.stop(runs_pb2.StopRunRequest(run="serve"), rig.at(55))
    life.send(NODE, 51, 70)
    (run,) = rig.look(70).runs
    assert (run.open, run.power_w, run.watched.energy_j) == (
        False,
        None,
        pytest.approx(ramp_j(25, 55)),
    )
    assert rig.look(400).runs == []


def test_after_a_restart_counters_hold_nothing_old_and_the_total_does(rig):
    life = AgentLife(rig.store)
    rig.start(10)
    life.send(NODE, 0, 100)
    rig.watch(100)
    life.send(NODE, 101, 110)
    (run,) = rig.look(110).runs
    assert values(rig.page, "run_energy_joules_total") == [pytest.approx(ramp_j(98, 108))]
    assert values(rig.page, "run_so_far_joules") == [pytest.approx(ramp_j(10, 108))]
    assert (run.watched.work, run.so_far.work) == (
        {"tokens": pytest.approx(500)},
        {"tokens": pytest.approx(4900)},
    )


def test_a_total_over_readings_that_retention_took_is_absent(rig):
    life = AgentLife(rig.store)
    rig.start(10)
    for at in range(0, 2000, 200):
        life.send(NODE, at, at + 199)
    assert retention.prune(rig.store, rig.at(2000), Limits(gb=1e-9, open_days=0.001)).removed
    rig.watch(2000)
    life.send(NODE, 2000, 2010)
    assert rig.look(2010).runs[0].so_far is None
    assert values(rig.page, "run_energy_joules_total") == [pytest.approx(ramp_j(1997, 2008))]


def test_the_stores_growth_tells_how_long_its_room_lasts(rig):
    life, size = AgentLife(rig.store), rig.store.room().used_bytes
    limits = Limits(gb=(size + 10**6) / 1e9, reserve_gb=0)
    note_size(rig.store, limits, rig.at(0))
    life.send(NODE, 0, 3000)
    note_size(rig.store, limits, rig.at(3000))
    grown = rig.store.room().used_bytes - size
    rig.watch(3000)
    rig.look(3000)
    assert values(rig.page, "store_growth_bytes_per_second") == [pytest.approx(grown / 3000, 1e-3)]
    assert values(rig.page, "store_left_seconds") == [pytest.approx((1e6 / grown - 1) * 3000, 0.01)]


def test_after_hours_unwatched_counters_skip_and_the_total_does_not(rig):
    life = AgentLife(rig.store)
    life.send({power(): 100}, 0, 20)
    rig.watch(20)
    rig.start(20)
    life.send({power(): 100}, 21, 32)
    rig.look(32)
    life.send({power(): 100}, 33, 7202)
    (run,) = rig.look(7202).runs
    assert (run.watched.energy_j, run.so_far.energy_j) == pytest.approx((1000, 718_000))
    assert rig.joules() == {"n1": pytest.approx(1200)}


def test_marked_work_replaces_counted_work_and_never_lowers_it(rig):
    life = AgentLife(rig.store)
    life.send(NODE, 0, 20)
    rig.watch(20)
    rig.start(20)
    life.send(NODE, 21, 32)
    rig.look(32)
    for at_s, shown in ((33, 500), (34, 800)):
        rig.mark(at_s, work=marks_pb2.WorkDone(amounts={"tokens": 400}))
        assert rig.look(at_s).runs[0].watched.work == {"tokens": pytest.approx(shown)}


def test_a_node_that_stays_away_shows_in_the_coverage(rig):
    here, away = AgentLife(rig.store), AgentLife(rig.store, "n2")
    here.send({power(): 100}, 0, 20)
    away.send({power(device="n2"): 100}, 0, 10)
    rig.watch(20)
    name = 'a"b\\\n} 1'
    rig.start(200, name, ["n1", "n2"])
    here.send({power(): 100}, 21, 302)
    (run,) = rig.look(302).runs
    assert (run.boundary, run.coverage) == ("partial", pytest.approx(0.5))
    assert values(rig.page, "run_energy_joules_total", "run") == {name: pytest.approx(10_000)}


def test_time_spent_waiting_for_a_silent_agent_is_not_called_measured(rig):
    here, away = AgentLife(rig.store), AgentLife(rig.store, "n2")
    rig.start(0, devices=["n1", "n2"])
    here.send({power(): 100}, -5, 100)
    for span in ((-5, 50), (51, 52)):
        away.send({power(device="n2"): 100}, *span)
    (run,) = rig.watch(100).runs
    assert (run.agents_down, run.coverage) == ("n2", pytest.approx((100 + 50) / 200))
    away.send({power(device="n2"): 100}, 53, 100)
    (run,) = rig.look(101).runs
    assert (run.agents_down, run.coverage) == ("", pytest.approx(1))


def test_the_total_is_partial_for_as_long_as_a_second_agent_is_refused(rig):
    life = AgentLife(rig.store)
    life.send(NODE, 0, 20)
    rig.store.note_refusal(rig.store.open_stream(wire.origin("second", "n1")).key, rig.at(18))
    total = rig.watch(20).total
    assert (total.boundary, total.refused_agents) == ("partial", "n1")
    assert values(rig.page, "agent_second_refused") == [1]
    life.send(NODE, 21, 60)
    total = rig.look(60).total
    assert (total.boundary, total.refused_agents) == ("system", "")


@pytest.mark.parametrize("same_start", [True, False])
def test_a_dismissed_agent_stays_away_over_a_restart_until_it_delivers(rig, same_start):
    here, gone = AgentLife(rig.store), AgentLife(rig.store, "n2")
    here.send({power(): 100}, 0, 200)
    gone.send({power(device="n2"): 100}, 0, 10)
    assert rig.watch(200).total.boundary == "partial"
    dismissals.dismiss(rig.store, ["n2"])
    state = rig.watch(201)
    assert ([each.name for each in state.agents], state.total.boundary) == (["n1"], "system")
    described = rig.watch(201, system({"name": "n2"}))
    assert described.total.missing == [Missing("no_agent", 1, "n2")]
    # Only the start of its backlog has come, which is older than the dismissal.
    (gone if same_start else AgentLife(rig.store, "n2")).send({power(device="n2"): 100}, 11, 20)
    state = rig.look(202)
    assert [each.name for each in state.agents] == ["n1", "n2"]
    assert state.total.missing == [Missing("agent_down", 1, "n2")]


def test_a_look_that_fails_half_way_counts_nothing_twice(rig, monkeypatch):
    def fail(*_, **__):
        raise StoreError("it is locked")

    life = AgentLife(rig.store)
    life.send(NODE, 0, 20)
    rig.watch(20)
    rig.start(20)
    life.send(NODE, 21, 30)
    with monkeypatch.context() as patch:
        patch.setattr(rig.store, "runs_near", fail)
        with pytest.raises(StoreError):
            rig.look(30)
    assert rig.look(31).runs[0].watched.energy_j == pytest.approx(ramp_j(20, 28))
    assert rig.joules() == {"n1": pytest.approx(ramp_j(18, 28))}


def test_a_run_of_pods_counts_a_node_only_while_one_is_there(rig):
    def pod(at_s, node, begins):
        edge = marks_pb2.PodEdge(uid=node, name=f"a/{node}", node=node, begins=begins)
        run_id, epoch = rig.store.find_run("serve"), rig.line.epoch.id
        rig.store.add_marks([marks_pb2.Mark(run_id=run_id, at_ns=ns(at_s), epoch=epoch, pod=edge)])

    def until(end):
        for node, watts in (("n1", 100), ("n2", 1000)):
            lives[node].send({power(device=node): watts}, end - 19, end)
        return rig.look(end).runs[0]

    lives = {node: AgentLife(rig.store, node) for node in ("n1", "n2")}
    rig.watch(0)
    rig.start(5, devices=["n1", "n2"])
    pod(5, "n1", True)
    assert until(20).watched.energy_j == pytest.approx(1300)
    pod(30, "n1", False)
    assert until(40).watched.energy_j == pytest.approx(2500)
    run = until(60)
    assert (run.watched.energy_j, run.power_w) == (pytest.approx(2500), None)
    pod(70, "n2", True)
    run = until(80)
    assert (run.so_far.energy_j, run.coverage) == pytest.approx((2500 + 8000, 1))


@pytest.mark.slow
def test_a_store_in_clickhouse_is_followed_as_another_client_fills_it(tmp_path):
    with ClickHouse(tmp_path) as servers, ExitStack() as stack:
        location = servers_at(servers.url())
        store, other = (stack.enter_context(closing(open_store(location))) for _ in range(2))
        rig, life = Rig(store), AgentLife(store)
        watch = Watch(other, System(), rig.at(0))
        life.send(NODE, 0, 20)
        watch.look(rig.at(20))
        rig.start(20)
        for end in (30, 40):
            life.send(NODE, end - 9, end)
            state = watch.look(rig.at(end))
        assert state.energy[0].energy_j == pytest.approx(ramp_j(18, 38))
        assert state.runs[0].so_far.energy_j == pytest.approx(ramp_j(20, 38))


def test_clocks_and_losses(rig):
    life = AgentLife(rig.store, wall_error_s=3)
    life.send(NODE, 0, 10)
    life.bury(4)
    life.send(NODE, 15, 20)
    (agent,) = rig.watch(21).agents
    assert (agent.state, agent.lost_batches) == ("live", 4)
    assert (agent.clock_offset_s, agent.clock_bound_s) == pytest.approx((3, 1e-4), rel=0.01)


def test_the_total_is_the_system_only_while_every_known_device_is_in_it_whole(rig):
    lives = {name: AgentLife(rig.store, name) for name in ("n1", "n2")}
    total = rig.watch(0).total
    assert (total.power_w, total.boundary, total.known_devices) == (None, None, 0)
    lives["n1"].send({power(): 100}, 0, 20)
    lives["n2"].send({power(device="n2"): 200}, 10, 20)
    total = rig.look(20).total
    assert (total.power_w, total.boundary, total.age_s) == (pytest.approx(300), "system", LAG_S)

    lives["n1"].send({power(): 100}, 21, 80)
    AgentLife(rig.store, "n3").send({gpu(0, device="n3"): 60}, 60, 80)
    AgentLife(rig.store, "n4").send(
        {counter("read", "drive", quantity="bytes", device="n4"): 5}, 60, 80
    )
    total = rig.watch(80, system({"name": "sw[1-2]", "role": "switch", "declared_w": 50})).total
    assert (total.power_w, total.boundary) == (pytest.approx(160), "partial")
    assert (total.devices, total.known_devices, total.metered_in_part) == (2, 6, "n3")
    assert total.missing == [
        Missing("agent_down", 1, "n2"),
        Missing("no_reading", 1, "n4"),
        Missing("no_agent", 2, "sw1,sw2"),
    ]
    total = rig.look(500).total
    assert (total.power_w, total.boundary, total.devices) == (None, None, 0)


def test_a_rack_stands_for_its_trays_in_the_total_and_the_history(rig):
    rig.with_history = True
    for name, watts in {"r": 330, "n1": 100}.items():
        AgentLife(rig.store, name).send({power(device=name): watts}, 0, 22)
    state = rig.watch(22, system({"name": "r", "contains": "n[1-2]"}))
    assert (state.total.power_w, state.total.boundary) == (pytest.approx(330), "system")
    assert state.history.power_w[-3:] == pytest.approx([330] * 3)
    assert (state.total.devices, state.history.devices[-1]) == (2, 2)


def test_the_history_joins_the_past_to_what_was_watched_and_keeps_15_minutes(rig):
    def expected(first_s, end_s):
        return pytest.approx([ramp_j(at, at + 5) / 5 for at in range(first_s, end_s, 5)])

    life = AgentLife(rig.store)
    life.send(NODE, 3, 104)
    assert rig.watch(104).history is None
    life.send(NODE, 105, 111)
    rig.look(111)
    rig.with_history = True
    life.send(NODE, 112, 123)
    rig.look(123)
    history = rig.look(124).history
    assert (history.start_unix_s, history.power_w) == (ns(5) / 1e9, expected(5, 120))
    life.send(NODE, 124, 1002)
    assert rig.look(1002).history.power_w == expected(105, 1000)
    life.send(NODE, 1003, 6002)
    assert rig.look(6002).history.power_w == expected(5105, 6000)


def test_the_history_shows_who_was_missing_and_takes_in_a_backlog(rig):
    rig.with_history = True
    late, first = AgentLife(rig.store, "n2"), AgentLife(rig.store)
    first.send({power(): 100}, 0, 20, final=True)
    late.send({power(device="n2"): 200}, 0, 12)
    rig.watch(20)
    AgentLife(rig.store).send({power(): 100}, 100, 112)
    history = rig.look(112).history
    assert history.power_w == pytest.approx([300, 300, 100, 100, *[None] * 16, 100, 100])
    assert history.devices == [2, 2, 1, 1, *[0] * 16, 1, 1]
    late.send({power(device="n2"): 200}, 13, 112)
    assert rig.look(113).history.power_w == pytest.approx([300] * 4 + [200] * 16 + [300] * 2)


def test_a_past_that_is_not_added_up_for_all_is_not_shown(rig, monkeypatch):
    rig.with_history = True
    life = AgentLife(rig.store)
    life.send({power(): 100}, 0, 22)
    rig.watch(22)
    life.send({power(): 100}, 23, 32)
    AgentLife(rig.store, "n2").send({power(device="n2"): 200}, 0, 32)
    with monkeypatch.context() as patch:
        patch.setattr(devices, "_CATCH_UP_S", -1)
        assert rig.look(32).history is None
    assert rig.look(32).history.power_w == pytest.approx([300] * 6)
