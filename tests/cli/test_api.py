"""The Python API in real processes, on GPUs of known power."""

import html
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

import joulemesh as api
from peers.hardware import nvml
from peers.needs import REPOSITORY
from peers.servers.cluster import COMMAND, Cluster, joulemesh, result, wait_for
from peers.servers.jobs import Job, codes, edges, phase, torchrun, work

WATTS = 400


@pytest.fixture
def gpu(tmp_path, tmp_path_factory):
    library = nvml.build(tmp_path_factory.getbasetemp() / "nvml")
    return nvml.Nvml(library, tmp_path / "gpus", [nvml.Gpu(watts=WATTS)]).env()


def assert_within(edge, before, after, slack_s=0.002):
    assert before - slack_s <= edge <= after + slack_s


def test_a_training_process_is_measured_and_left_alone(gpu):
    code = """
        import multiprocessing, pickle, threading
        caught = []
        signal.signal(signal.SIGTERM, lambda *_: caught.append(run.add_work(tokens=7)))
        handlers = lambda: [signal.getsignal(n) for n in signal.valid_signals()]
        before, times = handlers(), []

        def sync():
            time.sleep(0.03)
            times.append(time.time())

        def worker():
            for _ in range(500):
                run.add_work(tokens=1)

        try:
            with joulemesh.measure("tune <b>", sync=sync) as run:
                alone = threading.active_count() == 1 and handlers() == before
                with run.phase("warmup"):
                    run.add_work(tokens=1e6)
                with run.phase("performance"):
                    begun = time.time()
                    if not (fork := os.fork()):
                        sys.exit()
                    os.waitpid(fork, 0)
                    workers = [multiprocessing.get_context("fork").Process(target=worker)]
                    workers += [threading.Thread(target=worker) for _ in range(2)]
                    [each.start() for each in workers], [each.join() for each in workers]
                    pickle.loads(pickle.dumps(run)).add_work(tokens=30)
                    pause()
                    time.sleep(0.3)
                ended = time.time()
                pause()
        except KeyboardInterrupt:
            page, text = run.report._repr_html_(), str(run.report)
            heavy = {"grpc", "google.protobuf", "pynvml"} & {*sys.modules}
            tell(run.report, alone=alone, heavy=[*heavy], page=page, text=text,
                 begin=[times[3], begun], end=[times[4], ended])
    """
    with Job(code, gpu) as job:
        job.told()
        for process in job.processes():
            process.terminate()
        job.resume()
        job.told()
        os.killpg(job.process.pid, signal.SIGINT)
        told = job.told()
        assert job.end() == ""
    run = told["run"]
    assert (told["alone"], told["heavy"], run["complete"]) == (True, [], True)
    assert (work(run), work(phase(run, "warmup"))) == ({"tokens": 1537}, {"tokens": 1e6})
    start, end = edges(phase(run, "performance"))
    assert_within(start, *told["begin"])
    assert_within(end, *told["end"])
    joules = WATTS * (end - start)
    assert run["energy"]["total_j"] == pytest.approx(joules, rel=0.05)
    assert run["efficiency"]["tokens_per_joule"] == pytest.approx(1537 / joules, rel=0.05)
    assert "tune <b>" in told["text"]
    assert "tune &lt;b&gt;" in html.unescape(re.search(r'srcdoc="([^"]*)"', told["page"])[1])


SO_FAR = """
    with joulemesh.measure("loop") as run:
        begun, seen = time.monotonic(), []
        with run.phase("warmup"):
            run.add_work(tokens=1000)
        with run.phase("performance"):
            run.add_work(tokens=7)
            while (now := run.so_far()).duration_s < 1.5 or not now.energy_j:
                time.sleep(0.05)
        tell(now=vars(now), elapsed_s=time.monotonic() - begun)
        sys.stdin.readline()
        tell(now=vars(run.so_far()))
        sys.stdin.readline()
"""


