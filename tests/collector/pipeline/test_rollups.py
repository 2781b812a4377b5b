"""A large run's report, made from rollups, against the truth and against decoding everything."""

import sys
from functools import partial

import msgspec
import numpy as np
import pytest

from joulemesh_collector.analysis.accounting import counted_power, peak
from joulemesh_collector.analysis.integrate.rolled import Rolled
from joulemesh_collector.analysis.report.accumulate import Tally
from joulemesh_collector.model.membership import membership
from joulemesh_collector.model.system import System
from joulemesh_collector.pipeline.clocks.clock_mapping import Placer
from joulemesh_collector.pipeline.clocks.timebase import Line
from joulemesh_collector.pipeline.query import energy, stored
from joulemesh_collector.pipeline.runs.run_registry import RunBook
from joulemesh_proto.channels import POWER_LIMIT, THROTTLE
from joulemesh_proto.codec import MISSING
from joulemesh_proto.v1 import runs_pb2
from joulemesh_proto.v1.marks_pb2 import Mark
from peers.builders.recordings import T0_NS, HandClock, counter, findings, ns, power, system
from peers.truth import fleet, odd_fleet, simulator

START, END = 3.21, 303.7
GPU_J = fleet.gpu_j(END) - fleet.gpu_j(START)
WALL_J = fleet.WALL_BASE_W * (END - START) + fleet.WALL_PER_GPU_W * GPU_J
BMC, NVML, DISK = 0, 1, 2
WALL = GPU_COUNTER = 1
GPU_POWER = 2
MIDDLE = slice(1700, 2200)
"""Ticks in a chunk that no edge of the run touches."""


def node(name):
    """With two GPUs, which keeps the decoding of everything short."""
    sources = fleet.sources(name)
    sources["nvml"] = dict(list(sources["nvml"].items())[:6])
    return sources


def put(store, name, change=None, sources=None, span=(-70, 330), **options):
    random, sources = np.random.default_rng(7), sources or node(name)
    tables = fleet.tables(sources, *span, random)
    if change:
        change(tables)
    fleet.put(store, name, sources, *fleet.packed(tables, sources), random, **options)


@pytest.fixture
def both(store, monkeypatch):
    """Gives the report from rollups, which it has held against the other, and its rolled."""
    book = RunBook(store, Line(store, HandClock(-10_000)))

    def reports(devices=("n1",), described=System(), marks=()):  # noqa: B008
        run = {"name": "job", "devices": devices, "gpus": ["0", "1"]}
        added = runs_pb2.AddRunRequest(
            run=run, start_ns=ns(START), end_ns=ns(END), work={"tokens": 1e6}
        )
        run_id, rolled = book.add(added).id, set()
        store.add_marks([Mark(run_id=run_id, **mark) for mark in marks])
        request = runs_pb2.GetReportRequest(
            runs=[run_id], system_json=msgspec.json.encode(described), rules=["green500"]
        )

        def watch(account):
            series = account.device.series
            rolled.update(s.channel.name for s in series if isinstance(s.block, Rolled))
            edges = np.linspace(*account.spans[0], 11)
            watts = counted_power.mean_power_w(account, edges)
            assert watts @ np.diff(edges) == pytest.approx(account.energy_j, rel=1e-4)

        monkeypatch.setattr(stored, "Tally", partial(Tally, watcher=watch))
        monkeypatch.setattr(energy, "LARGE_READINGS", sys.maxsize)
        whole = stored.report(store, request, ns(1000)).runs[0]
        assert not rolled
        monkeypatch.setattr(energy, "LARGE_READINGS", 0)
        outlined = stored.report(store, request, ns(1000)).runs[0]
        assert_alike(outlined, whole)
        return outlined, rolled

    return reports


