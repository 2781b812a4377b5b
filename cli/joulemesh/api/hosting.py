"""The helper's side of `measure`: holds the run open while any rank of this node is in its block."""

import logging
import os
from pathlib import Path
from typing import Any

from joulemesh import polling
from joulemesh.marks import journal, meeting
from joulemesh.marks.journal import Journal
from joulemesh.marks.relay import Relay
from joulemesh.marks.sender import Sender
from joulemesh.marks.to_collector import ToCollector
from joulemesh.measuring import planning
from joulemesh.measuring.embedded import Embedded
from joulemesh.measuring.measurement import Measurement
from joulemesh.options import declaring
from joulemesh.slurm import job
from joulemesh.terminal.output import say, start_logging
from joulemesh_proto.clock import Clock
from joulemesh_proto.errors import InputError, cause
from joulemesh_proto.v1.marks_pb2 import RunClosed


def host(request: dict[str, Any]) -> None:
    shared = Journal(Path(request["journal"]))
    start_logging(logging.ERROR)
    try:
        try:
            sender, measurement = _start(request)
            gpus = measurement.ranks_gpus if measurement else None
            relay = Relay(shared, sender, joined=not measurement, gpus=gpus)
        except Exception as error:
            shared.announce({"error": cause(error), "input": isinstance(error, InputError)})
            polling.until(lambda: meeting.adjourn(shared))
            return
        try:
            if isinstance(measurement, Embedded):
                shared.publish(vars(measurement.total.at_start()))
            shared.announce(sender.carrier.state() | {"joined": not measurement})
            polling.until(lambda: meeting.adjourn(shared))
        finally:
            ended_ns = Clock().now_ns()
            relay.finish()
            if measurement:
                measurement.stop({}, _ending(shared), ended_ns)
            else:
                sender.end()
                sender.last_try()
    except Exception as error:
        say(f"error: {cause(error)}")
    finally:
        shared.remove()


def _start(request: dict[str, Any]) -> tuple[Sender, Measurement | None]:
    """There is no measurement where the block joins a run that another machine holds."""
    [setup] = declaring.read(request["words"], setup=declaring.group(planning.Setup))
    node = setup.settings.node
    if state := journal.remote_state():
        if (carrier := ToCollector.of(state)).is_open():
            return Sender(carrier, node), None
    elif journal.VARIABLE in os.environ:
        say(
            "warning: the enclosing run has ended or is another machine's; this is a run of its own"
        )
    turn = request["turn"]
    # Known beforehand, so that it also holds for a run that can only be added at its end.
    run_id = job.run_id(turn or None) or f"python@{os.urandom(8).hex()}"
    measurement = setup.plan(request["name"], run_id, shared=bool(turn))
    measurement.start()
    return measurement.sender, measurement


def _ending(shared: Journal) -> RunClosed:
    """A rank that was killed has left its seat behind, and no status."""
    if failure := shared.failure():
        return RunClosed(**failure)
    return RunClosed() if any(shared.folder.glob("seat-*")) else RunClosed(exit_status=0)
