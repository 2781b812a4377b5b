"""The ClickHouse store's runs and their marks, all on the first shard."""

import secrets
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import msgpack

from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.naming import Naming
from joulemesh_collector.model.run import Window
from joulemesh_collector.store.clickhouse.base import ClickHouseBase, heads_in
from joulemesh_collector.store.clickhouse.head import owner_tag
from joulemesh_collector.store.clickhouse.records import (
    LARGEST,
    Kind,
    Record,
    among,
    bounded,
    digest,
)
from joulemesh_collector.store.interface import ClusterRun, Result, RunEntry, StoredMark, Stream
from joulemesh_proto.v1 import marks_pb2

_LATE_NS = 300 * 10**9
"""Far longer than a write is tried for."""
_OF_A_RUN = Kind.RUN, Kind.MARK, Kind.RUN_EDGE, Kind.NAMING, Kind.RESULT, Kind.RESULT_REPORT
_naming_in = msgpack.Decoder(Naming).decode


class NewMark(NamedTuple):
    mark: marks_pb2.Mark
    stream: int
    number: int
    """The same each time that the mark is sent."""
    shift_ns: int | None


def mark_record(new: NewMark, order: int) -> Record:
    """The version keeps the order of arrival, and makes the first of two copies count."""
    key = digest(new.mark.run_id), new.stream, new.number
    return Record(Kind.MARK, *key, LARGEST - 1 - order, body=new.mark.SerializeToString())


def run_record(run_id: str, name: str, system: str, order: int, scheduled: bool) -> Record:
    body = msgpack.encode((run_id, name, system))
    return Record(Kind.RUN, digest(run_id), order, scheduled, tag=digest(name), body=body)


def naming_record(run_id: str, change: Naming, order: int, stream: int, number: int) -> Record:
    """Keyed and versioned as a mark is. Its tag tells a new name."""
    key, body = (digest(run_id), stream, number), msgpack.encode(change)
    return Record(Kind.NAMING, *key, LARGEST - 1 - order, tag=bool(change.name), body=body)


def edge_record(run_id: str, line_ns: int, order: int, *, end: bool, embedded: bool) -> Record:
    body = msgpack.encode((run_id, bounded(line_ns)))
    return Record(Kind.RUN_EDGE, digest(run_id), end, order, tag=embedded, body=body)


def result_records(run_id: str, result: Result, report: bytes, order: int) -> list[Record]:
    """Each has a key of its own, since that of a removed row can never be used again."""
    key = digest(run_id), order, digest(result.basis)
    return [
        Record(Kind.RESULT, *key, body=msgpack.encode(result)),
        Record(Kind.RESULT_REPORT, *key, body=report),
    ]


def refusal_records(stream: int, first_ns: int, last_ns: int) -> list[Record]:
    """Their versions keep the earliest and the latest."""
    first_ns, last_ns = (max(1, min(at, LARGEST - 1)) for at in (first_ns, last_ns))
    return [
        Record(Kind.REFUSAL, stream, 0, 0, LARGEST - first_ns),
        Record(Kind.REFUSAL, stream, 1, 0, last_ns),
    ]