def assert_alike(ours, theirs):
    def widths(each):
        return each.high_j - each.low_j

    assert findings(ours) == findings(theirs)
    assert ours.complete == theirs.complete
    assert [(r.id, r.verdict) for r in ours.rules] == [(r.id, r.verdict) for r in theirs.rules]
    for one, other in zip(ours.phases, theirs.phases, strict=True):
        assert one.energy.total_j == pytest.approx(other.energy.total_j, rel=5e-4)
        assert widths(one.energy) == pytest.approx(widths(other.energy), rel=0.05)
        assert one.energy.by_part_j == pytest.approx(other.energy.by_part_j, rel=5e-4)
        assert one.efficiency == pytest.approx(other.efficiency, rel=5e-4)
    for one, other in zip(ours.devices, theirs.devices, strict=True):
        assert one.traffic == pytest.approx(other.traffic, rel=5e-4)
        assert one.coverage == pytest.approx(other.coverage)
        for mine, decoded in zip(one.channels, other.channels, strict=True):
            assert (mine.name, mine.use) == (decoded.name, decoded.use)
            assert (mine.energy_j or 0) == pytest.approx(decoded.energy_j or 0, rel=5e-4)
            assert mine.readings == pytest.approx(decoded.readings, abs=2, rel=0.01)
            assert mine.refresh_s == pytest.approx(decoded.refresh_s, rel=0.05)


def test_rollups_give_the_true_joules_and_bytes(store, both):
    put(store, "n1")
    run, rolled = both()
    (device,) = run.devices
    assert rolled == {channel.name for channel in device.channels}
    assert run.energy.total_j == pytest.approx(WALL_J, rel=2e-4)
    assert run.energy.by_part_j["gpu"] == pytest.approx(2 * GPU_J, rel=1e-3)
    joules = {channel.name: channel.energy_j for channel in device.channels}
    assert joules["gpu1.power"] == pytest.approx(GPU_J, rel=1e-3)
    assert joules["cpu0"] == pytest.approx(50 * (END - START) + GPU_J / 10, rel=5e-3)
    assert device.traffic["drive_read"] == pytest.approx(2 * 2e9 * (END - START), rel=1e-3)
    assert (run.complete, run.findings) == (True, [])


@pytest.mark.parametrize("ticks", [47, 130, 750, 3000])
def test_the_size_of_the_chunks_does_not_change_the_sum(store, both, monkeypatch, ticks):
    monkeypatch.setattr(fleet, "CHUNK_TICKS", ticks)
    put(store, "n1")
    assert {"bmc", "gpu0", "gpu0.power", "ib0.read"} <= both()[1]


def test_readings_that_only_just_cover_the_run(store, both, monkeypatch):
    monkeypatch.setattr(fleet, "CHUNK_TICKS", 700)
    put(store, "n1", span=(START - 0.15, END + 0.25))
    assert "bmc" in both()[1]


@pytest.mark.parametrize("sensor_class", ["counter", "instantaneous", "averaging"])
@pytest.mark.parametrize("seed", range(8))
def test_a_simulated_job_comes_out_as_from_every_reading(store, both, sensor_class, seed):
    case = simulator.scenario(
        np.random.default_rng(seed), sensor_class, duration_s=END - START, poll_s=0.1
    )
    (trace,) = case.recording.traces
    stamps = trace.stamps_ns - T0_NS + round(START * 1e9) + fleet.UPTIME_NS
    table = np.array([stamps, np.rint(trace.values / trace.channel.resolution)], np.int64)
    sources = {"meter": [trace.channel]}
    fleet.put(store, "n1", sources, *fleet.packed([table], sources), np.random.default_rng(seed))
    shown = both(described=system({"name": "n1", "accuracy": 0.005}))[0].energy
    assert shown.low_j < case.true_j < shown.high_j


@pytest.mark.parametrize("seed", range(6))
def test_nodes_with_unlike_faults_come_out_as_from_every_reading(store, both, seed):
    names, random = ("n1", "n2", "n3"), np.random.default_rng(seed)
    odd_fleet.put(store, names, [START, END], random)
    assert both(names)[1]


