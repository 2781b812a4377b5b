"""Channels to and from their wire form, and the checks on what arrives."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Final

from joulemesh_proto import limits
from joulemesh_proto.channels import ROLES, Channel, Kind, Role
from joulemesh_proto.codec import CodecError
from joulemesh_proto.v1 import ingest_pb2, readings_pb2

_KINDS: Final[dict[int, Kind]] = {
    readings_pb2.KIND_INSTANT: "instant",
    readings_pb2.KIND_MEAN: "mean",
    readings_pb2.KIND_COUNTER: "counter",
}
_TEXTS = ("device", "name", "quantity", "boundary", "part", "within", "meter", "feed")
_NUMBERS = ("resolution", "window_s", "wrap", "accuracy")
# Differences of stamps must fit 64 bits too.
STAMP_LIMIT_NS = 1 << 62
_UPTIME_LIMIT_NS = 1 << 60
_LONGEST_WINDOW_S = 1e9


def make_layout(
    layout_id: int,
    source: str,
    devices: Mapping[str, Role],
    channels: Iterable[Channel],
    *,
    interval_s: float = 0.0,
    simulated: bool = False,
) -> readings_pb2.Layout:
    layout = readings_pb2.Layout(
        id=layout_id, source=source, interval_s=interval_s, simulated=simulated
    )
    roles = dict(devices)
    for channel in channels:
        roles.setdefault(channel.device, "node")
        fields = {field: getattr(channel, field) for field in _TEXTS + _NUMBERS}
        kind = readings_pb2.Kind.Value(f"KIND_{channel.kind.upper()}")
        layout.channels.add(kind=kind, labels=dict(channel.labels), **fields)
    for name, role in roles.items():
        layout.devices.add(name=name, role=role)
    return layout


def channels_of(layout: readings_pb2.Layout) -> list[Channel]:
    # Spelled out, since every chunk and every node of a report comes through here.
    return [
        Channel(
            device=each.device,
            name=each.name,
            quantity=each.quantity,
            kind=_KINDS[each.kind],
            boundary=each.boundary,
            part=each.part,
            within=each.within,
            meter=each.meter,
            feed=each.feed,
            resolution=each.resolution,
            window_s=each.window_s,
            wrap=each.wrap,
            accuracy=each.accuracy,
            labels=tuple(sorted([(key, labels[key]) for key in labels])) if labels else (),
        )
        for each in layout.channels[:]
        for labels in [each.labels]
    ]


def roles_of(layout: readings_pb2.Layout) -> dict[str, Role]:
    return {d.name: role for d in layout.devices[:] if (role := d.role) in ROLES}


def check_layout(layout: readings_pb2.Layout) -> None:
    if max(len(layout.channels), len(layout.devices)) > limits.CHANNELS_PER_LAYOUT:
        raise CodecError(f"it has more than {limits.CHANNELS_PER_LAYOUT:,} channels or devices")
    if not 0 <= layout.interval_s <= 1e6:
        raise CodecError(f"its interval is {layout.interval_s} s")
    for device in layout.devices:
        if device.role not in ROLES or not 0 < len(device.name) <= limits.NAME_LENGTH:
            raise CodecError(f"the device {device.name[:80]!r} has a bad name or role")
    devices = {device.name for device in layout.devices}
    seen = set()
    for channel in layout.channels:
        numbers = [getattr(channel, field) for field in _NUMBERS]
        key = channel.device, channel.name
        if (
            channel.kind not in _KINDS
            or channel.device not in devices
            or key in seen
            or not all(map(limits.in_range, numbers))
            or channel.window_s > _LONGEST_WINDOW_S
            or any(len(getattr(channel, field)) > limits.NAME_LENGTH for field in _TEXTS)
        ):
            raise CodecError(f"the channel {channel.name[:80]!r} is repeated or badly described")
        seen.add(key)


def count_values(batch: ingest_pb2.Batch, widths: Mapping[int, int]) -> int:
    """How many integers the batch's columns hold. `widths` gives each layout's channel count."""
    count = 0
    for block in batch.blocks[:]:
        if (width := widths.get(block.layout_id)) is None:
            raise CodecError(f"it uses the layout {block.layout_id}, which is not known")
        count += block.ticks * (1 + width)
    if count > limits.VALUES_PER_BATCH:
        raise CodecError(f"it holds more than {limits.VALUES_PER_BATCH:,} values")
    if not -STAMP_LIMIT_NS < batch.first_ns <= batch.last_ns < STAMP_LIMIT_NS:
        raise CodecError("its first and last stamps are out of order or out of range")
    return count


def check_batch(batch: ingest_pb2.Batch, widths: Mapping[int, int]) -> None:
    """Check all but the columns, which are opened only when they are needed."""
    events = len(batch.blocks), len(batch.marks), len(batch.wall_pairs), len(batch.exchanges)
    if max(events) > limits.EVENTS_PER_BATCH:
        raise CodecError(
            f"it has more than {limits.EVENTS_PER_BATCH:,} blocks, marks or clock data"
        )
    if batch.chunk:
        raise CodecError("it holds a chunk, which only a store may make")
    count_values(batch, widths)
    # Loops go over slices, since protobuf ends each one over its own containers with an exception.
    stamps = [0, *[b.watermark_ns for b in batch.blocks[:]], *[m.at_ns for m in batch.marks[:]]]
    # A clock's offset is added to other stamps, and the sum must fit too.
    uptimes = [0]
    for pair in batch.wall_pairs[:]:
        stamps.append(pair.wall_ns)
        uptimes.append(pair.clock_ns)
    for e in batch.exchanges[:]:
        stamps += e.received_ns, e.answered_ns, e.epoch >> 1
        uptimes += e.sent_ns, e.returned_ns
    if max(map(abs, stamps)) >= STAMP_LIMIT_NS or max(map(abs, uptimes)) >= _UPTIME_LIMIT_NS:
        raise CodecError("one of its stamps is out of range")


class Catalog:
    """The layouts of one spool, kept within the limits for an agent."""

    def __init__(self, stored: Iterable[readings_pb2.Layout] = ()) -> None:
        self._widths: dict[int, int] = {}
        self._digests: dict[int, bytes] = {}
        self._refused: dict[int, str] = {}
        self.in_own_words: set[int] = set()
        """The layouts whose problems quote no other program."""
        self._channels = self._bytes = 0
        for layout in stored:
            self._keep(layout)

    def add(self, layout: readings_pb2.Layout) -> bool:
        """Whether the layout is new. One that is refused raises, as does each batch that uses it."""
        try:
            if new := layout.id not in self._digests:
                check_layout(layout)
                self._check_room(layout)
                self._keep(layout)
            elif self._digests[layout.id] != _digest(layout):
                # The store keeps the first, by which the readings would be misread.
                raise CodecError(f"its id, {layout.id}, is that of another layout")
        except CodecError as error:
            reason = f"the layout of {layout.source[:80]}: {error}"
            if len(self._refused) < limits.LAYOUTS_PER_AGENT or layout.id in self._widths:
                self._refused[layout.id] = reason
            raise CodecError(reason) from None
        self._refused.pop(layout.id, None)
        return new

    def check(self, batch: ingest_pb2.Batch) -> None:
        for block in batch.blocks[: limits.EVENTS_PER_BATCH] if self._refused else ():
            if block.layout_id in self._refused:
                raise CodecError(self._refused[block.layout_id])
        check_batch(batch, self._widths)

    def _check_room(self, layout: readings_pb2.Layout) -> None:
        for what, wanted, most in (
            ("layouts", len(self._widths) + 1, limits.LAYOUTS_PER_AGENT),
            ("channels", self._channels + _weight(layout), limits.CHANNELS_PER_AGENT),
            ("bytes of layouts", self._bytes + layout.ByteSize(), limits.LAYOUT_BYTES_PER_AGENT),
        ):
            if wanted > most:
                raise CodecError(f"it passes the limit of {most:,} {what} for one agent or import")

    def _keep(self, layout: readings_pb2.Layout) -> None:
        if layout.own_words:
            self.in_own_words.add(layout.id)
        self._widths[layout.id] = len(layout.channels)
        self._digests[layout.id] = _digest(layout)
        self._channels += _weight(layout)
        self._bytes += layout.ByteSize()


def _weight(layout: readings_pb2.Layout) -> int:
    return max(len(layout.channels), len(layout.devices))


def _digest(layout: readings_pb2.Layout) -> bytes:
    return hashlib.sha256(layout.SerializeToString(deterministic=True)).digest()