@pytest.mark.parametrize("joined", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_energy_so_far_needs_no_answer_from_the_helper(gpu, joined):
    with Job(SO_FAR, gpu, [*COMMAND, "run", "--"] if joined else ()) as job:
        told = job.told()
        now, helper = told["now"], job.process if joined else job.helper()
        assert now["energy_j"] == pytest.approx(WATTS * now["duration_s"], rel=0.1)
        assert (now["work"], now["boundary"]) == ({"tokens": 7}, "partial")
        assert now["duration_s"] + now["age_s"] >= told["elapsed_s"] - 0.3
        helper.send_signal(signal.SIGSTOP)
        time.sleep(0.2)
        job.resume()
        assert job.told()["now"]["age_s"] >= 0.2


@pytest.mark.slow
def test_the_energy_so_far_has_the_gpus_of_every_rank(tmp_path, tmp_path_factory):
    library = nvml.build(tmp_path_factory.getbasetemp() / "nvml")
    env = nvml.Nvml(library, tmp_path / "gpus", [nvml.Gpu(watts=w) for w in (100, 300, 900)]).env()
    code = """
        with joulemesh.measure("ranks") as run:
            pause()
            since_s = run.so_far().duration_s
            while (now := run.so_far()).duration_s < since_s + 1.5:
                time.sleep(0.05)
            tell(watts=now.own_gpus_j / now.duration_s)
    """
    with ExitStack() as stack:
        each = (env | torchrun(tmp_path, n, 2) | {"CUDA_VISIBLE_DEVICES": str(n)} for n in (0, 1))
        jobs = [stack.enter_context(Job(code, own)) for own in each]
        for job in jobs:
            job.told()
        jobs[0].resume()
        assert jobs[0].told()["watts"] == pytest.approx(400, rel=0.1)


def test_reports_of_files_and_stored_runs_start_no_process(tmp_path, monkeypatch):
    rows = [f"2026-01-05T10:00:{second:02}Z,500" for second in range(11)]
    (tmp_path / "pdu.csv").write_text("\n".join(["time,power_w", *rows]))
    monkeypatch.chdir(tmp_path)
    joulemesh("import", "--power", "pdu.csv")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", "/no/such/python")
        analyzed = api.analyze(power="pdu.csv").runs[0]
        assert (analyzed.energy.total_j, api.load().energy.total_j) == (5000, 5000)
        assert len(api.runs()) == 1
    monkeypatch.chdir("/")
    assert list(analyzed.traces().value) == [500] * 11


def test_importing_loads_nothing_heavy():
    code = "import sys; old = {*sys.modules}; import joulemesh; joulemesh.measure('x')"
    code += "; print(*{name.split('.')[0] for name in {*sys.modules} - old})"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert loaded - sys.stdlib_module_names == {"joulemesh", "joulemesh_proto"}


def test_a_helper_that_cannot_start_costs_only_the_report(monkeypatch, capsys):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    with pytest.raises(KeyError), api.measure("x") as run, run.phase("a"):  # noqa: PT012
        run.add_work(tokens=1)
        raise KeyError
    assert "runs unmeasured" in capsys.readouterr().err
    with pytest.raises(api.JoulemeshError, match="not measured: cannot start"):
        _ = run.report


def test_traces_without_pandas_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    report = api.RunReport(id="", name="", start="", end="", duration_s=0, energy=None)
    with pytest.raises(api.JoulemeshError, match=r"pip install 'joulemesh\[pandas\]'"):
        report.traces()


def test_a_mark_outside_a_run_fails_no_script():
    assert "ignored" in joulemesh("mark", "begin", "a").stderr
    assert "UNIT=NUMBER" in joulemesh("mark", "work", "tokens=many", status=2).stderr


@pytest.mark.parametrize("words", [["begin"], ["wrok", "tokens=1"]])
def test_a_mistyped_mark_is_told_to_its_run(words, tmp_path):
    (tmp_path / "marks").touch()
    joulemesh("mark", *words, env={"JOULEMESH_RUN": str(tmp_path)}, status=2)
    assert json.loads((tmp_path / "marks").read_text())[1] == "lost"


def test_a_mark_that_its_run_cannot_learn_of_fails():
    done = joulemesh("mark", "begin", "a", env={"JOULEMESH_RUN": "/none"}, status=1)
    assert "lacks this mark" in done.stderr


@pytest.mark.slow
def test_wrong_arguments_are_named(tmp_path):
    with pytest.raises(api.InputError, match="needs --collector"), api.measure("x", nodes="n1"):
        pytest.fail("the body ran")
    with pytest.raises(api.InputError, match="--colum"):
        api.analyze(tmp_path, colum="a")


@pytest.mark.slow
def test_the_manuals_examples(gpu, tmp_path):
    page = (REPOSITORY / "docs" / "python.md").read_text()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    options = {"env": os.environ | gpu | {"PATH": path}, "cwd": tmp_path, "text": True}
    first, second, _ = (
        subprocess.check_output(
            [sys.executable if kind == "python" else "sh", "-c", code], **options
        )
        for kind, code in re.findall(r"```(python|sh)\n(.*?)```", page, re.DOTALL)
    )
    joules, per_joule = map(float, first.split())
    assert joules >= 0.95 * WATTS * 0.5
    assert joules * per_joule == pytest.approx(5 * 4096)
    assert re.search(rf"gpu0.power +{WATTS}\.0", second)
    assert float(second.split()[-1]) == pytest.approx(500 * 10)
    run = api.load()
    assert (run.name, run.work["samples"], run.complete) == ("job", 5000, True)
    assert run.mean_power_w == pytest.approx(WATTS, rel=0.05)
    table = api.analyze(power=tmp_path / "pdu.csv").runs[0].traces()
    assert list(table.value) == [500] * 11
    assert table.time[3].isoformat() == "2026-01-05T10:00:03+00:00"


@pytest.mark.slow
def test_a_killed_job_leaves_a_closed_run(gpu):
    code = """
        with joulemesh.measure("killed") as run:
            run.add_work(tokens=5)
            if not os.fork():
                time.sleep(100)
            pause()
    """
    with Job(code, gpu) as job:
        job.told()
        helper = job.helper()
        job.process.kill()
        wait_for(lambda: helper not in job.processes(), "the helper to end before the fork")
    run = result("report", "killed")["runs"][0]
    assert (work(run), run["complete"]) == ({"tokens": 5}, False)
    assert codes(run) & {"marks_lost", "run_open"} == {"marks_lost"}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["stuck", "dead", "full", "invalid"])
