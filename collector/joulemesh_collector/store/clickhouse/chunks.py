"""The ClickHouse store's part in compaction, which any number of collectors may do at once.

A compaction first writes a claim on its batches, and then reads the claims. It goes on only if no
different claim overlaps its own, and of two that overlap at least one sees the other. Batches with
a contested or abandoned claim stay as they are, which costs room and nothing else.
"""

import random
from collections.abc import Iterable, Sequence
from itertools import accumulate, starmap
from operator import attrgetter
from typing import NamedTuple

from msgspec import msgpack

from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.store.batches import parsed
from joulemesh_collector.store.clickhouse.base import ClickHouseBase, heads_in
from joulemesh_collector.store.clickhouse.cohort import Cohort
from joulemesh_collector.store.clickhouse.head import Head
from joulemesh_collector.store.clickhouse.readings import chunk_records
from joulemesh_collector.store.clickhouse.records import LARGEST, Kind, Record, digest
from joulemesh_collector.store.clickhouse.shard import Shard
from joulemesh_collector.store.interface import Compaction, Loose
from joulemesh_proto.v1 import ingest_pb2

_sequence = attrgetter("number")


class _Frontier(NamedTuple):
    """The last batch that was claimed, and the stream's batches and ticks up to it."""

    sequence: int = 0
    at: int = -LARGEST
    batches: int = 0
    ticks: int = 0


_Unclaimed = tuple[Head, _Frontier, list[Record]]
"""A stream, its frontier, and the batches past that without their bodies, in order."""


class ClickHouseChunks(ClickHouseBase):
    _listed: dict[int, _Frontier]
    """The frontiers that `compactable` saw. A stream whose has moved was taken by another."""

    def compactable(self, ticks: int) -> list[int]:
        heads = heads_in(self._everywhere(Kind.STREAM))
        frontiers = _frontiers(self._everywhere(Kind.FRONTIER))
        newest = {head.agent: head.key for head in heads if head.cursor and not head.run_id}
        self._listed = due = {}
        for head in heads:
            done = frontiers.get(head.key, _Frontier())
            ended = head.final or (not head.run_id and newest.get(head.agent) != head.key)
            if head.batches - done.batches > 1 and (ended or head.ticks - done.ticks > ticks):
                due[head.key] = done
        # So that collectors share the work.
        return random.sample(list(due), len(due))

    def loose_batches(self, streams: list[int], ticks: int) -> Iterable[Loose]:
        found: dict[int, list[ingest_pb2.Batch]] = {key: [] for key in streams}
        heads = []
        for shard, own in grouped(streams, self.shard_of).items():
            spans = ["0"]
            for key, (head, done, rows) in self._unclaimed(shard, own).items():
                heads.append(head)
                before = accumulate((row.tag for row in rows), initial=0)
                rows = [row for row, sum_ in zip(rows[:-1], before, strict=False) if sum_ < ticks]
                if rows and self._listed.pop(key, done) == done:
                    ats = [row.at for row in rows]
                    spans.append(
                        f"(owner = {key:d} AND at >= {min(ats)} AND at <= {max(ats)}"
                        f" AND number >= {rows[0].number} AND number <= {rows[-1].number})"
                    )
            for row in sorted(shard.select(Kind.BATCH, " OR ".join(spans)), key=_sequence):
                found[row.owner].append(parsed(row.body))
        # Their layouts are asked for next.
        self._cohort = Cohort(heads, self.shard_of)
        return found.items()

    def replace_batches(self, compactions: Sequence[Compaction]) -> int:
        self._end_cohort()
        due = (each for each in compactions if each.sequences)
        by_shard = grouped(due, lambda each: self.shard_of(each.stream))
        return sum(starmap(self._replace, by_shard.items()))

    def _unclaimed(self, shard: Shard, streams: list[int]) -> dict[int, _Unclaimed]:
        states = shard.among((Kind.STREAM, Kind.FRONTIER), "owner", streams)
        frontiers = _frontiers([row for row in states if row.kind == Kind.FRONTIER])
        found: dict[int, _Unclaimed] = {}
        each = ["0"]
        for head in heads_in(row for row in states if row.kind == Kind.STREAM):
            done = frontiers.get(head.key, _Frontier())
            found[head.key] = head, done, []
            since = done.at if head.rising else -LARGEST
            each.append(f"(owner = {head.key} AND at >= {since} AND number > {done.sequence})")
        for row in sorted(shard.select(Kind.BATCH, " OR ".join(each), bare=True), key=_sequence):
            found[row.owner][2].append(row)
        return found

    def _replace(self, shard: Shard, compactions: list[Compaction]) -> int:
        unclaimed = self._unclaimed(shard, [each.stream for each in compactions])
        plans: dict[Record, list[Record]] = {}
        frontiers = []
        for stream, sequences, chunks in compactions:
            _, done, rows = unclaimed.get(stream, (None, _Frontier(), []))
            rows = rows[: len(sequences)]
            if [row.number for row in rows] != sorted(sequences):
                continue
            first, last = rows[0].number, rows[-1].number
            new = [
                r for n, chunk in enumerate(chunks) for r in chunk_records(stream, chunk, last, n)
            ]
            content = digest(*sequences, *(row.body for row in new))
            claim = Record(Kind.CLAIM, stream, last, content, tag=first)
            plans[claim] = [*new, *(row.removal() for row in rows)]
            ticks = done.ticks + sum(row.tag for row in rows)
            body = msgpack.encode(_Frontier(last, rows[-1].at, done.batches + len(rows), ticks))
            frontiers.append(Record(Kind.FRONTIER, stream, version=last, body=body))
        if not plans:
            return 0
        self._write(shard, [*plans, *frontiers])
        overlaps = (f"(owner = {c.owner} AND at >= {c.tag} AND tag <= {c.at})" for c in plans)
        claims = shard.select(Kind.CLAIM, " OR ".join(overlaps))
        contested = {claim.owner for claim in claims if claim not in plans}
        rows = [
            row for claim, plan in plans.items() if claim.owner not in contested for row in plan
        ]
        self._write(shard, rows)
        return sum(row.kind == Kind.BATCH for row in rows)


def _frontiers(rows: list[Record]) -> dict[int, _Frontier]:
    return {row.owner: msgpack.decode(row.body, type=_Frontier) for row in rows}
