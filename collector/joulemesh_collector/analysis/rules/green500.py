"""The three levels of the EE HPC Working Group's methodology, which the Green500 uses."""

from collections.abc import Iterator

from joulemesh_collector.analysis.rules.evidence import (
    NO_READINGS,
    Evidence,
    Found,
    Ruling,
    names,
    verdict,
    worst,
)
from joulemesh_collector.model.run import IDLE, PERFORMANCE

_LEAST_NODES = 15


def audit(evidence: Evidence) -> Iterator[Ruling]:
    duration_s, rate = evidence.report.duration_s, evidence.once_a_second()
    minute: Found = verdict(duration_s >= 60), f"{duration_s:,.0f} s"
    yield "L1.1", "A reading a second", rate
    yield "L1.2", "The whole core phase, of at least a minute", worst(minute, _covered(evidence))
    yield "L1.3", "All nodes, or 40 kW, or a tenth with 2 kW and 15", _share(evidence, 10, 2000)
    yield "L1.4", "The interconnect is measured or estimated", evidence.interconnect()
    yield "L1.5", "The meter is within 5%", evidence.meter_within(0.05)
    yield "L2.1", "A reading a second, and 10 in the core phase", evidence.once_a_second(10)
    yield "L2.2", "The full run and idle, beside the core phase", _full_run(evidence)
    yield "L2.3", "All nodes, or an eighth with 10 kW and 15", _share(evidence, 8, 10_000)
    yield "L2.4", "All subsystems are measured or estimated", _subsystems(evidence, estimated=True)
    yield "L2.5", "The meter is within 2%", evidence.meter_within(0.02)
    yield "L3.1", "Energy is integrated by the meter", _integrated(evidence)
    yield "L3.2", "The full run and idle, beside the core phase", _full_run(evidence)
    yield "L3.3", "All nodes", evidence.all_nodes_whole()
    yield "L3.4", "All subsystems are measured", _subsystems(evidence, estimated=False)
    yield "L3.5", "The meter is within 1%", evidence.meter_within(0.01)


def _covered(evidence: Evidence) -> Found:
    if not evidence.metered:
        return NO_READINGS
    least = min(account.coverage for account in evidence.metered)
    return verdict(least >= 0.98), f"at least {least:.1%} of it measured on each node"


def _share(evidence: Evidence, one_in: int, least_w: float) -> Found:
    everything = evidence.all_nodes_whole()
    whole = [node for node in evidence.role("node") if evidence.measured_whole(node)]
    if everything[0] != "fail" or not whole:
        return everything
    nodes = max(len(evidence.role("node")), evidence.run.facts.hosts or 0)
    watts = sum(node.energy_j for node in whole) / (evidence.report.duration_s or 1.0)
    enough = len(whole) >= max(_LEAST_NODES, nodes / one_in) and watts >= least_w
    said = f"{len(whole)} of {nodes} nodes, with {watts / 1000:,.1f} kW"
    return verdict(enough or (one_in == 10 and watts >= 40_000)), said


def _full_run(evidence: Evidence) -> Found:
    phases = {phase.name: phase for phase in evidence.report.phases}
    metered = {name for name, phase in phases.items() if phase.energy and phase.energy.measured_j}
    if IDLE not in metered:
        return "fail", "there is no measured idle phase; see --idle"
    if not metered - {IDLE, PERFORMANCE}:
        return "unknown", "no phase tells when the job as a whole began and ended"
    return worst(_covered(evidence), ("pass", f"measured phases: {', '.join(sorted(metered))}"))


def _subsystems(evidence: Evidence, *, estimated: bool) -> Found:
    others = [a for role in ("switch", "storage", "cooling") for a in evidence.role(role)]
    lacking = [
        a for a in others if not (evidence.measured_whole(a) or (estimated and a.declared_j))
    ]
    if lacking:
        return "fail", f"not so: {names(lacking)}"
    named = f"so are {names(others)}" if others else "none is named"
    return worst(evidence.interconnect(), ("unknown", f"{named}; only you know if that is all"))


def _integrated(evidence: Evidence) -> Found:
    if not evidence.series:
        return NO_READINGS
    if sampled := [s.channel.device for s in evidence.series if s.channel.kind != "counter"]:
        return "fail", f"{sampled[0]} gives power readings"
    return "pass", "energy counters"
