"""The ranked rules that find the total power of one chassis, on old and new schemas."""

import re
from collections.abc import Iterable, Iterator

from joulemesh_agent.sources.redfish import values
from joulemesh_agent.sources.redfish.plan import Counter, Feed, Spot
from joulemesh_agent.sources.redfish.topology import PART
from joulemesh_agent.sources.redfish.tree import Tree, name_of
from joulemesh_agent.sources.redfish.values import Document, items, text

POWER_WATTS = ("PowerWatts", "Reading")
READING = ("Reading",)

# A sensor is a total if its name has a word for the whole, and no word that could narrow it.
_NODE_WORDS = {"system", "sys", "node", "server", "platform", "sled", "blade"}
_WHOLE_WORDS = {*_NODE_WORDS, "total", "tot", "chassis", "consumption"}
_NEUTRAL_WORDS = {
    *("power", "pwr", "watt", "watts", "w", "energy", "consumed", "level", "meter", "usage"),
    *("input", "in", "hsc", "reading", "sensor", "for", "of", "the"),
}
_NOT_POWER = re.compile(r"temp|volt|tach|rpm|pwm|fan", re.IGNORECASE)
# Of DMTF's physical contexts, those of parts that PART does not name.
# VoltageRegulator is not one: a DGX H100 gives that for its total.
_PART_CONTEXT = re.compile(r"Bay$|Cooling|Pump|Motor|Battery|Storage|Transceiver")


def totals(tree: Tree, chassis: str, *, shared: bool = False) -> Iterator[Feed]:
    """The readings that claim to be all of `chassis`, the best first."""
    for feed in filter(None, _ranked(tree, chassis, shared)):
        yield feed._replace(energy=feed.energy or _total_counter(tree, chassis, shared))


def _ranked(tree: Tree, chassis: str, shared: bool) -> Iterator[Feed | None]:
    metrics, source = environment(tree, chassis)
    metrics = None if _of_part(source) else metrics
    # Watts typed as Current are bridged from IPMI, whose sensors have only 256 steps.
    bridged = text(source, "ReadingType") == "Current"
    yield None if bridged else metrics
    yield _power_control(tree, chassis)
    yield metrics if bridged else None
    yield _total_sensor(tree, chassis, shared)


def environment(tree: Tree, chassis: str) -> tuple[Feed | None, Document]:
    """The power in a chassis's EnvironmentMetrics, and the sensor that it is copied from."""
    path = tree.link(chassis, "EnvironmentMetrics")
    metrics = tree.get(path)
    if path is None or not (feed := Feed.at(Spot(path, POWER_WATTS), metrics)).watts:
        return None, {}
    counter, source = feed.energy, _source(tree, metrics, "PowerWatts")
    if counter and _of_part(_source(tree, metrics, counter.spot.pointer[0])) != _of_part(source):
        counter = None
    scale = values.WATTS_PER.get(values.unit(source))
    limit_w = values.limit_w(source, feed.watts, scale) if scale else None
    return feed._replace(energy=counter, limit_w=limit_w), source


def _sensors(tree: Tree, chassis: str) -> list[str]:
    paths = tree.members(tree.link(chassis, "Sensors"))
    return [path for path in paths if not _NOT_POWER.search(name_of(path))]


def _source(tree: Tree, metrics: Document, key: str) -> Document:
    path = tree.path(text(metrics, key, "DataSourceUri"))
    return {"Name": name_of(path), **tree.get(path)} if path else {}


def _of_part(resource: Document) -> bool:
    """A difference from something else is no total either."""
    context = text(resource, "PhysicalContext")
    return bool(
        PART.search(f"{context} {text(resource, 'Name')}")
        or _PART_CONTEXT.search(context)
        or text(resource, "ReadingBasis") in ("Delta", "Headroom")
    )


def _power_control(tree: Tree, chassis: str) -> Feed | None:
    path = tree.link(chassis, "Power")
    power = tree.get(path)
    listed = enumerate(items(power, "PowerControl"))
    places: dict[values.Pointer, object] = {(str(index),): entry for index, entry in listed}
    # Some firmware gives its one entry in place of the list.
    places = places or {(): power.get("PowerControl")}
    entries = {at: it for at, it in places.items() if isinstance(it, dict) and not _of_part(it)}
    if len(entries) > 1:
        entries = {
            index: entry
            for index, entry in entries.items()
            if text(entry, "PhysicalContext") == "Chassis"
            or _is_total(_words(text(entry, "Name")) - {"control"}, shared=False)
        }
    if path is None or len(entries) != 1:
        return None
    [(index, entry)] = entries.items()
    feed = Feed.at(Spot(path, ("PowerControl", *index, "PowerConsumedWatts")), power)
    return None if feed.watts in (0, values.watts(entry, ("PowerCapacityWatts",))) else feed


def _total_sensor(tree: Tree, chassis: str, shared: bool) -> Feed | None:
    paths = _sensors(tree, chassis)
    # A BMC can take 0.3 s for each of hundreds of sensors, so telling Ids are tried first.
    telling = [path for path in paths if _is_total(_words(name_of(path), chassis), shared)]
    for group in (telling, paths):
        spots = _totals(tree, chassis, group, values.WATTS_PER, shared)
        feeds = [Feed.at(spot, tree.get(spot.path)) for spot in spots]
        if any(feed.watts for feed in feeds):
            # Of two totals, the larger lies further out.
            return max(feeds, key=lambda feed: (feed.watts, feed.power))
    return None


def _total_counter(tree: Tree, chassis: str, shared: bool) -> Counter | None:
    counters = (path for path in _sensors(tree, chassis) if "energy" in name_of(path).lower())
    paths = [path for path in counters if not PART.search(name_of(path))]
    spots = _totals(tree, chassis, paths, values.JOULES_PER, shared)
    return Counter.at(spots[0], tree.get(spots[0].path)) if len(spots) == 1 else None


def _totals(
    tree: Tree, chassis: str, paths: Iterable[str], scales: dict[str, float], shared: bool
) -> list[Spot]:
    by_name: dict[frozenset[str], list[Spot]] = {}
    for path in paths:
        sensor = tree.get(path)
        words = _words(text(sensor, "Name") or name_of(path), chassis)
        scale = scales.get(values.unit(sensor))
        if scale and _is_total(words, shared) and not _of_part(sensor):
            by_name.setdefault(words, []).append(Spot(path, READING, scale))
    # Sensors whose names differ only by a number each measure a share.
    return [spots[0] for spots in by_name.values() if len(spots) == 1]


def _words(name: str, chassis: str = "") -> frozenset[str]:
    def split(spelling: str) -> list[str]:
        return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", spelling)]

    words, prefix = split(name), split(name_of(chassis))
    if words[: len(prefix)] == prefix and set(words[len(prefix) :]) & _WHOLE_WORDS:
        words = words[len(prefix) :]
    return frozenset(words)


def _is_total(words: frozenset[str], shared: bool) -> bool:
    if {"system", "board", "consumption"} <= words:
        words -= {"board"}  # IPMI files the node's total under the entity "System Board".
    if shared and ("chassis" in words or not words & _NODE_WORDS):
        return False
    return bool(words & _WHOLE_WORDS) and words <= _WHOLE_WORDS | _NEUTRAL_WORDS
