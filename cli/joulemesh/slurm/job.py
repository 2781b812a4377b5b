"""The nodes, GPUs, CPUs and id that `joulemesh run` takes from the Slurm job around it."""

import math
import os

from joulemesh.measuring import gpu_choice
from joulemesh.slurm import allocation
from joulemesh.slurm.config import GpuNumbers
from joulemesh.terminal.output import say
from joulemesh_collector.model.finding import Finding
from joulemesh_proto import gpu_lists, nodeset
from joulemesh_proto.errors import JoulemeshError

_ASK_S = 5.0
_MOST_SIGNING = 16


def agents(own_agent: str) -> dict[str, str]:
    """The agent of each of the job's nodes, by Slurm's name. None outside a job."""
    names = allocation.nodes()
    stated = os.environ.get(allocation.NAMES_VARIABLE)
    pattern = allocation.pattern() if stated else allocation.pattern_like(own_agent, names)
    try:
        return allocation.agents(names, pattern, _ASK_S)
    except JoulemeshError as error:
        say(f"warning: {error}; the nodes keep Slurm's names, {nodeset.fold(names)}")
        return {name: name for name in names}


def gpus(agent_of: dict[str, str], *, for_cluster: bool, here: bool) -> list[str]:
    """The environment tells only of this node, and perhaps only of this rank."""
    if len(agent_of) <= 1:
        of_step = allocation.has_ranks()
        return gpu_choice.from_environment(for_cluster=for_cluster, here=here, of_step=of_step)
    if not (gpu_choice.variables() and speaks_for_all()):
        return []
    try:
        return allocation.gpus(_held(agent_of), agent_of)
    except JoulemeshError as error:
        say(f"warning: {error}; the run names no GPUs, unless --gpus does")
        return []


class StepGpus:
    """Gathers the GPUs that a step has on this node, which may be fewer than its job's."""

    def __init__(self, agent: str) -> None:
        self._agent = agent
        self._numbers: set[str] = set()

    def add(self, of_rank: gpu_choice.Variables) -> list[str]:
        """All of them, once the ranks have told as many as Slurm gave. Else the job's count."""
        before = len(self._numbers)
        told = gpu_lists.expand(of_rank.get("SLURM_STEP_GPUS", ""))
        self._numbers.update(filter(str.isdecimal, told))
        if "MIG-" in of_rank.get("CUDA_VISIBLE_DEVICES", "") or not (
            before < len(self._numbers) == allocation.number("SLURM_GPUS_ON_NODE")
        ):
            return []
        node, numbers = os.environ.get("SLURMD_NODENAME", ""), sorted(self._numbers, key=int)
        return [f"{gpu}@{self._agent}" for gpu in GpuNumbers().names(node, numbers)]


def _held(agent_of: dict[str, str]) -> dict[str, allocation.Held]:
    job, name = allocation.number("SLURM_JOB_ID"), os.environ.get("SLURM_JOB_NAME", "")
    return allocation.held(job, None, name, agent_of, _ASK_S)


def cpus(agent_of: dict[str, str]) -> dict[str, float]:
    """The job's fraction of each node. One node of a step asks for all."""
    if not (agent_of and speaks_for_all()):
        return {}
    try:
        return allocation.cpus(_held(agent_of), agent_of, _ASK_S)
    except JoulemeshError as error:
        say(f"warning: {error}; the run states no share of its nodes' CPUs")
        return {}


def one_node_only() -> Finding | None:
    """For a run with no collector, which lacks its job's other nodes."""
    if (count := len(allocation.nodes())) <= 1:
        return None
    message = (
        f"The job has {count} nodes, and without --collector a run is of one node alone. So --work,"
        " which is of them all, is left out, and a log's work may be of other nodes too."
        " deploy/slurm/measure.sh measures them together."
    )
    return Finding("one_node_only", "warning", message)


def speaks_for_all() -> bool:
    """Of a step's nodes, the first alone states what would count again from each."""
    return not (allocation.has_ranks() and allocation.number("SLURM_NODEID"))


def gives_signs() -> bool:
    """Each sign of life is stored, so of a wide step's nodes only some, evenly spread, give them."""
    every = math.ceil(max(1, len(allocation.nodes())) / _MOST_SIGNING)
    return allocation.number("SLURM_NODEID") % every == 0


def run_id(suffix: str | None) -> str:
    """It tells the collector that the run is part of the job's own. Empty outside a job."""
    if not allocation.number("SLURM_JOB_ID"):
        return ""
    step = allocation.number("SLURM_STEP_ID") if allocation.in_step() else "batch"
    return f"{allocation.job_key()}.{step}@{suffix or os.urandom(4).hex()}"