def test_marks_wait_or_show_as_lost(gpu, fault):
    code = f"""
        import resource
        with joulemesh.measure("faults") as run:
            pause()
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            if {fault == "full"}:
                resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            if {fault == "invalid"}:
                with run.phase(None):
                    run.add_work(tokens="many"), run.add_work(tokens=float("nan"))
            with run.phase("performance"):
                for _ in range(20_000):
                    run.add_work(tokens=1)
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
                inside = time.time()
            ended = time.time()
            pause()
        tell(run.report, end=[inside, ended])
    """
    with Job(code, gpu) as job:
        job.told()
        wait_for(lambda: result("runs", "list")["runs"], "the run to be stored")
        helper = job.helper()
        {"stuck": helper.suspend, "dead": helper.kill}.get(fault, helper.resume)()
        job.resume()
        job.told()
        if fault == "stuck":
            helper.resume()
        job.resume()
        told = job.told()
        assert "Traceback" not in job.end()
    run = told["run"]
    assert ("marks_lost" not in codes(run)) == run["complete"] == (fault == "stuck")
    if fault == "stuck":
        assert work(run) == {"tokens": 20_000}
        assert_within(edges(phase(run, "performance"))[1], *told["end"])
    elif fault == "full":
        assert "marks_lost" in codes(result("report")["runs"][0])


RANK = """
    with joulemesh.measure("ranks") as run:
        before = time.time()
        with run.phase("performance"):
            begun = time.time()
            pause()
            run.add_work(tokens=100)
            time.sleep(0.3)
    tell(run.report, begin=[before, begun])
"""


def together(environments):
    """The ranks' reports. The first rank leaves its block while the others are in theirs."""
    with ExitStack() as stack:
        jobs = [stack.enter_context(Job(RANK, env)) for env in environments]
        for step in Job.told, Job.resume:
            for job in jobs:
                step(job)
        told = [job.told() for job in jobs]
        assert [job.end() for job in jobs] == [""] * len(jobs)
    return told


@pytest.mark.slow
def test_ranks_share_one_run(gpu, tmp_path):
    first, second = (
        told["run"] for told in together(gpu | torchrun(tmp_path, n, 3) for n in (0, 1))
    )
    assert (first["id"], work(first)) == (second["id"], {"tokens": 200})
    assert first["mean_power_w"] == pytest.approx(WATTS, rel=0.05)
    assert codes(first) & {"ranks_missing", "shared_device", "marks_lost"} == {"ranks_missing"}


@pytest.mark.slow
def test_a_ranks_work_counts_for_its_own_phase(gpu, tmp_path):
    code = """
        with joulemesh.measure("ranks") as run:
            with run.phase("train"):
                pause()
                run.add_work(samples=64)
            with run.phase("eval"):
                pause()
                run.add_work(samples=300)
        tell(run.report)
    """
    with ExitStack() as stack:
        jobs = [stack.enter_context(Job(code, gpu | torchrun(tmp_path, n, 2))) for n in (0, 1)]
        for job in jobs:
            job.told()
        for job in jobs:
            job.resume()
            job.told()
        for job in jobs:
            job.resume()
        run = jobs[0].told()["run"]
    assert [phase(run, name)["work"]["samples"] for name in ("train", "eval")] == [128, 600]
    assert work(run) == {"samples": 728}


