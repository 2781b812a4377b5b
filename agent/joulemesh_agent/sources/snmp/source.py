"""The SNMP source: finds out what a device is, reads it by a plan, and renews that plan."""

import math
import time
from collections.abc import Mapping, Sequence

from joulemesh_agent.sources.backoff import Backoff
from joulemesh_agent.sources.base import Sample, Source, SourceError
from joulemesh_agent.sources.outlets import TOTAL, OutletMap
from joulemesh_agent.sources.snmp import entity, pdu
from joulemesh_agent.sources.snmp.client import Client
from joulemesh_agent.sources.snmp.config import SnmpConfig, dotted
from joulemesh_agent.sources.snmp.plan import NoMeterError, Plan, Spot
from joulemesh_proto.channels import POWER, Channel, Role

_NEW_SUPPLIES_S = 300.0


class SnmpSource(Source[SnmpConfig]):
    Config = SnmpConfig

    def __init__(self, config: SnmpConfig, node: str) -> None:
        super().__init__(config, node)
        config.check()
        self._outlets = OutletMap(
            config, config.address, config.outlets, config.roles, config.boundary or "wall"
        )
        self._client = Client(config)
        self._plan: Plan | None = None
        self._searched = Backoff(1, 300)
        self._searched_at = -math.inf
        self._troubled = False
        self._taken_for_pdu = not (config.meter or config.outlets) and bool(self.promised())
        self._shows_no_pdu = False

    def read(self, *, edge: bool) -> Sample:
        try:
            plan = self._current_plan()
        except SourceError as error:
            if not (self._taken_for_pdu and self._shows_no_pdu):
                raise
            # A sample with no channels takes back the promise of a PDU's feed. An error would not.
            self._taken_for_pdu, self.problem = False, str(error)
            return {}
        self._taken_for_pdu = False
        outcome = plan.read(self._client)
        if outcome.outdated:
            # A supply or a unit came or went, so these may no longer be the device's feeds.
            self._plan = None
            self._searched.reset()
            outcome = self._current_plan().read(self._client)
        self._troubled = bool(outcome.problem)
        if not self._troubled:
            self._searched.reset()
        if all(value is None for value in outcome.sample.values()):
            raise SourceError(outcome.problem)
        self.problem = outcome.problem
        return outcome.sample

    def devices(self) -> Mapping[str, Role]:
        return self._outlets.devices or super().devices()

    def promised(self) -> Sequence[Channel]:
        config = self.config
        # A switch that is asked itself must not pass for a silent feed beside its PDU outlets.
        meter = config.meter or ("own" if config.role == "switch" else "pdu")
        if config.device and meter == "pdu":
            return [self._outlets.channel(self.device, TOTAL)]
        return [*self._outlets.channels.values()]

    def close(self) -> None:
        self._client.close()

    def _current_plan(self) -> Plan:
        """A search is dear for the device, so fruitless ones come ever more rarely."""
        old = self._plan
        if old is None:
            self._searched.check()
        elif self._searched.waiting or not (
            self._troubled or time.monotonic() - self._searched_at >= old.lifetime_s
        ):
            return old
        self._searched_at = time.monotonic()
        try:
            new = self._search()
        except SourceError as error:
            if old or isinstance(error, NoMeterError):
                self._searched.start(str(error))
            if old is None:
                raise
            # An old plan stays, so that readings resume as soon as the device gives them.
            return old
        self._searched.start("")
        # A linked unit that drops off the list may well go on drawing power.
        self._plan = new if old is None or new.units >= old.units else old
        return self._plan

    def _search(self) -> Plan:
        config, client = self.config, self._client
        if config.power_oid:
            return self._given()
        family = None if config.meter == "own" else pdu.recognize(client)
        self._shows_no_pdu = family is None
        if family and config.outlets:
            return pdu.plan_outlets(client, family, self._outlets)
        if family and config.device:
            return pdu.plan_total(client, family, self._outlets.channel(self.device, TOTAL))
        if family:
            raise NoMeterError(
                f"{client.address} is a PDU; set outlets to map its outlets to devices, "
                "or device for its total"
            )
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
        if changed[entity.LAST_CHANGE] is None:
            plan = Plan(pdu=False, lifetime_s=_NEW_SUPPLIES_S)
        else:
            plan = Plan(pdu=False)
            plan.premises = changed
        for index, spots in found.feeds.items():
            plan.add(self._own_channel(found.boundary, spots, f"psu{index}"), spots)
        return plan

    def _given(self) -> Plan:
        config = self.config
        plan = Plan(pdu=config.meter != "own")
        for outlet in self._outlets.channels or [""]:
            watts = [Spot(o, config.power_scale or 1) for o in config.oids("power_oid", outlet)]
            joules = [
                Spot(oid, config.energy_scale or 1, wrap=config.energy_wrap or 0)
                for oid in config.oids("energy_oid", outlet)
            ]
            if config.meter == "own":
                channel = self._own_channel("whole", watts)
            else:
                total = self._outlets.channel(self.device, TOTAL)
                channel = self._outlets.channels.get(outlet, total)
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