def test_a_job_that_ends_with_its_readings_keeps_its_last_joules(store, both):
    def joules(t):
        return 1e6 + 3000 * t - 2900 * np.maximum(t - END, 0)

    put(store, "n1", sources={"bmc": {counter(): (joules, 0)}}, span=(-70, END + 0.29))
    assert both()[0].energy.total_j == pytest.approx(3000 * (END - START), rel=2e-4)


def test_a_long_mean_makes_no_peak_at_a_seam(store, both):
    def watts(t):
        return 2000 + 500 * np.sin(2 * np.pi * t / 40)

    put(store, "n1", sources={"bmc": {power(kind="mean", window_s=20): (watts, 1)}})
    assert both()[0].peak_power_w < 3000


@pytest.mark.parametrize("tick", [2000, 3500], ids=["compacted", "newest"])
def test_one_nodes_false_reading_leaves_the_next_ones_joules_alone(store, both, monkeypatch, tick):
    def garbage(tables):
        tables[BMC][WALL, tick : tick + 30] = 2**63 - 1

    monkeypatch.setattr(fleet, "CHUNK_TICKS", 1100)
    for name, change in (("n1", garbage), ("n2", None)):
        put(store, name, change, {"bmc": {power(device=name, resolution=1): (lambda t: 99 + t, 8)}})
    true_j = 99 * (END - START) + (END**2 - START**2) / 2
    run, _ = both(("n1", "n2"))
    assert run.devices[1].energy_j == pytest.approx(true_j, rel=2e-3)


def gap(tables):
    tables[BMC][WALL, MIDDLE] = MISSING


def frozen(tables):
    tables[BMC][WALL, MIDDLE] = 5000


def late(ticks):
    def change(tables):
        tables[BMC][WALL] = np.roll(tables[BMC][WALL], ticks)

    return change


def reset(tables):
    tables[NVML][GPU_COUNTER, 2000::10] -= tables[NVML][GPU_COUNTER, 2000]


def restarted_count(tables):
    tables[DISK][1, 2000:] -= tables[DISK][1, 1999]


def too_low(tables):
    tables[BMC][WALL] //= 10


def fast_counter(tables):
    tables[NVML][GPU_COUNTER, ::10] += tables[NVML][GPU_COUNTER, ::10] // 12


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (gap, "gap"),
        (frozen, "sensor_frozen"),
        (late(70), "sensor_lag"),
        (late(10), None),
        (reset, None),
        (restarted_count, None),
        (too_low, "below_parts"),
        (fast_counter, "counter_mismatch"),
    ],
)
def test_the_checks_decide_as_they_would_on_readings(store, both, change, code):
    put(store, "n1", change)
    run, _ = both()
    assert (code, "n1") in findings(run) or (code, run.findings) == (None, [])


def stuck(tables):
    tables[NVML][GPU_COUNTER, MIDDLE] = tables[NVML][GPU_COUNTER, MIDDLE.start]


def unread(tables):
    tables[NVML][GPU_POWER, 2000:2030] = MISSING


def slow(tables):
    tables[NVML][GPU_POWER] = np.repeat(tables[NVML][GPU_POWER, ::5], 5)


def spike(tables):
    tables[BMC][WALL, 2000] = 65_535


def reset_between_chunks(tables):
    tables[NVML][GPU_COUNTER, 1500::10] -= tables[NVML][GPU_COUNTER, 1500]


def leap_between_chunks(tables):
    tables[NVML][GPU_COUNTER, 1500::10] += 10**12


def pause_between_chunks(tables):
    tables[DISK][0, 1500:] += 5 * 10**9


def paused(tables):
    tables[DISK][0, 2000:] += 5 * 10**9


@pytest.mark.parametrize(
    ("change", "channel"),
    [
        (stuck, "gpu0"),
        (unread, "gpu0.power"),
        (slow, "gpu0.power"),
        (spike, "bmc"),
        (reset_between_chunks, "gpu0"),
        (leap_between_chunks, "gpu0"),
        (pause_between_chunks, "nvme1.write"),
        (paused, "nvme1.write"),
    ],
)
def test_a_channel_that_looks_unusual_is_decoded_whole(store, both, change, channel):
    put(store, "n1", change)
    _, rolled = both()
    assert channel not in rolled
    assert "ib0.read" in rolled


