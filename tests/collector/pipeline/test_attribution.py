"""A run's part of the devices that it shares."""

from contextlib import closing

import numpy as np
import pytest

from joulemesh_collector.analysis.report.build import report_run
from joulemesh_collector.formats import bundle
from joulemesh_collector.pipeline.query import stored
from joulemesh_collector.pipeline.runs.run_registry import load_run
from joulemesh_collector.render import phrases
from joulemesh_collector.store import open_store
from joulemesh_proto.v1.marks_pb2 import Mark
from peers.builders.recordings import AgentLife, gpu, ns, power, recording, system, trace
from peers.truth.tenants import END, Job, Site, crowded, true_j


@pytest.fixture
def folder(tmp_path):
    with closing(open_store(tmp_path / "store")) as store:
        yield store


def watts(site, *jobs):
    for job in jobs:
        site.add(job)
    reports = [site.report(job.id) for job in jobs]
    return pytest.approx([run.energy.attributed_j / run.duration_s for run in reports])


def test_runs_get_their_gpus_and_as_much_of_the_rest(store):
    site = Site(store, price_per_kwh=0.36, carbon_g_per_kwh=360)
    site.node("n1")
    assert watts(site, Job("a", 0, 100, gpus=[0]), Job("b", 0, 100, gpus=[1, 2])) == [500, 1000]
    run = site.report("a")
    assert run.energy.total_j == pytest.approx(200_000)
    assert run.energy.attributed_low_j == pytest.approx(run.energy.low_j / 4)
    assert (run.facility.cost, run.facility.co2e_kg) == pytest.approx((0.005, 0.005))
    label, said = next(phrases.headline(run))
    assert (label, said[:4]) == ("Attributed", "50.0")


@pytest.mark.parametrize(
    ("held", "expected"),
    [
        ([{}], [2000]),
        ([{"gpus": range(4)}], [2000]),
        ([{}, {}], [1000, 1000]),
        ([{"gpus": [0]}, {}], [500, 1500]),
        ([{"gpus": [0]}, {"gpus": [0]}], [250, 250]),
        ([{"cpus": 0.25}, {"gpus": [0], "cpus": 0.75}], [200, 500]),
        ([{"cpus": 0.6}, {"gpus": range(4)}, {}], [300, 1700, 0]),
        ([{"gpus": [0, 1], "pod": True}, {"gpus": [3], "pod": True}], [1000, 500]),
    ],
)
def test_the_rule(folder, held, expected):
    site = Site(folder)
    site.node("n1")
    assert watts(site, *(Job(f"r{n}", 0, 100, **each) for n, each in enumerate(held))) == expected


def test_steps_divide_their_jobs_part_and_take_nothing_from_it(folder):
    site = Site(folder)
    site.node("n1")
    job, other = Job("slurm-1@a", 0, 100, gpus=[0, 1]), Job("slurm-12@a", 0, 100)
    steps = Job("slurm-1.0@a", 10, 20), Job("slurm-1.1@a", 30, 40, gpus=[1])
    assert watts(site, job, other, *steps) == [1000, 1000, 1000, 500]


def test_a_run_in_a_pod_is_known_by_its_gpus_or_its_label(folder):
    site = Site(folder)
    site.node("n1")
    pods = Job("pod", 0, 100, gpus=[0, 1], pod=True), Job("next", 0, 100, gpus=[2], pod=True)
    by_gpu, by_label = Job("one", 10, 20, gpus=[1]), Job("two", 30, 40, labels={"pod": "pod"})
    assert watts(site, *pods, by_gpu, by_label, Job("host", 50, 60)) == [1000, 500, 500, 1000, 500]


@pytest.mark.parametrize(
    ("sizes", "names", "expected"),
    [
        ([], "a b c", [300, 600]),
        ([("mig_sizes", "4,1,1")], "a b c", [600, 300]),
        ([], "nvidia0/3g40gb-9-4 nvidia0/2g20gb-14-0 nvidia0/1g10gb-19-2", [450, 450]),
        ([], "nvidia0/5-0-4 nvidia0/19-4-1 nvidia0/19-5-1", [600, 300]),
    ],
)
def test_mig_slices_split_their_gpu_by_their_sizes(folder, sizes, names, expected):
    site, sliced = Site(folder), gpu(0, labels=[("mig", "MIG-a,MIG-b,MIG-c"), *sizes])
    AgentLife(folder).send({power(): 900, sliced: 300}, -70, 170)
    first, *others = (f"MIG-{name}" for name in names.split())
    assert watts(site, Job("a", 0, 100, gpus=[first]), Job("b", 0, 100, gpus=others)) == expected


def test_a_job_whose_gpus_nobody_could_name_says_so(folder):
    site = Site(folder)
    site.node("n1")
    site.add(Job("short", 0, 100, gpus=["?"], cpus=0.25))
    report = site.report("short")
    assert report.energy.own_gpus_j is None
    assert {"unknown_gpu"} == {f.code for f in report.findings} & {"unknown_gpu", "shared_node"}


def test_a_meter_that_lags_its_gpus_gives_nobody_less_than_nothing(folder):
    site = Site(folder)
    site.node("n1", lambda t: np.where(t <= 4, 1000, 2000))
    jobs = Job("gpus", 0, 100, gpus=range(4)), Job("cpus", 0, 4, cpus=1)
    for job in jobs:
        site.add(job)
    energy = site.report("gpus").energy
    assert energy.attributed_j == pytest.approx(4 * 1000 + 1500 + 95 * 2000)
    assert site.report("cpus").energy.attributed_j == 0


