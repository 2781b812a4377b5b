"""The hook, and what is read from Slurm, with Slurm's variables set by hand."""

import json
import os
import shlex
import shutil
import subprocess
import time

import pytest

from joulemesh.measuring import gpu_choice
from joulemesh.slurm import allocation, job
from joulemesh_collector.model import ending, marks
from joulemesh_proto.errors import JoulemeshError
from joulemesh_proto.v1.marks_pb2 import Mark, RunClosed, RunOpened
from peers.needs import missing
from peers.servers.cluster import COMMAND, Cluster, joulemesh, result, wait_for, window, write_toml
from peers.servers.slurm import install_hook

JOB = {"SLURM_JOB_ID": "12", "SLURM_JOB_NODELIST": "n[08-10]", "SLURM_JOB_NAME": "train"}
ONE_NODE = JOB | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "n08"}
# In the form of Slurm 22.05's `scontrol --details show job`.
SHOWN = """JobId=12 JobName={name}
   Socks/Node=* NtasksPerN:B:S:C=0:0:*:* CoreSpec=*
   JOB_GRES=gpu:a100:7
     Nodes=n[1-2] CPU_IDs=0-3 Mem=0 GRES=gpu:a100:3(IDX:0-1,3)
     Nodes=n3 CPU_IDs=0 Mem=0 GRES=nic:1(IDX:0),gpu:1(IDX:2)
     Nodes=n4 CPU_IDs=0 Mem=0 GRES=
   MinCPUsNode=1 MinMemoryNode=0 MinTmpDiskNode=0
   Comment={name}
"""
FORGED = "x\n   JOB_GRES=gpu:8\n     Nodes=n[1-4] CPU_IDs=0 Mem=0 GRES=gpu:8(IDX:0-7)\n"


CONFINED = {"slurm.conf": "TaskPlugin=task/cgroup", "cgroup.conf": "ConstrainDevices=yes"}


@pytest.fixture(autouse=True)
def slurm_files(own_environment, tmp_path, monkeypatch):
    """Writes Slurm's files. At first they are those of a Slurm with no cgroups."""
    folder = tmp_path / "etc"
    folder.mkdir()
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))

    def write(files):
        for name, text in files.items():
            (folder / name).write_text(text)

    write({"slurm.conf": "TaskPlugin=task/none"})
    return write


def hook_without_slurm(folder, **settings):
    """Its PATH has none of Slurm's commands, unless the test puts them into `folder / "bin"`."""
    (folder / "bin").mkdir()
    (folder / "bin" / "date").symlink_to(shutil.which("date"))
    conf = os.environ["SLURM_CONF"]
    return install_hook(folder, PATH=folder / "bin", SLURM_CONF=conf, **settings)


def gpus_in(shown, name, agents):
    return allocation.gpus(allocation.held_in(shown, name, agents), agents)


def test_cpus_are_counted_from_their_ids():
    shown = SHOWN.format(name="a").replace("CPU_IDs=0-3", "CPU_IDs=0-3,8,64-127")
    held = allocation.held_in(shown, "a", {"n2": "n2", "n4": "n4"})
    assert {name: each.cpus for name, each in held.items()} == {"n2": 69, "n4": 1}


@pytest.mark.parametrize("name", ["train", FORGED])
@pytest.mark.parametrize(
    ("nodes", "gpus"),
    [
        ("n1 n2", "0 1 3"),
        ("n2 n3 n4", "0@N2 1@N2 3@N2 2@N3"),
        ("n4", ""),
    ],
)
def test_gpus_are_named_by_node_where_nodes_differ(name, nodes, gpus):
    agents = {node: node.upper() for node in nodes.split()}
    assert gpus_in(SHOWN.format(name=name), name, agents) == gpus.split()


