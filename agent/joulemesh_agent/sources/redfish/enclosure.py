"""Tells a sled's own power from its enclosure's, which would count once for each sled."""

import hashlib
import re
from collections.abc import Iterator

from joulemesh_agent.sources.redfish import meters, supplies, values
from joulemesh_agent.sources.redfish.client import DocumentError
from joulemesh_agent.sources.redfish.plan import Feed, Spot
from joulemesh_agent.sources.redfish.tree import Tree

# Supplies and fans take more than 8%, so even a sled that runs alone stays below that.
_LEAST_RATIO, _MOST_RATIO = 0.92, 1.1
_LEAST_EFFICIENCY = 0.8
_SERIAL = re.compile(r"(?!0?12345)(?=.*[1-9]).{6,}")
"""Not firmware's placeholder."""


def is_of_enclosure(tree: Tree, feed: Feed, sled: str, enclosure: str | None) -> bool:
    """By where the service says that the reading is from, or else by its value."""
    origins = _origins(tree, feed.power) if enclosure and feed.power else []
    return any(f"{path}/".startswith(f"{enclosure}/") for path in origins) or any(
        _LEAST_RATIO * whole_w <= feed.watts <= _MOST_RATIO * whole_w
        for whole_w in _enclosure_watts(tree, sled, enclosure)
    )


def supplies_id(tree: Tree, chassis: str, drawn_w: float) -> str | None:
    """Names the supplies if `drawn_w` is all that they take in, so that reports can match sleds."""
    found = _inputs(tree, chassis)
    if found is None or drawn_w < _LEAST_EFFICIENCY * found.watts:
        return None
    serials = sorted(values.text(supply, "SerialNumber") for supply in found.resources)
    if not all(map(_SERIAL.fullmatch, serials)):
        return None
    return hashlib.sha256(repr(serials).encode()).hexdigest()[:16]


def _origins(tree: Tree, spot: Spot) -> list[str]:
    """The documents that hold the reading, and the resources that they say it applies to."""
    owner = spot.pointer[:-1]
    sensor = tree.path(values.text(tree.get(spot.path), *owner, "DataSourceUri"))
    related = tree.links(spot.path, *owner, "RelatedItem") + tree.links(sensor, "RelatedItem")
    return [spot.path, *filter(None, [sensor]), *related]


def _enclosure_watts(tree: Tree, sled: str, enclosure: str | None) -> Iterator[float]:
    for chassis in filter(None, [sled, enclosure]):
        if found := _inputs(tree, chassis):
            yield found.watts
    if enclosure and (total := next(meters.totals(tree, enclosure), None)):
        yield total.watts


def _inputs(tree: Tree, chassis: str) -> supplies.Supplies | None:
    try:
        return supplies.inputs(tree, chassis)
    except DocumentError:
        return None
