"""Makes room, the oldest first: thins readings to their means, and in the end removes those.

Before anything goes, the bill of its time and the results of its runs are settled.
"""

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from joulemesh_collector.model.run import Window
from joulemesh_collector.pipeline.clocks.clock_mapping import Placer
from joulemesh_collector.pipeline.query import results
from joulemesh_collector.pipeline.storage import thinning
from joulemesh_collector.pipeline.storage.horizon import Horizon
from joulemesh_collector.pipeline.storage.outlook import Growth, Limits
from joulemesh_collector.pipeline.storage.retained_ranges import EVER, Spared, between
from joulemesh_collector.pipeline.usage import ledger
from joulemesh_collector.store.interface import Room, Store, Stream
from joulemesh_proto.v1.ingest_pb2 import Batch

_HOUR_NS = 3600 * 10**9
_FRESH_NS = 600 * 10**9
"""Readings this young always stay: a preflight or a run that starts now looks back at them."""
_LONGEST_CHUNK_NS = 4 * _HOUR_NS
_SLACK = 0.02
"""It goes this much further than it must, or waits this much longer, so that it seldom has work."""
_MEANS_REACH = 30
"""Times as far back as the readings. Only older means go while there are readings to thin."""


class Outcome(NamedTuple):
    thinned: int = 0
    removed: int = 0
    """These two are of chunks and batches."""
    forgotten: int = 0
    """Ended streams."""
    excess_bytes: int = 0
    """How far the store is still over its size or into its reserve, with all gone that may go."""

    def warning(self) -> str:
        return (
            f"the store is {self.excess_bytes / 1e6:,.2f} MB over its size limit or its disk's"
            " reserve, and what is left stays: bills, kept runs and the last 10 minutes; give it"
            " more room, or let runs' readings go with `joulemesh store release`"
        )


class _Life(NamedTuple):
    stream: Stream
    span: Window
    """On the line."""
    shift_ns: int
    """From its stamps to the line."""

    def free_before(self, line_ns: int, spared: Mapping[int, set[Window]]) -> list[Window]:
        """Its stamps that are not spared, and no later than it held when it was listed."""
        return between(spared[self.stream.key], min(line_ns, self.span[1] + 1) - self.shift_ns)


def prune(store: Store, now_ns: int, limits: Limits, seconds: float = math.inf) -> Outcome:
    """`now_ns` is on the line. What it has not done in about that time is left for the next call."""
    deadline, most_bytes = time.monotonic() + seconds, Growth.of(store).most_bytes
    most_bytes = max(most_bytes, store.room().used_bytes)

    def excess_bytes(*, to_free: bool = False) -> float:
        over = -limits.spare_bytes(room := store.room())
        # Where others fill the disk, giving up everything would not help for long.
        most = max(room.used_bytes - most_bytes / 2, -limits.spare_bytes(Room(room.used_bytes)))
        return min(over + _SLACK * most_bytes, most) if to_free and over > -math.inf else over

    short = excess_bytes() > 0
    if limits.days is None and not short:
        return Outcome()
    pruner, latest_ns = _Pruner(store, now_ns, limits), now_ns - _FRESH_NS
    if limits.days is not None:
        kept_ns = round(limits.days * 86400e9)
        due_ns = until_ns = min(latest_ns, now_ns - kept_ns)
        due_ns -= round(_SLACK * kept_ns)
        while time.monotonic() < deadline and (oldest_ns := pruner.oldest(due_ns)) is not None:
            due_ns = until_ns
            pruner.thin(oldest_ns, min(until_ns, oldest_ns + _HOUR_NS))
    while short and excess_bytes(to_free=True) > 0 and time.monotonic() < deadline:
        read_ns, means_ns = pruner.oldest(latest_ns), pruner.oldest(latest_ns, thinned=True)
        reach_ns = _MEANS_REACH * (now_ns - (read_ns or now_ns))
        if means_ns is not None and now_ns - means_ns > reach_ns:
            step_ns = max(round(_SLACK * (latest_ns - means_ns)), 10**9)
            pruner.remove_before(min(read_ns or latest_ns, means_ns + step_ns))
        elif read_ns is not None:
            step_ns = min(max(round(_SLACK * (latest_ns - read_ns)), _FRESH_NS), _HOUR_NS)
            pruner.thin(read_ns, min(latest_ns, read_ns + step_ns))
        else:
            pruner.tidy_before(latest_ns)
            break
    left = max(0.0, excess_bytes()) if time.monotonic() < deadline else 0
    store.shrink()
    return Outcome(pruner.thinned, pruner.removed, pruner.forgotten, math.ceil(left))


def stored_span(store: Store) -> Window | None:
    """The first and last of the readings that are kept, roughly, in Unix time."""
    placer, times = Placer(store), []
    for stream in store.all_streams():
        for stamp_ns in (store.first_stamp(stream.key), stream.last_ns):
            if stamp_ns is not None:
                times.append(placer.wall.to_wall(placer.to_line(stream, stamp_ns)))
    return (min(times), max(times)) if times else None


