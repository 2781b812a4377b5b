"""Only the work of a run's own GPUs is divided by their energy."""

import pytest

from joulemesh_collector.analysis.compare.verdicts import compare
from joulemesh_collector.analysis.report.build import report_run
from joulemesh_collector.model.comparison import Repeat, Terms
from peers.builders.recordings import counter, findings, gpu, power, recording, system, trace

OWN = "own_gpus_tokens_per_joule"


def server(per_s, gpus=None, device="n1"):
    labels = (("unit", "tokens"), *([("gpus", gpus)] if gpus else []))
    channel = counter(f"server{per_s}", "unstated", quantity="work", labels=labels, device=device)
    return trace(channel, lambda t: per_s * (t + 10))


def used(index, share):
    return trace(power(f"use{index}", "gpu", quantity="utilization", part=f"GPU-{index}abc"), share)


def report(*more, watts=(500, 600, 60), **run):
    gpus = [trace(gpu(index), each) for index, each in enumerate(watts)]
    return report_run(recording(*gpus, *more, gpus=("0",), **run))


@pytest.mark.parametrize(
    ("first", "second", "per_joule", "warned"),
    [
        (None, None, None, True),
        ("0", "1", 2, False),
        ("GPU-0a,2", "1", 2, False),
        ("0", "0", 14, False),
        ("0", None, None, True),
        ("0,1", "1", None, True),
        ("0", "7", None, True),
        ("2", "1", None, False),
    ],
)
def test_two_servers_on_one_node(first, second, per_joule, warned):
    run = report(server(1000, first), server(6000, second))
    assert run.efficiency.get(OWN) == (per_joule and pytest.approx(per_joule))
    assert run.efficiency["tokens_per_joule"] == pytest.approx(7000 / 1160)
    assert (("work_not_own", None) in findings(run)) == warned


def test_a_comparison_holds_the_own_gpus_against_their_own_work():
    def compared(gpus, per):
        groups = {
            str(other): [Repeat(report(server(1000, gpus), server(other, "1")))] * 2
            for other in (3000, 6000)
        }
        return compare(groups, Terms(metric="own_gpus_j", per=per))

    assert [g.value.mean for g in compared("0", "tokens").groups] == pytest.approx([0.5, 0.5])
    assert compared("0", None).pairs[0].obstacles == []
    assert "of its own GPUs alone" in compared(None, "tokens").findings[0].message


def test_a_nodes_counter_is_the_runs_while_no_other_gpu_works():
    run = report(server(1000), watts=(500, 60, 60))
    assert run.efficiency[OWN] == pytest.approx(2)
    assert run.phases[0].own_gpus_work == pytest.approx({"tokens": 100_000})


@pytest.mark.parametrize(("other", "known"), [(0.0, True), (0.04, False)])
def test_a_lightly_used_gpu_counts_beside_one_as_lightly_used(other, known):
    run = report(server(10), used(0, 0.05), used(1, other), watts=(90, 85))
    assert (OWN in run.efficiency) == known


def test_a_gpu_that_was_not_read_or_is_on_another_node_may_have_done_the_work():
    for other in trace(gpu(1), 0, []), trace(gpu(1, device="n2"), 600):
        assert OWN not in report(server(1000), other, watts=(500,)).efficiency


def test_stated_work_is_the_runs_own():
    run = report(server(6000), work={"tokens": 100_000})
    assert run.efficiency[OWN] == pytest.approx(2)
    assert ("work_not_own", None) not in findings(run)


def test_a_share_of_a_node_has_that_share_of_its_work():
    quarter = system({"name": "n1", "share": 0.25})
    run = report(server(1000, "0"), server(6000, "1"), system=quarter)
    assert run.work["tokens"] == pytest.approx(7000 * 100 / 4)
    assert run.efficiency["tokens_per_joule"] == pytest.approx(7000 / 1160)
    assert run.efficiency[OWN] == pytest.approx(1000 / 500)
