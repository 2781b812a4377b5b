"""What Slurm tells about a job: its nodes, as their agents are called, its GPUs, CPUs and labels."""

import math
import os
import re
import subprocess
from typing import NamedTuple

from joulemesh.slurm.config import GpuNumbers
from joulemesh_proto import gpu_lists, limits, nodeset
from joulemesh_proto.errors import InputError, JoulemeshError

NAMES_VARIABLE = "JOULEMESH_SLURM_NAMES"
STEP_VARIABLES = (
    *("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID"),
    # Job ids come round again, but hardly with srun at the same port.
    "SLURM_SRUN_COMM_PORT",
)
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""From here on, a step's id means the batch script or salloc's shell, which stand for the job."""
_DETAILS = re.compile(r"^ +JOB_GRES=(.*)\n((?: +Nodes=.*\n)+)", re.MULTILINE)
_NODE_LINE = re.compile(r"Nodes=(\S+) CPU_IDs=([\d,-]*) .*?GRES=(\S*)")
_LABELS = ("user", "account", "partition", "qos")
_GPU_INDICES = re.compile(r"(?:^|,)gpu\b[^(),]*\(IDX:([\d,-]+)\)")
_OF_GPUS = re.compile(r"(?:^|,)(?:gpu|shard|mps)\b(?![^(),]*:0(?:[(,]|$))")
_ATTEMPT = re.compile(r"^ +Requeue=\d+ Restarts=(\d+)", re.MULTILINE)
_MIG = re.compile(r"(?:^|,)gpu:[^(),]*(?:mig|\dg[._]\d+gb)", re.IGNORECASE)


def number(variable: str, default: int = 0) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isascii() and text.isdecimal() else default


def text(variable: str) -> str:
    return os.fsencode(os.environ.get(variable, "")).decode(errors="replace")[: limits.NAME_LENGTH]


def in_step() -> bool:
    return number("SLURM_STEP_ID", _FIRST_SPECIAL_STEP) < _FIRST_SPECIAL_STEP


def has_ranks() -> bool:
    return in_step() and number("SLURM_STEP_NUM_TASKS") > 1


def identity(*variables: str) -> str:
    return "\0".join(os.environ.get(name, "") for name in variables)


def job_key() -> str:
    """Its runs' ids begin with this. The number is as squeue shows it."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"slurm-{number('SLURM_ARRAY_JOB_ID')}_{number('SLURM_ARRAY_TASK_ID')}"
    return f"slurm-{number('SLURM_JOB_ID')}"


