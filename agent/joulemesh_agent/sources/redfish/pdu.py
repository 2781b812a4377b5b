"""Finds a rack PDU's total and its outlets."""

import re

from joulemesh_agent.sources.outlets import OWN_USE_W, OutletMap
from joulemesh_agent.sources.redfish import values
from joulemesh_agent.sources.redfish.client import ROOT, DocumentError
from joulemesh_agent.sources.redfish.meters import POWER_WATTS
from joulemesh_agent.sources.redfish.plan import Feed, Plan, Spot
from joulemesh_agent.sources.redfish.tree import Tree, name_of
from joulemesh_proto.channels import Channel


def rack_pdus(tree: Tree) -> list[str]:
    return tree.members(tree.link(tree.link(ROOT, "PowerEquipment"), "RackPDUs"), needed=True)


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
    path = tree.link(pdu, "Metrics")
    if not _feed(tree, path).watts:
        mains = tree.members(tree.link(pdu, "Mains"))
        if len(mains) == 1 and _meters(tree, mains[0]):
            path = mains[0]
    if not _meters(tree, path):
        raise DocumentError(f"{tree.origin} answers, but the PDU gives no total power")
    return Plan({channel: _feed(tree, path)})


def plan_outlets(tree: Tree, pdu: str, outlets: OutletMap) -> Plan:
    members = tree.members(tree.link(pdu, "Outlets"), needed=True)
    paths = outlets.locate(lambda outlet: _find(outlet, members))
    feeds = {channel: _feed(tree, paths.get(name)) for name, channel in outlets.channels.items()}
    known = ", ".join(map(name_of, members[:64])) or "none"
    plan = Plan(feeds, remark=outlets.remark(paths, known))
    zeros = [path for path in paths.values() if values.is_zero(tree.get(path), POWER_WATTS)]
    if zeros and not any(_meters(tree, path) for path in paths.values()):
        plan.witness = _witness(tree, pdu, members)
    return plan


def _meters(tree: Tree, path: str | None) -> bool:
    """It draws power, or reads 0 W beside a counter that has counted."""
    feed = _feed(tree, path)
    return bool(feed.watts or (feed.energy and values.is_zero(tree.get(path), POWER_WATTS)))


def _witness(tree: Tree, pdu: str, outlets: list[str]) -> Spot | None:
    """An outlet that draws power, or else a total that is no more than the PDU's own use."""
    for path in outlets:
        if (outlet := _feed(tree, path)).watts:
            return outlet.power
    total = _feed(tree, tree.link(pdu, "Metrics"))
    return total.power if 0 < total.watts <= OWN_USE_W else None


def _feed(tree: Tree, path: str | None) -> Feed:
    return Feed.at(Spot(path, POWER_WATTS), tree.get(path)) if path else Feed(None)


def _find(outlet: str, members: list[str]) -> str | None:
    """The member of that Id. 7 also finds OUTLET07, but not A7, where A is one bank of several."""

    def plain(name: str) -> str:
        return re.sub(r"^(outlet)?[\W_]*0*(?=\d)", "", name.lower())

    found = [path for path in members if name_of(path) == outlet]
    found = found or [path for path in members if plain(name_of(path)) == plain(outlet)]
    return found[0] if len(found) == 1 else None
