"""Many meters in one total: nothing is counted twice, and the boundary is named."""

import numpy as np
import pytest

from joulemesh_collector.analysis.accounting.snapshot import whole_power_w
from joulemesh_collector.analysis.report.build import report_run
from joulemesh_collector.model.stay import of_job
from peers.builders.recordings import (
    counter,
    every,
    findings,
    gpu,
    ns,
    power,
    recording,
    system,
    trace,
)

SPINE = {"name": "spine[1-2]", "role": "switch", "declared_w": 1720, "share": 0.5}


def report(*traces, **run):
    return report_run(recording(*traces, **run))


def uses(run):
    return {channel.name: channel.use for channel in run.devices[0].channels}


def feed(name, watts, at=None):
    return trace(power(name, meter="pdu", feed=name), watts, at)


def part(name, boundary, watts, within="", at=None, source=""):
    return trace(power(name, boundary, part=name, within=within), watts, at, source=source)


def test_counter_and_power_of_one_gpu_count_once():
    run = report(trace(gpu(0, counts=True), lambda t: 1e6 + 300 * t), trace(gpu(0), 310))
    assert run.energy.total_j == pytest.approx(30_000)
    assert uses(run) == {"gpu0": "counted", "gpu0.power": "check"}


def test_a_node_meter_holds_its_gpus():
    run = report(trace(power(), 1000), trace(gpu(0), 300), trace(gpu(1), 200))
    energy = run.energy
    assert (energy.total_j, energy.by_part_j) == (
        pytest.approx(100_000),
        pytest.approx({"gpu": 50_000}),
    )
    assert (energy.boundary, energy.includes, energy.side) == ("system", ["node"], "wall")
    assert uses(run) == {"bmc": "counted", "gpu0.power": "breakdown", "gpu1.power": "breakdown"}


def test_gpus_alone_are_not_the_system():
    run = report(trace(gpu(0), 300), trace(gpu(1), 200), trace(power(), 0, []))
    assert run.energy.total_j == pytest.approx(50_000)
    assert (run.energy.boundary, run.energy.includes) == ("partial", ["gpu"])
    assert findings(run) == {("partial", "n1"): "warning"}


def test_one_node_of_two_is_not_the_system():
    run = report(trace(power(), 1000), devices=("n1", "n2"))
    assert (run.energy.total_j, run.energy.boundary) == (pytest.approx(100_000), "partial")
    assert findings(run) == {("unmetered", "n2"): "error", ("no_interconnect", None): "warning"}


def test_of_two_meters_of_one_boundary_the_complete_one_counts():
    run = report(trace(power("bmc"), 900, every(1, 0, 50)), trace(power("pdu"), 1000))
    assert run.energy.total_j == pytest.approx(100_000)
    assert uses(run) == {"bmc": "check", "pdu": "counted"}


def test_the_outermost_meter_counts():
    run = report(trace(power("bmc", "dc"), 900, every(0.5, 0, 100)), trace(power("pdu"), 1000))
    assert (run.energy.total_j, run.energy.side) == (pytest.approx(100_000), "wall")


def test_feeds_add_up():
    run = report(feed("a", 400), feed("b", 600, every(1, -0.5, 100.5)), feed("standby", 0))
    assert (run.energy.measured_j, run.peak_power_w) == pytest.approx((100_000, 1000))


def test_a_missing_feed_is_a_gap():
    run = report(feed("a", 400), feed("b", 0, []))
    assert (run.energy.measured_j, run.energy.estimated_j) == pytest.approx((40_000, 40_000))
    assert run.devices[0].coverage == pytest.approx(0.5)
    assert findings(run) == {("feed_missing", "n1"): "error"}


def test_a_meter_with_a_missing_feed_yields_to_a_complete_one():
    run = report(feed("a", 400), feed("b", 0, []), trace(power("bmc", "dc"), 900))
    assert (run.energy.total_j, run.findings) == (pytest.approx(90_000), [])


def test_a_total_is_not_added_to_the_feeds_that_replace_it():
    total = trace(power("total", meter="pdu"), 1000, every(1, -5, 30))
    run = report(total, feed("a", 400, every(1, 31, 105)), feed("b", 600, every(1, 31, 105)))
    assert run.energy.total_j == pytest.approx(100_000)


