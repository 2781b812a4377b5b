"""The Redfish source: reads by a plan, and looks for a new one when that stops working."""

from collections.abc import Mapping, Sequence

from joulemesh_agent.sources.backoff import Backoff
from joulemesh_agent.sources.base import Sample, Source, SourceError
from joulemesh_agent.sources.outlets import TOTAL
from joulemesh_agent.sources.redfish.client import Client, DocumentError
from joulemesh_agent.sources.redfish.config import RedfishConfig
from joulemesh_agent.sources.redfish.discovery import Discovery
from joulemesh_agent.sources.redfish.plan import Plan
from joulemesh_proto.channels import Channel, Role

# One empty read is a hiccup, and no reason to change over to another sensor.
_SILENT_READS = 3


class RedfishSource(Source[RedfishConfig]):
    Config = RedfishConfig

    def __init__(self, config: RedfishConfig, node: str) -> None:
        super().__init__(config, node)
        config.check()
        self._client = Client(config)
        self._discovery = Discovery(config, self._client, self.device, self.name)
        self._plan: Plan | None = None
        self._silent_reads = 0
        # A search is dear for the BMC, but a given uri costs no more than a read.
        self._searched = Backoff(0, 0) if config.uri else Backoff(5, 300)

    def read(self, *, edge: bool) -> Sample:
        plan = self._current_plan()
        outcome = plan.read(self._client)
        if outcome.outdated:
            # A supply came or went, so these feeds no longer add up to the device.
            self._plan = None
            plan = self._current_plan()
            outcome = plan.read(self._client)
        if outcome.silent:
            self._silent_reads += _SILENT_READS if outcome.gone else 1
        else:
            self._silent_reads = 0
            if not plan.remark:
                self._searched.reset()
        problem = "; ".join(filter(None, [plan.remark, *outcome.silent[:3]]))
        if all(value is None for value in outcome.sample.values()):
            raise SourceError(problem)
        self.problem = problem
        return outcome.sample

    def devices(self) -> Mapping[str, Role]:
        return self._discovery.outlets.devices or super().devices()

    def promised(self) -> Sequence[Channel]:
        outlets = self._discovery.outlets
        if self.config.pdu and not outlets.channels:
            return [outlets.channel(self.device, TOTAL)]
        return [*outlets.channels.values()]

    def close(self) -> None:
        self._client.close()

    def _current_plan(self) -> Plan:
        old = self._plan
        if old is None:
            self._searched.check()
        elif self._searched.waiting or not (old.remark or self._silent_reads >= _SILENT_READS):
            return old
        try:
            new = self._discovery.run()
        except DocumentError as error:
            verdict = self._searched.start(str(error))
            if old is None:
                raise verdict from None
            return old
        except SourceError as error:
            if old is None:
                raise
            self._searched.start(str(error))
            return old
        self._searched.start(new.remark or f"{self._client.origin} changed; searching again soon")
        # The total of a host that is switched off comes back, and must not yield to its parts.
        if old is not None and (old.reads_as(new) or (new.remark and not old.remark)):
            return old
        self._plan = new
        return new
