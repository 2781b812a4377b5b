"""The uncertainty budget, on loads so plain that each term can be worked out by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest

from joulemesh_collector.analysis.report.build import report_run
from joulemesh_collector.model.trace import DeviceClock
from joulemesh_collector.render import phrases
from peers.builders.recordings import (
    counter,
    every,
    findings,
    gpu,
    phase,
    power,
    recording,
    system,
    trace,
)


def report(*traces, bound_s=0.0, **run):
    made = recording(*traces, **run)
    return report_run(
        replace(made, clocks=dict.fromkeys(made.run.devices, DeviceClock(0, bound_s)))
    )


def terms(run):
    stated = run.energy.uncertainty.terms
    return {
        t.name: (pytest.approx(t.half_width_j), t.basis) for t in stated if t.half_width_j > 1e-6
    }


def nodes(count, watts=1000):
    return [trace(power(device=f"n{number}"), watts) for number in range(count)]


@pytest.mark.parametrize("count", [1, 64])
def test_the_gain_of_like_meters_does_not_average_away(count):
    energy = (run := report(*nodes(count))).energy
    assert terms(run) == {"meter": (0.05 * count * 100_000, "assumed")}
    assert (energy.low_j, energy.high_j) == pytest.approx((95_000 * count, 105_000 * count))
    assert energy.uncertainty.largest == "meter"
    assert "calibrate" in energy.uncertainty.remedy
    assert run.devices[0].high_j == pytest.approx(105_000)


def test_unlike_meters_add_in_quadrature():
    switch = trace(power(device="sw", meter="pdu"), 2000)
    run = report(*nodes(1, 600), switch, roles={"sw": "switch"})
    assert terms(run) == {"meter": (math.hypot(0.05 * 60_000, 0.02 * 200_000), "assumed")}


@pytest.mark.parametrize(
    ("spec", "channel", "expected"),
    [
        ({"accuracy": 0.02}, {}, (2000, "stated")),
        ({}, {"accuracy": 0.01}, (1000, "stated")),
        (
            {"accuracy": 0.02, "calibration": {"accuracy": 0.015, "meter": "bmc"}},
            {},
            (1500, "calibrated"),
        ),
        ({"calibration": {"accuracy": 0.015, "meter": "another"}}, {}, (5000, "assumed")),
    ],
)
def test_accuracy_says_where_it_comes_from(spec, channel, expected):
    run = report(trace(power(**channel), 1000), system=system({"name": "n1"} | spec))
    assert terms(run) == {"meter": expected}


def test_one_assumed_meter_makes_the_term_assumed():
    run = report(*nodes(2), system=system({"name": "n0", "accuracy": 0.01}))
    assert terms(run) == {"meter": (1000 + 5000, "assumed")}


def test_the_clock_goes_on_top():
    run = report(*nodes(2), bound_s=0.5)
    assert terms(run)["clock"] == (2 * 2 * 0.5 * 1000, "data")
    assert run.energy.high_j == pytest.approx(200_000 + 10_000 + 2000)


def test_a_declared_switch_and_a_share_have_their_own_term():
    spine = {"name": "spine", "role": "switch", "declared_w": 4000, "share": 0.5}
    run = report(*nodes(1), system=system(spine))
    assert terms(run)["declared"] == (0.3 * 200_000, "assumed")
    assert run.energy.uncertainty.largest == "declared"
    assert terms(report(*nodes(1), system=system(spine | {"accuracy": 0.1})))["declared"] == (
        20_000,
        "stated",
    )


def test_every_efficiency_has_the_interval_of_its_own_denominator():
    traces = trace(power(), 1000), trace(gpu(0), 300), trace(gpu(1), 200)
    run = report(*traces, gpus=("1",), work={"tokens": 1e6, "bytes": 1e12}, system=system(ssds=4))
    assert run.efficiency.keys() == run.efficiency_detail.keys()
    cost = run.efficiency_detail["joules_per_token"]
    assert (cost.low, run.efficiency.pop("joules_per_token"), cost.high) == pytest.approx(
        (0.095, 0.1, 0.105)
    )
    for key, value in run.efficiency.items():
        accuracy, detail = 0.08 if "gpu" in key else 0.05, run.efficiency_detail[key]
        assert (detail.low, detail.high) == pytest.approx(
            (value / (1 + accuracy), value / (1 - accuracy))
        )


def test_a_log_that_misses_the_run_is_only_a_rough_guess():
    run = report(trace(power(), 1000, every(1, 5000, 5100), interval_s=0))
    assert run.energy.uncertainty.largest == "gaps"
    assert run.energy.high_j > 1.4 * run.energy.total_j


def test_dynamic_energy_stands_beside_the_total():
    load = trace(power(), lambda t: np.where(t > -20, 1000, 400), every(1, -105, 105))
    phases = phase("idle", (-100, -40)), phase("performance", (0, 100))
    energy = report(load, phases=phases).energy
    assert (energy.total_j, energy.idle_power_w) == pytest.approx((100_000, 400))
    expected = (57_000, 60_000, 63_000)
    assert (energy.dynamic_low_j, energy.dynamic_j, energy.dynamic_high_j) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("channel", "curve"), [(power(), 617.77), (counter(), lambda t: 2e10 + 617.77 * t)]
)
def test_a_constant_load_has_nothing_above_idle(channel, curve):
    phases = phase("idle", (-100, -40.3)), phase("performance", (0, 100.1))
    run = report(trace(channel, curve, every(0.7, -105, 105), interval_s=0.7), phases=phases)
    assert dict(phrases.headline(run))["Above idle"].startswith("0 J ± ")


def test_an_idle_phase_of_another_boundary_is_no_baseline():
    traces = trace(power(), 1000), trace(gpu(0), 100, every(1, -105, 105))
    run = report(*traces, phases=(phase("idle", (-100, -40)), phase("performance", (0, 100))))
    assert run.energy.dynamic_j is None
    assert findings(run) == {("idle_unmetered", None): "warning"}