@pytest.mark.slow
def test_measure_joins_an_enclosing_run(gpu, tmp_path):
    options = "--name", "outer", "--idle", "0.1s", "--work", "samples=9"
    code = RANK.replace("tokens=100", "tokens=100, samples=1")
    with Job(code, gpu, [*COMMAND, "run", *options, "--"]) as job:
        job.told()
        assert len(job.processes()) == 2
        job.resume()
        told = job.told()
        job.end()
    so_far = {"tokens": 100, "samples": 1}
    assert (work(told["run"]), "run_joined" in codes(told["run"])) == (so_far, True)
    run = result("report")["runs"][0]
    assert (run["name"], work(run)) == ("outer", {"tokens": 100, "samples": 9})
    assert run["energy"]["total_j"] == pytest.approx(told["run"]["energy"]["total_j"], rel=0.01)
    assert {each["name"] for each in run["phases"]} == {"idle", "ranks", "performance"}
    assert_within(edges(phase(run, "performance"))[0], *told["begin"])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    library = nvml.build(tmp_path_factory.getbasetemp() / "nvml")
    with Cluster(folder) as cluster:
        for node in "n1", "n2":
            env = nvml.Nvml(library, folder / f"{node}.gpus", [nvml.Gpu(watts=WATTS)]).env()
            cluster.agent(node, [{"type": "nvml", "interval_s": 0.1}], env=env, clock_offset_s=2.5)
        cluster.await_readings("n[1-2]")
        yield cluster


@pytest.mark.slow
def test_the_energy_so_far_of_a_cluster(cluster):
    with Job(SO_FAR.replace('"loop"', '"loop", nodes="n[1-2]"'), cluster.env()) as job:
        told = job.told()
        now = told["now"]
        assert now["energy_j"] == pytest.approx(2 * WATTS * now["duration_s"], rel=0.1)
        assert now["duration_s"] + now["age_s"] == pytest.approx(told["elapsed_s"], abs=2)
        assert now["work"] is None
        job.process.stdin.close()
        job.end()


@pytest.mark.slow
def test_another_node_joins_through_a_collector_that_hangs(cluster):
    # As on another machine, the enclosing run's journal is not there.
    prefix = [
        *COMMAND,
        "run",
        "--name",
        "far",
        "--nodes",
        "n[1-2]",
        "--work=samples=9",
        "--",
        "env",
        "JOULEMESH_RUN=/none",
    ]
    code = """
        import subprocess
        with joulemesh.measure("block") as run:
            pause()
            before = time.time()
            with run.phase("performance"):
                begun = time.time()
                run.add_work(tokens=100, samples=1)
                time.sleep(0.5)
            pause()
        mark = "mark work --phase performance tokens=5 samples=2".split()
        subprocess.run([sys.executable, "-m", "joulemesh", *mark])
        tell(begin=[before, begun])
    """
    with Job(code, cluster.env(), prefix) as job:
        job.told()
        cluster.collector.process.send_signal(signal.SIGSTOP)
        try:
            job.resume()
            job.told()
        finally:
            cluster.collector.process.send_signal(signal.SIGCONT)
        job.resume()
        told = job.told()
        job.end()
    run = cluster.json("report")["runs"][0]
    assert (run["name"], run["complete"]) == ("far", True)
    assert work(run) == {"tokens": 105, "samples": 9}
    assert_within(edges(phase(run, "performance"))[0], *told["begin"], slack_s=0.05)
    assert run["mean_power_w"] == pytest.approx(2 * WATTS, rel=0.05)


@pytest.mark.slow
def test_a_mark_from_another_node_outlasts_its_collector(cluster):
    run_id = cluster.json("runs", "start", "late", "--nodes", "n1")["runs"][0]["id"]
    state = {"id": run_id, "place": [f"--collector={cluster.address}"]}
    env = {"JOULEMESH_RUN_REMOTE": json.dumps(state)}
    cluster.collector.stop()
    before = time.time()
    assert "do not repeat" in joulemesh("mark", "begin", "a", env=env, status=1).stderr
    after = time.time()
    cluster.start_collector()

    def arrived():
        run = cluster.json("report", "late", "--wait", "0s")["runs"][0]
        return [each for each in run["phases"] if each["name"] == "a"]

    assert_within(edges(*wait_for(arrived, "the mark"))[0], before, after, slack_s=0.05)
