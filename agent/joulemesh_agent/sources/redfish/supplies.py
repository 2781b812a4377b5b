"""Finds the inputs of a chassis's power supplies, which add up to its power at the wall."""

import math
from typing import NamedTuple

from joulemesh_agent.sources.redfish import values
from joulemesh_agent.sources.redfish.plan import Feed, Premise, Spot
from joulemesh_agent.sources.redfish.tree import Tree, is_absent, name_of
from joulemesh_agent.sources.redfish.values import Document, items

_INPUT = ("InputPowerWatts", "Reading")


class Supplies(NamedTuple):
    feeds: list[Feed]
    resources: list[Document]
    """The supply of each feed."""
    premises: list[Premise]

    @property
    def watts(self) -> float:
        return sum(feed.watts for feed in self.feeds)


def inputs(tree: Tree, chassis: str) -> Supplies | None:
    """A feed for each supply that is present, whether it has a reading or not."""
    # Power comes first because one request gives all its supplies.
    for key, find in ("Power", _in_power), ("PowerSubsystem", _in_subsystem):
        if (path := tree.link(chassis, key)) and _are_readings(found := find(tree, path)):
            return found
    return None


def _in_power(tree: Tree, path: str) -> Supplies:
    power = tree.get(path)
    present = _present(power)
    found = Supplies([], [], [Premise(path, "PowerSupplies", _present, present)])
    for index in present:
        spot = Spot(path, ("PowerSupplies", str(index), "PowerInputWatts"))
        found.feeds.append(Feed.at(spot, power, f"psu{index}"))
        found.resources.append(power["PowerSupplies"][index])
    return found


def _in_subsystem(tree: Tree, subsystem: str) -> Supplies:
    found = Supplies([], [], [])
    if collection := tree.link(subsystem, "PowerSupplies"):
        listed = _members(tree.get(collection))
        found.premises.append(Premise(collection, "Members", _members, listed))
    for path in tree.members(collection, needed=True):
        supply = tree.get(path)
        if is_absent(supply):
            found.premises.append(Premise(path, "Status", is_absent, True))
            continue
        at = tree.link(path, "Metrics")
        feed = Feed.at(Spot(at, _INPUT), tree.get(at)) if at else Feed(None)
        found.feeds.append(feed._replace(name=name_of(path), limit_w=values.limit_w(supply)))
        found.resources.append(supply)
    return found


def _present(power: Document) -> list[int]:
    supplies = items(power, "PowerSupplies")
    return [index for index, it in enumerate(supplies) if it and not is_absent(it)]


def _members(collection: Document) -> list[str]:
    return sorted(values.text(member, "@odata.id") for member in items(collection, "Members"))


def _are_readings(found: Supplies) -> bool:
    """Some firmware gives the rated input here, which lies above the rated output."""
    return found.watts > 0 and all(
        feed.watts < (values.watts(supply, ("PowerCapacityWatts",)) or math.inf)
        for feed, supply in zip(found.feeds, found.resources, strict=True)
    )
