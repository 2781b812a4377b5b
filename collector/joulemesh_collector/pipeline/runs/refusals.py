"""Finds the agents that were refused around a run, because another had their name."""

from collections.abc import Iterable

from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.run import Run
from joulemesh_collector.pipeline.clocks.clock_mapping import Placer
from joulemesh_collector.pipeline.query.delivery import Supplier
from joulemesh_collector.store.interface import Store
from joulemesh_proto import nodeset

_RETRY_NS = 10 * 10**9
"""A refused agent tries again within this time, and records in between."""


def findings(store: Store, run: Run, found: Iterable[Supplier], placer: Placer) -> list[Finding]:
    refused: dict[str, set[str]] = {}
    for agent, tries in store.refusals():
        first_ns, last_ns = (at + placer.home.bridge_at(at).shift_ns for at in tries)
        if first_ns - _RETRY_NS <= run.span[1] and run.span[0] <= last_ns + _RETRY_NS:
            refused[agent] = set()
    for supplier in found:
        refused.get(supplier.stream.origin.agent, set()).update(supplier.devices)
    return [
        Finding(
            "agent_refused",
            "warning",
            f"A second agent called {agent} was refused around this run, so only the first one's"
            f" readings of {nodeset.fold(sorted(names))} count. If the second is the right machine"
            " or reads other meters, the energy is wrong. Give each agent its own `node`.",
            agent if agent in names else None,
        )
        for agent, names in sorted(refused.items())
        if names
    ]