def test_the_peak_of_many_nodes_is_that_of_their_sum(store, both, monkeypatch):
    monkeypatch.setattr(peak, "_MOST_EVALUATIONS", 50_000)
    names = [f"n{number}" for number in range(8)]
    for name, at_s in zip(names, [100, *range(100, 240, 20)], strict=True):
        # They take turns at a burst of 500 W, which two of them share at 100 s.
        def burst(t, at=at_s):
            return 1000 + 500 * (abs(t - at) < 1.5)

        put(store, name, sources={"bmc": {power(device=name): (burst, 0.01)}})
    assert both(names)[0].peak_power_w == pytest.approx(9000, abs=1)


def test_throttling_between_the_edges_is_seen(store, both):
    sources = node("n1")
    for index, bit in enumerate((2, 0)):
        state = power(f"gpu{index}.throttle", "gpu", quantity=THROTTLE, resolution=1)
        sources["nvml"][state] = lambda t, bit=bit: bit * (abs(t - 120) < 20), 0
    put(store, "n1", sources=sources)
    run, rolled = both()
    assert findings(run) == {("throttled", "n1"): "warning"}
    assert "gpu1.throttle" in rolled


def test_a_power_limit_that_never_moves_is_read_from_rollups(store, both):
    sources = node("n1")
    like = next(iter(sources["nvml"]))
    limit = power("gpu0.power_limit", "gpu", quantity=POWER_LIMIT, resolution=1, part=like.part)
    sources["nvml"][limit] = lambda t: 450 + 0 * t, 0
    put(store, "n1", sources=sources)
    run, rolled = both()
    assert rolled == {channel.name for channel in run.devices[0].channels} >= {limit.name}
    assert {part.power_limit_w for part in run.devices[0].parts} == {450, None}


def test_parts_may_count_from_rollups(store, both):
    put(store, "n1", sources={"nvml": node("n1")["nvml"]})
    run, rolled = both()
    assert run.energy.total_j == pytest.approx(2 * GPU_J, rel=1e-3)
    assert {"gpu0", "gpu1"} <= rolled


def test_a_restart_a_rack_and_a_meter_that_another_agent_reads(store, both):
    put(store, "n1", span=(-70, 140))
    put(store, "n1", span=(150, 330), life=1)
    put(store, "n2", sources={"nvml": node("n2")["nvml"]})
    wall = node("n1")["bmc"][power(resolution=1)]
    outlets = {power("outlet", device=name, meter="pdu"): wall for name in ("n1", "n2")}
    inlet = {power("inlet", device="r1"): (lambda t: 2.1 * wall[0](t), 8)}
    put(store, "pdu", sources={"snmp": outlets | inlet})
    rack = system({"name": "r1", "role": "rack", "contains": "n[1-2]"})
    run, rolled = both(("n1", "n2", "n3"), rack)
    assert run.energy.total_j == pytest.approx(2.1 * WALL_J, rel=2e-4)
    assert {("agent_down", "n1"), ("unknown_device", "n3")} <= set(findings(run))
    assert "gpu0" in rolled


def test_each_phase_has_its_own_breakdown(store, both):
    put(store, "n1")
    marks = [
        {"at_ns": ns(120.5), "phase": {"name": "eval", "begins": True}},
        {"at_ns": ns(230), "phase": {"name": "eval"}},
    ]
    run, _ = both(marks=marks)
    (phase,) = (each for each in run.phases if each.name == "eval")
    true_j = 2 * (fleet.gpu_j(230) - fleet.gpu_j(120.5))
    assert phase.energy.by_part_j["gpu"] == pytest.approx(true_j, rel=2e-3)


