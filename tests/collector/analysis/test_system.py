"""Racks, shared equipment, facility figures and traffic, as the system description has them."""

import pytest
from msgspec.structs import replace

from joulemesh_collector.analysis.report.build import report_run
from joulemesh_collector.model.system import system_from_json
from joulemesh_proto.errors import InputError
from peers.builders.recordings import counter, every, findings, gpu, power, recording, system, trace

RACK = {"name": "rack1", "role": "rack", "contains": "t[1-2],sw1"}
SWITCH = {"name": "sw1", "role": "switch"}
WATTS = {"t1": 5000, "t2": 6000, "sw1": 500, "rack1": 12_000}


def report(described, read, devices=("t1", "t2"), more=()):
    traces = [trace(power(device=name), WATTS[name]) for name in read]
    return report_run(recording(*traces, *more, devices=devices, system=described))


def counted(run):
    return {device.name: device.energy_j for device in run.devices if device.counted}


@pytest.mark.parametrize("named", [("t1", "t2"), ("rack1",), ("rack1", "t1", "t2", "sw1")])
def test_a_rack_and_its_trays_count_once(named):
    run = report(system(RACK, SWITCH), WATTS, named)
    assert run.energy.total_j == pytest.approx(1_200_000)
    assert run.peak_power_w == pytest.approx(12_000)
    assert counted(run) == pytest.approx({"rack1": 1_200_000})
    assert run.energy.by_role_j == pytest.approx(
        {"node": 1_100_000, "switch": 50_000, "rack": 50_000}
    )
    assert (run.energy.boundary, run.findings) == ("system", [])


@pytest.mark.parametrize("seconds", [100, 100_000])
def test_many_racks_count_once_however_many_are_added_up_together(seconds):
    racks = [{"name": f"r{n}", "role": "rack", "contains": f"t{n}x[1-2]"} for n in range(10)]
    watts = {f"t{n}x{tray}": 1000 for tray in (1, 2) for n in range(10)}
    watts |= {f"r{n}": 2100 for n in range(0, 10, 2)}
    at = every(seconds / 100, 0, seconds)
    traces = [trace(power(device=name), w, at, interval_s=0) for name, w in watts.items()]
    run = report_run(recording(*traces, window=(0, seconds), system=system(*racks)))
    assert run.energy.total_j == pytest.approx((5 * 2100 + 10 * 1000) * seconds)
    assert run.peak_power_w == pytest.approx(5 * 2100 + 10 * 1000)
    assert len(counted(run)) == 15


def test_a_metered_rack_covers_trays_that_are_read_in_part_or_not_at_all():
    run = report(system(RACK, SWITCH), ["rack1"], more=[trace(gpu(0, device="t1"), 700)])
    assert (run.energy.total_j, run.energy.boundary) == (pytest.approx(1_200_000), "system")
    assert all(finding.severity != "error" for finding in run.findings)


@pytest.mark.parametrize("rack", [RACK, RACK | {"declared_w": 40_000}], ids=["bare", "rated"])
def test_measured_contents_count_where_the_rack_has_no_meter(rack):
    run = report(system(rack, SWITCH), ["t1", "t2", "sw1"])
    assert counted(run) == pytest.approx({"t1": 500_000, "t2": 600_000, "sw1": 50_000})
    assert (run.energy.boundary, run.findings) == ("system", [])


def test_a_rack_meter_that_died_yields_to_its_contents():
    dying = trace(power(device="rack1"), 12_000, every(1, -5, 30))
    run = report(system(RACK, SWITCH), ["t1", "t2", "sw1"], more=[dying])
    assert run.energy.measured_j == run.energy.total_j == pytest.approx(1_150_000)


def test_a_run_on_half_a_rack_gets_its_tray_and_half_the_switch():
    run = report(system(RACK, SWITCH), WATTS, ("t1",))
    assert counted(run) == pytest.approx({"t1": 500_000, "sw1": 25_000})
    assert findings(run) == {("container_shared", "rack1"): "info"}


def test_a_stated_share_of_a_rack_counts():
    run = report(system(RACK | {"share": 0.5}, SWITCH), WATTS, ("t1",))
    assert counted(run) == pytest.approx({"rack1": 600_000})


def test_equipment_of_other_nodes_takes_no_part():
    leaves = [
        {"name": "leaf1", "role": "switch", "declared_w": 800, "serves": "t[1-8]"},
        {"name": "leaf2", "role": "switch", "declared_w": 800, "serves": ["t9", "t10"]},
        {"name": "rack2", "role": "rack", "declared_w": 9000, "contains": "t9,t10"},
    ]
    run = report(system(*leaves), ["t1", "t2"])
    assert counted(run) == pytest.approx({"t1": 500_000, "t2": 600_000, "leaf1": 800 * 2 / 8 * 100})


