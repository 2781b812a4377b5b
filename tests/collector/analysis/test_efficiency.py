"""Each efficiency figure against a sum written out, and what a log claims against the devices."""

import pytest

from joulemesh_collector.analysis.report.build import report_run
from joulemesh_collector.model.run import BenchmarkFacts, Facts
from joulemesh_collector.render import phrases
from peers.builders.recordings import counter, findings, power, recording, system, trace

NODE = trace(power(), 8000)
ARRAY = trace(power(device="array"), 2000)


def report(*traces, **run):
    return report_run(recording(*traces, **run))


def facts(**stated):
    return Facts(benchmark=BenchmarkFacts(suite="fio", **stated))


def test_tokens_in_every_form():
    work = {"input_tokens": 8e6, "output_tokens": 1e6, "queries": 1000}
    run = report(NODE, work=work, system=system({"name": "n1", "provisioned_w": 10_000}))
    assert run.efficiency == pytest.approx(
        {
            "tokens_per_joule": 9e6 / 800_000,
            "input_tokens_per_joule": 8e6 / 800_000,
            "output_tokens_per_joule": 1e6 / 800_000,
            "queries_per_joule": 1000 / 800_000,
            "joules_per_token": 800_000 / 9e6,
            "joules_per_output_token": 0.8,
            "millijoules_per_query": 800_000,
            "tokens_per_s_per_mw": 90_000 / 0.008,
            "output_tokens_per_s_per_mw": 10_000 / 0.008,
            "tokens_per_s_per_provisioned_mw": 90_000 / 0.010,
            "output_tokens_per_s_per_provisioned_mw": 10_000 / 0.010,
        }
    )
    assert {detail.boundary for detail in run.efficiency_detail.values()} == {"system"}


def test_gflops_per_watt():
    run = report(NODE, work={"flops": 400e12 * 100})
    assert run.efficiency["gflops_per_w"] == pytest.approx(400_000 / 8000)
    [(_, line)] = phrases.efficiencies(run, [run])
    assert line.startswith("50.00 GFLOPS/W ± ")


def test_the_storage_systems_own_figure_beside_the_whole_and_per_provisioned_watt():
    array = {"name": "array", "role": "storage", "ssds": 24, "provisioned_w": 3200}
    run = report(NODE, ARRAY, work={"bytes": 50e9 * 100}, system=system(array))
    # The node has no provisioned power, so neither has the whole system.
    assert run.efficiency == pytest.approx(
        {
            "gb_per_s_per_w": 50 / 10_000,
            "gb_per_s_per_w_per_ssd": 50 / 10_000 / 24,
            "storage_gb_per_s_per_w": 50 / 2000,
            "storage_gb_per_s_per_w_per_ssd": 50 / 2000 / 24,
            "storage_gb_per_s_per_provisioned_w": 50 / 3200,
        }
    )
    detail = run.efficiency_detail["storage_gb_per_s_per_w"]
    assert (detail.denominator, detail.boundary) == ("by_role_j.storage", "storage")


def test_a_racks_provisioned_power_stands_for_its_trays_even_with_no_meter():
    rack = {"name": "rack", "role": "rack", "contains": "n1", "provisioned_w": 20_000}
    run = report(work={"bytes": 1e12}, system=system(rack, {"name": "n1", "provisioned_w": 9000}))
    assert run.energy is None
    assert run.efficiency == pytest.approx({"gb_per_s_per_provisioned_w": 10 / 20_000})


def test_fewer_metered_hosts_than_the_log_states_is_partial():
    run = report(NODE, facts=facts(hosts=5), work={"bytes": 1e12})
    assert run.energy.boundary == run.efficiency_detail["gb_per_s_per_w"].boundary == "partial"
    assert findings(run) == {("hosts_missing", None): "error"}
    assert report(NODE, facts=facts(hosts=5), roles={"n1": "rack"}).energy.boundary == "system"


def test_another_window_of_the_same_log_is_still_partial():
    run = report(NODE, facts=facts(hosts=5, remote_storage=True).of_another_window())
    assert {code for code, _ in findings(run)} == {"hosts_missing", "storage_unmetered"}


def test_remote_storage_must_be_metered():
    run = report(NODE, facts=facts(remote_storage=True))
    assert (run.energy.boundary, findings(run)) == (
        "partial",
        {("storage_unmetered", None): "error"},
    )
    run = report(NODE, ARRAY, facts=facts(remote_storage=True), roles={"array": "storage"})
    assert (run.energy.boundary, run.findings) == ("system", [])


@pytest.mark.parametrize(
    ("per_s", "cached"), [(0, True), (4e9, True), (9.8e9, False), (12e9, False)]
)
def test_bytes_that_no_device_moved_are_exposed(per_s, cached):
    drive = trace(counter("sda", "drive", quantity="bytes", part="sda"), lambda t: per_s * (t + 9))
    run = report(NODE, drive, work={"bytes": 1e12})
    assert (run.work["bytes"], run.phases[0].device_bytes) == pytest.approx((1e12, 100 * per_s))
    assert (("page_cache", None) in findings(run)) == cached