@pytest.mark.parametrize("step_s", [0.1, 1.0])
def test_a_short_phase_between_steps_of_the_load_keeps_its_joules(store, both, monkeypatch, step_s):
    def true_j(t):
        return 1e6 + 700 * t - 600 * (np.clip(t, 100, 110) - 100)

    monkeypatch.setattr(fleet, "STEP_S", step_s)
    monkeypatch.setattr(fleet, "CHUNK_TICKS", 100)
    monkeypatch.setattr(fleet, "gpu_j", true_j)
    monkeypatch.setattr(fleet, "gpu_w", lambda t: 700 - 600 * (abs(t - 105) < 5))
    put(store, "n1", sources={source: node("n1")[source] for source in ("bmc", "nvml")})
    marks = [
        {"at_ns": ns(100), "phase": {"name": "checkpoint", "begins": True}},
        {"at_ns": ns(110), "phase": {"name": "checkpoint"}},
    ]
    run, rolled = both(marks=marks)
    (phase,) = (each for each in run.phases if each.name == "checkpoint")
    assert phase.energy.own_gpus_j == pytest.approx(2 * 100 * 10, rel=0.04)
    assert "gpu0" not in rolled


def test_a_damaged_rollup_yields_to_its_chunk_and_a_damaged_chunk_is_named(store, both):
    random, sources = np.random.default_rng(7), node("n1")
    chunks, loose = fleet.packed(fleet.tables(sources, -70, 330, random), sources)
    wall, gpus = chunks[8:10]
    gpus.rollup = gpus.rollup[:55] + b"\x7f" * 5 + gpus.rollup[60:]
    wall.chunk = wall.chunk[:-9]
    fleet.put(store, "n1", sources, chunks, loose, random)
    run, _ = both()
    assert ("lost_batches", None) in findings(run)
    assert run.energy.by_part_j["gpu"] == pytest.approx(2 * GPU_J, rel=1e-3)


def test_the_timeline_from_rollups_follows_the_true_energy(store, monkeypatch):
    put(store, "n1")
    added = runs_pb2.AddRunRequest(
        run={"name": "job", "devices": ["n1"]}, start_ns=ns(START), end_ns=ns(END)
    )
    run_id = RunBook(store, Line(store, HandClock(-10_000))).add(added).id
    monkeypatch.setattr(energy, "LARGE_READINGS", 0)
    request = runs_pb2.GetReportRequest(runs=[run_id], timeline=True)
    [run] = stored.report(store, request, ns(400)).runs

    edges = np.array(run.timeline.edges_s)
    true_j = np.array([fleet.gpu_j(START + at) for at in edges[1:]]) - fleet.gpu_j(START)
    wall_j = np.cumsum(run.timeline.power_w["node"] * np.diff(edges))
    true_wall_j = fleet.WALL_BASE_W * edges[1:] + fleet.WALL_PER_GPU_W * true_j
    assert wall_j == pytest.approx(true_wall_j, abs=0.003 * WALL_J)
    gpu_j = np.cumsum(run.timeline.gpus_w["gpu0"] * np.diff(edges))
    assert gpu_j == pytest.approx(true_j, abs=0.003 * GPU_J)
    assert np.dot(run.timeline.rates["bytes"], np.diff(edges)) == pytest.approx(run.work["bytes"])


@pytest.mark.parametrize("large", [0, sys.maxsize])
def test_the_query_gives_any_steps_of_a_window_with_no_run(store, monkeypatch, large):
    put(store, "n1")
    monkeypatch.setattr(energy, "LARGE_READINGS", large)
    placer = Placer(store, "", Line(store, HandClock(-10_000)).now_ns())
    edges = np.array([START, 100, 101.5, END])
    members = membership(("n1",), System())
    ((account,),) = energy.energy(store, placer, members, [ns(at) for at in edges])
    true_w = fleet.WALL_BASE_W + fleet.WALL_PER_GPU_W * np.diff(fleet.gpu_j(edges)) / np.diff(edges)
    assert counted_power.mean_power_w(account, edges - START) == pytest.approx(true_w, rel=2e-3)
    assert account.energy_j == pytest.approx(WALL_J, rel=2e-4)