class _Pruner:
    def __init__(self, store: Store, now_ns: int, limits: Limits) -> None:
        self.thinned = self.removed = self.forgotten = 0
        self._store, self._now_ns = store, now_ns
        self._done_ns = {False: -EVER, True: -EVER}
        """Of readings and of means. What a step had to leave waits for the next call."""
        # Listed first, so that nothing goes that arrived after the runs were looked at.
        streams = [stream for stream in store.all_streams() if not stream.origin.run_id]
        placer = Placer(store, now_ns=now_ns)
        self._wall_ns = placer.wall.to_wall
        self._lives: dict[int, _Life] = {}
        self._newest: dict[str, int] = defaultdict(lambda: -EVER)
        for stream in streams:
            if stream.first_ns is not None and stream.last_ns is not None:
                stamps = stream.first_ns, stream.last_ns
                first_ns, last_ns = (placer.to_line(stream, stamp) for stamp in stamps)
                self._lives[stream.key] = _Life(stream, (first_ns, last_ns), last_ns - stamps[1])
                agent = stream.origin.agent
                self._newest[agent] = max(self._newest[agent], first_ns)
        open_ns = EVER if limits.open_days is None else round(limits.open_days * 86400e9)
        self._spared = Spared(store, now_ns, open_ns)

    def oldest(self, before_ns: int, *, thinned: bool = False) -> int | None:
        """When the oldest readings that may be thinned end, or the oldest means, on the line."""
        found = []
        for key, life in self._lives.items():
            for span in life.free_before(before_ns, self._spared.readings):
                if (stamp_ns := self._store.first_prunable(key, span, thinned=thinned)) is not None:
                    found.append(max(stamp_ns + life.shift_ns, self._done_ns[thinned]))
                    break
        return min((at_ns for at_ns in found if at_ns < before_ns), default=None)

    def _settle(self, oldest_ns: int, line_ns: int) -> None:
        """For readings that end between those times."""
        store, window = self._store, (oldest_ns - _LONGEST_CHUNK_NS, line_ns + ledger.MARGIN_NS)
        since_ns, until_ns = map(self._wall_ns, window)
        ledger.settle(store, (since_ns, until_ns), self._now_ns, hurry=True)
        done_ns = Horizon.of(store).thinned_ns
        for run in store.cluster_runs(*window):
            new = done_ns - ledger.MARGIN_NS <= self._wall_ns(run.start_ns)
            if new or ((run.end_ns or EVER) < line_ns and not store.result(run.id)):
                results.settle(store, run.id, self._now_ns, hurry=True)
        Horizon(thinned_ns=until_ns).extend(store)
        self._spared.catch_up(window)

    def thin(self, oldest_ns: int, line_ns: int) -> None:
        self._settle(oldest_ns, line_ns)
        for key, life in self._lives.items():
            convert = partial(self._thinned, key)
            for span in life.free_before(line_ns, self._spared.readings):
                self.thinned += self._store.thin(key, span, convert)
        self._done_ns[False] = line_ns

    def _thinned(self, stream: int, batches: list[Batch]) -> list[Batch]:
        return thinning.thin({each.id: each for each in self._store.layouts(stream)}, batches)

    def remove_before(self, line_ns: int) -> None:
        """No later than the oldest readings, so all that goes has been settled."""
        Horizon(removed_ns=self._wall_ns(line_ns) + ledger.MARGIN_NS).extend(self._store)
        self._spared.catch_up((-EVER, line_ns + ledger.MARGIN_NS))
        for key, life in self._lives.items():
            for span in life.free_before(line_ns, self._spared.readings):
                self.removed += self._store.prune(key, span)
        self._done_ns[True] = line_ns
        self.tidy_before(line_ns)

    def tidy_before(self, line_ns: int) -> None:
        """Takes the clock data, and the ended streams, of readings that are gone."""
        for key, life in list(self._lives.items()):
            for span in life.free_before(line_ns, self._spared.exchanges):
                self._store.prune_exchanges(key, span)
            self._forget(life, line_ns)

    def _forget(self, life: _Life, line_ns: int) -> None:
        """An agent's newest life stays, to tell its devices and that the earlier ones are over."""
        stream, (first_ns, last_ns), _ = life
        over = last_ns < min(line_ns, self._newest[stream.origin.agent])
        if not over or stream.key in self._spared.streams:
            return
        names = {d.name for layout in self._store.layouts(stream.key) for d in layout.devices}
        runs = (span for name in names for span in self._spared.device_runs[name])
        if any(start <= last_ns and first_ns <= end for start, end in runs):
            return
        if self._wall_ns(last_ns) > Horizon.of(self._store).thinned_ns:
            self._settle(last_ns, last_ns)
        if self._store.forget_stream(stream.key, stream.cursor, life.span):
            Horizon(removed_ns=self._wall_ns(last_ns)).extend(self._store)
            self.forgotten += 1
            del self._lives[stream.key]
