"""Chooses the stretch of each stream that is sent next."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.pipeline.clocks.clock_mapping import Placer
from joulemesh_collector.pipeline.mirror.cursor import Page
from joulemesh_collector.store.interface import Store, Stream

PAGE_NS = 300 * 10**9


class Unsent(NamedTuple):
    """Stamps of a stream among which no further reading will arrive."""

    stream: Stream
    start_ns: int
    end_ns: int
    ended: bool


def unsent(store: Store, sent: Mapping[str, Page]) -> Iterator[Unsent]:
    """The streams of one run are left out: they may repeat the cluster's, or be of another site."""
    streams = (s for s in store.all_streams() if not s.origin.run_id and s.last_ns is not None)
    lives = grouped(streams, lambda stream: stream.origin.agent)
    ordered = ((life, each[n + 1 :]) for each in lives.values() for n, life in enumerate(each))
    for stream, later in ordered:
        page, end_ns = sent.get(stream.origin.spool_id), (stream.last_ns or 0) + 1
        start_ns = page.stamps[1] if page else store.first_stamp(stream.key)
        if start_ns is None or start_ns >= end_ns:
            continue
        # An earlier life's spool may be delivered later, and then has the lower generation.
        ended = stream.final or any(o.origin.generation >= stream.origin.generation for o in later)
        if not ended:
            batch = store.last_batch(stream.key)
            marks = [block.watermark_ns for block in batch.blocks] if batch else [start_ns]
            end_ns = min([end_ns - 1, *marks])
        if start_ns < end_ns:
            yield Unsent(stream, start_ns, end_ns, ended)


def oldest_unsent_ns(store: Store, sent: Mapping[str, Page]) -> int | None:
    """On the line."""
    placer = Placer(store)
    starts = (placer.to_line(due.stream, due.start_ns) for due in unsent(store, sent))
    return min(starts, default=None)


def next_page(
    store: Store, placer: Placer, due: Unsent, last: Page | None, step_ns: int, until_ns: int
) -> Page | None:
    """None if all that is due lies after `until_ns` on the line."""
    stream, start_ns = due.stream, due.start_ns
    for first_ns, last_ns in sorted(store.pruned(stream.key)):
        removed = first_ns <= start_ns + PAGE_NS and last_ns > start_ns
        if removed and next(store.batches(stream.key, start_ns, start_ns + PAGE_NS), None) is None:
            start_ns = min(last_ns, due.end_ns - 1)
    clock = placer.around(stream, (start_ns, start_ns + PAGE_NS))
    if (end_ns := min(due.end_ns, start_ns + PAGE_NS, clock.to_stamp(until_ns))) <= start_ns:
        return None
    shift_ns = placer.wall.shift_at(clock.to_line(end_ns))
    unix_ns = clock.to_line(start_ns) + shift_ns, clock.to_line(end_ns) + shift_ns
    # A step's mean is settled only once each meter has been read after its end.
    lag_ns = round(_lag_s(store, stream) * 1e9)
    first_ns = (unix_ns[0] - lag_ns) // step_ns * step_ns
    if (
        last
        and not last.steps_ns[1] % step_ns
        and -step_ns <= last.steps_ns[1] - first_ns <= lag_ns
    ):
        first_ns = last.steps_ns[1]
    settled_ns = unix_ns[1] + (step_ns if due.ended and end_ns == due.end_ns else -lag_ns)
    steps_ns = first_ns, max(first_ns, settled_ns // step_ns * step_ns)
    return Page((start_ns, end_ns), unix_ns, steps_ns)


def _lag_s(store: Store, stream: Stream) -> float:
    lags = (
        2 * layout.interval_s + channel.window_s
        for layout in store.layouts(stream.key)
        for channel in layout.channels
    )
    return max([1.0, *lags])
