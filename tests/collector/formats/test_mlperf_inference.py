import gzip
import json
import os
import subprocess
import sys
import time
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from joulemesh_collector.analysis.report.build import build_report
from joulemesh_collector.pipeline.offline.files import FileRequest, load
from joulemesh_proto.errors import InputError
from peers.needs import missing, shared_data

CASES = [
    "inference-v5.1-lenovo-llama3.1-8b-server",
    "inference-v4.1-untether-resnet50-multistream",
    "inference-v5.1-gateoverflow-mobilenet-singlestream",
    "inference-v2.0-fujitsu-rnnt-server",
    "inference-v1.0-dell-resnet50-offline",
]
TOKYO = {"": ZoneInfo("Asia/Tokyo")}
DETAIL = "mlperf_log_detail.txt"
EVENTS = {
    "loadgen_version": "5.1.0 @ 0123456789",
    "test_datetime": "2026-01-02T19:00:00Z",
    "effective_scenario": "SingleStream",
    "effective_test_mode": "PerformanceOnly",
    "generated_query_count": 9999,
    "generated_samples_per_query": 1,
    "power_begin": "01-02-2026 10:00:02.000",
    "power_end": "01-02-2026 10:00:12.000",
    "result_validity": "VALID",
    "result_query_count": 500,
    "result_qps_with_loadgen_overhead": 40.0,
    "result_qps_without_loadgen_overhead": 60.0,
}