def nodes() -> list[str]:
    """Slurm's names for the nodes of this step, or else of this job. None outside a job."""
    if in_step():
        lists = [os.environ.get("SLURM_STEP_NODELIST", "")]
    else:
        groups = range(min(number("SLURM_HET_SIZE"), 128))
        lists = [os.environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{n}", "") for n in groups]
    text = ",".join(filter(None, lists)) or os.environ.get("SLURM_JOB_NODELIST")
    return nodeset.expand(text) if text else []


def labels() -> dict[str, str]:
    """Those that Slurm tells. None outside a job."""
    told = {key: text(f"SLURM_JOB_{key.upper()}") for key in _LABELS if number("SLURM_JOB_ID")}
    return {key: value for key, value in told.items() if value not in ("", "(null)")}


def pattern() -> str:
    """How agents are called, as the administrator states it."""
    pattern = os.environ.get(NAMES_VARIABLE) or "{node}"
    if "{node}" not in pattern and "{host}" not in pattern:
        raise InputError(
            f"{NAMES_VARIABLE}: {pattern!r} must hold {{node}} or {{host}}, as {{node}}.example does"
        )
    return pattern


def pattern_like(agent: str, names: list[str]) -> str:
    """How agents are called, judging by this node's."""
    here = os.environ.get("SLURMD_NODENAME", "")
    if here not in names or agent == here:
        return "{node}"
    if len(names) == 1:
        return agent
    short, dot, domain = agent.partition(".")
    return ("{node}" if short == here else "{host}") + dot + domain


def agents(names: list[str], pattern: str, limit_s: float) -> dict[str, str]:
    """Each node's agent. `{node}` in the pattern is its NodeName, and `{host}` its NodeHostname."""
    hosts = {}
    if "{host}" in pattern:
        listed = ask(limit_s, "sinfo", "--all", "--noheader", "--Node", "--format=%N %n")
        hosts = {words[0]: words[-1] for line in listed.splitlines() if (words := line.split())}
    if "{host}." in pattern:
        hosts = {name: host.partition(".")[0] for name, host in hosts.items()}
    return {
        name: pattern.replace("{node}", name).replace("{host}", hosts.get(name, name))
        for name in names
    }


class Held(NamedTuple):
    """On one node."""

    cpus: int
    gres: str


def held(
    job: int, attempt: int | None, job_name: str, agent_of: dict[str, str], limit_s: float
) -> dict[str, Held]:
    """What the job has on these nodes. No variable tells the GPUs of any node but this one."""
    shown = ask(limit_s, "scontrol", "--details", "show", "job", str(job))
    if attempt is not None and str(attempt) not in _ATTEMPT.findall(shown):
        raise JoulemeshError("scontrol tells of another attempt of the job")
    return held_in(shown, job_name, agent_of)


def held_in(shown: str, job_name: str, agent_of: dict[str, str]) -> dict[str, Held]:
    found: dict[str, Held] = {}
    # A job's name may have lines that look like Slurm's own.
    for of_job, details in _DETAILS.findall(shown.replace(f"JobName={job_name}", "JobName=")):
        lines = _NODE_LINE.findall(details)
        # Once a job has ended, Slurm tells only how many it had.
        forgotten = "" if any(gres for *_, gres in lines) else of_job
        for names, ids, gres in lines:
            ranges = re.findall(r"(\d+)(?:-(\d+))?", ids)
            cpus = sum(int(last or first) - int(first) + 1 for first, last in ranges)
            for name in nodeset.expand(names):
                found.setdefault(name, Held(cpus, gres or forgotten))
    if missing := [name for name in agent_of if name not in found]:
        raise JoulemeshError(f"scontrol tells nothing of the job on {nodeset.fold(missing)}")
    return {name: found[name] for name in agent_of}


def cpus(on: dict[str, Held], agent_of: dict[str, str], limit_s: float) -> dict[str, float]:
    """By agent, the fraction of its node. scontrol numbers threads, also where a CPU is a core."""
    which = f"--nodes={nodeset.fold(on)}"
    listed = ask(limit_s, "sinfo", "--all", "--noheader", "--Node", which, "--format=%N %X %Y %Z")
    threads = {
        name: math.prod(map(int, counts))
        for name, *counts in re.findall(r"^(\S+) (\d+) (\d+) (\d+) *$", listed, re.MULTILINE)
    }
    if missing := [name for name in on if not threads.get(name)]:
        raise JoulemeshError(f"sinfo tells no CPUs of {nodeset.fold(missing)}")
    return {agent_of[name]: min(1.0, on[name].cpus / threads[name]) for name in on if on[name].cpus}


def gpus(on: dict[str, Held], agent_of: dict[str, str]) -> list[str]:
    """Slurm's numbers of MIG slices and of shards do not tell which GPU they are of."""
    numbers, names = GpuNumbers(), dict[str, list[str]]()
    for node, agent in agent_of.items():
        gres = on[node].gres
        found = [n for ids in _GPU_INDICES.findall(gres) for n in gpu_lists.expand(ids)]
        if _MIG.search(gres) or (_OF_GPUS.search(gres) and not found):
            return [gpu_lists.UNKNOWN]
        names[agent] = [*names.get(agent, ()), *numbers.names(node, found)]
    return gpu_lists.of_nodes(names)


def ask(limit_s: float, *command: str) -> str:
    # A user's settings for these commands would filter their answers.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SINFO_", "SACCT_"))}
    env["SLURM_TIME_FORMAT"] = "%s"
    try:
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=limit_s
        )
    except OSError as error:
        raise JoulemeshError(f"cannot run {command[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise JoulemeshError(f"{command[0]} gave no answer in {limit_s:g} s") from None
    if done.returncode:
        raise JoulemeshError(f"{command[0]} failed: {os.fsdecode(done.stderr).strip()[:200]}")
    return os.fsdecode(done.stdout)