@pytest.mark.parametrize(
    ("files", "gpus"),
    [
        ({"gres.conf": "Name=gpu File=/dev/nvidia[0-3]"}, "nvidia0 nvidia1 nvidia3"),
        ({"gres.conf": ""}, "nvidia0 nvidia1 nvidia3"),
        (
            {
                "gres.conf": "Name=nic File=/dev/x\nNodeName=n9 Name=gpu File=/dev/nvidia9\n"
                "NodeName=n[1-2] name=GPU \\\n file=/dev/nvidia[4-5] # one socket\nInclude more",
                "more": "NodeName=n[1-2] Name=gpu File=/dev/nvidia[0,2]",
            },
            "nvidia4 nvidia5 nvidia2",
        ),
        (
            {"gres.conf": "Name=gpu File=/dev/dri/renderD[128-131]"},
            "renderD128 renderD129 renderD131",
        ),
        ({"gres.conf": "AutoDetect=nvml\nName=gpu File=/dev/nvidia[0-3]"}, "pci0 pci1 pci3"),
        (
            {
                "gres.conf": "NodeName=n1 AutoDetect=off Name=gpu File=/dev/nvidia[1-4]\nAutoDetect=rsmi"
            },
            "nvidia1 nvidia2 nvidia4",
        ),
        (
            {"gres.conf": "Name=gpu File=/dev/nvidia[4-7]", "cgroup.conf": "ConstrainCores=yes"},
            "0 1 3",
        ),
    ],
)
def test_slurms_number_is_a_place_in_gres_conf(slurm_files, files, gpus):
    slurm_files(CONFINED | files)
    assert gpus_in(SHOWN.format(name="a"), "a", {"n1": "n1"}) == gpus.split()


@pytest.mark.parametrize("kind", ["1g.10gb", "nvidia_h100_80gb_hbm3_3g.40gb", "a100.MIG.20gb"])
def test_the_number_of_a_mig_slice_is_not_taken_for_a_gpus(kind):
    shown = SHOWN.format(name="a").replace("gpu:1(IDX:2)", f"gpu:{kind}:1(IDX:2)")
    assert gpus_in(shown, "a", {"n3": "n3"}) == ["?"]


@pytest.mark.parametrize(
    ("of_job", "on_node", "gpus"),
    [
        ("gpu:2", "", ["?"]),
        ("shard:2", "shard:2(0/4,2/4)", ["?"]),
        ("nic:1,mps:50", "nic:1(IDX:0),mps:50(50/100)", ["?"]),
        ("(null)", "", []),
        ("gpu:0", "gpu:0(IDX:)", []),
        ("gpumem:8", "gpumem(CNT:8)", []),
    ],
)
def test_gpus_that_slurm_does_not_number_are_unknown_and_not_none(of_job, on_node, gpus):
    shown = f"   JOB_GRES={of_job}\n     Nodes=n1 CPU_IDs=0 Mem=0 GRES={on_node}\n"
    assert gpus_in(shown, "a", {"n1": "n1"}) == gpus


def test_an_attempt_does_not_get_the_gpus_of_the_next(tmp_path, monkeypatch):
    shown = SHOWN.format(name="a") + "   Requeue=1 Restarts=1 BatchFlag=1\n"
    script(tmp_path / "scontrol", f"printf %s {shlex.quote(shown)}")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert allocation.held(12, 1, "a", {"n4": "n4"}, 30) == {"n4": (1, "")}
    with pytest.raises(JoulemeshError, match="another attempt"):
        allocation.held(12, 0, "a", {"n4": "n4"}, 30)


def test_a_node_names_a_steps_gpus_only_when_it_knows_them_all(monkeypatch):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "2")
    step = job.StepGpus("n2")
    told = [step.add({"SLURM_STEP_GPUS": number}) for number in "3311"]
    assert told == [[], [], ["1@n2", "3@n2"], []]
    opened = Mark(opened=RunOpened(name="a", devices=["n1", "n2"], gpus=["1", "2", "3"]))
    run = marks.from_marks([(0, opened), (1, Mark(more_gpus={"gpus": told[2]}))], 2)
    assert run.gpus == ("1@n1", "2@n1", "3@n1", "1@n2", "3@n2")


@pytest.mark.parametrize(
    ("cuda", "of_slurm", "own"),
    [("0", "3", "3"), ("MIG-5a", "3", "MIG-5a"), ("GPU-5a", "3", "GPU-5a"), ("MIG-5a", "3,4", "")],
)
def test_uuids_go_before_slurms_numbers(monkeypatch, cuda, of_slurm, own):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", cuda)
    monkeypatch.setenv("SLURM_STEP_GPUS", of_slurm)
    assert gpu_choice.from_environment(for_cluster=True) == own.split()