def write(folder, watts=100, mark="testing", **changes):
    """A test from second 2 to second 12. The readings on its very edges are ten times as high."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = []
    for key, value in (EVENTS | changes).items():
        at_ms = {"generated": 2000, "power": 12_000, "result": 12_000}.get(key.split("_")[0], 0)
        if value is not None:
            lines.append(f":::MLLOG {json.dumps({'key': key, 'value': value, 'time_ms': at_ms})}\n")
    (folder / DETAIL).write_text("".join(lines))
    if watts:
        (folder / "spl.txt").write_text(
            "".join(
                f"Time,01-02-2026 10:00:{at:02}.000,Watts,{watts * (10 if at in (2, 12) else 1)},"
                f"Volts,230,Amps,1,PF,1,Mark,a_{mark}\n"
                for at in range(15)
            )
        )
    return folder


def report(path, **options):
    return build_report(load(FileRequest(path, **options)))


def codes(run):
    return {finding.code for finding in run.findings}


@pytest.mark.parametrize("case", CASES)
def test_published_results_give_the_checkers_values(case):
    expected = json.loads(shared_data("mlperf", "expected.json").read_text())[case]["expected"]
    root = shared_data("mlperf", case)
    (run_1,) = root.rglob("run_1")
    for path in (root, run_1.parent, run_1, run_1 / DETAIL, run_1 / "mlperf_log_summary.txt"):
        (recording,) = load(FileRequest(path, zones=TOKYO))
        result = build_report([recording])
        (run,) = result.runs
        assert result.mlperf["suite"] == "inference"
        for figures in (result.mlperf, run.mlperf):
            for key in ("scenario", "power_metric_unit", "efficiency_unit"):
                assert figures[key] == expected[key]
            for key in ("power_metric", "efficiency"):
                assert figures[key] == pytest.approx(expected[key], rel=1e-6)
    assert run.duration_s == pytest.approx(expected["duration_s"])
    assert run.work["queries"] == (expected["result_query_count"] or 1)
    assert run.mean_power_w == pytest.approx(expected["mean_positive_power_w"], rel=1e-3)
    assert (run.energy.boundary, run.energy.side) == ("system", "wall")
    # The first round's case is in local time, 5 h behind UTC.
    begin = datetime.strptime(expected["power_begin"] + "Z", "%m-%d-%Y %H:%M:%S.%f%z")
    behind_s = (datetime.fromisoformat(run.start) - begin).total_seconds()
    assert behind_s == (5 * 3600 if "v1.0" in case else 0)
    figures = recording.run.facts.benchmark.figures
    assert figures["non_positive_readings"] == expected["non_positive_samples_in_window"]
    assert figures["analyzer"].startswith("Yokogawa")


def test_ranging_accuracy_and_compliance_runs_are_no_results(tmp_path):
    scenario = tmp_path / "model" / "SingleStream"
    write(scenario / "performance" / "run_1")
    others = {
        "ranging": [
            write(scenario / "performance" / "ranging", watts=110),
            write(scenario / "performance" / "renamed", mark="ranging"),
        ],
        "accuracy": [write(scenario / "accuracy", 0, effective_test_mode="AccuracyOnly")],
    }
    write(scenario / "TEST01" / "performance" / "run_1", watts=0)
    (recording,) = load(FileRequest(tmp_path))
    figures = recording.run.facts.benchmark.figures
    assert (figures["testing_mean_w"], figures["ranging_mean_w"]) == (100, 110)
    for kind, folders in others.items():
        for folder in folders:
            with pytest.raises(InputError, match=f"of an? {kind} run"):
                report(folder)


@pytest.mark.parametrize(
    ("folder", "changes", "metric", "efficiency"),
    [
        ("singlestream", {}, 2000, 0.5),
        ("MultiStream", {}, 16_000, 0.5),
        ("OFFLINE", {}, 100, 0.6),
        ("SingleStream", {"result_query_count": None}, 2500, 0.4),
    ],
)
def test_the_folder_names_the_scenario(tmp_path, folder, changes, metric, efficiency):
    write(tmp_path / folder / "performance" / "run_1", **changes)
    figures = report(tmp_path).mlperf
    assert figures["scenario"].lower() == folder.lower()
    assert (figures["power_metric"], figures["efficiency"]) == pytest.approx((metric, efficiency))


@pytest.mark.parametrize(("version", "rate"), [("3.0 @ a", 51), ("4.1 @ a", 49), ("10.0.1", 49)])
def test_the_round_picks_the_servers_rate(tmp_path, version, rate):
    rates = {"result_scheduled_samples_per_sec": 51, "result_completed_samples_per_sec": 49}
    write(tmp_path, loadgen_version=version, effective_scenario="Server", **rates)
    assert report(tmp_path).mlperf["efficiency"] == pytest.approx(rate / 100)


def test_inferred_tokens_are_scored_but_are_no_work(tmp_path):
    write(tmp_path, effective_scenario="Offline", result_inferred_tokens_per_second=3450)
    (run,) = report(tmp_path).runs
    assert (run.mlperf["efficiency"], run.mlperf["efficiency_unit"]) == (34.5, "tokens/J")
    assert "output_tokens" not in run.work


def test_several_results_each_keep_their_own_figures(tmp_path):
    write(tmp_path / "a" / "run_1")
    write(tmp_path / "b" / "run_1", watts=0, power_end="01-02-2026 10:00:13.000")
    write(tmp_path / "c" / "run_1", result_validity=None)
    result = report(tmp_path)
    assert {run.name: run.mlperf["power_metric"] for run in result.runs} == {
        "a/run_1": 2000,
        "b/run_1": None,
    }
    assert (result.mlperf, result.summary.energy, result.runs[1].energy) == (None, None, None)
    assert "mlperf_skipped_log" in codes(result.runs[0])


def test_the_sessions_clocks_and_analyzer_are_kept(tmp_path):
    write(tmp_path / "run_1")
    (power := tmp_path / "power").mkdir()
    for side, late_s in (("client", 0), ("server", 0.25)):
        phases = {"testing": [[100, 1], [200 + late_s, 2]]}
        identity = [{"cmd": "Identify", "reply": "MeterX,1000"}]
        (power / f"{side}.json").write_text(
            json.dumps({"phases": phases, "ptd_messages": identity})
        )
    (power / "client.log").write_text("NTP:offset = 9.000 s\nNTP:offset = -0.030 s\n")
    figures = load(FileRequest(tmp_path))[0].run.facts.benchmark.figures
    keys = "analyzer", "ntp_offset_ms", "phase_skew_ms"
    assert [figures[key] for key in keys] == ["MeterX", 30, 250]


@pytest.mark.parametrize(
    ("changes", "start", "zoneless"),
    [
        ({}, "10:00:02.000", False),
        ({"loadgen_version": ".5a1"}, "10:00:02.000", False),
        (
            {"loadgen_version": ".5a1", "test_datetime": "2026-01-02T10:00:00Z"},
            "01:00:02.000",
            True,
        ),
        ({"power_begin": None, "power_end": None}, "10:00:02.500", True),
    ],
    ids=["UTC", "old but unlike local time", "local", "no window"],
)
def test_only_local_times_follow_the_zone(tmp_path, changes, start, zoneless):
    recordings = load(FileRequest(write(tmp_path, **changes), zones=TOKYO))
    (run,) = build_report(recordings).runs
    assert (run.start, run.duration_s) == (f"2026-01-02T{start}Z", 10)
    assert recordings[0].run.facts.benchmark.zoneless == zoneless
    assert ("window_estimated" in codes(run)) == ("power_begin" in changes)
    assert not codes(run) & {"gap", "log_misses_run"}


def test_a_power_log_of_another_time_gives_no_metric(tmp_path):
    write(tmp_path, power_begin="01-02-2026 11:00:00.000", power_end="01-02-2026 11:00:10.000")
    (run,) = report(tmp_path).runs
    assert run.mlperf["power_metric"] is None
    assert {"mlperf_undefined", "log_misses_run"} <= codes(run)


def test_a_second_meter_of_the_system_is_not_added_silently(tmp_path):
    other = write(tmp_path / "other", watts=90) / "spl.txt"
    options = {"power": [("bmc", other)], "zones": {"": UTC}, "date_order": "mdy"}
    (run,) = report(write(tmp_path / "run_1"), **options).runs
    assert any("--power sut=FILE" in finding.message for finding in run.findings)


@pytest.mark.parametrize(
    "saved",
    [
        lambda log: log.replace("\n", "\r\n").encode("utf-16"),
        lambda log: gzip.compress(log.encode("utf-8-sig")),
        lambda log: ("Loading the model\n" + log.replace(":::", "[rank 0] :::")).encode(),
    ],
    ids=["Windows", "gzip", "captured output"],
)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, saved):
    log = write(tmp_path) / DETAIL
    (tmp_path / "job.log").write_bytes(saved(log.read_text()))
    log.unlink()
    assert report(tmp_path).mlperf["power_metric"] == 2000


def test_a_cut_log_is_refused(tmp_path):
    log = write(tmp_path) / DETAIL
    log.write_text(log.read_text()[:-20])
    with pytest.raises(InputError, match=r"line 12.*cut off"):
        report(tmp_path)


TOY_SYSTEM = """
import sys, time, mlperf_loadgen as lg
counts = []
def issue(samples):
    counts.append(len(samples))
    time.sleep(0.005)
    lg.FirstTokenComplete([lg.QuerySampleResponse(s.id, 0, 0, 1) for s in samples])
    lg.QuerySamplesComplete([lg.QuerySampleResponse(s.id, 0, 0, 7) for s in samples])