def test_a_run_in_files_that_names_a_gpu_holds_a_part():
    traces = trace(power(), 1000), trace(gpu(0), 300), trace(gpu(1), 100)
    assert report_run(recording(*traces, gpus=("0",))).energy.attributed_j == pytest.approx(60_000)
    whole = report_run(recording(*traces)).energy
    assert (whole.attributed_j, whole.attributed_low_j) == (whole.total_j, whole.low_j)


@pytest.mark.parametrize(("rack_w", "expected"), [(4400, [1100, 2200]), (3600, [900, 1800])])
def test_a_racks_own_losses_follow_its_trays(folder, rack_w, expected):
    site = Site(folder, {"name": "rack", "contains": "n[1-2]", "accuracy": 0.2})
    site.node("n1")
    site.node("n2")
    AgentLife(folder, "rack").send({power(device="rack"): rack_w}, -70, 170)
    both = {"nodes": ("n1", "n2")}
    jobs = Job("a", 0, 100, gpus=[0], **both), Job("b", 0, 100, gpus=[1, 2], **both)
    assert watts(site, *jobs) == expected


@pytest.mark.parametrize(
    ("n1_until", "later_w", "loss_w"),
    [(170, 4400, 400), (170, 4800, 800), (80, 2400, 400)],
    ids=["the same loss", "a greater loss", "the tray is off"],
)
def test_a_tray_that_a_job_gave_up_is_not_charged_as_its_racks_loss(
    folder, n1_until, later_w, loss_w
):
    site = Site(folder, {"name": "rack", "contains": "n[1-2]"})
    site.node("n1", span=(-70, n1_until))
    site.node("n2")
    rack = {power(device="rack"): lambda t: np.where(t <= 80, 4400, later_w)}
    AgentLife(folder, "rack").send(rack, -70, 170)
    site.add(Job("a", 0, 100, nodes=("n1", "n2")))
    folder.add_marks([Mark(run_id="a", at_ns=ns(80), nodes={"nodes": ["n1"], "held": False})])
    expected_j = 80 * 4400 + 20 * (2000 + loss_w / 2)
    assert site.report("a").energy.attributed_j == pytest.approx(expected_j, rel=2e-3)


def test_a_node_that_a_neighbour_gave_up_earlier_bears_no_cooling(folder):
    site = Site(folder, {"name": "fan", "role": "cooling", "declared_w": 900})
    site.node("n3")
    site.add(Job("neighbour", 0, 100, nodes=("n1", "n2")))
    gone = {"nodes": ["n1"], "held": False}
    folder.add_marks([Mark(run_id="neighbour", at_ns=ns(10), nodes=gone)])
    assert watts(site, Job("a", 50, 100, nodes=("n3",))) == [2000 + 900 / 2]


def test_half_a_tray_is_half_also_where_its_racks_meter_counts():
    described = system({"name": "rack", "contains": "n[1-2]"}, {"name": "n1", "share": 0.5})
    drawn = {"rack": 4400, "n1": 2000, "n2": 2000}
    traces = (trace(power(device=name), each_w) for name, each_w in drawn.items())
    energy = report_run(recording(*traces, devices=("n1", "n2"), system=described)).energy
    assert (energy.total_j, energy.attributed_j) == pytest.approx((440_000, 1.5 * 220_000))


def test_a_stated_share_holds_where_shares_leave_room(folder):
    site = Site(folder, {"name": "array", "role": "storage", "declared_w": 400, "share": 0.75})
    site.node("n1")
    site.node("n2")
    jobs = Job("a", 0, 100), Job("b", 50, 100, nodes=("n2",))
    assert watts(site, *jobs) == [2000 + (300 + 200) / 2, 2000 + 200]


def test_a_stored_result_follows_the_runs_beside_it(store):
    site = Site(store)
    site.node("n1")
    assert watts(site, Job("a", 0, 100)) == [2000]
    site.add(Job("b", 40, None, cpus=0.5))
    assert site.report("a").energy.attributed_j == pytest.approx(200_000 - 60 * 400)
    kept = store.result("a")
    site.now_ns = ns(END + 50)
    site.report("a")
    assert store.result("a") == kept
    site.stop("b", 50)
    assert site.report("a").energy.attributed_j == pytest.approx(200_000 - 10 * 400)
    store.delete_run("b")
    assert site.report("a").energy.attributed_j == pytest.approx(200_000)


def test_a_bundle_takes_the_runs_beside_it_along(folder, tmp_path):
    site = Site(folder)
    site.node("n1")
    assert watts(site, Job("a", 0, 100), Job("b", 50, 150)) == [1500, 1500]
    loading = stored.Loading(folder, *load_run(folder, "a", site.now_ns), site.now_ns)
    whole = loading.streamed().whole()
    (path := tmp_path / "a.bundle").write_bytes(bundle.encode(whole))
    with path.open("rb") as file:
        again = bundle.streamed(file, "a").whole()
    assert report_run(again).energy.attributed_j == pytest.approx(150_000)


@pytest.mark.parametrize("seed", range(5))
def test_each_run_gets_what_the_rule_gives_second_by_second(folder, seed):
    site, jobs = crowded(folder, seed)
    expected = true_j(jobs)
    for job in jobs:
        own_j = site.report(job.id).energy.attributed_j
        if "." in job.id:
            assert 0 <= own_j <= expected[job.id.replace(".0", "")]
            continue
        assert own_j == pytest.approx(expected[job.id], rel=1e-6, abs=1e-6)
        cut_ns = ns(job.start + 4.3)
        halves = site.report(job.id, end_ns=cut_ns), site.report(job.id, start_ns=cut_ns)
        assert sum(h.energy.attributed_j for h in halves) == pytest.approx(own_j, abs=1e-6)