def test_what_an_array_contains_is_storage():
    array = {"name": "array", "role": "storage", "contains": "shelf[1-2]"}
    shelves = [trace(power(device=name), 300) for name in ("shelf1", "shelf2")]
    run = report(system(array), ["t1"], ("t1",), shelves)
    assert run.energy.by_role_j == pytest.approx({"node": 500_000, "storage": 60_000})


def test_several_nodes_without_a_switch_get_a_finding():
    assert findings(report(system(), ["t1", "t2"])) == {("no_interconnect", None): "warning"}
    assert findings(report(system(SWITCH | {"declared_w": 1}), ["t1", "t2"])) == {}


def test_facility_figures_stand_apart_and_cooling_counts_once():
    cooling = {"name": "cdu", "role": "cooling", "declared_w": 400}
    factors = {"pue": 1.2, "price_per_kwh": 0.25, "currency": "EUR", "carbon_g_per_kwh": 360}
    run = report(system(cooling, **factors), ["t2"], ("t2",))
    assert run.energy.total_j == pytest.approx(640_000)
    assert run.energy.by_role_j["cooling"] == pytest.approx(40_000)
    # 600 kJ of IT energy at a PUE of 1.2 is 0.2 kWh.
    facility = run.facility
    assert (facility.it_j, facility.energy_j) == pytest.approx((600_000, 720_000))
    assert (facility.cost, facility.co2e_kg) == pytest.approx((0.05, 0.072))


def test_the_facility_pays_for_the_supply_losses_behind_a_dc_meter():
    described = system({"name": "n1", "conversion_eff": 0.9}, price_per_kwh=3.6)
    run = report_run(recording(trace(power(boundary="dc"), 900), system=described))
    assert (run.facility.energy_j, run.facility.cost) == (None, pytest.approx(0.1))


def moving(device, boundary, part, per_s, name=None, **labels):
    fields = {"device": device, "quantity": "bytes", "part": part, "labels": tuple(labels.items())}
    return trace(counter(name or part, boundary, **fields), lambda t: per_s * (t + 10))


def test_bytes_count_once_across_sources_and_between_client_and_server():
    traces = [
        moving("t1", "drive", "sda", 1e9, direction="read"),
        moving("t1", "drive", "sda", 1e9, "scraped", direction="read"),
        moving("t1", "filesystem", "filer:/data", 2e9, direction="read"),
        moving("t1", "network", "mlx5_0/1", 7e9, direction="rx", fabric="infiniband"),
        moving("filer", "drive", "nvme0n1", 8e9, direction="read"),
    ]
    filer = {"name": "filer", "role": "storage", "declared_w": 1000, "share": 0.25}
    run = report(system(filer), ["t1"], ("t1",), traces)
    assert run.work == pytest.approx({"bytes": 300e9})
    expected = {"drive_read": 100e9, "filesystem_read": 200e9, "infiniband_rx": 700e9}
    assert run.devices[0].traffic == pytest.approx(expected)


def test_a_drive_that_two_sources_name_differently_counts_once():
    native, scraped = (
        moving("t1", "drive", name, 1e9, direction="read") for name in ("mpatha", "sdb")
    )
    run = report(system(), ["t1"], ("t1",), [native, replace(scraped, source="prometheus")])
    assert run.work == pytest.approx({"bytes": 100e9})


def test_a_missing_feed_inside_a_counted_rack_is_still_named():
    feeds = [
        trace(power(n, device="t1", meter="pdu", feed=n), 2500, at)
        for n, at in (("a", None), ("b", []))
    ]
    run = report(system(RACK, SWITCH), ["t2", "sw1", "rack1"], more=feeds)
    assert findings(run) == {("feed_missing", "t1"): "warning"}


def test_a_standby_feed_is_zero_but_a_meter_of_only_zeros_is_none():
    def feeds(*watts):
        return [trace(power(f"o{n}", meter="pdu", feed=f"o{n}"), w) for n, w in enumerate(watts)]

    assert report_run(recording(*feeds(800, 0))).energy.measured_j == pytest.approx(80_000)
    assert report_run(recording(*feeds(0, 0))).energy is None


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ('{"name": "a", "contains": "b"}, {"name": "b", "contains": "a"}', "contains itself"),
        ('{"name": "r[1-2]", "contains": "n1"}', "both r1 and r2 contain n1"),
        ('{"name": "leaf", "serves": "n[1-"}', "bad node set"),
    ],
)
def test_impossible_nesting_is_refused(devices, message):
    with pytest.raises(InputError, match=message):
        system_from_json(f'{{"device": [{devices}]}}')