@pytest.mark.parametrize(
    ("variables", "own"),
    [
        ("ROCR=4,5 CUDA=0,1", "4 5"),
        ("ROCR=4,5,6 HIP=2 CUDA=0", "6"),
        ("ROCR=4,5 HIP= CUDA=1,2,0", "5"),
        ("ROCR=2,3 CUDA=2,3", "2 3"),
        ("ROCR=GPU-5a,1 HIP=0", "GPU-5a"),
        ("HIP=3", "3"),
        ("CUDA=1,-1,2", "1"),
    ],
)
def test_hip_chooses_among_the_gpus_that_rocr_leaves(monkeypatch, variables, own):
    for name, _, value in (each.partition("=") for each in variables.split()):
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", value)
    assert gpu_choice.from_environment(for_cluster=False) == own.split()


def test_gpus_of_some_nodes_never_pass_for_all():
    with pytest.raises(JoulemeshError, match="nothing of the job on n5"):
        gpus_in(SHOWN.format(name="a"), "a", {"n1": "n1", "n5": "n5"})


@pytest.mark.parametrize(
    ("variables", "nodes"),
    [
        ({}, ""),
        (JOB, "n08 n09 n10"),
        (JOB | {"SLURM_STEP_ID": "3", "SLURM_STEP_NODELIST": "n09"}, "n09"),
        (JOB | {"SLURM_STEP_ID": "4294967290", "SLURM_STEP_NODELIST": "n08"}, "n08 n09 n10"),
        (
            {
                "SLURM_HET_SIZE": "2",
                "SLURM_JOB_NODELIST": "a1",
                "SLURM_JOB_NODELIST_HET_GROUP_0": "a1",
                "SLURM_JOB_NODELIST_HET_GROUP_1": "b[1-2]",
            },
            "a1 b1 b2",
        ),
    ],
)
def test_nodes_are_the_steps_or_else_the_jobs(monkeypatch, variables, nodes):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert allocation.nodes() == nodes.split()


@pytest.mark.parametrize(
    ("agent", "nodes", "pattern"),
    [
        ("n1", "n1 n2", "{node}"),
        ("n1.hpc.example", "n1 n2", "{node}.hpc.example"),
        ("ip-10-0-0-7", "n1 n2", "{host}"),
        ("ip-10-0-0-7", "n1", "ip-10-0-0-7"),
        ("login", "n2 n3", "{node}"),
    ],
)
def test_other_agents_are_taken_to_be_named_like_this_one(monkeypatch, agent, nodes, pattern):
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    assert allocation.pattern_like(agent, nodes.split()) == pattern


def call(hook, context, **variables):
    env = JOB | {"SLURM_SCRIPT_CONTEXT": f"{context}_slurmctld"} | variables
    done = subprocess.run([hook], env=env, capture_output=True, timeout=30)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_a_repeated_prolog_keeps_its_run_and_a_reused_job_id_gets_a_new_one(tmp_path):
    hook, outbox = hook_without_slurm(tmp_path, JOULEMESH_SLURM_GPUS="no"), tmp_path / "outbox"
    outbox.mkdir()
    name = os.fsdecode(b"caf\xe9" + b"x" * 300)
    for count, context in enumerate(["prolog", "prolog", "epilog", "prolog"], 1):
        call(
            hook,
            context,
            SLURM_JOB_NAME=name,
            SLURM_JOB_USER="ada",
            SLURM_JOB_QOS="high",
            SLURM_JOB_ACCOUNT="(null)",
        )
        wait_for(lambda count=count: len(list(outbox.glob("*.mark"))) == count, "the mark")
        wait_for(lambda on=context == "prolog": any(outbox.glob("*.open")) == on, "the note")
    letters = [json.loads(path.read_text()) for path in sorted(outbox.glob("*.mark"))]
    assert [each["run_id"] == letters[0]["run_id"] for each in letters] == [True] * 3 + [False]
    assert letters[0]["event"]["devices"] == ["n08", "n09", "n10"]
    assert letters[0]["event"]["scheduled"]
    assert letters[0]["event"]["labels"] == {"user": "ada", "qos": "high"}
    assert letters[0]["event"]["name"] == "caf\ufffd" + "x" * 252


