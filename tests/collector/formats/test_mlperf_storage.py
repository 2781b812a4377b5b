import json
from datetime import UTC, datetime

import pytest

from joulemesh_collector.analysis.compare.verdicts import compare
from joulemesh_collector.analysis.report.build import build_report
from joulemesh_collector.model.comparison import Terms
from joulemesh_collector.pipeline.offline.files import FileRequest, load
from joulemesh_collector.pipeline.offline.repeats import of_report
from joulemesh_collector.render import scores
from joulemesh_proto.errors import InputError
from peers.builders import result_files
from peers.needs import shared_data

NOON = 1_748_779_200  # 2025-06-01T12:00:00Z
MICRON = "storage-v1.0-micron-9550-unet3d"
HAMMERSPACE = "storage-v1.0-hammerspace-5host-unet3d"
FARMGPU = "storage-v2.0-farmgpu-checkpoint-llama3-70b"


def write_run(folder, hour, rate=10.0, hosts=1, files=1000, sample_mib=1):
    """Two epochs of 100 s over the samples, and the dummy checkpoint of v2.0."""
    at = [f"2025-06-01T{hour:02}:{time}" for time in ("00:00", "01:40", "03:20")]
    epochs = {
        str(index + 1): {"start": at[index], "block1": {}, "end": at[index + 1]} for index in (0, 1)
    }
    epochs["2"]["save_ckpt1"] = {"start": at[1], "end": at[2], "throughput": 0.001}
    metric = {
        "train_throughput_samples_per_second": [rate, rate],
        "train_throughput_mean_samples_per_second": rate,
        "train_io_mean_MB_per_second": rate * sample_mib,
        "save_checkpoint_io_mean_GB_per_second": 0.001,
        "checkpoint_size_GB": 1e-5,
    }
    summary = {"num_accelerators": 2, "num_hosts": hosts, "metric": metric}
    summary |= {"num_files_train": files, "num_samples_per_file": 1}
    folder.mkdir(parents=True)
    (folder / "summary.json").write_text(json.dumps(summary))
    (folder / "0_per_epoch_stats.json").write_text(json.dumps(epochs))
    return folder


def loaded(path, **options):
    return load(FileRequest(path, **{"zones": {"": UTC}} | options))


@pytest.mark.parametrize(
    ("case", "hosts", "remote"), [(MICRON, 1, False), (HAMMERSPACE, 5, True), (FARMGPU, 1, None)]
)
def test_published_results(case, hosts, remote):
    cases = json.loads(shared_data("mlperf", "expected.json").read_text())
    expected = cases.get("cases", cases)[case]["expected"]
    recordings = loaded(shared_data("mlperf", case))
    report = build_report(recordings)
    runs = {name.split("/")[-1]: run for name, run in expected.pop("runs", {}).items()}
    assert {key: report.mlperf[key] for key in expected} == pytest.approx(expected, rel=1e-9)
    assert "MLPerf Storage" in scores.score(report.mlperf)
    for run in (each.run for each in recordings):
        assert (run.facts.benchmark.hosts, run.facts.benchmark.remote_storage) == (hosts, remote)
        if runs:
            edges = [runs[run.name][key] + "Z" for key in ("first_epoch_start", "last_epoch_end")]
            seconds = [datetime.fromisoformat(edge).timestamp() for edge in edges]
            assert [edge / 1e9 for edge in run.span] == pytest.approx(seconds, abs=1e-5)
            mib_per_s = run.performance.work["bytes"] / 2**20 / run.performance.duration_s
            assert mib_per_s == pytest.approx(runs[run.name]["mib_per_s"], rel=0.01)


def test_checkpoint_writes_and_reads_are_phases_without_the_pauses():
    phases = [each.run.phases[1] for each in loaded(shared_data("mlperf", FARMGPU))]
    assert [(phase.name, len(phase.windows)) for phase in phases] == [
        ("checkpoint_write", 10),
        ("checkpoint_read", 10),
    ]
    assert [phase.duration_s for phase in phases] == pytest.approx([98.342359, 53.065495])
    assert phases[0].work == {"bytes": pytest.approx(10 * 113.901516 * 2**30)}


