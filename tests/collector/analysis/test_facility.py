"""Cost, CO2e, water and the measured PUE, against sums done by hand."""

import math
from array import array

import numpy as np
import pytest

from joulemesh_collector.analysis.report.build import build_report, report_run
from joulemesh_collector.analysis.report.facility import rates
from joulemesh_collector.model.factors import FactorFile
from joulemesh_collector.model.system import System, system_from_json
from joulemesh_collector.render.markdown import markdown
from joulemesh_proto.errors import InputError
from peers.builders.recordings import (
    counter,
    every,
    gpu,
    ns,
    phase,
    power,
    recording,
    system,
    trace,
)

HOUR = 3600


def hourly(*values):
    """From 10:00, which is 0 s."""
    pairs = [(ns(HOUR * hour) / 1e9, value) for hour, value in enumerate([*values, math.nan])]
    return FactorFile(file="grid.csv", steps=array("d", np.ravel(pairs)).tobytes())


def run_of(described, *traces, **run):
    # 1, 10 and 2 kWh in three hours, from a meter that is read on the hour.
    joules = 3.6e6 * np.array([0, 1, 11, 13])
    meter = trace(counter(accuracy=0.1), joules, every(HOUR, 0, 3 * HOUR), interval_s=0)
    made = recording(*traces or [meter], system=described, **{"window": (0, 3 * HOUR)} | run)
    return build_report([made])


def test_cost_and_co2e_follow_the_energy_over_time():
    described = System(
        price_per_kwh=hourly(0.5, -0.2, 0.1), carbon_g_per_kwh=hourly(100, 20, 300), pue=1.5, wue=2
    )
    report = run_of(described)
    run = report.runs[0]
    figures, down, up = run.facility, run.energy.low_j / 46.8e6, run.energy.high_j / 46.8e6
    assert figures.cost == pytest.approx(1.5 * (0.5 - 2 + 0.2), rel=1e-3)
    assert figures.cost_low == pytest.approx(1.5 * (0.7 * down - 2 * up), rel=1e-3)
    assert figures.cost_high == pytest.approx(1.5 * (0.7 * up - 2 * down), rel=1e-3)
    assert figures.co2e_kg == pytest.approx(1.5 * (0.1 + 0.2 + 0.6), rel=1e-3)
    assert (figures.water_l, figures.water_high_l) == pytest.approx((26, 26 * up))
    assert "26.00 L" in markdown(report)
    assert b"site_load" not in report.to_json()


@pytest.mark.parametrize("nodes", [1, 70])
def test_a_run_across_the_hour_pays_each_price_for_what_it_drew_then(nodes):
    at = every(1, HOUR - 40, HOUR + 70)
    traces = [
        trace(power(device=f"n{i}"), lambda t: 2000 + 10 * (t - HOUR), at) for i in range(nodes)
    ]
    report = run_of(System(price_per_kwh=hourly(3.6, 36)), *traces, window=(HOUR - 30.5, HOUR + 60))
    before_j, after_j = 2000 * 30.5 - 5 * 30.5**2, 2000 * 60 + 5 * 60**2
    assert report.runs[0].facility.cost == pytest.approx(nodes * (before_j + 10 * after_j) / 1e6)


def test_a_run_on_a_shared_node_pays_for_when_its_own_gpu_worked():
    at = every(1, HOUR - 65, HOUR + 65)
    own, other = (np.interp(at, [HOUR - 20, HOUR - 10], ends) for ends in ([700, 100], [100, 700]))
    traces = trace(power(), 1200, at), trace(gpu(0), own, at), trace(gpu(1), other, at)
    described = System(price_per_kwh=hourly(3.6, 36))
    [run] = run_of(described, *traces, window=(HOUR - 60, HOUR + 60), gpus=("0",)).runs
    # Its GPU, and half of the other 400 W.
    before_j, after_j = 900 * 45 + 300 * 15, 300 * 60
    assert run.facility.cost == pytest.approx((before_j + 10 * after_j) / 1e6, rel=1e-3)


