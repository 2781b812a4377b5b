"""Lets the command of `joulemesh run` mark its run, through `measure` and `joulemesh mark`."""

import json
from typing import Any

from joulemesh.marks import journal
from joulemesh.marks.journal import Journal
from joulemesh.marks.relay import Relay
from joulemesh.marks.sender import Sender
from joulemesh.marks.to_collector import ToCollector
from joulemesh.measuring.gpu_choice import OfRank
from joulemesh.terminal.output import say


class Enclosure:
    def __init__(self, sender: Sender, shared: Journal | None, *, gpus: OfRank | None) -> None:
        """The journal is its own, unless the node's ranks have one that is `shared`."""
        self.variables: dict[str, str] = {}
        """By these the command finds the run."""
        self._journal: Journal | None = None
        self._relay: Relay | None = None
        # The job may have an earlier joulemesh, which needs the key `stated`.
        state = sender.carrier.state() | {"joined": True, "stated": []}
        try:
            self._journal = shared or Journal.create()
            self._journal.announce(state)
            self._relay = Relay(self._journal, sender, joined=True, gpus=gpus)
        except OSError as error:
            say(f"warning: {error}; the command cannot mark phases or work")
            return
        self.variables[journal.VARIABLE] = str(self._journal.folder)
        if isinstance(sender.carrier, ToCollector) and state["id"]:
            self.variables[journal.REMOTE_VARIABLE] = json.dumps(state)

    def close(self) -> dict[str, Any]:
        """Returns how another rank of this node failed, if one did."""
        if self._journal is None:
            return {}
        try:
            if self._relay:
                self._relay.finish()
            return self._journal.failure()
        finally:
            self._journal.remove()
