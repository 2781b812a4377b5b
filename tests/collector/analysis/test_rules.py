"""The audits: each rule passes, fails or cannot be told, for the right reason."""

import numpy as np
import pytest

from joulemesh_collector.analysis.report.build import build_report, report_run
from joulemesh_collector.model.run import BenchmarkFacts, Facts
from joulemesh_collector.pipeline.offline.files import FileRequest, load
from peers.builders.recordings import counter, every, gpu, phase, power, recording, system, trace
from peers.needs import shared_data

GOOD = system({"name": "n[1-2]", "conversion_eff": 0.94, "accuracy": 0.02})


def watts(t):
    return 1000 + 100 * np.sin(t)


def node(name="n1", at=None, **fields):
    return trace(power(device=name), watts, at, **fields)


def verdicts(rules, *traces, **run):
    checks = report_run(recording(*traces, **run), [rules]).rules
    return {check.id: check.verdict for check in checks}


def not_passed(*traces, **run):
    found = verdicts("mlperf-training", *traces, **{"system": GOOD} | run)
    assert len(found) == 7
    return {number: verdict for number, verdict in found.items() if verdict != "pass"}


def test_a_sound_training_run_passes_all():
    assert not_passed(node()) == {}


@pytest.mark.parametrize(
    ("traces", "run", "expected"),
    [
        ([trace(gpu(0), watts)], {}, {"T1": "fail"}),
        ([node(), node("n2")], {}, {"T2": "fail"}),
        ([node()], {"system": system()}, {"T4": "fail", "T8": "unknown"}),
        (
            [node()],
            {"system": system({"name": "n1", "conversion_eff": 0.9, "accuracy": 0.08})},
            {"T8": "fail"},
        ),
        ([node(at=every(1.6, -4, 104), interval_s=1.6)], {}, {"T6": "fail"}),
        ([trace(power(), lambda t: watts(t // 5))], {}, {"T6": "fail"}),
        ([node(at=np.r_[every(1, -5, 40), every(1, 48, 105)])], {}, {"T6": "fail"}),
        ([node()], {"window": (0, 30)}, {"T6": "fail"}),
        ([node(at=every(1, -55, 155), interval_s=0)], {}, {"T7": "fail"}),
        ([node(at=every(1, -5, 105), interval_s=0)], {}, {"T7": "unknown"}),
        ([node(at=every(1, 0, 80), interval_s=0)], {}, {"T6": "fail", "T7": "fail"}),
    ],
)
def test_each_training_rule_can_fail(traces, run, expected):
    assert not_passed(*traces, **run) == expected


def test_simulated_readings_pass_nothing():
    assert set(not_passed(node(simulated=True)).values()) == {"unknown"}


@pytest.mark.parametrize("rules", ["mlperf-training", "mlperf-inference", "green500"])
def test_a_run_with_no_readings_is_audited_too(rules):
    assert "fail" in verdicts(rules).values()
    assert "fail" in verdicts(rules, node(), window=(5, 5)).values()
    assert "fail" in verdicts(rules, node(), window=(5, 5), devices=("n1", "unread")).values()


def test_no_rules_are_applied_unasked():
    assert build_report([recording(node())]).runs[0].rules == []


@pytest.mark.parametrize(
    ("figures", "failed"),
    [
        ({}, set()),
        ({"ntp_offset_ms": -450}, {"I5"}),
        ({"phase_skew_ms": 900}, {"I6"}),
        ({"ranging_mean_w": 1060}, {"I7"}),
        ({"result_valid": 0}, {"I2"}),
    ],
)
def test_inference(figures, failed):
    sound = {"analyzer": "WT333E", "result_valid": 1, "ntp_offset_ms": 3, "phase_skew_ms": 20}
    sound |= {"ranging_mean_w": 1040, "testing_mean_w": 1000}
    facts = Facts(benchmark=BenchmarkFacts(suite="other", figures=sound | figures))
    log = trace(power(meter="ptdaemon"), watts, every(1, -2, 602), interval_s=0)
    found = verdicts("mlperf-inference", log, window=(0, 600), facts=facts)
    assert found == {f"I{n}": "fail" if f"I{n}" in failed else "pass" for n in range(1, 8)}


def test_a_bmc_is_only_informative_for_inference():
    found = verdicts("mlperf-inference", node())
    assert (found["I1"], found["I4"], found["I5"]) == ("fail", "fail", "unknown")


def test_green500_levels():
    found = verdicts("green500", node(), system=GOOD)
    assert {number for number, verdict in found.items() if verdict == "fail"} == {
        "L2.2",
        "L3.1",
        "L3.2",
        "L3.5",
    }
    energy = trace(counter(accuracy=0.01), lambda t: 1000 * (t + 200), every(1, -105, 105))
    phases = phase("idle", (-100, -40)), phase("command", (-9, 104)), phase("performance", (0, 100))
    found = verdicts("green500", energy, phases=phases)
    assert {number for number, verdict in found.items() if verdict != "pass"} == {"L2.4", "L3.4"}


@pytest.mark.parametrize(
    ("hosts", "level_1", "level_2"),
    [(128, "pass", "pass"), (150, "pass", "fail"), (200, "fail", "fail")],
)
def test_green500_takes_a_share_of_the_nodes(hosts, level_1, level_2):
    facts = Facts(benchmark=BenchmarkFacts(suite="hpl", hosts=hosts))
    found = verdicts("green500", *(node(f"n{n}") for n in range(16)), facts=facts)
    assert (found["L1.3"], found["L2.3"], found["L3.3"]) == (level_1, level_2, "fail")


@pytest.mark.parametrize(
    "case", ["training-v4.0-smc-8node-resnet-dc", "training-v4.0-smc-8node-llama2-lora-ac"]
)
def test_published_logs_are_flagged_for_their_rate_and_gaps(case):
    report = build_report(load(FileRequest(shared_data("mlperf", case))))
    rates = [check for run in report.runs for check in run.rules if check.id == "T6"]
    assert {check.verdict for check in rates} == {"fail"}
    assert all("a new reading every 2" in check.evidence for check in rates)
    assert any(" s without one" in check.evidence for check in rates)
    assert {check.id: check.verdict for check in report.rules} == {"T5": "pass", "T9": "pass"}