def test_the_first_of_six_is_the_warm_up_and_the_dummy_checkpoint_is_ignored(tmp_path):
    for hour, rate in enumerate([50, 10, 11, 12, 13, 14]):
        write_run(tmp_path / f"try{9 - hour}" / "out", hour, rate)
    (tmp_path / "datagen").mkdir()
    (tmp_path / "datagen" / "summary.json").write_text('{"num_accelerators": 8, "metric": {}}')
    report = build_report(loaded(tmp_path))
    assert report.mlperf["samples_per_s"] == 12
    assert "save_gib_per_s" not in report.mlperf
    assert report.summary.runs == [run.id for run in report.runs[1:]]
    assert "mlperf_warm_up" in {finding.code for finding in report.runs[0].findings}
    assert [phase.name for phase in report.runs[1].phases] == ["performance"]


def test_two_systems_are_not_averaged(tmp_path):
    for hour, folder in enumerate(["a/run/1", "a/run/2", "b/run/1", "b/run/2"]):
        write_run(tmp_path / folder, hour)
    assert build_report(loaded(tmp_path)).mlperf is None
    report = build_report(loaded(tmp_path / "a"))
    assert report.mlperf["runs_scored"] == ["1", "2"]
    assert "mlperf_few_runs" in {finding.code for finding in report.findings}


@pytest.mark.parametrize("files", [1000, 9000], ids=["whole epochs", "limited steps"])
@pytest.mark.parametrize("name", ["summary.json", "0_per_epoch_stats.json"])
def test_either_file_names_its_run_and_work_is_what_was_read(tmp_path, name, files):
    (recording,) = loaded(write_run(tmp_path / "run", 0, files=files) / name)
    assert recording.run.name == "run"
    assert recording.run.performance.work == {"samples": 2000, "bytes": 2000 * 2**20}


@pytest.mark.parametrize(
    ("location", "hosts", "remote"),
    [("remote # or local", 1, True), ("hyper-converged", 4, False), ("", 4, True), ("", 1, None)],
)
def test_where_the_storage_is(tmp_path, location, hosts, remote):
    folder = write_run(tmp_path / "results" / "box" / "training" / "run", 0, hosts=hosts)
    (tmp_path / "systems").mkdir()
    (tmp_path / "systems" / "box.yaml").write_text(f"System:\n  storage_location: {location}\n")
    assert loaded(folder)[0].run.facts.benchmark.remote_storage is remote


def test_a_summary_alone_has_no_times(tmp_path):
    (write_run(tmp_path / "run", 0) / "0_per_epoch_stats.json").unlink()
    with pytest.raises(InputError, match="has no per_epoch_stats"):
        loaded(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "zones", "said"),
    [
        ("Z", {}, ["The log's times have no zone, but the stamps of meter have one"]),
        ("", {}, ["Neither the log's times nor the stamps of meter have a zone"]),
        ("Z", {"": UTC}, []),
    ],
)
def test_a_zone_that_nobody_stated_is_a_warning(tmp_path, suffix, zones, said):
    meter = tmp_path / "meter.csv"
    rows = [f"2025-06-01T00:0{minute}:00{suffix},300\n" for minute in range(5)]
    meter.write_text("time,power_w\n" + "".join(rows))
    (recording,) = loaded(write_run(tmp_path / "run", 0), power=[("", meter)], zones=zones)
    found = [each for each in recording.run.facts.findings if each.code == "timezone_assumed"]
    assert [each.message[: len(said[0])] for each in found] == said
    assert all(each.severity == "warning" and "--timezone" in each.message for each in found)


@pytest.mark.parametrize(
    ("described", "remote"),
    [
        ('"storage_location": "remote"', True),
        ('"storage_location": "local"\n  "benchmark_API": "object"', False),
        ("benchmark_API: object", True),
    ],
)
def test_an_object_store_is_remote_unless_it_says_otherwise(tmp_path, described, remote):
    folder = write_run(tmp_path / "results" / "box" / "training" / "run", 0)
    (tmp_path / "systems").mkdir()
    (tmp_path / "systems" / "box.yaml").write_text(f"architecture:\n  {described}\n")
    assert loaded(folder)[0].run.facts.benchmark.remote_storage is remote


@pytest.mark.parametrize("name", ["", "summary.json", "option_3/trial_0/rank_0"])
def test_kv_cache_is_of_the_time_that_its_bytes_took(name):
    folder = shared_data("benchmarks", "mlperf-storage-kvcache", "20260721_002332")
    report = build_report(loaded(folder / name))
    (run,) = report.runs
    assert (run.start, run.duration_s) == ("2026-07-20T16:21:48.000Z", 339)
    assert run.work == {"bytes": 4_539_980_840_960 + 828_491_038_720, "tokens": 106_539}
    assert report.mlperf["read_gib_per_s"] == pytest.approx(14.0939, abs=1e-4)
    assert any("13% higher" in finding.message for finding in run.findings)


