"""Finds a rack PDU's total and its outlets."""

import re

from joulemesh_agent.sources.outlets import OWN_USE_W, OutletMap
from joulemesh_agent.sources.redfish import values
from joulemesh_agent.sources.redfish.client import DocumentError
from joulemesh_agent.sources.redfish.meters import POWER_WATTS
from joulemesh_agent.sources.redfish.plan import Counter, Feed, Plan, Spot
from joulemesh_agent.sources.redfish.tree import Tree, name_of
from joulemesh_proto.channels import Channel


def rack_pdus(tree: Tree) -> list[str]:
    equipment = tree.get(tree.link(tree.root(), "PowerEquipment"))
    return tree.members(tree.link(equipment, "RackPDUs"), needed=True)


def choose(tree: Tree, wanted: str | None) -> str:
    pdus = {name_of(path): path for path in rack_pdus(tree)}
    if not pdus:
        raise DocumentError(f"{tree.origin} shows no PDU under PowerEquipment/RackPDUs")
    if wanted is None and len(pdus) == 1:
        return next(iter(pdus.values()))
    if wanted is None or wanted not in pdus:
        what = f"has no PDU {wanted!r}" if wanted else "shows several PDUs"
        raise DocumentError(f"{tree.origin} {what}; set pdu to one of: {', '.join(pdus)}")
    return pdus[wanted]


def plan_total(tree: Tree, pdu: str, channel: Channel) -> Plan:
    path = tree.link(tree.get(pdu), "Metrics")
    if _watts(tree, path) is None:
        mains = tree.members(tree.link(tree.get(pdu), "Mains"))
        if len(mains) == 1 and _meters(tree, mains[0]):
            path = mains[0]
    if path is None or not _meters(tree, path):
        raise DocumentError(f"{tree.origin} answers, but the PDU gives no total power")
    plan = Plan()
    plan.add(channel, _feed(tree, path))
    return plan


def plan_outlets(tree: Tree, pdu: str, outlets: OutletMap) -> Plan:
    members = tree.members(tree.link(tree.get(pdu), "Outlets"), needed=True)
    paths = outlets.locate(lambda outlet: _find(outlet, members))
    plan = Plan()
    for outlet, channel in outlets.channels.items():
        plan.add(channel, _feed(tree, paths[outlet]) if outlet in paths else Feed(None))
    if unknown := [outlet for outlet in outlets.channels if outlet not in paths]:
        known = ", ".join(map(name_of, members[:64])) or "none"
        plan.remark = f"{tree.origin} has no outlet {', '.join(unknown)}; it has: {known}"
    zeros = [path for path in paths.values() if values.is_zero(tree.get(path), POWER_WATTS)]
    if zeros and not any(_meters(tree, path) for path in paths.values()):
        plan.witness = _witness(tree, pdu, members)
    return plan


def _watts(tree: Tree, path: str | None) -> float | None:
    return values.watts(tree.get(path), POWER_WATTS)


def _meters(tree: Tree, path: str) -> bool:
    """It draws power, or reads 0 W beside a counter that has counted."""
    document = tree.get(path)
    idle = values.is_zero(document, POWER_WATTS) and Counter.within(path, document)
    return bool(_watts(tree, path) or idle)


def _witness(tree: Tree, pdu: str, outlets: list[str]) -> Spot | None:
    """An outlet that draws power, or else a total that is no more than the PDU's own use."""
    path = next((outlet for outlet in outlets if _watts(tree, outlet)), None)
    total = tree.link(tree.get(pdu), "Metrics")
    if path is None and 0 < (_watts(tree, total) or 0) <= OWN_USE_W:
        path = total
    return Spot(path, POWER_WATTS) if path else None


def _feed(tree: Tree, path: str) -> Feed:
    return Feed(Spot(path, POWER_WATTS), Counter.within(path, tree.get(path)))


def _find(outlet: str, members: list[str]) -> str | None:
    """The member of that Id. 7 also finds OUTLET07, but not A7, where A is one bank of several."""

    def plain(name: str) -> str:
        return re.sub(r"^(outlet)?[\W_]*0*(?=\d)", "", name.lower())

    found = [path for path in members if name_of(path) == outlet]
    found = found or [path for path in members if plain(name_of(path)) == plain(outlet)]
    return found[0] if len(found) == 1 else None
