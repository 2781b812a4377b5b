"""The embedded store's runs and their marks."""

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache

import msgspec

from joulemesh_collector.model.naming import Naming
from joulemesh_collector.store.interface import ClusterRun, Result, RunEntry, StoredMark, Totals
from joulemesh_collector.store.sqlite.base import SqliteBase
from joulemesh_proto.v1 import marks_pb2

_HAS_OWN_STREAMS = "EXISTS (SELECT 1 FROM streams WHERE run_id = ?1)"
_labels_in = lru_cache(8192)(msgspec.json.Decoder(dict[str, str]).decode)
"""Runs share their labels, which nobody changes in place."""


class SqliteRuns(SqliteBase):
    def add_marks(self, marks: Sequence[marks_pb2.Mark]) -> None:
        with self._writing():
            self._add_marks(None, marks)

    def run_ids(self, limit: int | None = None) -> list[str]:
        rows = self.rows("SELECT id FROM runs ORDER BY number DESC LIMIT ?", limit or -1)
        return [row[0] for row in rows]

    def run_entries(self, limit: int | None = None) -> list[RunEntry]:
        newest = f"(SELECT * FROM runs ORDER BY number DESC LIMIT {limit or 0:d})"
        rows = self.rows(
            "SELECT id, name, coalesce(labels, '{}'), start_ns, end_ns, attributed_j"
            f" FROM {newest if limit else 'runs'} LEFT JOIN run_labels AS l ON l.run_id = id"
            " LEFT JOIN run_spans AS s ON s.run_id = id LEFT JOIN results AS r ON r.run_id = id"
            " ORDER BY number DESC"
        )
        return [RunEntry(id_, name, _labels_in(text), a, b, j) for id_, name, text, a, b, j in rows]

    def naming(self, run_id: str) -> Naming:
        query = "SELECT name, labels FROM runs LEFT JOIN run_labels ON run_id = id WHERE id = ?"
        for name, labels in self.rows(query, run_id):
            return Naming(name, dict(_labels_in(labels or "{}")))
        return Naming()

    def edit_run(self, run_id: str, change: Naming) -> None:
        with self._writing():
            self._edit(run_id, change)

    def find_run(self, id_or_name: str) -> str | None:
        query = "SELECT id FROM runs WHERE id = ?1 OR name = ?1 ORDER BY id = ?1 DESC, number DESC"
        rows = self.rows(f"{query} LIMIT 1", id_or_name)
        return rows[0][0] if rows else None

    def runs_near(self, start_ns: int, end_ns: int, *, embedded: bool) -> list[str]:
        query = (
            "SELECT run_id FROM run_spans WHERE embedded = ? AND start_ns <= ?"
            " AND (end_ns IS NULL OR end_ns >= ?) ORDER BY start_ns"
        )
        return [row[0] for row in self.rows(query, embedded, end_ns, start_ns)]

    def cluster_runs(self, start_ns: int, end_ns: int) -> list[ClusterRun]:
        rows = self.rows(
            "SELECT id, name, coalesce(labels, '{}'), start_ns, end_ns,"
            " (SELECT count(*) FROM marks WHERE run_id = id), id IN scheduled_runs"
            " FROM run_spans NOT INDEXED JOIN runs ON id = run_spans.run_id"
            " LEFT JOIN run_labels USING (run_id)"
            " WHERE NOT embedded AND start_ns <= ? AND (end_ns IS NULL OR end_ns >= ?)",
            *(end_ns, start_ns),
        )
        return [
            ClusterRun(id_, name, _labels_in(text), first, last, marks, bool(scheduled))
            for id_, name, text, first, last, marks, scheduled in rows
        ]

    def marking_streams(self) -> set[int]:
        return {row[0] for row in self.rows("SELECT DISTINCT stream FROM marks") if row[0]}

    def set_system(self, system_json: str) -> None:
        with self._writing() as db:
            db.execute("INSERT OR REPLACE INTO meta VALUES ('system', ?)", (system_json,))

    def system(self) -> str:
        return "".join(row[0] for row in self.rows("SELECT value FROM meta WHERE key = 'system'"))

    def put_result(self, run_id: str, result: Result, report: bytes) -> None:
        *joules, work = result.totals
        with self._writing() as db:
            db.execute(
                "INSERT OR REPLACE INTO results SELECT id, ?, ?, ?, ?, ?, ? FROM runs WHERE id = ?",
                (*joules, json.dumps(work), run_id),
            )
            db.execute(
                "INSERT OR REPLACE INTO result_reports SELECT id, ?, ? FROM runs WHERE id = ?",
                (result.basis, report, run_id),
            )

    def result(self, run_id: str) -> Result | None:
        for *joules, work, basis in self.rows(
            "SELECT total_j, low_j, high_j, measured_j, attributed_j, work, basis"
            " FROM results JOIN result_reports USING (run_id) WHERE run_id = ?",
            run_id,
        ):
            return Result(Totals._make([*joules, json.loads(work)]), basis)
        return None

    def result_report(self, run_id: str, result: Result) -> bytes:
        query = "SELECT report FROM result_reports WHERE run_id = ? AND basis = ?"
        return b"".join(row[0] for row in self.rows(query, run_id, result.basis))

    def run_system(self, run_id: str) -> str:
        return "".join(row[0] for row in self.rows("SELECT system FROM runs WHERE id = ?", run_id))

    def marks(self, run_id: str) -> list[StoredMark]:
        rows = self.rows("SELECT stream, mark FROM marks WHERE run_id = ? ORDER BY rowid", run_id)
        return [StoredMark(stream, marks_pb2.Mark.FromString(mark)) for stream, mark in rows]

    def _add_marks(self, stream: int | None, marks: Iterable[marks_pb2.Mark]) -> None:
        for mark in marks:
            self._db.execute(
                "INSERT INTO marks VALUES (NULL, ?, ?, ?)",
                (mark.run_id, stream, mark.SerializeToString()),
            )
            if mark.HasField("opened"):
                first = self._db.execute(
                    f"INSERT OR IGNORE INTO runs (id, name, system) SELECT ?1, ?2, coalesce("
                    f"(SELECT value FROM meta WHERE key = 'system' AND NOT {_HAS_OWN_STREAMS}), '')",
                    (mark.run_id, mark.opened.name),
                ).rowcount
                if first and mark.opened.scheduled:
                    self._db.execute("INSERT INTO scheduled_runs VALUES (?)", (mark.run_id,))
            if mark.opened.labels:
                self._edit(mark.run_id, Naming.of_opening(mark.opened.labels))
            if mark.HasField("opened") or mark.HasField("closed"):
                self._note_span(stream, mark)

    def _edit(self, run_id: str, change: Naming) -> None:
        now = self.naming(run_id).after([change])
        self._db.execute("UPDATE runs SET name = ? WHERE id = ?", (now.name, run_id))
        self._db.execute(
            "INSERT OR REPLACE INTO run_labels SELECT id, ? FROM runs WHERE id = ?",
            (json.dumps(now.labels), run_id),
        )

    def _note_span(self, stream: int | None, mark: marks_pb2.Mark) -> None:
        """Keep roughly when each live run was, by the stream's latest clock data."""
        shift_ns = self._db.execute(
            "SELECT coalesce((SELECT received_ns - sent_ns FROM exchanges WHERE stream = ?1"
            " ORDER BY sent_ns DESC), (SELECT wall_ns - clock_ns FROM wall_pairs WHERE stream = ?1"
            " ORDER BY clock_ns DESC), CASE WHEN ?1 IS NULL THEN 0 END)",
            (stream,),
        ).fetchone()[0]
        if shift_ns is not None:
            column, extreme = ("start_ns", "min") if mark.HasField("opened") else ("end_ns", "max")
            self._db.execute(
                f"INSERT INTO run_spans (run_id, embedded, {column})"
                f" VALUES (?1, {_HAS_OWN_STREAMS}, ?2 + ?3) ON CONFLICT (run_id) DO UPDATE"
                f" SET {column} = {extreme}(coalesce({column}, ?2 + ?3), ?2 + ?3)",
                (mark.run_id, mark.at_ns, shift_ns),
            )
