"""The embedded store's part in retention: thinning and removing readings, streams and runs."""

import shutil
import sqlite3
from collections.abc import Collection
from contextlib import suppress
from json import dumps
from typing import Any

from joulemesh_collector.model.run import Window
from joulemesh_collector.store.batches import parsed
from joulemesh_collector.store.interface import EXCHANGES_AROUND, Room, StoreError, Thinning, Usage
from joulemesh_collector.store.sqlite import database
from joulemesh_collector.store.sqlite.base import SqliteBase

# Ingest waits for each commit here, so they are kept short.
_ROWS_PER_COMMIT = 1000
_PAGES_PER_COMMIT = 250
_OF_A_STREAM = (
    *("batches", "chunks", "rolled_chunks", "thinned", "layouts", "losses", "pruned"),
    *("wall_pairs", "exchanges", "meetings"),
)
_OF_A_RUN = (
    *("streams", "marks", "run_spans", "run_labels", "scheduled_runs"),
    *("results", "result_reports"),
)
_INSIDE = "stream = ?1 AND first_ns > ?2 AND last_ns > ?2 AND last_ns < ?3"
# The newest batch has the watermarks.
_READINGS = {
    "chunks": _INSIDE,
    "rolled_chunks": _INSIDE,
    "batches": f"{_INSIDE} AND sequence < (SELECT max(sequence) FROM batches WHERE stream = ?1)",
}
_THINNED = {"thinned": _INSIDE}
_REMOVABLE = _READINGS | _THINNED
_Row = tuple[int, str, int, Any]
"""Its last stamp, table and rowid, and one more column."""


