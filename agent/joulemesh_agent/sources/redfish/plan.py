"""What discovery finds: where each channel's value lies, and how to read them all."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import msgspec

from joulemesh_agent.sources import planned
from joulemesh_agent.sources.freshness import STALE, Freshness
from joulemesh_agent.sources.outlets import METER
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


class Feed(NamedTuple):
    power: Spot | None
    energy: Counter | None = None
    name: str = ""
    limit_w: float | None = None

    @classmethod
    def at(cls, spot: Spot, document: Document, energy: Counter | None = None) -> "Feed":
        """With the limit that stands beside its reading."""
        now_w = values.watts(document, spot.pointer, spot.scale)
        owner = values.at(document, *spot.pointer[:-1])
        return cls(spot, energy, limit_w=values.limit_w(owner, now_w, spot.scale))


class Premise(NamedTuple):
    """Something that must stay as it was for the feeds to be complete."""

    path: str
    key: str
    view: Callable[[Document], object]
    seen: object


class Plan(planned.Plan):
    def __init__(self, premises: Sequence[Premise] = (), remark: str = "") -> None:
        self.remark = remark
        self.witness: Spot | None = None
        """A value outside the channels that shows, while it is above 0, that the PDU meters."""
        self._premises = premises
        self._silent_reads = 0
        self._spots: dict[Channel, Spot | None] = {}
        self._freshness: dict[Spot, Freshness] = defaultdict(Freshness)
        self._keys: dict[str, set[str]] = {}
        for premise in premises:
            self._keys.setdefault(premise.path, set()).add(premise.key)

    def add(self, power: Channel, feed: Feed) -> None:
        self._add(power, feed.power)
        if feed.energy is not None:
            spot, step_j = feed.energy
            counts_wh = spot.scale == step_j == 3600
            energy = msgspec.structs.replace(
                power,
                name=f"{power.name}.energy",
                quantity=ENERGY,
                kind="counter",
                resolution=step_j if counts_wh else power.resolution,
                labels=(("at", str(spot)), ("step_j", f"{step_j:.10g}")),
            )
            self._add(energy, spot)

    def _add(self, channel: Channel, spot: Spot | None) -> None:
        self._spots[channel] = spot
        if spot is not None:
            self._keys.setdefault(spot.path, set()).update(
                (spot.pointer[0], "Status", "ReadingTime")
            )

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
            if spot is not None and (document := documents.get(spot.path)):
                sample[channel] = _value(channel, spot, document)
                if channel.feed and channel.quantity == POWER:
                    idle += [channel] * values.is_zero(document, spot.pointer)
        # A feed may be off or on standby, but where nothing is above 0 nothing is metered.
        metering = any(v for c, v in sample.items() if c.quantity == POWER or c.meter == METER)
        if idle and (metering or self._witnessed(client)):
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


def _value(channel: Channel, spot: Spot, document: Document) -> float | None:
    if channel.quantity == POWER:
        return values.watts(document, spot.pointer, spot.scale)
    value = values.reading(document, spot.pointer)
    return None if value is None else value * spot.scale
