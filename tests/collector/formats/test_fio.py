import json
import subprocess
import time

import pytest

from joulemesh_collector.pipeline.offline.files import FileRequest, load
from joulemesh_proto.errors import InputError
from peers.needs import program

T0 = 1_750_000_000_000
MS = 10**6


def job(name="a", group=0, read=(0, 0), write=(0, 0), trim=(0, 0), options=None, **more):
    sides = {
        key: {"io_bytes": size, "io_kbytes": size // 1024, "runtime": runtime}
        for key, (size, runtime) in {"read": read, "write": write, "trim": trim}.items()
    }
    return {"jobname": name, "groupid": group, "job options": options or {}} | sides | more


def report(jobs, stamp=T0 + 100_000, key="jobs"):
    stamps = {"timestamp": stamp // 1000} | ({"timestamp_ms": stamp} if key == "jobs" else {})
    return json.dumps({"fio version": "fio-3.36", **stamps, key: jobs}, indent=2) + "\n"


@pytest.fixture
def runs(tmp_path):
    def read(content, encoding="utf-8"):
        (tmp_path / "out.json").write_bytes(content.encode(encoding))
        return [each.run for each in load(FileRequest(path=tmp_path / "out.json"))]

    return read


def windows(phase):
    return [(start // MS - T0, end // MS - T0) for start, end in phase.windows]


def findings(run):
    return {finding.code: finding.severity for finding in run.facts.findings}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_job_start_gives_each_stonewalled_group_its_window(runs, encoding):
    jobs = [
        job("fill", 0, write=(4000, 10_000), job_start=T0 + 500),
        job("scan", 1, read=(1000, 20_000), job_start=T0 + 15_000),
        job("scan", 1, read=(2000, 20_000), job_start=T0 + 15_010),
    ]
    (run,) = runs("note: both iodepth >= 1 {and} sync\r\n" + report(jobs) + "done\n", encoding)
    assert windows(run.performance) == [(500, 10_500), (15_000, 35_010)]
    assert {phase.name: phase.work["bytes"] for phase in run.phases} == {
        "performance": 7000,
        "fill": 4000,
        "scan": 3000,
    }
    assert findings(run) == {"log_window": "info"}


@pytest.mark.parametrize("start", [{}, {"job_start": 86_400_000}], ids=["absent", "monotonic"])
def test_without_a_wall_clock_start_groups_count_back_from_the_report(runs, start):
    jobs = [
        job("a", 0, read=(1, 30_000), options={"ramp_time": "5"}, elapsed=101, **start),
        job("b", 1, read=(1, 20_000), options={"ramp_time": "2000ms"}, elapsed=101, **start),
    ]
    (run,) = runs(report(jobs))
    assert windows(run.performance) == [(48_000, 78_000), (80_000, 100_000)]
    assert findings(run) == {"log_window": "warning"}


def test_groups_that_cannot_have_taken_turns_ran_together(runs):
    (run,) = runs(report([job(n, g, read=(1, 30_000), elapsed=31) for g, n in enumerate("ab")]))
    assert [windows(phase) for phase in run.phases] == [[(70_000, 100_000)]]


def test_a_group_counts_neither_its_summed_runtime_nor_mixed_nor_trims(runs):
    mixed = {"io_bytes": 500, "runtime": 10_000}
    sides = {"read": (200, 10_000), "write": (300, 10_000), "trim": (900, 10_000)}
    (run,) = runs(report([job(**sides, job_runtime=80_000, mixed=mixed, error=5)]))
    assert (run.performance.duration_s, run.performance.work) == (10, {"bytes": 500})
    assert findings(run)["benchmark_failed"] == "error"


def test_verifying_follows_writing(runs):
    verified = job(read=(9, 4000), write=(9, 6000), options={"rw": "write"}, job_runtime=10_001)
    assert runs(report([verified]))[0].performance.duration_s == 10


def test_interim_reports_give_way_to_the_last_and_appended_ones_are_runs(runs):
    content = "".join(
        report([job(read=(size, 1000 * seconds), elapsed=seconds + 1)], T0 + 1000 * at)
        for size, seconds, at in [(10, 10, 10), (20, 20, 20), (25, 20, 45)]
    )
    assert [(run.name, run.performance.work["bytes"]) for run in runs(content)] == [
        ("out/1", 20),
        ("out/2", 25),
    ]


def test_a_client_stamps_its_start_and_repeats_its_servers(runs):
    entries = [
        job(read=(100 * seconds, 1000 * seconds), hostname=host, port=8765)
        for seconds in (5, 10)
        for host in ("n1", "n2")
    ]
    entries.append(job("All clients", read=(2000, 10_000), hostname="n2"))
    (run,) = runs(report(entries, T0, "client_stats"))
    assert (windows(run.performance), run.performance.work) == ([(0, 10_000)], {"bytes": 2000})
    assert run.facts.benchmark.hosts == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [(report([job(read=(1, 1))])[:-40], "cut off"), (report([job()]), "no job of fio did any")],
)
def test_refusals(runs, content, message):
    with pytest.raises(InputError, match=message):
        runs(content)


@pytest.mark.slow
def test_the_real_fio_with_interim_reports_among_text(tmp_path, runs):
    options = "--name=a --size=2m --rate=1m --numjobs=2 --group_reporting --status-interval=1"
    command = [program("fio", "fio"), *options.split(), "--output-format=normal,json+"]
    before = time.time_ns()
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    (run,) = runs(output.stdout)
    assert before < run.span[0] < run.span[1] < time.time_ns()
    assert run.performance.work == {"bytes": 2 * 2 * 2**20}
    assert run.performance.duration_s > 1.9


def test_a_folder_says_which_other_formats_it_holds(tmp_path):
    (tmp_path / "fio.json").write_text(report([job(read=(10**9, 10_000))]))

    def unread():
        (recording,) = load(FileRequest(tmp_path))
        return [f.message for f in recording.run.facts.findings if f.code == "logs_unread"]

    assert unread() == []
    (tmp_path / "serve.json").write_text('{"duration": 5, "total_input_tokens": 9}')
    (message,) = unread()
    assert "vLLM" in message.partition("Not read")[2]


def test_a_report_with_no_time_is_placed_by_its_start(tmp_path):
    path = tmp_path / "out.json"
    path.write_text(json.dumps({"fio version": "fio-2.1.3", "jobs": [job(read=(4096, 20_000))]}))
    with pytest.raises(InputError, match="give its --start or its --end"):
        load(FileRequest(path=path))
    (recording,) = load(FileRequest(path=path, start_ns=T0 * MS))
    assert windows(recording.run.performance) == [(0, 20_000)]
    assert recording.run.performance.work == {"bytes": 4096}


def test_a_copy_of_a_log_is_no_further_run(tmp_path):
    for name, stamp in {"a copy": T0, "a": T0, "b": T0 + 1}.items():
        (tmp_path / f"{name}.json").write_text(report([job(read=(10**9, 10_000))], stamp))
    assert [each.run.name for each in load(FileRequest(tmp_path))] == ["a", "b"]
