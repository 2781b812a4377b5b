"""Which streams bear on a run, and whether they have delivered all that they will."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import combinations

from joulemesh_collector.model.finding import Finding, sole
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.run import Run, Window
from joulemesh_collector.pipeline.clocks.clock_mapping import Placer
from joulemesh_collector.pipeline.clocks.stream_clock import StreamClock
from joulemesh_collector.store.interface import Loss, Store, Stream
from joulemesh_proto import nodeset
from joulemesh_proto.v1 import readings_pb2
from joulemesh_proto.v1.ingest_pb2 import TIMEBASE_BOOT

_RETIRED_NS = 3600 * 10**9
"""An agent that was silent this long before a run is not waited for, if another reads its device."""
_SLACK_NS = 10**7
"""Less than any restart takes, and more than exchanges usually misplace a stream's ends."""
_WALL_SLACK_NS = 2 * 10**9


@dataclass(frozen=True)
class Supplier:
    """A stream with readings of some of a run's devices. Times are on the run's line."""

    stream: Stream
    clock: StreamClock
    layouts: dict[int, readings_pb2.Layout]
    devices: list[str]
    first_ns: int
    last_ns: int
    succeeded: bool
    """Its agent has started again since, so it will get no more batches."""
    retired: bool = False
    """Its agent was gone long before the run, or came after it, and others read its devices."""

    @property
    def live(self) -> bool:
        return self.stream.origin.timebase == TIMEBASE_BOOT


def suppliers(
    store: Store, devices: Collection[str], span: Window, placer: Placer
) -> list[Supplier]:
    """Of each agent, the streams that overlap the span, and the nearest on each side of it."""
    wanted = None if placer.own_streams else set(devices)
    streams = placer.own_streams or store.device_streams(list(devices))
    by_agent: dict[str, list[tuple[int, int, Stream, StreamClock]]] = defaultdict(list)
    streams = [each for each in streams if each.first_ns is not None and each.last_ns is not None]
    for stream, clock in zip(streams, placer.clocks(streams, span), strict=True):
        lived = clock.to_line(stream.first_ns or 0), clock.to_line(stream.last_ns or 0)
        by_agent[stream.origin.agent].append((*lived, stream, clock))
    start, end = span
    found = []
    for lives in by_agent.values():
        lives.sort(key=lambda life: life[0])
        # By their ends: a second agent of this name may have come and died while the first ran on.
        begun = sorted((life for life in lives if life[0] <= start), key=lambda life: life[1])
        during = [life for life in lives if life[0] <= end and life[1] >= start]
        for life in lives:
            if life in during or life in begun[-1:] or (not begun and life is lives[0]):
                first_ns, last_ns, stream, clock = life
                layouts = {layout.id: layout for layout in store.layouts(stream.key)}
                names = _devices(layouts.values(), wanted)
                succeeded = lives[-1][0] > last_ns
                found.append(Supplier(stream, clock, layouts, names, first_ns, last_ns, succeeded))
    return _retiring(store, [supplier for supplier in found if supplier.devices], span)


def _devices(layouts: Collection[readings_pb2.Layout], wanted: set[str] | None) -> list[str]:
    names = dict.fromkeys(device.name for layout in layouts for device in layout.devices[:])
    return [name for name in names if wanted is None or name in wanted]


def _retiring(store: Store, found: list[Supplier], span: Window) -> list[Supplier]:
    def current(supplier: Supplier) -> bool:
        return span[0] - _RETIRED_NS <= supplier.last_ns and supplier.first_ns <= span[1]

    def retired(supplier: Supplier) -> bool:
        if current(supplier) or not read.issuperset(supplier.devices):
            return False
        # An agent that lost its readings of the run only looks as if it had not been there.
        agent = supplier.stream.origin.agent
        return not (_losses(store, supplier, span) or _vanished(store, agent, [supplier], span))

    read = {name for supplier in filter(current, found) for name in supplier.devices}
    return [replace(each, retired=True) if retired(each) else each for each in found]


def retired_feeds(found: list[Supplier]) -> list[Finding]:
    """Feeds that only a retired agent read. Nothing tells whether they still carry power."""

    def feeds(*, retired: bool) -> set[tuple[str, str, str]]:
        return {
            (channel.device, channel.meter, channel.feed)
            for supplier in found
            if supplier.retired == retired
            for layout in supplier.layouts.values()
            for channel in layout.channels
            if channel.feed and channel.device in supplier.devices
        }

    if not any(supplier.retired for supplier in found):
        return []
    current = feeds(retired=False)
    meters = {(device, meter) for device, meter, _ in current}
    return [
        Finding(
            "feed_missing",
            "warning",
            f"The feed {feed} of {device} was read at other times, but no agent read it around the"
            f" run. If it still feeds {device}, the energy is too low: start that agent.",
            device,
        )
        for device, meter, feed in sorted(feeds(retired=True) - current)
        if (device, meter) in meters
    ]


def awaited(store: Store, run: Run, found: list[Supplier]) -> list[str]:
    """The devices of which more readings of the run may still come."""
    read = {name for supplier in found for name in supplier.devices}
    members = run.members()
    containers = {member.within for member in members.values()}
    late = [
        name
        for name, (spec, within) in members.items()
        if not (name in read or spec.declared_w or name in containers or within in read)
    ]
    return list(dict.fromkeys(late + behind(store, found, lambda of: run.span_on(of)[1])))


