"""The interval of a meter whose side is unknown, and energy that a calibration corrects."""

import math
from dataclasses import replace

import numpy as np
import pytest

from joulemesh_collector.analysis.accounting import counted_power
from joulemesh_collector.analysis.compare.verdicts import compare
from joulemesh_collector.analysis.report.build import build_report, report_run
from joulemesh_collector.model.comparison import Repeat, Terms
from joulemesh_collector.model.run import Phase
from joulemesh_collector.model.trace import DeviceClock
from joulemesh_collector.render import phrases
from peers.builders.calibrations import cited
from peers.builders.recordings import (
    accounts,
    counter,
    every,
    findings,
    gpu,
    ns,
    phase,
    power,
    recording,
    system,
    trace,
)

BMC = power(boundary="whole")


def timed(*traces, **run):
    made = recording(*traces, **run)
    return replace(made, clocks=dict.fromkeys(made.run.devices, DeviceClock(0, 0.0)))


def report(*traces, spec=None, **run):
    made = timed(*traces, system=system({"name": "n1"} | (spec or {})), **run)
    return report_run(made, timeline=True)


def ends(of):
    return pytest.approx((of.low_j, of.high_j))


@pytest.mark.parametrize(
    ("channel", "spec", "low", "high"),
    [
        (BMC, {}, 0.95, 0.05 + 1 / 0.9),
        (power(boundary="unstated"), {}, 0.9, 0.1 + 1 / 0.9),
        (power(boundary="whole", accuracy=0.01), {}, 0.99, 0.01 + 1 / 0.9),
        (BMC, {"boundary": "wall"}, 0.95, 1.05),
        (BMC, {"boundary": "dc"}, 0.95, 1.05),
        (BMC, {"accuracy": 0.03}, 0.97, 1.03),
        (BMC, {"calibration": {"accuracy": 0.04}}, 0.96, 1.04),
        (power(boundary="whole", meter="pdu"), {}, 0.98, 1.02),
        (gpu(0), {}, 0.92, 1.08),
    ],
)
def test_only_an_open_side_widens_the_interval_and_only_upward(channel, spec, low, high):
    run = report(trace(channel, 900), spec=spec)
    for each in run.energy, run.devices[0]:
        assert ends(each) == (90_000 * low, 90_000 * high)
    assert run.energy.total_j == pytest.approx(90_000)
    assert run.energy.metered_j is None


def test_the_supplies_losses_reach_every_interval():
    load = trace(BMC, lambda t: np.where(t > -20, 900, 450), every(1, -105, 105))
    phases = phase("idle", (-100, -40)), phase("performance", (0, 100), tokens=9e5)
    whole = build_report([timed(load, phases=phases, id=each) for each in "ab"])
    run = whole.runs[0]
    for energy in run.energy, whole.summary.energy:
        assert ends(energy) == (85_500, 104_500)
    assert (run.energy.dynamic_low_j, run.energy.dynamic_high_j) == pytest.approx((42_750, 52_250))
    detail = run.efficiency_detail["tokens_per_joule"]
    assert (detail.low, detail.high) == pytest.approx((9e5 / 104_500, 9e5 / 85_500))
    said = dict(reversed(list(phrases.headline(run))))
    assert "+16%/-5.0%" in said["Energy"]
    assert "+16%/-5.0%" in dict(phrases.answer(whole))["Mean energy"]
    assert "+5.3%/-14%" in said["Efficiency"]
    assert "kJ/-2." in said["Above idle"]
    assert "state the meter's side" in said["95% interval"]


def compared(boundary, meters):
    groups = {
        label: [
            Repeat(report(trace(power(boundary=boundary), watts + more)), recorded=True)
            for more in (-1, 0, 1)
        ]
        for label, watts in (("a", 1000), ("b", 900))
    }
    return compare(groups, Terms(meters=meters))


def test_an_open_side_cancels_on_the_same_meters_alone():
    assert compared("whole", "same").pairs[0].energy == compared("wall", "same").pairs[0].energy
    assert compared("wall", "different").pairs[0].energy.verdict == "less"
    apart = compared("whole", "different")
    assert apart.pairs[0].energy.verdict == "unclear"
    assert apart.groups[0].energy_j.high > 100_000 / 0.9


