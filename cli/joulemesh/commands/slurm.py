"""`joulemesh slurm`."""

import os
import syslog
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import click

from joulemesh.options.declaring import Commands, option, path
from joulemesh.slurm import allocation, config, follower, record
from joulemesh.slurm.notes import Followed, Notes
from joulemesh.terminal.output import say
from joulemesh_agent.outbox import Outbox
from joulemesh_proto.clock import Clock
from joulemesh_proto.errors import InputError, JoulemeshError

_LATE_PROLOG_S = 20.0


def _hook(mark: Callable[[Outbox, int, bool], None]) -> click.Command:
    @command.command(mark.__name__, help=mark.__doc__)
    def hook(
        outbox: Path = path(
            "DIR",
            "The outbox_dir of this machine's agent.",
            default="/var/spool/joulemesh/outbox",
            envvar="JOULEMESH_OUTBOX",
        ),
        uptime: float | None = option(
            "SECONDS",
            "From /proc/uptime, when Slurm called a script that does not wait for this.",
            type=click.FloatRange(0, 4e9),
        ),
        every: float = option(
            "SECONDS",
            "How often the follower asks Slurm about its jobs.",
            type=click.FloatRange(0.1, 3600),
            default=10.0,
            envvar="JOULEMESH_SLURM_EVERY_S",
        ),
    ) -> None:
        at_ns, box = Clock().now_ns(), Outbox(outbox.absolute())
        try:
            at_ns = at_ns if uptime is None else round(uptime * 1e9)
            mark(box, at_ns, uptime is not None)
        except Exception as error:
            # Any status but 0 would requeue or cancel the job.
            say(f"error: job {os.environ.get('SLURM_JOB_ID', '?')} is not marked: {error}")
        with suppress(OSError):
            if Notes(box).followed() and not os.fork():
                _follow_detached(box, every)

    return hook


@click.group("slurm", cls=Commands)
def command() -> None:
    """Mark a job as a run, from PrologSlurmctld and EpilogSlurmctld. No fault fails these.

    None waits for Slurm. Each leaves a follower behind, unless one runs, which asks Slurm about the
    jobs until the last has ended.
    """


@_hook
def prolog(outbox: Outbox, at_ns: int, detached: bool) -> None:
    """Open the job's run."""
    opening, notes = _opening(), Notes(outbox)
    attempt = allocation.number("SLURM_JOB_RESTART_COUNT")
    if not (names := allocation.nodes()):
        raise InputError("SLURM_JOB_NODELIST is not set; call this from PrologSlurmctld")
    run_id, noted_attempt = notes.open_run(opening)
    # slurmctld repeats a prolog that its own restart cut short.
    repeated = bool(run_id) and noted_attempt == attempt
    if run_id and not repeated:
        notes.displace(opening, run_id)
    try:
        pattern = allocation.pattern()
    except InputError as error:
        say(f"warning: {error}; the nodes keep Slurm's names")
        pattern = "{node}"
    now_ns, wall_ns = Clock().pair()
    job = Followed(
        # Slurm uses a job's id again for a requeue, and when its counter wraps.
        run_id if repeated else f"{allocation.job_key()}@{os.urandom(4).hex()}",
        allocation.number("SLURM_JOB_ID"),
        attempt,
        opening,
        allocation.text("SLURM_JOB_NAME") or allocation.job_key(),
        allocation.labels(),
        names,
        (wall_ns + at_ns - now_ns) / 1e9,
        pattern,
        os.environ.get("JOULEMESH_SLURM_GPUS") != "no",
    )
    notes.note_open(job)
    # Only Slurm can tell a node's host, so the follower opens such a run.
    if "{host}" not in pattern:
        job.agent_of = allocation.agents(names, pattern, 0)
        devices = dict.fromkeys(job.agent_of.values())
        outbox.open(job.run_id, job.name, devices, (), at_ns, labels=job.labels, scheduled=True)
    told, read = allocation.text("SLURM_CLUSTER_NAME").lower(), config.cluster()
    if told and read and told != read:
        say(f"warning: job {job.number} of {told} is not followed; SLURM_CONF is that of {read}")
    elif job.run_id not in (notes.followed() if repeated else ()):
        notes.save(job)


@_hook
def epilog(outbox: Outbox, at_ns: int, detached: bool) -> None:
    """Close the job's run."""
    opening, notes = _opening(), Notes(outbox)
    # On a busy machine, a short job ends before its prolog has got far.
    deadline = time.monotonic() + (_LATE_PROLOG_S if detached and outbox.folder.is_dir() else 0)
    while not (noted := notes.open_run(opening))[0]:
        if time.monotonic() >= deadline:
            raise JoulemeshError(f"no prolog left {notes.folder / opening}")
        time.sleep(0.1)
    run_id, attempt = noted
    # Of the other ways in which Slurm ends a job, only the follower hears.
    state = "REQUEUED" if allocation.number("SLURM_JOB_RESTART_COUNT") > attempt else ""
    status = record.exit_status(os.environ.get("SLURM_JOB_EXIT_CODE2", ""), state)
    outbox.close(run_id, at_ns, status)
    notes.note_closed(opening, run_id)


@_hook
def follow(outbox: Outbox, at_ns: int, detached: bool) -> None:
    """Only start the follower, as after a controller's restart."""


def _opening() -> str:
    """The note in which the prolog leaves the run's id for the epilog."""
    if not (job := allocation.number("SLURM_JOB_ID")):
        raise InputError("SLURM_JOB_ID is not set; Slurm calls this, from a job's hooks")
    cluster = "".join(filter(str.isalnum, os.environ.get("SLURM_CLUSTER_NAME", "")))
    return f"slurm-{cluster}-{job}.open"


def _follow_detached(outbox: Outbox, every_s: float) -> None:
    """Slurm waits for a hook's output to end, and then kills its process group."""
    try:
        os.setsid()
        os.chdir("/")
        for descriptor in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        follower.follow(outbox, every_s, _log)
    except Exception as error:
        _log(f"error: {error}")
    finally:
        os._exit(0)


def _log(message: str) -> None:
    if named := os.environ.get("LOG"):
        with suppress(OSError), open(named, "a", errors="replace") as file:
            now = datetime.now().astimezone().isoformat(timespec="seconds")
            print(now, "joulemesh:", message, file=file)
    else:
        syslog.openlog("joulemesh-slurm", facility=syslog.LOG_DAEMON)
        syslog.syslog(syslog.LOG_WARNING, message)
