"""What Redfish and SNMP share: a search gives a plan, which is read until it stops working."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from joulemesh_agent.sources.backoff import Backoff
from joulemesh_agent.sources.base import ConfigT, Roles, Sample, Source, SourceError
from joulemesh_proto.channels import Channel


class NoMeterError(SourceError):
    """The device answers, but not with what was asked for. Asking again at once won't help."""


class Outcome(NamedTuple):
    sample: Sample
    silent: list[str]
    """Why power channels have no reading."""
    outdated: bool
    """A supply or a unit came or went, so these may no longer be the device's feeds."""


class Plan(ABC):
    """Where each channel's value lies."""

    remark = ""
    """Set if the channels are less than what was asked for."""
    lifetime_s = math.inf
    """How soon to look for feeds that were added."""
    failing = False
    """Set by `read` while another plan might do better."""

    @abstractmethod
    def read(self, client: Any) -> Outcome: ...

    @abstractmethod
    def outranks(self, new: Self) -> bool:
        """Whether it stays though a later search has found `new`."""


class PlannedSource(Source[ConfigT]):
    """A search is dear for the device, so fruitless ones come ever more rarely."""

    _client: Any
    _searched: Backoff
    _plan: Plan | None = None
    _searched_at = -math.inf

    @abstractmethod
    def _search(self) -> Plan:
        """Raises `NoMeterError` for a verdict, and any other `SourceError` if interrupted."""

    def read(self, *, edge: bool) -> Sample:
        plan = self._current_plan()
        outcome = plan.read(self._client)
        if outcome.outdated:
            self._plan = None
            self._searched.reset()
            plan = self._current_plan()
            outcome = plan.read(self._client)
        problem = "; ".join(filter(None, [plan.remark, *outcome.silent[:3]]))
        if not problem:
            self._searched.reset()
        if all(value is None for value in outcome.sample.values()):
            raise SourceError(problem)
        self.problem = problem
        return outcome.sample

    def close(self) -> None:
        self._client.close()

    def _promise(self, channels: Sequence[Channel], roles: Roles) -> None:
        """Of a PDU's feeds. The first tells the source from those of the device's other PDUs."""
        if channels:
            super()._promise(channels, roles)
            self.identity = f"{self.name} at {channels[0].feed}"

    def _current_plan(self) -> Plan:
        old = self._plan
        if old is None:
            self._searched.check()
        elif self._searched.waiting or not (
            old.remark or old.failing or time.monotonic() - self._searched_at >= old.lifetime_s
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
        self._plan = old if old and old.outranks(new) else new
        return self._plan
