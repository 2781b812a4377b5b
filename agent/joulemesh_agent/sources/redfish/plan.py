"""What discovery finds: where each channel's value lies, and how to read them all."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import msgspec

from joulemesh_agent.sources import planned
from joulemesh_agent.sources.freshness import STALE, Freshness
from joulemesh_agent.sources.outlets import shows_metering
from joulemesh_agent.sources.redfish import values
from joulemesh_agent.sources.redfish.client import Client, DocumentError, GoneError
from joulemesh_agent.sources.redfish.values import Document, Pointer
from joulemesh_proto.channels import ENERGY, POWER, Channel

# One empty read is a hiccup, and no reason to change over to another sensor.
_SILENT_READS = 3
_UNSET_S = 365 * 86_400
"""A stamp so old is the firmware's placeholder, or of a clock that was never set."""


class Spot(NamedTuple):
    """The place of a number, and the factor that turns it into watts or joules."""

    path: str
    pointer: Pointer
    scale: float = 1.0

    def __str__(self) -> str:
        return f"{self.path}#/{'/'.join(self.pointer)}"


class Counter(NamedTuple):
    spot: Spot
    step_j: float

    @classmethod
    def at(cls, spot: Spot, document: Document) -> "Counter | None":
        value = values.reading(document, spot.pointer)
        return None if value is None else cls(spot, values.step_j(value, spot.scale))

    @classmethod
    def within(cls, path: str, document: Document) -> "Counter | None":
        """The counter that a metrics document gives beside its power."""
        joules = cls.at(Spot(path, ("EnergyJoules", "Reading")), document)
        return joules or cls.at(Spot(path, ("EnergykWh", "Reading"), 3.6e6), document)

    def channel(self, power: Channel) -> Channel:
        counts_wh = self.spot.scale == self.step_j == 3600
        return msgspec.structs.replace(
            power,
            name=f"{power.name}.energy",
            quantity=ENERGY,
            kind="counter",
            resolution=self.step_j if counts_wh else power.resolution,
            labels=(("at", str(self.spot)), ("step_j", f"{self.step_j:.10g}")),
        )


class Feed(NamedTuple):
    power: Spot | None
    energy: Counter | None = None
    name: str = ""
    limit_w: float | None = None
    watts: float = 0.0
    """As it was found; 0 for no reading."""

    @classmethod
    def at(cls, spot: Spot, document: Document, name: str = "") -> "Feed":
        """With the limit that stands beside its reading, and a metrics document's counter."""
        watts = values.watts(document, spot.pointer, spot.scale) or 0.0
        owner = values.at(document, *spot.pointer[:-1])
        metrics = spot.pointer[0] in ("PowerWatts", "InputPowerWatts")
        energy = Counter.within(spot.path, document) if metrics else None
        return cls(spot, energy, name, values.limit_w(owner, watts, spot.scale), watts)


class Premise(NamedTuple):
    """Something that must stay as it was for the feeds to be complete."""

    path: str
    key: str
    view: Callable[[Document], object]
    seen: object


class Plan(planned.Plan):
    def __init__(
        self, feeds: Mapping[Channel, Feed], premises: Sequence[Premise] = (), remark: str = ""
    ) -> None:
        self.remark = remark
        self.witness: Spot | None = None
        """A value outside the channels that shows, while it is above 0, that the PDU meters."""
        self._premises = premises
        self._silent_reads = 0
        self._freshness: dict[Spot, Freshness] = defaultdict(Freshness)
        self._spots: dict[Channel, Spot | None] = {}
        for power, feed in feeds.items():
            self._spots[power] = feed.power
            if feed.energy:
                self._spots[feed.energy.channel(power)] = feed.energy.spot
        self._keys: dict[str, set[str]] = defaultdict(set)
        for premise in premises:
            self._keys[premise.path].add(premise.key)
        for spot in filter(None, self._spots.values()):
            self._keys[spot.path] |= {spot.pointer[0], "Status", "ReadingTime"}

    def outranks(self, new: Self) -> bool:
        # The total of a host that is switched off comes back, and must not yield to its parts.
        if new.remark and not self.remark:
            return True
        # It reads the same places, whatever steps their counters showed when found.
        same_spots = [*self._spots.values()] == [*new._spots.values()]
        return same_spots and self._premises == new._premises and self.witness == new.witness

    def read(self, client: Client) -> planned.Outcome:
        documents: dict[str, Document] = {}
        errors: dict[str, DocumentError] = {}
        for path, keys in self._keys.items():
            try:
                documents[path] = client.get(path, keys)
            except DocumentError as error:
                errors[path] = error
        sample = self._sample(client, documents)
        silent = []
        for channel, spot in self._spots.items():
            if spot is None:
                silent.append(f"{channel.name} has no reading")
            elif self._is_stale(spot, documents.get(spot.path, {}), sample[channel], client.now_s):
                sample[channel] = None
                silent.append(f"{client.origin}{spot} has no reading: {STALE}")
            elif sample[channel] is None and channel.quantity == POWER:
                silent.append(str(errors.get(spot.path, f"{client.origin}{spot} has no reading")))
        gone = any(isinstance(error, GoneError) for error in errors.values())
        self._silent_reads = self._silent_reads + (_SILENT_READS if gone else 1) if silent else 0
        self.failing = self._silent_reads >= _SILENT_READS
        outdated = any(
            premise.path in documents and premise.view(documents[premise.path]) != premise.seen
            for premise in self._premises
        )
        return planned.Outcome(sample, silent, outdated)

    def _is_stale(self, spot: Spot, document: Document, value: float | None, now_s: float) -> bool:
        if (taken_s := values.taken_s(document, spot.pointer)) is None:
            return False
        age_s = now_s - taken_s
        return self._freshness[spot].is_stale(taken_s, age_s if age_s < _UNSET_S else None, value)

    def _sample(
        self, client: Client, documents: dict[str, Document]
    ) -> dict[Channel, float | None]:
        sample: dict[Channel, float | None] = dict.fromkeys(self._spots)
        idle = []
        for channel, spot in self._spots.items():
            if spot is None or not (document := documents.get(spot.path)):
                continue
            if channel.quantity == POWER:
                sample[channel] = values.watts(document, spot.pointer, spot.scale)
                if channel.feed and values.is_zero(document, spot.pointer):
                    idle.append(channel)
            elif count := values.reading(document, spot.pointer):
                sample[channel] = count * spot.scale
        if idle and (shows_metering(sample) or self._witnessed(client)):
            sample.update(dict.fromkeys(idle, 0.0))
        return sample

    def _witnessed(self, client: Client) -> bool:
        if self.witness is None:
            return False
        path, pointer, _ = self.witness
        try:
            return values.watts(client.get(path, {pointer[0], "Status"}), pointer) is not None
        except DocumentError:
            return False