def test_the_vector_database_counts_queries_and_not_its_doubled_bytes():
    report = build_report(loaded(shared_data("benchmarks", "mlperf-storage-vectordb")))
    (run,) = report.runs
    assert (run.start, run.work) == ("2026-07-21T01:27:34.125Z", {"queries": 8651})
    assert run.duration_s == pytest.approx(60.0036, abs=1e-4)
    assert scores.score(report.mlperf).startswith("144.17 queries/s at a recall of 0.517")


def test_each_workload_of_a_submission_is_a_result_of_its_own(tmp_path):
    write_run(tmp_path / "training" / "run", 0)
    trials = [(1, trial, 100 * trial, 100 * trial + 40) for trial in range(3)] + [(2, 0, 300, 350)]
    result_files.kv_cache(tmp_path / "kv", NOON, trials, ranks=2)
    result_files.vector_database(tmp_path / "vdb", NOON + 500)
    report = build_report(loaded(tmp_path))
    assert [run.duration_s for run in report.runs] == [200, 40, 40, 40, 50, 4]
    assert report.runs[1].start == "2025-06-01T12:00:00.000Z"
    assert report.runs[1].work["bytes"] == 2 * 120 * 2**30
    results = {each.name: each.mlperf for each in report.results}
    assert list(results) == ["training/run", "kv/option_1", "kv/option_2/trial_0", "vdb"]
    assert results["kv/option_1"]["read_gib_per_s"] == 2 * 90 / 30
    assert (results["vdb"]["queries_per_s"], report.mlperf) == (100, None)


def test_a_trial_that_lost_a_rank_or_its_log_says_so(tmp_path):
    result_files.kv_cache(tmp_path, NOON, [(1, 0, 0, 40), (1, 1, 100, 140)], ranks=2)
    (tmp_path / "option_1/trial_0/rank_0/kvcache_results_1.json").unlink()
    (tmp_path / "kvcache_opt1_trial1.stderr.log").unlink()
    (recording,) = loaded(tmp_path)
    said = {each.code: each.message for each in recording.run.facts.findings}
    assert "Only 1 of 2 ranks" in said["benchmark_failed"]
    assert "trial_1 has no times" in said["logs_unread"]
    with pytest.raises(InputError, match="no stderr log"):
        loaded(tmp_path / "option_1/trial_1")


def test_the_ranks_of_a_vector_database_are_one_run_without_its_failed_queries(tmp_path):
    for rank in (0, 1):
        result_files.vector_database(tmp_path / f"rank_{rank}", NOON + rank)
    total = {"total_queries": 800, "total_time_seconds": 5, "batch_count": 80, "failed_batches": 8}
    for name in ("statistics.json", "vdb_multi_node_summary.json"):
        result_files.write(tmp_path / name, total)
    (recording,) = loaded(tmp_path)
    assert recording.run.span == (NOON * 10**9, (NOON + 5) * 10**9)
    assert recording.run.performance.work == {"queries": 720}


def test_only_runs_of_one_workload_are_ranked(tmp_path):
    paths = {
        "unet3d": write_run(tmp_path / "a", 0, sample_mib=146_600_628 / 2**20),
        "unet3d, faster": write_run(tmp_path / "b", 1, 30.7, files=3070, sample_mib=139.81),
        "resnet50": write_run(tmp_path / "c", 2, sample_mib=114_660 / 2**20),
        "checkpoints": next(shared_data("mlperf", FARMGPU).rglob("20250710_072059")),
    }
    groups = {}
    for label, path in paths.items():
        start_s, end_s = (edge // 10**9 for edge in loaded(path)[0].run.span)
        rows = [f"{at},{300 + at % 2}\n" for at in range(start_s, end_s + 2)]
        (meter := tmp_path / "meter.csv").write_text("time,power_w\n" + "".join(rows))
        groups[label] = of_report(build_report(loaded(path, power=[("", meter)])))
    result = compare(groups, Terms(metric="gb_per_s_per_w"))
    assert [pair.obstacles for pair in result.pairs] == [[], *[["different_work"]] * 5]