class SqlitePruning(SqliteBase):
    def usage(self) -> Usage:
        streams = "streams WHERE first_ns IS NOT NULL"
        tables = "runs", streams, "batches", "chunks", "rolled_chunks", "thinned", "exchanges"
        query = "SELECT " + ", ".join(f"(SELECT count(*) FROM {table})" for table in tables)
        runs, kept, batches, *chunks, exchanges = self.rows(query)[0]
        files = [self._path, self._path.with_name(f"{self._path.name}-wal")]
        size = sum(file.stat().st_size for file in files if file.exists())
        return Usage(database.FORMAT, size, runs, kept, batches, sum(chunks), exchanges)

    def room(self) -> Room:
        [(used_bytes, unused_bytes)] = self.rows(
            "SELECT (page_count - freelist_count) * page_size, freelist_count * page_size"
            " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        with suppress(OSError):
            total, _, free = shutil.disk_usage(self._path)
            if total:  # Some file systems tell no size.
                return Room(used_bytes, free + unused_bytes, total)
        return Room(used_bytes)

    def first_stamp(self, stream: int) -> int | None:
        firsts = (f"SELECT min(first_ns) FROM {table} WHERE stream = ?1" for table in _REMOVABLE)
        rows = self.rows(" UNION ALL ".join(firsts), stream)
        return min((at_ns for (at_ns,) in rows if at_ns is not None), default=None)

    def runs_marked_since(self, seen: int) -> tuple[list[str], int]:
        rows = self.rows(
            "SELECT run_id, max(marks.number), id IS NOT NULL FROM marks"
            " LEFT JOIN runs ON id = run_id WHERE marks.number > ? GROUP BY run_id",
            seen,
        )
        return [row[0] for row in rows if row[2]], max((row[1] for row in rows), default=seen)

    def first_prunable(self, stream: int, span: Window, *, thinned: bool = False) -> int | None:
        oldest = self._inside(_THINNED if thinned else _READINGS, stream, span, most=1)
        return oldest[0][0] if oldest else None

    def thin(self, stream: int, span: Window, convert: Thinning) -> int:
        if not (rows := self._inside(_READINGS, stream, span, "batch")):
            return 0
        made = convert([parsed(row[-1]) for row in rows])
        with self._writing() as db:
            # A compaction meanwhile has moved some of them.
            if [r[:-1] for r in self._inside(_READINGS, stream, span)] != [r[:-1] for r in rows]:
                return 0
            self._delete(rows)
            db.executemany(
                "INSERT INTO thinned VALUES (?, ?, ?, ?)",
                [(stream, each.first_ns, each.last_ns, each.SerializeToString()) for each in made],
            )
        return len(rows)

    def prune(self, stream: int, span: Window) -> int:
        removed = 0
        while self._inside(_REMOVABLE, stream, span, most=1):
            with self._writing() as db:
                if rows := self._inside(_REMOVABLE, stream, span, "first_ns", _ROWS_PER_COMMIT):
                    removed += len(rows)
                    # One record stands for all that has gone from this span, now and earlier.
                    rows += self._inside({"pruned": _INSIDE}, stream, span, "first_ns")
                    self._delete(rows)
                    whole = min(row[-1] for row in rows), max(row[0] for row in rows)
                    db.execute("INSERT INTO pruned VALUES (?, ?, ?)", (stream, *whole))
        return removed

    def prune_exchanges(self, stream: int, span: Window) -> None:
        # Twice as many as a fit takes, since its span moves a little as a stream grows.
        nth = f"LIMIT 1 OFFSET {2 * EXCHANGES_AROUND}"
        inside = "SELECT sent_ns FROM exchanges WHERE stream = ?1 AND sent_ns > ?2 AND sent_ns < ?3"
        edges = f"SELECT ({inside} ORDER BY 1 {nth}), ({inside} ORDER BY 1 DESC {nth})"
        [(first_ns, last_ns)] = self.rows(edges, stream, *span)
        if first_ns is not None and first_ns <= last_ns:
            with self._writing() as db:
                query = "DELETE FROM exchanges WHERE stream = ? AND sent_ns BETWEEN ? AND ?"
                db.execute(query, (stream, first_ns, last_ns))

    def forget_stream(self, stream: int, cursor: int, on_line: Window) -> bool:
        with self._writing() as db:
            emptied = db.execute(
                "UPDATE streams SET first_ns = NULL, last_ns = NULL WHERE key = ? AND cursor = ?",
                (stream, cursor),
            ).rowcount
            if emptied:
                self._empty(stream)
                db.execute(
                    "INSERT OR IGNORE INTO forgotten SELECT agent, ?, ? FROM streams WHERE key = ?",
                    (*on_line, stream),
                )
        return bool(emptied)

    def pruned(self, stream: int) -> list[Window]:
        query = "SELECT first_ns, last_ns FROM pruned WHERE stream = ? ORDER BY first_ns"
        return self.rows(query, stream)

    def forgotten(self, devices: Collection[str], span: Window) -> list[str]:
        rows = self.rows(
            "SELECT DISTINCT name FROM json_each(?) JOIN devices ON name = value"
            " JOIN forgotten USING (agent) WHERE last_ns >= ? AND first_ns <= ? ORDER BY name",
            dumps(list(devices)),
            *span,
        )
        return [row[0] for row in rows]

    def delete_run(self, run_id: str) -> None:
        if not run_id:  # Streams of no one run have the empty id.
            return
        with self._writing() as db:
            for (stream,) in self.rows("SELECT key FROM streams WHERE run_id = ?", run_id):
                self._empty(stream)
            for table in _OF_A_RUN:
                db.execute(f"DELETE FROM {table} WHERE run_id = ?", (run_id,))
            db.execute("DELETE FROM runs WHERE id = ?", (run_id,))

    def shrink(self) -> None:
        free = self.rows("PRAGMA freelist_count")[0][0]
        try:
            for _ in range(0, free, _PAGES_PER_COMMIT):
                self._db.executescript(f"PRAGMA incremental_vacuum({_PAGES_PER_COMMIT})")
            if free:
                self._db.executescript("PRAGMA wal_checkpoint(PASSIVE)")
        except sqlite3.Error as error:
            raise StoreError(f"cannot shrink the store {self._path}: {error}") from None

    def _inside(
        self, tables: dict[str, str], stream: int, span: Window, column: str = "0", most: int = -1
    ) -> list[_Row]:
        """The rows that meet their tables' conditions, the oldest first."""
        each = (
            f"SELECT last_ns, '{table}', rowid, {column} FROM {table} WHERE {where}"
            for table, where in tables.items()
        )
        return sorted(
            self.rows(f"{' UNION ALL '.join(each)} ORDER BY 1 LIMIT ?4", stream, *span, most)
        )

    def _delete(self, rows: list[_Row]) -> None:
        for _, table, rowid, _ in rows:
            self._db.execute(f"DELETE FROM {table} WHERE rowid = ?", (rowid,))

    def _empty(self, stream: int) -> None:
        for table in _OF_A_STREAM:
            self._db.execute(f"DELETE FROM {table} WHERE stream = ?", (stream,))
