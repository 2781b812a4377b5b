"""The cluster's power as one figure, with all that it leaves out."""

from joulemesh_collector.model.grouping import added_up, grouped
from joulemesh_collector.model.live import AgentState, DevicePower, Missing, Reason, Total
from joulemesh_collector.model.membership import Tree
from joulemesh_collector.pipeline.live.agents import Fronts
from joulemesh_proto import nodeset


def total(power: list[DevicePower], agents: list[AgentState], tree: Tree, fronts: Fronts) -> Total:
    counted = [each for each in power if each.counted]
    known = tree.innermost(fronts.named)
    held = {name for each in counted for name in tree.leaves(each.of.device)}
    missing = grouped(sorted(known - held), lambda name: _reason(name, tree, fronts))
    by_role_w = added_up((each.of.role, each.power_w) for each in counted)
    in_part = [each.of.device for each in counted if not each.whole]
    estimated = [each.of.device for each in counted if each.coverage < 0.999]
    refused = [agent.name for agent in agents if agent.second_refused]
    return Total(
        power_w=sum(by_role_w.values()) if counted else None,
        boundary=None if not counted else "partial" if missing or in_part or refused else "system",
        simulated=any(each.of.simulated for each in counted),
        age_s=max((each.age_s for each in counted), default=None),
        devices=len(held),
        known_devices=len(known),
        by_role_w=by_role_w,
        missing=[Missing(why, len(names), nodeset.fold(names)) for why, names in missing.items()],
        metered_in_part=nodeset.fold(in_part),
        partly_estimated=nodeset.fold(estimated),
        refused_agents=nodeset.fold(refused),
    )


def _reason(name: str, tree: Tree, fronts: Fronts) -> Reason:
    live = [fronts.named[each] for each in (name, *tree.above(name)) if each in fronts.named]
    return "no_agent" if not live else "no_reading" if any(live) else "agent_down"
