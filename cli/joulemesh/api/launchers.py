"""Which rank of which job this process is, as torchrun, mpirun or srun tell it."""

import os
from dataclasses import dataclass

from joulemesh.marks import journal
from joulemesh.slurm import allocation

_SIZES_AND_RANKS = (
    ("WORLD_SIZE", "RANK"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)
"""The innermost launcher first."""
_OPEN_MPI = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMIX_SERVER_TMPDIR")


@dataclass(frozen=True)
class Rank:
    number: int = 0
    world_size: int = 0
    """0 where no launcher started several."""
    launch: str = ""
    """The same for the ranks on this node, and for no other process there."""
    of_step: bool = False
    """It is of a Slurm step, whose nodes can agree on one run."""


def own_rank() -> Rank:
    for size_variable, rank_variable in _SIZES_AND_RANKS:
        size, number = allocation.number(size_variable), allocation.number(rank_variable, -1)
        if 0 <= number < size > 1:
            break
    else:
        return Rank()
    if allocation.has_ranks() and not _from_mpirun():
        attempt = allocation.identity(*allocation.STEP_VARIABLES, "TORCHELASTIC_RESTART_COUNT")
        return Rank(number, size, attempt, True)
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        # torchrun makes a folder for each attempt, and in it one for each rank.
        return Rank(number, size, os.path.dirname(os.path.dirname(error_file)))
    if _from_mpirun() and any(name in os.environ for name in _OPEN_MPI):
        return Rank(number, size, allocation.identity(*_OPEN_MPI))
    return Rank(number, size, journal.process(os.getppid()))


def _from_mpirun() -> bool:
    """Under Slurm, mpirun starts its daemons as a step that leaves out its own node."""
    return "OMPI_COMM_WORLD_SIZE" in os.environ or "MPI_LOCALNRANKS" in os.environ
