"""What a bill's reader must know about its readings, said once for all pieces of time."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

import numpy as np

from joulemesh_collector.model.finding import Finding, Severity, sole, some
from joulemesh_collector.pipeline.usage.page import Array, Names, Note, Numbers, summed
from joulemesh_collector.render import units
from joulemesh_proto import nodeset

_NOTABLE_ESTIMATE = 0.02
_SAID: dict[str, tuple[Severity, str]] = {
    "pruned": (
        "error",
        "Retention has removed readings of {} in this window, so energy is missing.",
    ),
    "bill_kept": (
        "warning",
        "The runs, readings or description of {} changed after retention had removed the readings"
        " of that time, so the bill stays as it was settled.",
    ),
    "incomplete": (
        "error",
        "{} has not delivered up to the end of the window. If its agent is cut off, the readings"
        " wait in its spool: ask again when it is back.",
    ),
    "partial": (
        "warning",
        "Only parts of {} were metered, so this is not the whole system's energy. A BMC (IPMI or"
        " Redfish) or a PDU gives a whole node's power.",
    ),
    "unknown_gpu": (
        "warning",
        "Runs on {} hold GPUs that were not read, so they share the node as if they named none."
        " `joulemesh sensors` lists the GPUs.",
    ),
    "not_described": (
        "warning",
        "{} is only in the description of some runs, so it is left out. Add it to the collector's,"
        " or state it with --system.",
    ),
    "read_twice": (
        "warning",
        "Embedded or imported runs have readings of {} for a time in which others have too. Where"
        " an agent read it, those runs are left out unless they are selected; else each counts.",
    ),
}


class Remarks:
    def __init__(self) -> None:
        self.simulated = False
        self._devices: dict[str, set[str]] = defaultdict(set)
        self._unread_s: dict[bool, Counter[str]] = {True: Counter(), False: Counter()}
        self._metered, self._drawn = Numbers(), np.zeros((2, 0))
        self._of_meters: dict[tuple[str, str | None], Finding] = {}
        self.unended: dict[str, None] = {}

    def add(self, note: Note) -> None:
        if note.finding:
            self._of_meters.setdefault((note.code, min(note.devices)), note.finding)
        elif note.code == "simulated":
            self.simulated = True
        elif note.code == "unmetered":
            self._unread_s[bool(note.runs)].update(dict.fromkeys(note.devices, note.seconds))
        else:
            self._devices[note.code].update(note.devices)

    def add_drawn(self, devices: Names, joules: Array) -> None:
        """As `Table.drawn` gives them."""
        drawn = summed(self._metered.of(devices), joules, len(self._metered))
        drawn[:, : self._drawn.shape[1]] += self._drawn
        self._drawn = drawn

    def findings(self) -> Iterator[Finding]:
        for code, (severity, message) in _SAID.items():
            if names := self._devices[code]:
                yield _naming(names, code, severity, message)
        for held, seconds in self._unread_s.items():
            if seconds:
                message = (
                    "{} had no power readings for"
                    f" {'up to ' * (len(seconds) > 1)}{units.duration(max(seconds.values()))}"
                    f" {'in which runs were there' if held else 'in which no run was there'}, so"
                    " that energy is missing. Check that its agent ran, and that it has a meter."
                )
                yield _naming(seconds, "unmetered", "error" if held else "warning", message)
        drawn = zip(self._metered, *self._drawn.tolist(), strict=True)
        shares = {name: part_j / all_j for name, all_j, part_j in drawn if all_j > 0}
        if gaps := {name: share for name, share in shares.items() if share > _NOTABLE_ESTIMATE}:
            most = max(gaps.values())
            message = (
                f"{'Up to ' * (len(gaps) > 1)}{most:.0%} of the energy of {{}} is"
                " estimated, across gaps in the readings. `measured_j` has the rest."
            )
            yield _naming(gaps, "gap", "error" if most > 0.5 else "warning", message)
        if self.unended:
            message = (
                f"Nobody saw the end of {some(list(self.unended))}, so"
                " they may be charged for too long or too short a time. Their reports say more."
            )
            yield Finding("end_unseen", "warning", message)
        yield from self._of_meters.values()
        if self.simulated:
            yield Finding("simulated", "info", "Readings of this window are simulated.")


def _naming(devices: Collection[str], code: str, severity: Severity, message: str) -> Finding:
    return Finding(code, severity, message.format(nodeset.fold(sorted(devices))), sole(devices))