def behind(store: Store, found: list[Supplier], until_ns: Callable[[list[str]], int]) -> list[str]:
    """The devices whose agents may still deliver readings from before that time."""
    late = []
    for supplier in found:
        if supplier.stream.final or supplier.succeeded or supplier.retired:
            continue
        batch = store.last_batch(supplier.stream.key)
        end_ns, layouts = until_ns(supplier.devices), supplier.layouts
        for block in batch.blocks[:] if batch else ():
            if block.watermark_ns < supplier.clock.to_stamp(end_ns):
                if block.layout_id not in layouts:  # It came just now.
                    layouts = {each.id: each for each in store.layouts(supplier.stream.key)}
                late += _devices([layouts[block.layout_id]], set(supplier.devices))
    return late


def shortfalls(store: Store, run: Run, found: list[Supplier]) -> list[Finding]:
    """Why the run's readings are not all there. Any of these makes its report incomplete."""
    findings = []
    read = {name for supplier in found for name in supplier.devices}
    for name in awaited(store, run, found):
        if name in read:
            message = (
                f"{name} has not delivered up to the end of the run. If its agent is cut off, the"
                " readings wait in its spool: ask for the report again when it is back."
            )
            findings.append(Finding("incomplete", "error", message, name))
        else:
            message = (
                f"No agent has reported a device called {name}. Check the name, and that its agent"
                " runs and reaches this collector."
            )
            findings.append(Finding("unknown_device", "error", message, name))
    for supplier in found:
        findings += _losses(store, supplier, run.span_on(supplier.devices))
    for agent, lives in grouped(found, lambda each: each.stream.origin.agent).items():
        if not any(life.stream.origin.run_id for life in lives):
            span = run.span_on(_united(lives))
            findings += _duplicates(agent, lives, run.span) or _absences(store, agent, lives, span)
        elif not run.open:
            ended = (life for life in lives if life.last_ns <= run.span[1] + _SLACK_NS)
            findings += [_cut_short(life) for life in ended if not life.stream.final]
    return findings


def _lost(loss: Loss, devices: list[str]) -> Finding:
    names = nodeset.fold(devices)
    message = f"{loss.batches} batches of readings of {names} are lost, because {loss.reason}."
    return Finding("lost_batches", "error", message, sole(devices))


def _losses(store: Store, supplier: Supplier, span: Window) -> list[Finding]:
    return [
        _lost(loss, supplier.devices)
        for loss in store.losses(supplier.stream.key)
        if (loss.after_ns is None or loss.after_ns < supplier.clock.to_stamp(span[1]))
        and (loss.before_ns is None or loss.before_ns > supplier.clock.to_stamp(span[0]))
    ]


def _cut_short(life: Supplier) -> Finding:
    message = (
        f"The process that measured {nodeset.fold(life.devices)} did not see the run end, so the run"
        " ends with its last stored reading. What the command used after that is missing."
    )
    return Finding("agent_down", "error", message, sole(life.devices))


def _duplicates(agent: str, lives: list[Supplier], span: Window) -> list[Finding]:
    def at_once(earlier: Supplier, later: Supplier) -> bool:
        shared_ns = min(earlier.last_ns, later.last_ns, span[1]) - max(later.first_ns, span[0])
        ended, began = earlier.stream.last_ns or 0, later.stream.first_ns or 0
        # Two starts on one clock whose stamps do not overlap, however they were placed.
        one_clock = earlier.stream.origin.boot_id == later.stream.origin.boot_id
        if one_clock and 0 <= began - ended <= _WALL_SLACK_NS:
            return False
        bounds = earlier.clock.bound_s(ended), later.clock.bound_s(began)
        doubt_ns = sum(_WALL_SLACK_NS if bound is None else bound * 1e9 for bound in bounds)
        return shared_ns > min(_SLACK_NS + doubt_ns, _WALL_SLACK_NS)

    if not any(at_once(*pair) for pair in combinations(lives, 2)):
        return []
    devices = _united(lives)
    message = (
        f"Two agents called {agent} ran at once, so their readings of {nodeset.fold(devices)} are"
        " mixed up. Give each agent its own `node`."
    )
    return [Finding("duplicate_agent", "error", message, sole(devices))]


def _absences(store: Store, agent: str, lives: list[Supplier], span: Window) -> list[Finding]:
    start, end = span
    down_ns, reached_ns = 0, start
    for life in lives:
        down_ns += max(0, min(life.first_ns, end) - reached_ns)
        # What a stream that may go on still owes is reported as awaited.
        reached_ns = max(reached_ns, life.last_ns if life.stream.final or life.succeeded else end)
    down_ns += max(0, end - reached_ns)
    # A killed agent's last batch is gone, even where the clocks' doubt hides the time that it held.
    killed = any(
        life.succeeded and not life.stream.final and start <= life.last_ns < end for life in lives
    )
    if down_ns <= _SLACK_NS and not killed:
        return []
    devices = _united(lives)
    message = (
        f"The agent {agent} was not running, or its readings are gone, for {down_ns / 1e9:.2f} s of"
        f" the run, so {nodeset.fold(devices)} went unread for that time."
    )
    down = Finding("agent_down", "error", message, sole(devices))
    return [down, *_vanished(store, agent, lives, span)]


def _vanished(store: Store, agent: str, lives: list[Supplier], span: Window) -> list[Finding]:
    """Spools of which only tombstones came have no times, but a place among the agent's starts."""
    after = lives[0].stream.origin.generation if lives[0].first_ns <= span[0] else 0
    streams = [s for s in store.agent_streams(agent) if s.origin.generation > after]
    newest = lives[-1].stream.origin.generation
    timed = [s.origin.generation for s in streams if s.first_ns is not None]
    following = min((number for number in timed if number > newest), default=newest)
    before = newest if lives[-1].last_ns >= span[1] else following
    return [
        _lost(loss, _united(lives))
        for stream in streams
        if stream.first_ns is None and stream.origin.generation < before
        for loss in store.losses(stream.key)
    ]


def _united(lives: list[Supplier]) -> list[str]:
    return list(dict.fromkeys(name for life in lives for name in life.devices))
