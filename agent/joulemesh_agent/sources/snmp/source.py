"""The SNMP source: finds out what a device is, and plans how to read it."""

from collections.abc import Sequence

from joulemesh_agent.sources.backoff import Backoff
from joulemesh_agent.sources.base import Sample, SourceError
from joulemesh_agent.sources.outlets import OutletMap
from joulemesh_agent.sources.planned import NoMeterError, PlannedSource
from joulemesh_agent.sources.snmp import entity, pdu
from joulemesh_agent.sources.snmp.client import Client
from joulemesh_agent.sources.snmp.config import SnmpConfig, dotted
from joulemesh_agent.sources.snmp.plan import Plan, Spot
from joulemesh_proto.channels import POWER, Channel

_NEW_SUPPLIES_S = 300.0


class SnmpSource(PlannedSource[SnmpConfig]):
    Config = SnmpConfig
    _client: Client

    def __init__(self, config: SnmpConfig, node: str) -> None:
        super().__init__(config, node)
        config.check()
        self._outlets = OutletMap(
            config, config.address, config.outlets, config.roles, config.boundary
        )
        self._client = Client(config)
        self._searched = Backoff(1, 300)
        # A switch that is asked itself must not pass for a silent feed beside its PDU outlets.
        meter = config.meter or ("own" if config.role == "switch" else "pdu")
        total = [self._outlets.total()] if config.device and meter == "pdu" else []
        self._promise([*self._outlets.channels.values()] or total, config.roles)
        self._taken_for_pdu = bool(total) and not config.meter
        self._shows_no_pdu = False

    def read(self, *, edge: bool) -> Sample:
        try:
            return super().read(edge=edge)
        except SourceError as error:
            if self._plan or not (self._taken_for_pdu and self._shows_no_pdu):
                raise
            # A sample with no channels takes back the promise of a PDU's feed. An error would not.
            self._taken_for_pdu, self.problem = False, str(error)
            return {}
        finally:
            self._taken_for_pdu &= self._plan is None

    def _search(self) -> Plan:
        config, client = self.config, self._client
        if config.power_oid:
            return self._given()
        family = None if config.meter == "own" else pdu.recognize(client)
        self._shows_no_pdu = family is None
        if family and config.outlets:
            return pdu.plan_outlets(client, family, self._outlets)
        if family:
            return pdu.plan_total(client, family, self._outlets.total())
        only_pdus = config.outlets or config.meter == "pdu"
        if not only_pdus and (plan := self._supplies()):
            return plan
        raise NoMeterError(
            f"{client.address} answers, but shows no known PDU{'' if only_pdus else ' or sensor'} "
            "table; check that this login may read them, or set power_oid and power_scale"
        )

    def _supplies(self) -> Plan | None:
        changed = self._client.get([entity.LAST_CHANGE])
        found = entity.supplies(self._client)
        if found is None:
            return None
        plan = Plan()
        if changed[entity.LAST_CHANGE] is None:
            plan.lifetime_s = _NEW_SUPPLIES_S
        else:
            plan.premises = changed
        for index, spots in found.feeds.items():
            plan.add(self._own_channel(found.boundary, spots, f"psu{index}"), spots)
        return plan

    def _given(self) -> Plan:
        config = self.config
        plan = Plan()
        for outlet in self._outlets.channels or [""]:
            watts = [Spot(o, config.power_scale or 1) for o in config.oids("power_oid", outlet)]
            joules = [
                Spot(oid, config.energy_scale or 1, wrap=config.energy_wrap or 0)
                for oid in config.oids("energy_oid", outlet)
            ]
            if config.meter == "own":
                channel = self._own_channel("whole", watts)
            else:
                channel = self._outlets.channels.get(outlet) or self._outlets.total()
            plan.add(channel, watts, joules)
        return plan

    def _own_channel(self, boundary: str, spots: Sequence[Spot], feed: str = "") -> Channel:
        return Channel(
            device=self.device,
            name=f"{self.name}.{feed}" if feed else self.name,
            quantity=POWER,
            kind="instant",
            boundary=self.config.boundary or boundary,
            meter=self.name,
            feed=feed,
            labels=(("at", dotted(spots[0].oid)),) if spots else (),
        )
