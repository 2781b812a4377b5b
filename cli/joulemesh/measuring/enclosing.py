"""Lets the command of `joulemesh run` mark its run, through `measure` and `joulemesh mark`."""

import json

from joulemesh.marks import journal
from joulemesh.marks.journal import Journal
from joulemesh.marks.relay import Relay
from joulemesh.marks.sender import Sender
from joulemesh.marks.to_collector import ToCollector
from joulemesh.measuring.gpu_choice import OfRank
from joulemesh.terminal.output import say


class Enclosure:
    def __init__(self, sender: Sender, gpus: OfRank | None) -> None:
        self.variables: dict[str, str] = {}
        """By these the command finds the run."""
        self.journal: Journal | None = None
        # The job may have an earlier joulemesh, which needs the key `stated`.
        state = sender.carrier.state() | {"joined": True, "stated": []}
        try:
            made = Journal.create(journal.root())
            made.announce(state)
            self.journal, self._relay = made, Relay(made, sender, joined=True, gpus=gpus)
        except OSError as error:
            say(f"warning: {error}; the command cannot mark phases or work")
            return
        self.variables[journal.VARIABLE] = str(made.folder)
        if isinstance(sender.carrier, ToCollector) and state["id"]:
            self.variables[journal.REMOTE_VARIABLE] = json.dumps(state)

    def close(self) -> None:
        if self.journal:
            try:
                self._relay.finish()
            finally:
                self.journal.remove()
