"""A run of pods is charged for their time on each node, their GPUs and their tokens."""

import io
from dataclasses import replace

import numpy as np
import pytest

from joulemesh_collector.analysis.accounting import counted_power
from joulemesh_collector.analysis.report.build import report_run
from joulemesh_collector.formats import bundle
from joulemesh_collector.model import marks
from joulemesh_collector.model.stay import Stay, of_job
from joulemesh_collector.model.trace import DeviceClock
from joulemesh_proto.channels import UNSTATED, WORK
from peers.builders.recordings import (
    accounts,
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


def stay(pod, start, end, node="n1", **fields):
    return Stay(pod=f"ml/{pod}", uid=pod, node=node, window=(ns(start), ns(end)), **fields)


def holds(pod, index, start=0, end=100, node="n1", name=None):
    labels = (("gpu", name or f"GPU-{index}abc"), ("pod", f"ml/{pod}"))
    channel = power(f"{pod}/{index}", UNSTATED, quantity="allocation", labels=labels, device=node)
    return trace(channel, 1, every(1, start, end))


def tokens(pod, curve, start=0, end=100):
    labels = (("pod_uid", pod),) * bool(pod) + (("unit", "output_tokens"),)
    channel = counter(f"{pod}.tokens", UNSTATED, quantity=WORK, labels=labels)
    return trace(channel, curve, every(1, start, end))


def node(name="n1"):
    gpus = [trace(gpu(index, device=name), 10 * (index + 1)) for index in range(3)]
    return [trace(power(device=name), 1000), *gpus]


def test_a_node_counts_once_and_only_while_a_pod_is_there():
    stays = stay("a", 0, 60), stay("b", 10, 50), stay("c", 60, 70, "n2"), stay("d", 90, 100, "n2")
    stays += (stay("e", 70, 90),)
    made = recording(trace(power(), 1000), trace(power(device="n2"), 300), stays=stays)
    report = report_run(made)
    assert [each.energy_j for each in report.devices] == pytest.approx([80_000, 6000])
    assert [each.mean_power_w for each in report.devices] == pytest.approx([1000, 300])
    assert report.energy.total_j == pytest.approx(86_000)
    assert report.peak_power_w == pytest.approx(1000)
    assert findings(report)["part_time", None] == "info"
    edges = np.array([0, 65, 100.0])
    second = accounts(made)[1]
    assert counted_power.mean_power_w(second, edges) * np.diff(edges) == pytest.approx([1500, 4500])


def test_the_clock_is_doubted_at_each_edge_of_a_suspended_job_for_its_gpus_too():
    stays = of_job("n1", (ns(0), ns(30))), of_job("n1", (ns(60), ns(100)))
    made = recording(*node(), stays=stays, gpus=("1",))
    energy = report_run(replace(made, clocks={"n1": DeviceClock(0.0, 0.0)})).energy
    assert energy.own_gpus_j == pytest.approx(20 * 70)
    terms = {each.name: each.half_width_j for each in energy.part_uncertainty["own_gpus_j"].terms}
    # Four edges, each known to a second, at 20 W.
    assert terms["clock"] == pytest.approx(4 * 20)


def test_a_rack_that_counts_for_the_whole_time_says_so():
    traces = [trace(power(device=name), 100) for name in ("n1", "n2")]
    racked = system({"name": "r", "contains": "n[1-2]"})
    stays = stay("a", 0, 100), stay("b", 50, 100, "n2")
    made = recording(*traces, trace(power(device="r"), 220), stays=stays, system=racked)
    report = report_run(made)
    assert report.energy.total_j == pytest.approx(22_000)
    assert findings(report)["part_time", "n2"] == "warning"


def test_own_gpus_differ_by_node_and_follow_a_rollout():
    held = holds("old", 0, 0, 60), holds("new", 1, 40, 100), holds("far", 2, node="n2")
    stays = stay("old", 0, 60), stay("new", 40, 100), stay("far", 0, 100, "n2")
    report = report_run(recording(*node(), *node("n2"), *held, stays=stays, work={"tokens": 48}))
    assert report.energy.own_gpus_j == pytest.approx(60 * 10 + 60 * 20 + 100 * 30)
    own = [[part.own for part in device.parts] for device in report.devices]
    assert own == [[True, True, False], [False, False, True]]
    detail = report.efficiency_detail["own_gpus_tokens_per_joule"]
    assert detail.low < 0.01 < detail.high
    assert not {code for code, _ in findings(report)} & {"shared_node", "shared_gpu", "unknown_gpu"}


@pytest.mark.parametrize("name", ["nvidia0", "MIG-nvidia0/gi1", "MIG-b"])
def test_a_pod_may_hold_a_device_file_or_a_slice(name):
    second = gpu(1, labels=[("aliases", "nvidia0"), ("mig", "MIG-a,MIG-b")])
    cards = trace(gpu(0, labels=[("aliases", "nvidia1")]), 10), trace(second, 20)
    stays = (stay("a", 0, 100, wants_gpus=True),)
    report = report_run(recording(*cards, holds("a", 1, name=name), stays=stays))
    assert report.energy.own_gpus_j == pytest.approx(2000)


@pytest.mark.parametrize(("bound_s", "words"), [(0.001, "only to the second"), (5, "connected")])
def test_the_remedy_for_a_short_pods_edges_names_their_cause(bound_s, words):
    steps = trace(power(), lambda t: np.where((t > 9) & (t < 15), 1000, 100), every(0.1, -5, 30))
    made = recording(steps, window=(10, 14), stays=(stay("a", 10, 14),))
    made = replace(made, clocks={"n1": DeviceClock(0, bound_s)})
    doubt = report_run(made).energy.uncertainty
    assert (doubt.largest, words in doubt.remedy) == ("clock", True)


def test_a_stretch_between_two_reads_knows_its_gpus():
    made = recording(*node(), holds("a", 1), window=(5.2, 5.7), stays=(stay("a", 5.2, 5.7),))
    assert report_run(made).energy.own_gpus_j == pytest.approx(10)


def test_an_earlier_pod_of_the_same_name_lends_it_no_gpu():
    held = holds("a", 0, -5, 0), holds("a", 1, 2, 100)
    report = report_run(recording(*node(), *held, stays=(stay("a", 0, 100),)))
    assert report.energy.own_gpus_j == pytest.approx(2000)


@pytest.mark.parametrize(
    ("other", "codes"),
    [
        (holds("theirs", 1, 30, 40), {"shared_node"}),
        (holds("theirs", 0), {"shared_node", "shared_gpu"}),
        (holds("theirs", 0, -5, 1), set()),
    ],
)
def test_other_pods_mark_the_node_or_the_gpu_as_shared(other, codes):
    report = report_run(recording(*node(), holds("a", 0), other, stays=(stay("a", 0, 100),)))
    assert {code for code, _ in findings(report) if code.startswith("shared")} == codes
    assert report.energy.own_gpus_j == pytest.approx(1000)


@pytest.mark.parametrize("held", [[], [holds("b", 7)]])
def test_one_pod_with_unknown_gpus_leaves_the_sum_unknown(held):
    stays = stay("a", 0, 100, wants_gpus=True), stay("b", 0, 100, wants_gpus=True)
    report = report_run(recording(*node(), holds("a", 0), *held, stays=stays))
    assert report.energy.own_gpus_j is None
    assert ("unknown_gpu", "n1") in findings(report)


def test_tokens_go_to_their_pods_run_and_to_no_other():
    counters = [
        tokens("a", lambda t: np.where(t < 30, 5000 + 10 * t, 10 * (t - 29)), end=60),
        tokens("b", lambda t: 2 * (t - 50), start=50),
        tokens("theirs", lambda t: 1000 * t),
        tokens("", lambda t: 7 * t),
    ]
    stays = stay("a", 0, 60, serves=True), stay("b", 50, 100, serves=True)
    report = report_run(recording(*node(), *counters, stays=stays))
    assert report.work == {"output_tokens": pytest.approx(600 + 100)}
    assert ("tokens_unread", "n1") not in findings(report)
    assert report_run(recording(*node(), *counters)).work == {"output_tokens": pytest.approx(700)}
    assert report_run(recording(*node(), *counters[:3])).work == {}


@pytest.mark.parametrize("annotated", [True, False], ids=["from the start", "later"])
@pytest.mark.parametrize(("before", "missed"), [(0, False), (500, True)])
def test_tokens_served_before_the_first_scrape_are_missed_aloud(before, missed, annotated):
    late = tokens("a", lambda t: before + t - 40, start=40)
    report = report_run(recording(*node(), late, stays=(stay("a", 0, 100, serves=annotated),)))
    assert report.work == {"output_tokens": pytest.approx(60)}
    assert (("tokens_unread", "n1") in findings(report)) == missed


def test_what_is_not_known_is_said():
    stays = (stay("a", 0, 100, serves=True, end_unseen=True),)
    found = findings(report_run(recording(*node(), stays=stays)))
    assert (found["tokens_unread", "n1"], found["pod_end_unseen", None]) == ("warning", "error")


def test_stays_survive_marks_and_a_bundle():
    stays = stay("a", 0, 60, serves=True), stay("a", 70, 100, end_unseen=True, wants_gpus=True)
    made = recording(*node(), stays=stays)
    placed = [(mark.at_ns, mark) for mark in marks.to_marks(made.run)]
    assert marks.from_marks(placed * 2, ns(200)).stays == stays
    packed = bundle.encode(type(made)(made.run, made.traces, wall_shift_ns=ns(0) // 9))
    shifted = bundle.decode(io.BytesIO(packed), "it")
    assert report_run(shifted).energy.total_j == pytest.approx(90_000)