def test_nested_parts_count_once():
    run = report(part("pkg", "cpu", 200), part("core", "cpu", 150, "pkg"), part("mem", "dram", 30))
    assert run.energy.total_j == pytest.approx(23_000)
    assert run.energy.by_part_j == pytest.approx({"cpu": 20_000, "dram": 3000})
    assert [each.within for each in run.devices[0].parts] == [None, "pkg", None]


def test_a_part_stays_inside_when_the_meter_between_is_silent():
    silent = part("die", "cpu", 0, "pkg", at=[])
    run = report(part("pkg", "cpu", 200), silent, part("core", "cpu", 150, "die"))
    assert run.energy.total_j == pytest.approx(20_000)


@pytest.mark.parametrize("inner", ["gpu", "cpu", "dram"])
def test_a_module_holds_parts_that_another_source_reads(inner):
    run = report(part("m0", "module", 900, source="nvml"), part("x", inner, 200, source="hwmon"))
    assert run.energy.total_j == pytest.approx(90_000)


def test_a_gpu_counts_when_its_own_module_is_silent():
    modules = part("m0", "module", 900), part("m1", "module", 0, at=[])
    run = report(*modules, part("g0", "gpu", 600, "m0"), part("g1", "gpu", 500, "m1"))
    assert run.energy.total_j == pytest.approx(140_000)
    assert findings(run)["part_missing", "n1"] == "error"


def test_a_card_beside_a_superchip_is_added_to_its_module():
    run = report(part("m0", "module", 900), part("g0", "gpu", 600, "m0"), part("card", "gpu", 250))
    assert run.energy.total_j == pytest.approx(115_000)


def test_gpus_known_by_uuid_are_preferred_to_the_same_ones_under_other_names():
    by_slot = part("accel0", "gpu", 310, source="cray")
    by_id = trace(gpu(0, labels=[("uuid", "GPU-0abc")]), 300, source="nvml")
    run = report(by_slot, by_id, gpus=("0",))
    assert (run.energy.total_j, run.energy.own_gpus_j) == pytest.approx((30_000, 30_000))


def test_one_part_under_two_names_counts_once():
    run = report(part("pkg0", "cpu", 200, source="rapl"), part("CPU1", "cpu", 200, source="bmc"))
    assert run.energy.total_j == pytest.approx(20_000)


def test_a_file_is_the_system_only_once_its_boundary_is_stated():
    log = trace(power("log", "unstated"), 1000, interval_s=0)
    assert report(log).energy.boundary == "partial"
    stated = report(log, system=system({"name": "n1", "boundary": "wall"})).energy
    assert (stated.boundary, stated.side) == ("system", "wall")


def test_declared_switches_count_by_their_share():
    run = report(trace(power(), 1000), system=system(SPINE))
    energy = run.energy
    assert (energy.measured_j, energy.declared_j) == pytest.approx((100_000, 172_000))
    assert (energy.total_j, run.peak_power_w) == pytest.approx((272_000, 2720))
    assert (energy.boundary, energy.includes) == ("system", ["node", "switch"])


def test_a_meter_beats_a_rating_and_keeps_the_share():
    run = report(trace(power(), 1000), trace(power(device="spine1"), 800), system=system(SPINE))
    assert (run.energy.measured_j, run.energy.declared_j) == pytest.approx((140_000, 86_000))


def test_ratings_alone_are_no_measurement():
    assert report(system=system(SPINE)).energy is None


def test_a_declared_node_keeps_the_energy_of_its_gpus():
    run = report(trace(gpu(0), 300), system=system({"name": "n1", "declared_w": 900}), gpus=("0",))
    energy = run.energy
    assert (energy.total_j, energy.declared_j, energy.own_gpus_j) == pytest.approx((9e4, 9e4, 3e4))
    assert (energy.side, run.findings) == ("unknown", [])


@pytest.mark.parametrize(
    ("boundary", "side", "dc_j"),
    [("wall", "wall", 180_000), ("dc", "mixed", 190_000), ("whole", "unknown", 180_000)],
)
@pytest.mark.parametrize("declared", [False, True])
def test_the_conversion_applies_only_before_the_supply(boundary, side, dc_j, declared):
    traces = [trace(power(), 1000)]
    second = {"name": "n2", "declared_w": 1000, "boundary": boundary}
    if not declared:
        traces, second = [*traces, trace(power("bmc", boundary, device="n2"), 1000)], {"name": "n2"}
    described = system({"name": "n[1-2]", "conversion_eff": 0.9}, second)
    energy = report(*traces, devices=("n1", "n2"), system=described).energy
    assert (energy.total_j, energy.dc_j, energy.side) == (
        pytest.approx(200_000),
        pytest.approx(dc_j),
        side,
    )
    assert report(*traces).energy.dc_j is None