class ClickHouseRuns(ClickHouseBase):
    def note_refusal(self, stream: int, line_ns: int) -> None:
        self._write(self._first, refusal_records(stream, line_ns, line_ns))

    def refusals(self) -> list[tuple[str, Window]]:
        rows = {(row.owner, row.at): row.version for row in self._first.select(Kind.REFUSAL)}
        heads = heads_in(self._of_streams(Kind.STREAM, {stream for stream, _ in rows}))
        return [
            (h.agent, (LARGEST - rows[h.key, 0], rows[h.key, 1])) for h in heads if not h.cursor
        ]

    def add_marks(self, marks: Sequence[marks_pb2.Mark]) -> None:
        new = [NewMark(mark, 0, secrets.randbits(62), 0) for mark in marks]
        self._write(self._first, self._mark_records(new))

    def run_ids(self, limit: int | None = None) -> list[str]:
        return [run[0] for run in self._runs("1")][: limit or None]

    def run_entries(self, limit: int | None = None) -> list[RunEntry]:
        runs = {digest(run[0]): run for run in self._runs("1")[: limit or None]}
        where = wheres[0] if len(wheres := list(among("owner", runs))) == 1 else "1"
        namings, (starts, ends) = self._namings(where), self._edges(where)
        results = self._first.select(Kind.RESULT, where)
        joules = {
            row.owner: msgpack.decode(row.body, type=Result).totals.attributed_j for row in results
        }
        return [
            RunEntry(
                id_, now.name or name, now.labels, starts.get(id_), ends.get(id_), joules.get(key)
            )
            for key, (id_, name, _) in runs.items()
            for now in [namings.get(key) or Naming()]
        ]

    def naming(self, run_id: str) -> Naming:
        return self._namings(f"owner = {digest(run_id)}").get(digest(run_id), Naming())

    def edit_run(self, run_id: str, change: Naming) -> None:
        # Another collector's wall clock may be ahead of this one's.
        earlier = self._first.select(Kind.NAMING, f"owner = {digest(run_id)}")
        order = self._next_order(max((LARGEST - 1 - row.version for row in earlier), default=0))
        self._write(self._first, [naming_record(run_id, change, order, 0, secrets.randbits(62))])

    def find_run(self, id_or_name: str) -> str | None:
        if self._with_id(id_or_name):
            return id_or_name
        renamed = {key: now.name for key, now in self._namings("tag = 1").items()}
        owners = among("owner", (key for key, name in renamed.items() if name == id_or_name))
        runs = self._runs(" OR ".join([f"tag = {digest(id_or_name)}", *owners]))
        return next(
            (id_ for id_, name, _ in runs if renamed.get(digest(id_), name) == id_or_name), None
        )

    def runs_near(self, start_ns: int, end_ns: int, *, embedded: bool) -> list[str]:
        starts, ends = self._edges(f"tag = {embedded:d}")
        begun = sorted((at_ns, run_id) for run_id, at_ns in starts.items() if at_ns <= end_ns)
        return [run_id for _, run_id in begun if ends.get(run_id, start_ns) >= start_ns]

    def cluster_runs(self, start_ns: int, end_ns: int) -> list[ClusterRun]:
        starts, ends = self._edges("tag = 0")
        near = (r for r, at in starts.items() if at <= end_ns and ends.get(r, start_ns) >= start_ns)
        ids, found = {digest(run_id): run_id for run_id in near}, {}
        for where in among("owner", ids):
            counts = self._first.numbers("owner, count()", Kind.MARK, where, "GROUP BY owner")
            counted = dict(zip(counts[::2], counts[1::2], strict=True))
            namings = self._namings(where)
            for row in reversed(self._first.select(Kind.RUN, where)):
                (id_, name, _), now = msgpack.decode(row.body), namings.get(row.owner) or Naming()
                about = starts[id_], ends.get(id_), counted.get(row.owner, 0), bool(row.number)
                found[id_] = ClusterRun(id_, now.name or name, now.labels, *about)
        return list(found.values())

    def marking_streams(self) -> set[int]:
        return set(self._first.numbers("DISTINCT at", Kind.MARK, "at != 0"))

    def set_system(self, system_json: str) -> None:
        row = Record(Kind.SYSTEM, version=self._order_after(Kind.SYSTEM), body=system_json.encode())
        self._write(self._first, [row])

    def system(self) -> str:
        return "".join(row.body.decode() for row in self._first.select(Kind.SYSTEM))

    def put_result(self, run_id: str, result: Result, report: bytes) -> None:
        if not self._with_id(run_id):
            return
        kinds = Kind.RESULT, Kind.RESULT_REPORT
        earlier = self._first.select(kinds, f"owner = {digest(run_id)}", bare=True)
        order = self._next_order(max((row.at for row in earlier), default=0))
        new = result_records(run_id, result, report, order)
        self._write(self._first, [*(row.removal() for row in earlier), *new])

    def result(self, run_id: str) -> Result | None:
        rows = self._first.select(Kind.RESULT, f"owner = {digest(run_id)}")
        return msgpack.decode(rows[-1].body, type=Result) if rows else None

    def result_report(self, run_id: str, result: Result) -> bytes:
        where = f"owner = {digest(run_id)} AND number = {digest(result.basis)}"
        rows = self._first.select(Kind.RESULT_REPORT, where)
        return rows[-1].body if rows else b""

    def run_system(self, run_id: str) -> str:
        return "".join(system for _, _, system in self._with_id(run_id))

    def marks(self, run_id: str) -> list[StoredMark]:
        self._end_cohort()
        rows = self._first.select(Kind.MARK, f"owner = {digest(run_id)}")
        rows.sort(key=lambda row: -row.version)
        found = (StoredMark(row.at or None, marks_pb2.Mark.FromString(row.body)) for row in rows)
        return [each for each in found if each.mark.run_id == run_id]

    def runs_marked_since(self, seen: int) -> tuple[list[str], int]:
        """Marks are counted, since collectors' writes may land out of order. It may give more runs."""
        rows = self._first.rows(self._first.query(f"kind = {Kind.MARK:d}", bare=True, removed=True))
        newest = sorted(row.version for row in rows if row.version < LARGEST)
        newest = newest[: max(0, len(rows) - seen)]
        limit = min(newest[-1] + _LATE_NS, LARGEST - 1) if newest else -1
        marked = {row.owner for row in rows if row.version <= limit}
        return [run_id for run_id in self.run_ids() if digest(run_id) in marked], len(rows)

    def run_streams(self, run_id: str) -> list[Stream]:
        self._end_cohort()
        if run_id:
            rows = self._first.select(Kind.STREAM, f"tag = {owner_tag('', run_id)}")
        else:
            rows = self._everywhere(Kind.STREAM)
        return [head.stream() for head in heads_in(rows) if head.run_id == run_id]

    def delete_run(self, run_id: str) -> None:
        if not run_id:  # Streams of no one run have the empty id.
            return
        # A device or a note of that name has the same digest.
        rows = self._first.select(_OF_A_RUN, f"owner = {digest(run_id)}", bare=True)
        streams = (stream.key for stream in self.run_streams(run_id))
        rows += self._first.among(Kind, "owner", streams, bare=True)
        self._write(self._first, [row.removal() for row in rows])

    def _with_id(self, run_id: str) -> list[tuple[str, str, str]]:
        return [run for run in self._runs(f"owner = {digest(run_id)}") if run[0] == run_id]

    def _runs(self, where: str) -> list[tuple[str, str, str]]:
        """The id, name and system of each, the newest first. Of two openings the first counts."""
        runs: dict[str, tuple[str, str, str]] = {}
        for row in sorted(self._first.select(Kind.RUN, where), key=lambda row: row.at):
            run = msgpack.decode(row.body, type=tuple[str, str, str])
            runs.setdefault(run[0], run)
        return list(reversed(runs.values()))

    def _namings(self, where: str) -> dict[int, Naming]:
        """By the run's digest."""
        rows = sorted(self._first.select(Kind.NAMING, where), key=lambda row: -row.version)
        by_run = grouped(rows, lambda row: row.owner).items()
        return {run: Naming().after([_naming_in(row.body) for row in own]) for run, own in by_run}

    def _edges(self, where: str) -> tuple[dict[str, int], dict[str, int]]:
        """Each run's first start and last end."""
        starts, ends = edges = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
        for row in self._first.select(Kind.RUN_EDGE, where):
            run_id, line_ns = msgpack.decode(row.body)
            edges[row.at][run_id].append(line_ns)
        return {k: min(at) for k, at in starts.items()}, {k: max(at) for k, at in ends.items()}

    def _mark_records(self, marks: Sequence[NewMark]) -> list[Record]:
        if not marks:
            return []
        # Another collector's wall clock may be ahead of this one's.
        where = f"kind = {Kind.MARK:d} AND version < {LARGEST}"
        lowest = self._first.read(f"SELECT min(version) FROM {self._first.table} WHERE {where}")
        if version := int.from_bytes(lowest, "little"):
            self._next_order(LARGEST - 1 - version)
        rows, opened = [], set()
        for new in marks:
            mark, order = new.mark, self._next_order()
            rows.append(mark_record(new, order))
            if not (mark.HasField("opened") or mark.HasField("closed")):
                continue
            run_id, end = mark.run_id, mark.HasField("closed")
            embedded = bool(run_id and self.run_streams(run_id))
            if new.shift_ns is not None:
                line_ns = mark.at_ns + new.shift_ns
                rows.append(edge_record(run_id, line_ns, order, end=end, embedded=embedded))
            if mark.opened.labels:
                change = Naming.of_opening(mark.opened.labels)
                rows.append(naming_record(run_id, change, order, new.stream, new.number))
            if not end and run_id not in opened and not self._with_id(run_id):
                opened.add(run_id)
                system = "" if embedded else self.system()
                rows.append(
                    run_record(run_id, mark.opened.name, system, order, mark.opened.scheduled)
                )
        return rows
