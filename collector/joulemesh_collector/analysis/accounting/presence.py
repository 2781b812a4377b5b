"""When a run's pods were on a device, and the GPUs that they held there."""

from dataclasses import dataclass, field
from typing import NamedTuple

from joulemesh_collector.analysis.accounting.meters import Meter
from joulemesh_collector.analysis.integrate.curve import Span
from joulemesh_collector.model.run import Run, seconds_since
from joulemesh_collector.model.stay import Stay

STAMP_S = 1.0
"""Kubernetes gives its times in whole seconds."""


class Visit(NamedTuple):
    stay: Stay
    span: Span


@dataclass
class Holdings:
    """Of one node over one phase."""

    own: list[Meter] = field(default_factory=list)
    """Each GPU of the run's pods, read over the time in which they held it."""
    unknown: list[str] = field(default_factory=list)
    """The pods of which it is not known which of the metered GPUs they held."""
    neighbours: list[str] = field(default_factory=list)
    """The pods of others that held a GPU of the node meanwhile."""
    sharers: list[str] = field(default_factory=list)
    """Those of them that held one of the run's own."""


def visits(run: Run, device: str, origin_ns: int) -> list[Visit] | None:
    """None if the run is not made of pods."""
    if not run.stays:
        return None
    return [
        Visit(stay, seconds_since(origin_ns, stay.window))
        for stay in run.stays_by_node.get(device, ())
    ]
