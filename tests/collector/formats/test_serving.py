import json
import re
from datetime import UTC, datetime

import pytest

from joulemesh_collector.analysis.report.build import build_report
from joulemesh_collector.pipeline.offline.files import FileRequest, load
from joulemesh_collector.render import scores
from joulemesh_proto.errors import InputError
from peers.builders import result_files
from peers.needs import shared_data

NOON = int(datetime(2025, 6, 1, 12, tzinfo=UTC).timestamp())
COUNTS = {"duration": 60.0, "completed": 8, "total_input_tokens": 800, "total_output_tokens": 100}
VLLM = {"date": "20250601-120000", "num_prompts": 8, "request_rate": float("inf")} | COUNTS
SGLANG = COUNTS | {"total_output_tokens_retokenized": 97}
WORK = {"input_tokens": 800, "output_tokens": 100, "tokens": 900, "queries": 8}


@pytest.fixture
def runs(tmp_path):
    def read(*results, joint="\n", **edges):
        (tmp_path / "bench.json").write_text(joint.join(map(json.dumps, results)))
        options = {f"{key}_ns": (NOON + value) * 10**9 for key, value in edges.items()}
        request = FileRequest(tmp_path / "bench.json", **{"zones": {"": UTC}} | options)
        return [each.run for each in load(request)]

    return read


def span(run):
    return tuple((edge - NOON * 10**9) / 1e9 for edge in run.span)


def findings(run):
    return {finding.code: finding.severity for finding in run.facts.findings}


def test_a_stated_start_needs_no_remark(runs):
    (run,) = runs(VLLM | {"benchmark_start_time_unix": NOON - 70.25})
    assert (span(run), run.performance.work, findings(run)) == ((-70.25, -10.25), WORK, {})


@pytest.mark.parametrize("joint", ["\n", "\r\n\r\n", ""])
def test_appended_results_count_back_from_their_dates(runs, joint):
    first, second = runs(VLLM, VLLM | {"date": "20250601-120200", "completed": 6}, joint=joint)
    assert (span(first), span(second)) == ((-59.5, 0.5), (60.5, 120.5))
    assert findings(first) == {"log_window": "warning"}
    assert findings(second)["benchmark_failed"] == "warning"


@pytest.mark.parametrize(("result", "suite"), [(VLLM, "vllm"), (SGLANG, "sglang")])
@pytest.mark.parametrize(
    ("edges", "window", "severity"),
    [
        ({"start": 5}, (5, 65), "info"),
        ({"end": 5}, (-55, 5), "info"),
        ({"start": 0, "end": 90}, (0, 90), "warning"),
    ],
)
def test_the_user_places_a_result_and_its_work_stays(runs, result, suite, edges, window, severity):
    (run,) = runs(result, **edges)
    assert (span(run), run.performance.work, run.facts.suite_name) == (window, WORK, suite)
    assert findings(run) == {"log_window": severity}


@pytest.mark.parametrize(
    ("results", "edges", "message"),
    [
        ([SGLANG], {}, "60.00 s, but not when; give its --start or its --end"),
        ([SGLANG], {"start": 0, "end": 30}, "shorter than the 60.00 s"),
        ([SGLANG, SGLANG], {"start": 0}, "holds 2 runs"),
        ([VLLM | {"duration": None}], {}, "no usable duration"),
        ([VLLM | {"date": "yesterday"}], {}, "'yesterday' as its date"),
        ([VLLM | {"total_output_tokens": "many"}], {}, "'many' as total_output_tokens"),
    ],
)
def test_refusals(runs, results, edges, message):
    with pytest.raises(InputError, match=message):
        runs(*results, **edges)


def test_sglang_with_a_server_configuration_of_any_size(runs):
    settings = {"tag": None, "backend": "sglang", "dataset_name": "random", "request_rate": 4}
    ranks = [{f"option_{index}": "x" * 30 for index in range(600)}] * 8
    (run,) = runs(settings | {"server_info": {"internal_states": ranks}} | SGLANG, start=0)
    assert (span(run), run.performance.work) == ((0, 60), WORK)


def loaded(path, **options):
    return [each.run for each in load(FileRequest(path, **options))]


def test_an_earlier_copy_of_appended_results_repeats_none(tmp_path):
    lines = [json.dumps(VLLM | {"date": f"20250601-120{minute}00"}) for minute in (0, 2)]
    (tmp_path / "bench.json").write_text("\n".join(lines))
    (tmp_path / "bench.json.bak").write_text(lines[0])
    assert [run.name for run in loaded(tmp_path)] == ["bench/1", "bench/2"]


