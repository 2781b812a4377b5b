"""Reads ahead for the streams of a report, which asks the same of each in turn.

Nothing here is older than the listing of those streams, and a cohort ends with the next write or
the next look at a run or at the epochs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.run import Window
from joulemesh_collector.store.clickhouse import records
from joulemesh_collector.store.clickhouse.head import Head
from joulemesh_collector.store.clickhouse.records import LARGEST, Kind, Record, bounded
from joulemesh_collector.store.clickhouse.shard import Shard

_MOST_STREAMS = 128
_MOST_BYTES = 16 << 20

_Held = tuple[Window, list[Record]]


def overlapping(kinds: tuple[Kind, ...], spans: dict[int, Window]) -> str:
    """The condition for these streams' rows that reach into a span of each."""
    each = (
        f"(owner = {stream:d} AND at >= {bounded(start_ns)}"
        f" AND {records.first_stamp(kinds)} <= {bounded(end_ns)})"
        for stream, (start_ns, end_ns) in spans.items()
    )
    return f"{records.of_kinds(kinds)} AND ({' OR '.join(each)})"


class Cohort:
    def __init__(
        self, heads: list[Head], shard_of: Callable[[int], Shard], agents: Iterable[str] = ()
    ) -> None:
        """Outlines are asked for in the order of `agents`, and the rest in that of `heads`."""
        self.heads = {head.key: head for head in heads}
        self.by_agent = grouped(heads, lambda head: head.agent)
        self._shard_of = shard_of
        # Reports take an agent's streams together.
        self._listed, self._by_device = (
            [head.key for agent in order for head in self.by_agent.get(agent, ())]
            for order in (self.by_agent, dict.fromkeys([*agents, *self.by_agent]))
        )
        self._whole: dict[Kind, dict[int, list[Record]]] = defaultdict(dict)
        self._newest: dict[int, Record | None] = {}
        self._windows: dict[str, dict[int, _Held]] = defaultdict(dict)
        self._used: dict[tuple[str, Shard], set[int]] = defaultdict(set)
        self._stream_bytes: dict[str, int] = {}

    def rows(self, kind: Kind, stream: int) -> list[Record]:
        """All of a kind of which a stream has few."""
        held, shard = self._whole[kind], self._shard_of(stream)
        if stream not in held:
            lacking = [k for k in self.heads if k not in held and self._shard_of(k) is shard]
            rows = shard.among(kind, "owner", lacking)
            held |= {key: [] for key in lacking} | grouped(rows, lambda row: row.owner)
        return held[stream]

    def forget_layouts(self, streams: Iterable[int]) -> None:
        """Their readings were fetched just now, and may have come with a newer one."""
        for stream in streams:
            self._whole[Kind.LAYOUT].pop(stream, None)

    def newest_batch(self, stream: int) -> Record | None:
        """As of the listing. None if it has none, or if that one has been compacted since."""
        if stream not in self._newest:
            heads = list(islice(self._since(stream, self._listed), _MOST_STREAMS))
            each = [
                f"(owner = {head.key:d} AND at = {head.newest[0]:d} AND number = {head.newest[1]:d})"
                for head in heads
                if head.newest
            ]
            rows = self._shard_of(stream).select(Kind.BATCH, " OR ".join(each)) if each else []
            self._newest |= {head.key: None for head in heads} | {row.owner: row for row in rows}
        return self._newest[stream]

    def window(
        self,
        what: str,
        stream: int,
        span: Window,
        slack_ns: int,
        where: Callable[[dict[int, Window]], str],
    ) -> _Held:
        """A span that holds `span`, and its rows. Of readings, only a shard's latest are kept."""
        windows = self._windows[what]
        held = windows.get(stream)
        shard = self._shard_of(stream)
        used = self._used[what, shard]
        if not held or span[0] < held[0][0] or held[0][1] < span[1]:
            # It reads further only as long as what it read ahead gets used.
            room = _MOST_BYTES // self._stream_bytes.get(what, _MOST_BYTES // 2)
            spans = self._alike(
                what, stream, span, slack_ns, min(4 * len(used) or 2, room, _MOST_STREAMS)
            )
            rows = shard.rows(shard.query(where(spans)))
            if what != "exchanges":
                self.forget_layouts(spans)
                for key in [key for key in windows if self._shard_of(key) is shard]:
                    del windows[key]
            windows |= {key: (each, []) for key, each in spans.items()}
            for row in rows:
                windows[row.owner][1].append(row)
            self._stream_bytes[what] = sum(len(row.body) for row in rows) // len(spans) + 1
            if len(spans) > 1:
                used.clear()
        used.add(stream)
        return windows[stream]

    def _since(self, stream: int, order: list[int]) -> Iterator[Head]:
        """That stream, and those of its shard that will be asked for after it."""
        shard, later = self._shard_of(stream), islice(order, order.index(stream), None)
        return (self.heads[key] for key in later if self._shard_of(key) is shard)

    def _alike(
        self, what: str, stream: int, span: Window, slack_ns: int, most: int
    ) -> dict[int, Window]:
        """The same stretch of time for the next streams that lived in it, each on its own clock."""
        start_ns, end_ns = span[0] - slack_ns, span[1] + slack_ns
        spans, shift_ns = {stream: (start_ns, end_ns)}, self.heads[stream].shift_ns
        for head in self._since(stream, self._by_device if what == "outline" else self._listed):
            if len(spans) >= most:
                break
            if start_ns <= -LARGEST and end_ns >= LARGEST:
                spans[head.key] = start_ns, end_ns
            elif shift_ns is not None and head.shift_ns is not None and head.last_ns is not None:
                first, last = (at + shift_ns - head.shift_ns for at in (start_ns, end_ns))
                if first <= head.last_ns and (head.first_ns or 0) <= last:
                    spans[head.key] = first, last
        return spans
