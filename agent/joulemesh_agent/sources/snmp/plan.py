"""What discovery finds: the OIDs behind each channel, and how to read them all at once."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import msgspec

from joulemesh_agent.sources import planned
from joulemesh_agent.sources.outlets import shows_metering
from joulemesh_agent.sources.snmp.client import Client, Value
from joulemesh_agent.sources.snmp.config import Oid, dotted
from joulemesh_proto.channels import ENERGY, POWER, Channel

# The largest values of the integer types mean "unknown", and ENTITY-SENSOR-MIB's 10^9 "overflow".
_UNKNOWN = (2**31 - 1, 2**32 - 1, 2**64 - 1)
_UNKNOWN_POWER = (2**16 - 1, 10**9)
_MOST_WATTS = 2e6
_OK, _UNAVAILABLE = 1, -1


class Spot(NamedTuple):
    """The place of a number, and the watts or joules of one count."""

    oid: Oid
    scale: float
    status: Oid | None = None
    """Reads 1 while the number is valid."""
    step: int = 1
    wrap: float = 0
    """Like `step`, in counts."""
    state: Oid | None = None
    """Reads -1 while the number is not valid."""

    def is_valid(self, answers: Mapping[Oid, Value]) -> bool:
        if self.state and answers[self.state] == _UNAVAILABLE:
            return False
        return not self.status or answers[self.status] == _OK

    def joules(self, answers: Mapping[Oid, Value]) -> float | None:
        count = number(answers[self.oid])
        if count is None or not self.is_valid(answers):
            return None
        return count * self.scale

    def watts(self, answers: Mapping[Oid, Value]) -> float | None:
        watts = self.joules(answers)
        if watts is None or watts >= _MOST_WATTS or number(answers[self.oid]) in _UNKNOWN_POWER:
            return None
        return watts


def number(value: Value) -> float | None:
    """A count, which some agents give as text. A negative one means "not available"."""
    try:
        count = math.nan if value is None else float(value)
    except (ValueError, OverflowError):
        return None
    return count if 0 <= count < math.inf and value not in _UNKNOWN else None


def fetch(client: Client, spots: Sequence[Spot], *more: Oid) -> dict[Oid, Value]:
    oids = (oid for spot in spots for oid in (spot.oid, spot.status, spot.state) if oid)
    return client.get([*oids, *more])


class Plan(planned.Plan):
    def __init__(self) -> None:
        self.units = 0
        """How many rows add up to a PDU's total."""
        self.witness: Spot | None = None
        """A value outside the channels that shows, while it is above 0, that the PDU meters."""
        self.premises: dict[Oid, Value] = {}
        """What must stay as it was for the feeds to be complete."""
        self._spots: dict[Channel, Sequence[Spot]] = {}

    def add(self, power: Channel, watts: Sequence[Spot], joules: Sequence[Spot] = ()) -> None:
        """A feed that is the sum of `watts`, and of `joules` if it has counters."""
        self._spots[power] = watts
        if not joules:
            return
        wraps = {spot.wrap * spot.scale for spot in joules}
        energy = msgspec.structs.replace(
            power,
            # A sum of more counters is another series: it jumps by all that the new one has counted.
            name=f"{power.name}.energy{len(joules) if len(joules) > 1 else ''}",
            quantity=ENERGY,
            kind="counter",
            resolution=min(spot.scale for spot in joules),
            # When one of several counters wraps, their sum falls by as much.
            wrap=wraps.pop() if len(wraps) == 1 else 0.0,
            # Each of them lags by up to a step, so their sum is as coarse as all steps together.
            labels=(("step_j", f"{sum(spot.step * spot.scale for spot in joules):.10g}"),),
        )
        self._spots[energy] = joules

    def outranks(self, new: Self) -> bool:
        # A linked unit that drops off the list may well go on drawing power.
        return self.units > new.units

    def read(self, client: Client) -> planned.Outcome:
        spots = [spot for each in self._spots.values() for spot in each]
        answers = fetch(client, [*spots, *filter(None, [self.witness])], *self.premises)
        sample = {channel: _sum(channel, each, answers) for channel, each in self._spots.items()}
        if not (shows_metering(sample) or (self.witness and self.witness.watts(answers))):
            sample = dict.fromkeys(sample)
        silent = [
            f"{client.address} has no reading for {channel.name}: {_seen(each, answers)}"
            for channel, each in self._spots.items()
            if sample[channel] is None and channel.quantity == POWER and (each or not self.remark)
        ]
        self.failing = bool(silent)
        outdated = any(answers[oid] != seen for oid, seen in self.premises.items())
        return planned.Outcome(sample, silent, outdated)


def _sum(channel: Channel, spots: Sequence[Spot], answers: Mapping[Oid, Value]) -> float | None:
    power = channel.quantity == POWER
    values = [spot.watts(answers) if power else spot.joules(answers) for spot in spots]
    if not values or None in values:
        return None
    total = math.fsum(filter(None, values))
    return total if total or power else None


def _seen(spots: Sequence[Spot], answers: Mapping[Oid, Value]) -> str:
    if not spots:
        return "it has no usable sensor in watts"
    spot = next((spot for spot in spots if spot.watts(answers) is None), None)
    if spot is None:
        return "all its values are 0, so it is taken to be unmetered"
    value = answers[spot.oid]
    if not spot.is_valid(answers):
        return f"{dotted(spot.oid)} is marked as not available"
    shown = "missing" if value is None else value if isinstance(value, int) else "text"
    return f"{dotted(spot.oid)} is {shown}"