@pytest.mark.parametrize(
    "traces",
    [
        [trace(BMC, 800)],
        [trace(power(boundary="dc"), 800)],
        [trace(counter(boundary="whole"), lambda t: 800 * (t + 10))],
        [trace(power(f"psu{n}", "whole", meter="bmc", feed=str(n)), 400) for n in (1, 2)],
    ],
    ids=["power", "dc", "counter", "two feeds"],
)
def test_a_fit_corrects_every_figure_of_the_device_but_no_part(traces):
    spec = cited() | {"share": 0.5, "conversion_eff": 0.9}
    traces = [*traces, trace(gpu(0), 300)]
    run = report(*traces, spec=spec, work={"tokens": 93_000})
    energy, watts = run.energy, (1.1 * 800 + 50) / 2
    assert (energy.total_j, energy.measured_j) == pytest.approx((100 * watts,) * 2)
    assert (energy.metered_j, run.devices[0].metered_j) == pytest.approx((40_000,) * 2)
    assert (energy.side, energy.dc_j) == ("wall", pytest.approx(90 * watts))
    assert energy.by_part_j == pytest.approx({"gpu": 15_000})
    assert (run.mean_power_w, run.peak_power_w) == pytest.approx((watts, watts))
    assert run.timeline.power_w["node"] == pytest.approx([watts] * 480)
    assert run.efficiency["tokens_per_joule"] == pytest.approx(2)
    assert "40.00 kJ" in dict(phrases.headline(run))["As metered"]

    (account,) = accounts(timed(*traces, system=system({"name": "n1"} | spec)))
    edges = np.array([0.0, 30, 100])
    assert counted_power.mean_power_w(account, edges) == pytest.approx([watts] * 2)
    assert counted_power.mean_power_w(account.as_metered(), edges) == pytest.approx([400] * 2)


def test_the_interval_widens_outside_the_calibrated_range():
    inside, above = (report(trace(BMC, watts), spec=cited()) for watts in (800, 2000))
    assert ends(inside.energy) == (0.98 * 93_000, 1.02 * 93_000)
    assert not findings(inside)
    half_j = math.hypot(0.02 * 225_000, 0.2 * 1000 * 100)
    assert ends(above.energy) == (225_000 - half_j, 225_000 + half_j)
    assert findings(above) == {("outside_calibration", "n1"): "warning"}


def test_a_mean_inside_the_range_does_not_hide_loads_outside_it():
    run = report(trace(BMC, lambda t: np.where(t < 50, 100, 1500)), spec=cited())
    assert run.energy.uncertainty.largest == "extrapolation"


def test_a_negative_offset_gives_no_negative_energy():
    run = report(trace(BMC, 20), spec=cited(offset_w=-100))
    assert run.energy.total_j == pytest.approx(0, abs=1e-6)
    assert run.energy.high_j > 2000


def test_a_negative_offset_gives_no_window_a_negative_energy():
    readings = trace(BMC, lambda t: np.where(t < 50, 20, 800))
    phases = (Phase("performance", ((ns(0), ns(40)), (ns(60), ns(100)))),)
    run = report(readings, spec=cited(offset_w=-100), phases=phases)
    assert run.phases[0].window_energy_j == pytest.approx([0, 40 * (1.1 * 820 - 200)])


def test_a_fit_corrects_no_other_meter():
    both = trace(BMC, 800), trace(power("outlet", meter="pdu"), 900)
    for spec, unused in (cited(), True), (cited("bmc"), False), (cited("typo"), True):
        run = report(*both, spec=spec)
        assert (run.energy.total_j, run.energy.metered_j) == (pytest.approx(90_000), None)
        assert (("calibration_unused", "n1") in findings(run)) == unused
    parts = report(trace(gpu(0), 100), spec=cited())
    assert ends(parts.energy) == (9200, 10_800)
    assert ("calibration_unused", "n1") in findings(parts)