def test_the_peak_is_of_the_sum():
    early = trace(power(), lambda t: np.where(t == 20, 900, 100))
    late = trace(power(device="n2"), lambda t: np.where(t == 70, 700, 200))
    assert report(early, late).peak_power_w == pytest.approx(900 + 200)


def test_the_peak_of_many_counters_is_that_of_their_shares_while_the_run_has_them():
    random, traces, specs, stays = np.random.default_rng(3), [], [], []
    edges, middles, total_w = every(10, -10, 110), every(5, -7.5, 107.5), np.zeros(24)
    for number in range(70):
        name, watts, share = f"n{number}", random.uniform(200, 900, 12), (1, 0.5, 0.25)[number % 3]
        since, until = ((0, 100), (0, 100), (0, 45), (25, 100))[number % 4]
        at = np.union1d(edges, every(1, -10, 109) + random.uniform(0.3, 0.7))
        totals = np.interp(at, edges, np.r_[0, 10 * watts.cumsum()])
        traces.append(trace(counter(device=name), totals, at))
        specs.append({"name": name, "share": share})
        stays.append(of_job(name, (ns(since), ns(until))))
        total_w += share * watts.repeat(2) * ((since < middles) & (middles < until))
    run = report(*traces, system=system(*specs), stays=tuple(stays))
    assert run.energy.total_j == pytest.approx(5 * total_w.sum())
    assert run.peak_power_w == pytest.approx(total_w.max())


def test_a_counters_peak_has_nothing_of_the_job_before_on_that_node():
    early = trace(power(), 100)
    late = trace(counter(device="n2"), lambda t: 1e6 + 200 * t + 700 * np.minimum(t, 30))
    stays = of_job("n1", (ns(0), ns(100))), of_job("n2", (ns(30), ns(100)))
    assert report(early, late, stays=stays).peak_power_w == pytest.approx(100 + 200)


@pytest.mark.parametrize("own", [("2", "3"), ("GPU-2abc", "gpu-3"), ("2", "3", "GPU-3abc")])
@pytest.mark.parametrize(("others_w", "busy"), [(60, False), (400, True)])
def test_own_gpus(own, others_w, busy):
    gpus = [trace(gpu(i), watts) for i, watts in enumerate([others_w, 60, 300, 500])]
    run = report(*gpus, gpus=own, work={"tokens": 160_000})
    assert run.energy.own_gpus_j == pytest.approx(80_000)
    assert run.efficiency["own_gpus_tokens_per_joule"] == pytest.approx(2)
    assert [each.name for each in run.devices[0].parts if each.own] == ["gpu2", "gpu3"]
    assert (("shared_node", "n1") in findings(run)) == busy


@pytest.mark.parametrize("own", [("0", "1"), ("0", "7")])
def test_own_gpus_are_unknown_if_one_was_not_read(own):
    second = trace(gpu(0, device="n2"), 300), trace(gpu(1, device="n2"), 0, [])
    run = report(trace(gpu(0), 300), trace(gpu(1), 300), *second, gpus=own)
    assert run.energy.own_gpus_j is None
    assert ("unknown_gpu", None) in findings(run)


def test_gpus_read_on_some_nodes_only_are_flagged():
    run = report(trace(power(), 1000), trace(gpu(0), 300), trace(power(device="n2"), 1000))
    assert findings(run) == {
        ("part_missing", "n2"): "warning",
        ("no_interconnect", None): "warning",
    }


def test_a_snapshot_gives_only_whole_devices():
    readings = {
        power("a", meter="pdu", feed="a"): [(0, 400)],
        power("b", meter="pdu", feed="b"): [(0, 600)],
        counter(device="counted"): [(0, 1e6), (0.5, 1e6 + 150)],
        power(device="averaged", kind="mean", window_s=60): [(0, 700)],
        counter(device="one moment"): [(0, 1e6), (0, 1e6)],
        gpu(0, device="in parts"): [(0, 300)],
        power("a", device="half", meter="pdu", feed="a"): [(0, 400)],
        power("b", device="half", meter="pdu", feed="b"): [],
    }
    assert whole_power_w(readings) == pytest.approx({"n1": 1000, "counted": 300, "averaged": 700})