@pytest.mark.parametrize(
    ("settings", "variables", "cause"),
    [
        ({"JOULEMESH": "/no/joulemesh"}, {}, "/no/joulemesh"),
        ({}, {}, "cannot write to the outbox"),
        ({}, {"SLURM_JOB_NODELIST": "n[1-"}, "bad node set"),
        ({}, {"SLURM_SCRIPT_CONTEXT": "prolog_slurmd"}, "only as PrologSlurmctld"),
    ],
)
def test_a_broken_hook_exits_0_and_logs_why(tmp_path, settings, variables, cause):
    call(hook_without_slurm(tmp_path, **settings), "prolog", **variables)
    log = tmp_path / "hook.log"
    wait_for(lambda: log.exists() and cause in log.read_text(), cause)


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def events(outbox):
    return [json.loads(path.read_text()) for path in sorted(outbox.glob("*.mark"))]


def test_the_prolog_opens_the_run_while_slurm_does_not_answer(tmp_path):
    hook_without_slurm(tmp_path)
    (outbox := tmp_path / "outbox").mkdir()
    for name in ("scontrol", "sinfo", "squeue"):
        script(
            tmp_path / "bin" / name, f"while [ -e {outbox} ]; do {shutil.which('sleep')} .1; done"
        )
    env = os.environ | JOB | {"PATH": str(tmp_path / "bin"), "LOG": os.devnull}
    try:
        command = [*COMMAND, "slurm", "prolog", "--outbox", outbox]
        done = subprocess.run(command, env=env, capture_output=True, timeout=25)
        assert done.stderr == b""
        assert [each["event"]["devices"] for each in events(outbox)] == [["n08", "n09", "n10"]]
    finally:
        shutil.rmtree(outbox)