test, log = lg.TestSettings(), lg.LogSettings()
test.scenario, test.mode = getattr(lg.TestScenario, sys.argv[1]), lg.TestMode.PerformanceOnly
test.min_duration_ms, test.min_query_count, test.use_token_latencies = 300, 10, True
test.offline_expected_qps = test.server_target_qps = 50
log.enable_trace = False
sut, qsl = lg.ConstructSUT(issue, lambda: None), lg.ConstructQSL(16, 16, len, len)
lg.StartTestWithLogSettings(sut, qsl, test, log)
print(len(counts), sum(counts))
"""


@pytest.mark.parametrize("scenario", ["Offline", "Server", "SingleStream", "MultiStream"])
def test_the_real_loadgen_in_another_zone(tmp_path, scenario):
    began_ns = time.time_ns()
    toy = subprocess.run(
        [sys.executable, "-c", TOY_SYSTEM, scenario],
        cwd=tmp_path,
        env=os.environ | {"TZ": "JST-9"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    if "ModuleNotFoundError" in toy.stderr:
        missing("mlcommons-loadgen")
    queries, samples = map(int, toy.stdout.split())
    ((phase,),) = (each.run.phases for each in load(FileRequest(tmp_path, zones=TOKYO)))
    assert began_ns < phase.windows[0][0] < phase.windows[0][1] < time.time_ns()
    assert (phase.work["queries"], phase.work["samples"]) == (queries, samples)
    assert phase.work["output_tokens"] == pytest.approx(7 * samples, rel=0.01)


def test_a_copy_of_a_run_is_a_result_only_under_another_benchmark(tmp_path):
    for folder in ("a/Offline/run_1", "a/Offline/run_2", "b/Offline/run_1"):
        write(tmp_path / folder)
    write(tmp_path / "a/Offline/run_3", power_end="01-02-2026 10:00:12.001")
    names = [run.name for run in report(tmp_path).runs]
    assert names == ["a/Offline/run_1", "a/Offline/run_3", "b/Offline/run_1"]