def test_missing_hours_are_named_and_not_priced():
    report = run_of(System(price_per_kwh=hourly(1, math.nan), carbon_g_per_kwh=hourly(1, 1, 1)))
    run = report.runs[0]
    assert (run.facility.cost, run.facility.co2e_kg) == (None, pytest.approx(0.013))
    [message] = [each.message for each in run.findings if each.code == "price_missing"]
    assert "2026-01-05T11:00:00Z to 2026-01-05T12:00:00Z" in message
    assert "2026-01-05T13:00:00Z" in message
    assert "unknown: prices are missing from grid.csv" in markdown(report)


def test_a_pause_needs_no_price():
    paused = (phase("performance", (0, HOUR), (2 * HOUR, 3 * HOUR)),)
    report = run_of(System(price_per_kwh=hourly(1, math.nan, 3)), phases=paused)
    assert report.runs[0].facility.cost == pytest.approx(1 + 2 * 3, rel=1e-3)


def test_rows_may_overlap_and_come_in_any_order():
    rows = [(1.5, 2), (0, 2), (-1, 1), (0.75, 1.75)]
    start, end = ([ns(HOUR * hours) for hours in each] for each in zip(*rows, strict=True))
    charged = rates(System(price_per_kwh=hourly(1, 5)), start, end)
    assert 3.6e6 * charged.cost == pytest.approx([5, 3, math.nan, 4], nan_ok=True)
    assert "09:00:00Z to 2026-01-05T10:00:00Z," in charged.findings[0].message


def site(*devices, watts, **factors):
    traces = [trace(power(device=name), each) for name, each in watts.items()]
    made = recording(*traces, devices=("n1", "n2"), system=system(*devices, **factors))
    return report_run(made).facility


CDU = {"name": "cdu", "role": "cooling"}
MAIN = {"name": "main", "facility": True, "contains": "n[1-2],cdu"}
WATTS = {"n1": 4000, "n2": 6000, "cdu": 1000}


def test_metered_cooling_gives_a_partial_pue_and_declared_cooling_none():
    figures = site(CDU, watts=WATTS)
    assert (figures.measured_pue, figures.measured_by) == (pytest.approx(1.1), "cooling")
    assert site(CDU | {"declared_w": 1000}, watts={"n1": 4000, "n2": 6000}) is None
    assert site(CDU, watts={"n1": 4000, "cdu": 1000}) is None


def test_a_facility_meter_is_paid_for_as_it_reads_whatever_pue_is_stated():
    figures = site(CDU, MAIN, watts=WATTS | {"main": 12_500}, pue=1.6, price_per_kwh=3.6, wue=3.6)
    assert (figures.measured_pue, figures.measured_by) == (pytest.approx(1.25), "facility")
    assert (figures.it_j, figures.energy_j) == pytest.approx((1e6, 1.25e6))
    assert (figures.cost, figures.water_l) == pytest.approx((1.25, 1))


@pytest.mark.parametrize(
    ("main", "ends"),
    # Clocks add 2 s in 100 to each meter: 1.1 ± 0.1 x hypot(14%, 7%), 1.25 ± 1.25 x hypot(5.75%, 7%).
    [((), (1.0843, 1.1157)), ((MAIN | {"accuracy": 0.0375},), (1.1368, 1.3632))],
)
def test_a_measured_pue_has_the_doubt_of_its_meters(main, ends):
    devices = CDU | {"accuracy": 0.12}, {"name": "n[1-2]", "accuracy": 0.05}, *main
    figures = site(*devices, watts=WATTS | ({"main": 12_500} if main else {}))
    assert (figures.measured_pue_low, figures.measured_pue_high) == pytest.approx(ends, abs=1e-4)


def test_a_facility_meter_gives_no_pue_over_unmetered_nodes():
    figures = site(CDU, MAIN, watts={"n1": 4000, "cdu": 1000, "main": 12_500}, pue=1.6, wue=2)
    assert (figures.measured_pue, figures.water_l) == (None, None)
    assert figures.energy_j == pytest.approx(1.25e6)


def test_a_facility_meter_must_say_what_it_contains():
    with pytest.raises(InputError, match="main is a facility meter"):
        system_from_json('{"device": [{"name": "main", "facility": true}]}')
