"""The Redfish source: turns the settings and what a service shows into a plan of what to read."""

import math

from joulemesh_agent.sources.backoff import Backoff
from joulemesh_agent.sources.base import limit_label
from joulemesh_agent.sources.outlets import OutletMap
from joulemesh_agent.sources.planned import NoMeterError, PlannedSource
from joulemesh_agent.sources.redfish import enclosure, meters, pdu, supplies, values
from joulemesh_agent.sources.redfish.client import Client, DocumentError
from joulemesh_agent.sources.redfish.config import RedfishConfig
from joulemesh_agent.sources.redfish.plan import Feed, Plan, Spot
from joulemesh_agent.sources.redfish.topology import BASEBOARD, Topology
from joulemesh_agent.sources.redfish.tree import KEYS, Tree, name_of
from joulemesh_proto.channels import PART_BOUNDARIES, POWER, SUPPLIES, UNSTATED, VIA_BMC, Channel
from joulemesh_proto.errors import InputError

_USUAL_POINTERS = (
    meters.POWER_WATTS,
    meters.READING,
    ("PowerControl", "0", "PowerConsumedWatts"),
    ("InputPowerWatts", "Reading"),
)
_MOST_PARTS = 16


class RedfishSource(PlannedSource[RedfishConfig]):
    Config = RedfishConfig
    _client: Client

    def __init__(self, config: RedfishConfig, node: str) -> None:
        super().__init__(config, node)
        config.check()
        self._client = client = Client(config)
        # A search is dear for the BMC, but a given uri costs no more than a read.
        self._searched = Backoff(0, 0) if config.uri else Backoff(5, 300)
        self._tree: Tree | None = None
        self._uri = client.origin.target(config.uri) if config.uri else None
        if config.uri and self._uri is None:
            raise InputError(f"uri must be a path on {client.origin}, such as /redfish/v1/...")
        address = client.origin.address + (f"/{config.pdu}" if config.pdu else "")
        self._outlets = OutletMap(config, address, config.outlets, config.roles, config.boundary)
        total = [self._outlets.total()] if config.pdu and config.device else []
        self._promise([*self._outlets.channels.values()] or total, config.roles)

    def _search(self) -> Plan:
        if self._uri is not None:
            return self._given(self._uri)
        tree = self._tree = self._tree or Tree(self._client)
        tree.resume()
        try:
            plan = self._walk(tree)
        except NoMeterError:
            self._tree = None
            raise
        self._tree = None
        return plan

    def _walk(self, tree: Tree) -> Plan:
        config = self.config
        if config.outlets:
            return pdu.plan_outlets(tree, pdu.choose(tree, config.pdu), self._outlets)
        topology = Topology(tree)
        if config.pdu or (not config.chassis and not topology.hosts() and pdu.rack_pdus(tree)):
            total = self._outlets.total()
            return pdu.plan_total(tree, pdu.choose(tree, config.pdu), total)
        chassis = topology.named(config.chassis) if config.chassis else topology.device()
        plan = self._whole(tree, topology, chassis) if chassis else None
        return plan or self._parts(tree, topology)

    def _whole(self, tree: Tree, topology: Topology, chassis: str) -> Plan | None:
        shared, outer = topology.shares_supplies(chassis), topology.enclosure(chassis)
        refused = None
        for feed in meters.totals(tree, chassis, shared=shared):
            if shared and enclosure.is_of_enclosure(tree, feed, chassis, outer):
                refused = refused or feed.power
                continue
            # A sled's own reading has been told from its supplies' already.
            fed_by = None if shared else enclosure.supplies_id(tree, chassis, feed.watts)
            return Plan({self._channel(feed, fed_by=fed_by): feed})
        if refused:
            raise DocumentError(
                f"{tree.origin} gives no reading of this sled: {refused} is of its whole enclosure; "
                "read that once, with uri, as a device that contains the sleds"
            )
        found = None if shared else supplies.inputs(tree, chassis)
        if found is None:
            return None
        fed_by = enclosure.supplies_id(tree, chassis, math.inf)
        feeds = {self._channel(feed, "wall", fed_by=fed_by): feed for feed in found.feeds}
        return Plan(feeds, found.premises)

    def _parts(self, tree: Tree, topology: Topology) -> Plan:
        unmetered = (
            f"{tree.origin} answers, but gives no reading of the whole device's power"
            + "".join(f" ({why})" for why in [*tree.unreadable.values()][:1])
            + "; if it has one, set uri and pointer"
        )
        parts = [] if self.config.chassis else topology.parts()
        feeds = {path: feed for path in parts if (feed := meters.environment(tree, path)[0])}
        outermost = [path for path in feeds if not feeds.keys() & set(topology.around(path))]
        if not outermost:
            raise DocumentError(unmetered)
        channels = {}
        for path in outermost[:_MOST_PARTS]:
            feed, name = feeds[path], name_of(path)
            board = BASEBOARD.search(name) and not topology.around(path)
            # A BMC's name for a GPU or CPU is not the driver's. Under the boundary "gpu" or
            # "cpu", one chip read by both would pass for two.
            channels[self._channel(feed, "baseboard" if board else UNSTATED, part=name)] = feed
        return Plan(channels, remark=unmetered)

    def _given(self, path: str) -> Plan:
        given = values.parse_pointer(self.config.json_pointer)
        pointers = (given, (*given, "Reading")) if given else _USUAL_POINTERS
        document = self._client.get(path, {*KEYS, *given[:1]})
        pointer = next((it for it in pointers if values.watts(document, it)), None)
        if pointer is None:
            where = self.config.json_pointer or "the usual places"
            raise DocumentError(
                f"{self._client.origin}{path} has no reading at {where}; check uri and pointer"
            )
        unit = (values.unit(document) if pointer == meters.READING else "") or "w"
        if unit not in values.WATTS_PER or pointer[0].startswith("Energy"):
            raise DocumentError(f"{Spot(path, pointer)} is not in watts; check uri and pointer")
        feed = Feed.at(Spot(path, pointer, values.WATTS_PER[unit]), document)
        return Plan({self._channel(feed): feed})

    def _channel(
        self, feed: Feed, boundary: str = "whole", part: str = "", fed_by: str | None = None
    ) -> Channel:
        """The settings' boundary goes before this one, except for a part."""
        boundary = boundary if part else self.config.boundary or boundary
        suffix = feed.name or part
        labels = [("at", str(feed.power)), *limit_label(feed.limit_w), VIA_BMC]
        if fed_by:
            labels.append((SUPPLIES, fed_by))
        return Channel(
            device=self.device,
            name=f"{self.name}.{suffix}" if suffix else self.name,
            quantity=POWER,
            kind="instant",
            boundary=boundary,
            part=part or (self.name if boundary in PART_BOUNDARIES else ""),
            meter=self.name,
            feed=feed.name,
            labels=tuple(labels) if feed.power else (),
        )