@pytest.mark.parametrize("name", ["", "profile_export_aiperf.json", "phase_manifest.json"])
def test_aiperf_as_it_wrote_it_in_berlin(name):
    (run,) = loaded(shared_data("benchmarks", "aiperf", name), zones={"": UTC})
    assert run.span == (1798565764286730797, 1798565767919291444)
    work = {"input_tokens": 384, "output_tokens": 192, "tokens": 576, "queries": 12}
    assert (run.performance.work, findings(run)) == (work, {})


def test_aiperf_counts_its_profiling_phases_once_and_not_the_warm_up_between(tmp_path):
    phases = [("a", "profiling", 0, 10), ("b", "warmup", 10, 15), ("c", "profiling", 15, 30)]
    result_files.aiperf(tmp_path, NOON, phases)
    (run,) = loaded(tmp_path)
    assert (span(run), run.performance.duration_s) == ((0, 30), 25)
    assert run.performance.work["output_tokens"] == 2500
    (run,) = loaded(tmp_path / "phases" / "b")
    assert (span(run), run.performance.work["output_tokens"]) == ((10, 15), 500)


def test_aiperf_beside_the_manifest_of_an_earlier_run_goes_by_its_own_local_times(tmp_path):
    result_files.aiperf(tmp_path, NOON - 100)
    earlier = (tmp_path / "phase_manifest.json").read_text()
    result_files.aiperf(tmp_path, NOON, was_cancelled=True)
    (tmp_path / "phase_manifest.json").write_text(earlier)
    (run,) = loaded(tmp_path, zones={"": result_files.ZONE})
    assert (span(run), findings(run)) == ((0, 4), {"benchmark_failed": "error"})


def test_guidellm_counts_the_tokens_inside_its_window():
    (run,) = loaded(shared_data("benchmarks", "guidellm"))
    assert [edge / 1e9 for edge in run.span] == pytest.approx(
        [1798565922.7855, 1798565925.7855], abs=1e-3
    )
    work = {"input_tokens": 320, "output_tokens": 160, "tokens": 480, "queries": 10}
    assert run.performance.work == work
    assert "total of 192 is 20% more" in run.facts.findings[0].message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_folder_is_searched_in_any_encoding_and_order_of_keys(tmp_path, encoding):
    saved = json.loads(shared_data("benchmarks", "guidellm", "benchmarks.json").read_text())
    (tmp_path / "a.json").write_text(json.dumps(saved, sort_keys=True), encoding)
    assert loaded(tmp_path)[0].performance.work["output_tokens"] == 160


def test_guidellm_labels_each_point_with_its_load(tmp_path):
    points = [({"type_": "synchronous"}, 10), *[({"type_": "constant", "rate": 2.5}, 40)] * 2]
    found = loaded(result_files.guidellm(tmp_path / "sweep.json", NOON, points))
    assert [(run.name, run.labels, run.performance.work["output_tokens"]) for run in found] == [
        ("sweep/synchronous", {"load": "synchronous"}, 200),
        ("sweep/constant@2.50", {"load": "constant@2.50"}, 800),
        ("sweep/constant@2.50#2", {"load": "constant@2.50#2"}, 800),
    ]


@pytest.mark.parametrize(
    ("name", "seconds", "tokens", "theirs", "higher"),
    [
        (
            "inference-v6.1-server",
            2318.929756903,
            {"output": 2275294499},
            "1,175,890.22",
            ["19.8%"],
        ),
        (
            "endpoints-v1-r32",
            4923.935484973,
            {"input": 7054072, "output": 33455670},
            "6,794.50",
            [],
        ),
    ],
)
def test_mlperf_endpoints_is_of_its_whole_duration(name, seconds, tokens, theirs, higher):
    request = FileRequest(shared_data("benchmarks", "mlperf-endpoints", name), end_ns=NOON * 10**9)
    report = build_report(load(request))
    (run,) = report.runs
    assert run.duration_s == pytest.approx(seconds)
    assert {key: run.work[f"{key}_tokens"] for key in tokens} == tokens
    assert ("tokens" in run.work) == ("input" in tokens)
    assert scores.score(report.mlperf).startswith(f"{theirs} tokens/s")
    said = " ".join(each.message for each in run.findings)
    assert re.findall(r"is (\S+) higher", said) == higher


@pytest.mark.parametrize(
    ("stated", "message"), [({}, "but not when"), ({"duration_ns": None}, "no usable duration")]
)
def test_mlperf_endpoints_is_never_placed_by_a_guess(tmp_path, stated, message):
    result_files.endpoints(tmp_path, 4, **stated)
    with pytest.raises(InputError, match=message):
        loaded(tmp_path)
