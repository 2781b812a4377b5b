"""What a report says about the clocks of a run's agents: offsets, bounds and findings."""

from collections.abc import Iterator
from operator import add

from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.run import Run, Window
from joulemesh_collector.model.trace import DeviceClock
from joulemesh_collector.pipeline.clocks.clock_mapping import Placer
from joulemesh_collector.pipeline.query.delivery import Supplier

_Described = list[tuple[Supplier, DeviceClock]]


def clocks_and_findings(
    live: list[Supplier], run: Run, placer: Placer
) -> tuple[dict[str, DeviceClock], list[Finding]]:
    edges = sorted({edge for phase in run.phases for window in phase.windows for edge in window})
    start, end = run.span
    described, found = _described(live, edges, placer), []
    for supplier, clock in described:
        agent = supplier.stream.origin.agent
        if clock.bound_s is None:
            message = _why_unaligned(supplier)
            found += [Finding("clock_unaligned", "warning", message, n) for n in supplier.devices]
        steps = [(supplier.clock.to_line(at), size) for at, size in supplier.clock.wall.steps()]
        found += _step_notes(steps, start, end, agent, agent if agent in supplier.devices else None)
    if not placer.own_streams:
        found += _step_notes(placer.home.wall_steps(), start, end, "the collector", None)
    return _device_clocks(described), found


def bounds_s(live: list[Supplier], window: Window, placer: Placer) -> dict[str, float | None]:
    clocks = _device_clocks(_described(live, list(window), placer))
    return {name: clock.bound_s for name, clock in clocks.items()}


def _device_clocks(described: _Described) -> dict[str, DeviceClock]:
    """The offset of each device's own agent, if it has one, and the widest of its bounds."""
    clocks: dict[str, DeviceClock] = {}
    # An agent's earliest life comes last, so that its offset is the one at the run's start.
    for supplier, clock in reversed(described):
        for name in supplier.devices:
            other = clocks.get(name, clock)
            bounds = [clock.bound_s, other.bound_s]
            clocks[name] = DeviceClock(
                clock.offset_s if supplier.stream.origin.agent == name else other.offset_s,
                None if None in bounds else max(filter(None, bounds), default=0.0),
            )
    return clocks


def _described(live: list[Supplier], edges: list[int], placer: Placer) -> _Described:
    """Of each agent, the lives that overlap the edges' span, or if none does, those next to it."""
    during = {s.stream.key: s for s in live if s.first_ns <= edges[-1] and s.last_ns >= edges[0]}
    agents = {supplier.stream.origin.agent for supplier in during.values()}
    present = (s for s in live if s.stream.key in during or s.stream.origin.agent not in agents)
    return [(each, _describe(each, edges, placer)) for each in present]


def _describe(supplier: Supplier, edges: list[int], placer: Placer) -> DeviceClock:
    clock = supplier.clock
    if supplier.stream.origin.run_id:
        return DeviceClock(0.0, 0.0)
    if not clock.fit:
        return DeviceClock(None, None)
    first_ns, last_ns = supplier.first_ns, supplier.last_ns
    stamps = clock.to_stamps([min(max(edge, first_ns), last_ns) for edge in edges])
    offset_s = (clock.wall.to_wall(stamps[0]) - placer.wall.to_wall(clock.to_line(stamps[0]))) / 1e9
    readings_s = clock.bounds_s(stamps)
    marks_s = [placer.edge_bound_s(edge, supplier.stream.key) for edge in edges]
    if readings_s is None or None in marks_s:
        return DeviceClock(offset_s, None)
    return DeviceClock(offset_s, max(map(add, readings_s, marks_s)))


def _why_unaligned(supplier: Supplier) -> str:
    agent = supplier.stream.origin.agent
    if not supplier.clock.fit:
        return (
            f"The agent {agent} never exchanged clocks with the collector while it took these"
            " readings, so they are placed by its wall clock, unchecked."
        )
    return (
        f"Only wall clocks tie the readings of {agent} to the run's edges, unchecked: two"
        " collectors took part whose clocks nothing ties (name them in each other's `peers`), the"
        " collector rebooted and no agent's clock spans that, or an agent that marked an edge"
        " never exchanged clocks, or rebooted before it sent the mark."
    )


def _step_notes(
    steps: list[tuple[int, int]], start: int, end: int, owner: str, device: str | None
) -> Iterator[Finding]:
    inside = [(at_ns, size_ns) for at_ns, size_ns in steps if start < at_ns <= end]
    if inside:
        at_ns, size_ns = max(inside, key=lambda step: abs(step[1]))
        others = f" (the largest of {len(inside)} steps)" if len(inside) > 1 else ""
        message = (
            f"The wall clock of {owner} stepped by {size_ns / 1e9:+.3f} s{others},"
            f" {(at_ns - start) / 1e9:.0f} s into the run. Energy and duration rest on steady"
            " clocks and are not affected, but times in logs written there are."
        )
        yield Finding("clock_step", "info", message, device)
