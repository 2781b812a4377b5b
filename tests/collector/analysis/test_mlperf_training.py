import json
import shutil

import pytest
from msgspec import structs

from joulemesh_collector.analysis.mlperf import suites
from joulemesh_collector.analysis.mlperf.training import explain, kept, run_figures, score
from joulemesh_collector.formats.mlperf.training import training_results
from joulemesh_collector.model.report import DeviceReport, Energy, RunReport
from joulemesh_collector.model.run import Facts
from peers.builders.training_logs import line, power_log, result_log, write_run, write_set
from peers.needs import shared_data


def runs(path):
    return [recording.run for recording in training_results.read(path)]


def codes(findings):
    return [finding.code for finding in findings]


def report(efficiency=None, **joules):
    def dc(energy_j):
        return efficiency and energy_j * efficiency

    total_j = sum(joules.values())
    return RunReport(
        id="",
        name="",
        start="",
        end="",
        duration_s=100,
        energy=Energy(total_j=total_j, dc_j=dc(total_j)),
        devices=[DeviceReport(name=n, role="", energy_j=j, dc_j=dc(j)) for n, j in joules.items()],
    )


@pytest.mark.parametrize(
    "case",
    [
        "training-v4.0-smc-8node-llama2-lora-ac",
        "training-v4.0-smc-1node-llama2-lora-ac",
        "training-v4.0-smc-8node-resnet-dc",
        "training-v4.1-dell-8node-llama2-lora",
    ],
)
def test_published_results(case):
    expected = json.loads(shared_data("mlperf", "expected.json").read_text())[case]["expected"]
    found = runs(shared_data("mlperf", case))
    assert {f"{run.name}.txt" for run in found} == set(expected["runs"])
    for run in found:
        wanted = expected["runs"][f"{run.name}.txt"]
        assert run_figures(run) == pytest.approx(
            {"energy_j": wanted["energy_j"], "time_to_train_min": wanted["minutes"]}, rel=1e-9
        )
        assert run.facts.findings == ()
    figures, findings = score(found)
    for key in ("energy_j", "time_to_train_min", "scaling_factor"):
        assert figures[key] == pytest.approx(expected[key], rel=1e-9)
    assert findings == []


def test_score_drops_by_time_and_scales(tmp_path):
    write_set(tmp_path, (30, 10, 50, 20, 40), benchmark="resnet", scaling_factor=1.5)
    assert score(runs(tmp_path)) == (
        {
            "suite": "training",
            "benchmark": "resnet",
            "energy_j": pytest.approx(2 * 1000 * 30 * 1.5),
            "time_to_train_min": pytest.approx(0.5 * 1.5),
            "scaling_factor": 1.5,
            "runs_scored": ["result_0", "result_3", "result_4"],
        },
        [],
    )


@pytest.mark.parametrize(
    ("count", "options", "left"),
    [
        (5, {"aborted": [0]}, [3, 4, 5]),
        (5, {"aborted": [0, 1]}, None),
        (2, {}, None),
        (10, {"benchmark": "unet3d"}, [5, 6]),
        (10, {"benchmark": "unet3d", "aborted": [0, 1]}, [7, 8]),
        (8, {"benchmark": "unet3d"}, None),
    ],
)
def test_olympic_rule(tmp_path, count, options, left):
    found = runs(write_set(tmp_path, range(1, count + 1), **options))
    chosen = kept(found)
    assert (chosen and [run.performance.duration_s for run in chosen]) == left
    assert codes(score(found)[1]) == ["mlperf_few_runs" if left else "mlperf_no_score"]


def test_a_crashed_run_counts_as_the_slowest(tmp_path):
    write_set(tmp_path, (10, 20, 30), benchmark="gpt3")
    (tmp_path / "result_0.txt").write_text(line("run_start") + "Segmentation fault\n")
    figures, findings = score(runs(tmp_path))
    assert (figures["runs_scored"], codes(findings)) == (["result_2"], ["mlperf_unfinished"])


def test_only_one_whole_set_has_a_score(tmp_path):
    one, other = runs(write_set(tmp_path / "a")), runs(write_set(tmp_path / "b", watts=900))
    plain = structs.replace(one[0], id="live", facts=Facts())
    for given in (one[:1], one[:2] + other[2:], one + other, one[:2] + one[:1], [*one, plain]):
        figures, findings = score(given)
        assert (kept(given), figures, codes(findings)) == (None, None, ["mlperf_no_score"])
    suite = suites.of(plain)
    assert (suite.score([plain]), suite.run_figures(plain), kept([])) == ((None, []), None, None)


def test_missing_power_logs_show_in_the_score(tmp_path):
    write_set(tmp_path, benchmark="gpt3")
    (tmp_path / "power/result_1/node_1.txt").unlink()
    assert codes(score(runs(tmp_path))[1]) == ["mlperf_missing_log"]
    for gone, expected in (("power/result_1", ["mlperf_no_score"]), ("power", [])):
        shutil.rmtree(tmp_path / gone)
        figures, findings = score(runs(tmp_path))
        assert (figures["energy_j"], codes(findings)) == (None, expected)
        assert figures["time_to_train_min"] == pytest.approx(110 / 60)


def explained(folder, power, aligned):
    (run,) = runs(write_run(folder, "result_0", result_log(), power))
    (finding,) = explain(run, aligned)
    assert finding.code == "mlperf_difference"
    return finding.message


def test_a_difference_within_one_percent_needs_no_explanation(tmp_path):
    (run,) = runs(write_set(tmp_path, [100], nodes=1))
    assert explain(run, report(node_0=100_900)) == []


def test_idle_margins_and_a_measured_switch_are_sized(tmp_path):
    node = power_log(lambda at_s: 1000 if 0 < at_s <= 100 else 200, -50, 150, conversion_eff=0.5)
    power = {"node_0": node, "sw_0": power_log(60, conversion_eff=0.5)}
    message = explained(tmp_path, power, report(0.5, node_0=99_400, sw_0=6000))
    assert "52,700 J on the DC side, is 75.7% above the 30,000 J" in message
    assert "+20,000 J (+66.7%) because MLPerf takes each log's mean" in message
    assert "begin 50.0 s before its start and stop 50.0 s after its end" in message
    assert "+3,000 J (+10.0%) because MLPerf counts measured switch logs (sw_0) as 0 J" in message
    assert "-300 J (-1.0%) remains" in message


@pytest.mark.parametrize(
    ("node", "aligned", "cause"),
    [
        (power_log(lambda s: 0 if 10 < s <= 30 else 1000), report(node_0=1e5), "not positive"),
        (power_log(1000, -10, 110), report(node_0=1e5, spine=2e4), "has no log of spine"),
        (power_log(1000, -10, 110), report(0.9, node_0=1e5), "another conversion_eff"),
        (power_log(1000, 500, 600), report(node_0=9e4), "lie outside the run"),
    ],
    ids=["zeros", "added device", "conversion", "other clock"],
)
def test_only_causes_that_the_data_shows_are_named(tmp_path, node, aligned, cause):
    message = explained(tmp_path, {"node_0": node}, aligned)
    assert cause in message
    assert message.count("because") == 1
    assert "0 J (+0.0%) remains" in message