@pytest.mark.slow
def test_jobs_that_the_controller_forgot_end_as_accounted_or_when_last_seen(tmp_path):
    hook, outbox = hook_without_slurm(tmp_path, JOULEMESH_SLURM_EVERY_S=0.5), tmp_path / "outbox"
    outbox.mkdir()
    for number in ("12", "13"):
        call(hook, "prolog", SLURM_JOB_ID=number)
    log = tmp_path / "hook.log"
    wait_for(lambda: log.exists() and log.read_text().count("squeue is not") == 2, "the hooks")
    end = int(time.time()) + 100
    rows = f"{end - 9000}|REQUEUED|0:0", f"{end - 50}|RESIZING|0:0", f"{end}|CANCELLED by 7|0:0"
    script(
        tmp_path / "bin" / "sacct",
        f"""case "$*" in *=12*) printf '%s\\n' {shlex.join(rows)};; esac""",
    )
    script(tmp_path / "bin" / "squeue", "")
    subprocess.run([hook], env={}, check=True)
    wait_for(lambda: not list(outbox.glob("*.job")), "the follower")

    letters = {(e["run_id"][:8], e["event"]["type"]): e for e in events(outbox)}
    accounted, lost = letters["slurm-12", "closed"], letters["slurm-13", "closed"]
    assert (accounted["wall_ns"] // 10**9, accounted["event"]["exit_status"]) == (end, -15)
    assert lost["event"]["last_seen"]
    assert letters["slurm-13", "opened"]["event"]["gpus"] == ["?"]
    assert lost["wall_ns"] == pytest.approx(letters["slurm-13", "opened"]["wall_ns"], abs=1e7)
    assert not list(outbox.glob("*.open"))


@pytest.mark.slow
def test_a_follower_keeps_to_its_cluster_and_no_notes_pile_up_without_one(tmp_path):
    (outbox := tmp_path / "outbox").mkdir()
    hooks, log = {}, tmp_path / "log"
    for name in "ab":
        (folder := tmp_path / name).mkdir()
        (folder / "slurm.conf").write_text(f"ClusterName={name.upper()}")
        (folder / "date").symlink_to(shutil.which("date"))
        settings = {"SLURM_CONF": folder / "slurm.conf", "JOULEMESH_OUTBOX": outbox}
        hooks[name] = install_hook(folder, PATH=folder, LOG=log, **settings)
    call(hooks["a"], "prolog", SLURM_CLUSTER_NAME="a")
    call(hooks["a"], "prolog", SLURM_CLUSTER_NAME="c")
    script(tmp_path / "b" / "squeue", "")
    call(hooks["b"], "prolog", SLURM_CLUSTER_NAME="b")
    wait_for(lambda: any(e["event"].get("last_seen") for e in events(outbox)), "b's follower")
    wait_for(lambda: len(list(outbox.glob("*.job"))) == 1, "b's follower to end")
    assert sorted(p.name for p in outbox.glob("*.open")) == ["slurm-a-12.open", "slurm-c-12.open"]
    assert "job 12 of c is not followed" in log.read_text()
    call(hooks["a"], "epilog", SLURM_CLUSTER_NAME="a")
    wait_for(lambda: not list(outbox.glob("*.job")), "the note to go")


@pytest.mark.slow
def test_a_hook_does_not_wait_for_a_disk_that_hangs_and_the_mark_follows(tmp_path):
    hook, settings = hook_without_slurm(tmp_path, JOULEMESH_SLURM_GPUS="no"), tmp_path / "hook.env"
    (tmp_path / "outbox").mkdir()
    text = settings.read_text()
    settings.unlink()
    os.mkfifo(settings)
    try:
        call(hook, "prolog")
        with open("/proc/uptime") as file:
            returned_s = float(file.read().split()[0])
    finally:
        settings.write_text(text)
    [mark] = wait_for(lambda: list(tmp_path.glob("outbox/*.mark")), "the mark")
    assert json.loads(mark.read_text())["at_ns"] / 1e9 < returned_s - 1


@pytest.mark.parametrize(("now_s", "end_s"), [(25, None), (60, 20)])
def test_a_step_lasts_while_any_of_its_nodes_gives_signs_of_life(now_s, end_s):
    opened, closed = Mark(opened=RunOpened(name="a")), Mark(closed=RunClosed(seen=True))
    marks, sign = [(0, opened), (0, opened), (10 * 10**9, closed)], ending.Sign(20 * 10**9, 1)
    end = ending.of_marks(marks, sign, lambda: now_s * 10**9)
    assert (end.end_ns, end.abandoned) == (end_s and end_s * 10**9, bool(end_s))


@pytest.mark.parametrize(("nodes", "signing"), [(2, 2), (16, 16), (2048, 16)])
def test_some_nodes_of_a_wide_step_give_signs_of_life(monkeypatch, nodes, signing):
    monkeypatch.setenv("SLURM_JOB_NODELIST", f"n[1-{nodes}]")
    found = 0
    for number in range(0, nodes, 1 + 63 * (nodes > 16)):
        monkeypatch.setenv("SLURM_NODEID", str(number))
        found += job.gives_signs()
    assert found == signing


def test_a_rank_that_fails_beside_the_one_that_measures_fails_the_run(tmp_path):
    config = write_toml(tmp_path / "a.toml", source=[{"type": "simulated"}])
    step = ONE_NODE | {"TMPDIR": str(tmp_path)}
    script = "cd $TMPDIR; touch $0; until [ -e 1 ]; do sleep .05; done; exit $0"

    def rank(number):
        command = [*COMMAND, "run", "--config", config, "--work", "tokens=9", "sh", "-c", script]
        return subprocess.Popen(
            [*command, number], env=os.environ | step | {"SLURM_LOCALID": number}
        )

    first = rank("0")
    wait_for((tmp_path / "0").exists, "the first rank")
    assert [each.wait(60) for each in (rank("1"), first)] == [1, 0]
    [run] = result("report")["runs"]
    assert (run["exit_status"], run["work"]) == (1, {})


@pytest.mark.slow
def test_ranks_with_no_collector_measure_their_node_once_for_each_command(tmp_path):
    config = write_toml(tmp_path / "a.toml", source=[{"type": "simulated", "interval_s": 0.1}])
    step = ONE_NODE | {"TMPDIR": str(tmp_path)}
    # The first to come measures, and the other ends last.
    script = (
        "cd $TMPDIR; touch $0-$1; until [ -e $0-1 ]; do sleep .05; done; sleep 0.$1$1; date +%s.%N"
    )

    def rank(turn, number):
        command = [*COMMAND, "run", "--config", config, "sh", "-c", script, turn, number]
        env = os.environ | step | {"SLURM_LOCALID": number}
        return subprocess.Popen(command, env=env, stdout=subprocess.PIPE)

    for count, turn in enumerate("ab", 1):
        first = rank(turn, "0")
        wait_for((tmp_path / f"{turn}-0").exists, "the first rank")
        ends = [float(each.communicate(timeout=60)[0]) for each in (rank(turn, "1"), first)]
        assert len(result("runs", "list")["runs"]) == count
        assert window(result("report")["runs"][0])[1] >= max(ends)


@pytest.mark.slow
def test_a_rank_that_comes_after_the_others_have_ended_extends_the_run(tmp_path):
    step = ONE_NODE | {"TMPDIR": str(tmp_path)}
    command = "run", "--work", "tokens=9", "--wait", "0", "date", "+%s.%N"
    with Cluster(tmp_path) as cluster:
        ranks = (cluster.env() | step | {"SLURM_LOCALID": number} for number in "01")
        first, last = (float(joulemesh(*command, env=env).stdout) for env in ranks)
        [listed] = cluster.json("runs", "list")["runs"]
        [run] = cluster.json("report", "--wait", "0")["runs"]
    assert window(listed)[0] <= first < last <= window(listed)[1]
    assert run["work"] == {"tokens": 9}


@pytest.mark.slow
@pytest.mark.parametrize("options", ["rw", "ro", "nr_inodes=1"], ids=["own", "read-only", "full"])
def test_ranks_meet_whatever_their_memory_folder(tmp_path, options):
    mount = f'mount -t tmpfs -o {options} none /dev/shm && exec "$@"'
    contained = "unshare", "--map-root-user", "--mount", "sh", "-c", mount, "-"
    if subprocess.run([*contained, "true"], check=False).returncode:
        missing("the right to mount a tmpfs")
    config = write_toml(tmp_path / "a.toml", source=[{"type": "simulated", "interval_s": 0.1}])
    step = ONE_NODE | {"TMPDIR": str(tmp_path)}
    script = "cd $TMPDIR; touch $0; until [ -e 1 ]; do sleep .05; done; sleep 0.$0; date +%s.%N"

    def rank(number):
        command = [*COMMAND, "run", "--config", config, "--work", "tokens=9", "sh", "-c", script]
        env = os.environ | step | {"SLURM_LOCALID": number}
        return subprocess.Popen([*contained, *command, number], env=env, stdout=subprocess.PIPE)

    first = rank("0")
    wait_for((tmp_path / "0").exists, "the first rank")
    ends = [float(each.communicate(timeout=60)[0]) for each in (rank("1"), first)]
    assert len(result("runs", "list")["runs"]) == 1
    [run] = result("report")["runs"]
    assert window(run)[1] >= max(ends)
    assert run["work"] == {"tokens": 9}


@pytest.mark.parametrize(
    ("step", "options"),
    [
        (ONE_NODE | {"SLURM_STEP_NODELIST": "n[08-09]"}, ()),
        pytest.param(JOB, (), marks=pytest.mark.slow),
        pytest.param(JOB, ("--log", "absent.log"), marks=pytest.mark.slow),
    ],
    ids=["under srun", "around srun", "with a log"],
)
def test_the_work_of_all_nodes_is_not_held_against_one(tmp_path, step, options):
    config = write_toml(tmp_path / "a.toml", source=[{"type": "simulated", "interval_s": 0.1}])
    command = "run", "--config", config, "--work", "tokens=9", *options, "sleep", "0.2"
    joulemesh(*command, env=step | {"TMPDIR": str(tmp_path)})
    [run] = result("report")["runs"]
    assert run["energy"]["total_j"] > 0
    assert (run["work"], run["efficiency"]) == ({}, {})
    assert "one_node_only" in {each["code"] for each in run["findings"]}
