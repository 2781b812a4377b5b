"""The embedded store: its streams and their readings, joined with its other parts."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

from joulemesh_collector.model.run import Window
from joulemesh_collector.store.batches import body_of, parsed, ticks_of
from joulemesh_collector.store.interface import (
    Delivery,
    Loss,
    Opened,
    Outline,
    Store,
    StoreError,
    Stream,
)
from joulemesh_collector.store.sqlite.chunks import SqliteChunks
from joulemesh_collector.store.sqlite.clocks import SqliteClocks
from joulemesh_collector.store.sqlite.ledger import SqliteLedger
from joulemesh_collector.store.sqlite.pruning import SqlitePruning
from joulemesh_collector.store.sqlite.runs import SqliteRuns
from joulemesh_proto.v1 import ingest_pb2, readings_pb2

_STREAMS = "SELECT key, origin, cursor, first_ns, last_ns, final FROM streams"
_ADVANCE = """UPDATE streams SET cursor = ?2, first_ns = min(coalesce(first_ns, ?3), ?3),
    last_ns = max(coalesce(last_ns, ?4), ?4), final = ?5 WHERE key = ?1"""
_OPEN_LOSS = "WHERE stream = ?1 AND before_ns IS NULL"
_IN_STEP = f" AND cursor = ?2 - 1 AND NOT EXISTS (SELECT 1 FROM losses {_OPEN_LOSS})"


class SqliteStore(SqliteClocks, SqliteRuns, SqliteChunks, SqlitePruning, SqliteLedger, Store):
    def open_streams(self, origins: Sequence[ingest_pb2.Origin]) -> list[Opened | StoreError]:
        known = self.cursors(origin.spool_id for origin in origins)
        if new := [origin for origin in origins if origin.spool_id not in known]:
            with self._writing() as db:
                db.executemany(
                    "INSERT OR IGNORE INTO streams (spool_id, agent, run_id, origin)"
                    " VALUES (?, ?, ?, ?)",
                    [(o.spool_id, o.agent, o.run_id, o.SerializeToString()) for o in new],
                )
        streams = (self._streams("spool_id = ?", origin.spool_id)[0] for origin in origins)
        return [Opened(stream, self.layouts(stream.key)) for stream in streams]

    def cursors(self, spool_ids: Iterable[str]) -> dict[str, int]:
        query = "SELECT spool_id, cursor FROM streams JOIN json_each(?) ON spool_id = value"
        return dict(self.rows(query, json.dumps(list(spool_ids))))

    def note_refusal(self, stream: int, line_ns: int) -> None:
        with self._writing() as db:
            db.execute(
                "INSERT INTO meta VALUES ('refused ' || ?1, json_array(?2, ?2)) ON CONFLICT (key)"
                " DO UPDATE SET value = json_array(json_extract(value, '$[0]'), ?2)",
                (stream, line_ns),
            )

    def refusals(self) -> list[tuple[str, Window]]:
        rows = self.rows(
            "SELECT agent, json_extract(value, '$[0]'), json_extract(value, '$[1]') FROM meta"
            " CROSS JOIN streams ON streams.key = CAST(substr(meta.key, 9) AS INTEGER)"
            " WHERE meta.key GLOB 'refused *' AND cursor = 0"
        )
        return [(agent, (first_ns, last_ns)) for agent, first_ns, last_ns in rows]

    def append(self, deliveries: Sequence[Delivery]) -> None:
        with self._writing():
            for stream, item in deliveries:
                if isinstance(item, ingest_pb2.Batch):
                    self._add_batch(stream, item)
                else:
                    self._add_layout(stream, item)

    def stream(self, key: int) -> Stream:
        return self._streams("key = ?", key)[0]

    def all_streams(self) -> list[Stream]:
        return self._streams("1")

    def run_streams(self, run_id: str) -> list[Stream]:
        return self._streams("run_id = ?", run_id)

    def agent_streams(self, agent: str) -> list[Stream]:
        return self._streams("run_id = '' AND agent = ?", agent)

    def device_streams(self, devices: Collection[str]) -> list[Stream]:
        agents = "SELECT agent FROM json_each(?) JOIN devices ON name = value"
        return self._streams(f"run_id = '' AND agent IN ({agents})", json.dumps(list(devices)))

    def devices(self) -> dict[str, str]:
        return dict(self.rows("SELECT name, role FROM devices ORDER BY role <> 'node'"))

    def layouts(self, stream: int) -> list[readings_pb2.Layout]:
        rows = self.rows("SELECT layout FROM layouts WHERE stream = ? ORDER BY id", stream)
        return [readings_pb2.Layout.FromString(row[0]) for row in rows]

    def batches(self, stream: int, start_ns: int, end_ns: int) -> Iterator[ingest_pb2.Batch]:
        for _, _, rollup, body in self._pieces(stream, (start_ns, end_ns), "batch"):
            yield parsed(body, rollup)

    def outline(self, stream: int, span: Window) -> Outline:
        rows = self._pieces(stream, span, "NULL")
        return Outline(
            [(layout, rollup) for _, layout, rollup, body in rows if body is None],
            [parsed(body) for _, _, _, body in rows if body is not None],
        )

    def _pieces(self, stream: int, span: Window, of_rolled: str) -> list[Any]:
        # One statement, so that a compaction meanwhile can neither hide nor repeat a reading.
        where = "WHERE stream = ?1 AND last_ns >= ?2 AND first_ns <= ?3"
        query = (
            f"SELECT last_ns, layout, rollup, {of_rolled} FROM rolled_chunks {where}"
            f" UNION ALL SELECT last_ns, NULL, NULL, batch FROM chunks {where}"
            f" UNION ALL SELECT last_ns, NULL, NULL, batch FROM batches {where}"
            f" UNION ALL SELECT last_ns, NULL, NULL, batch FROM thinned {where}"
        )
        # SQLite would copy every blob to sort it.
        return sorted(self.rows(query, stream, *span), key=itemgetter(0))

    def last_batch(self, stream: int) -> ingest_pb2.Batch | None:
        query = "SELECT batch FROM batches WHERE stream = ? ORDER BY sequence DESC LIMIT 1"
        rows = self.rows(query, stream)
        return ingest_pb2.Batch.FromString(rows[0][0]) if rows else None

    def losses(self, stream: int) -> list[Loss]:
        query = "SELECT batches, after_ns, before_ns, reason FROM losses WHERE stream = ?"
        return [Loss(*row) for row in self.rows(query, stream)]

    def _streams(self, where: str, *parameters: object) -> list[Stream]:
        rows = self.rows(f"{_STREAMS} WHERE {where} ORDER BY key", *parameters)
        return [
            Stream(key, ingest_pb2.Origin.FromString(origin), cursor, first, last, bool(final))
            for key, origin, cursor, first, last, final in rows
        ]

    def _add_layout(self, stream: int, layout: readings_pb2.Layout) -> None:
        added = self._db.execute(
            "INSERT OR IGNORE INTO layouts VALUES (?, ?, ?)",
            (stream, layout.id, layout.SerializeToString()),
        )
        if added.rowcount:
            self._db.executemany(
                "INSERT OR REPLACE INTO devices"
                " SELECT ?, agent, ? FROM streams WHERE key = ? AND run_id = ''",
                [(device.name, device.role, stream) for device in layout.devices],
            )

    def _add_batch(self, stream: int, batch: ingest_pb2.Batch) -> None:
        db, place = self._db, (stream, batch.sequence, batch.first_ns, batch.last_ns)
        head = *place, batch.final
        if batch.HasField("tombstone") or not db.execute(_ADVANCE + _IN_STEP, head).rowcount:
            if not self._note_losses(stream, batch):
                return
            db.execute(_ADVANCE, head)
        row = *place, ticks_of(batch), body_of(batch)
        db.execute("INSERT INTO batches VALUES (?, ?, ?, ?, ?, ?)", row)
        self._add_clock_data(stream, batch)
        self._add_marks(stream, batch.marks[:])

    def _note_losses(self, stream: int, batch: ingest_pb2.Batch) -> bool:
        """For a batch that is out of step. Returns whether it has new readings."""
        db = self._db
        query = "SELECT cursor, last_ns FROM streams WHERE key = ?"
        if (row := db.execute(query, (stream,)).fetchone()) is None:
            if self.rows(
                "SELECT 1 FROM sqlite_sequence WHERE name = 'streams' AND seq >= ?", stream
            ):
                return False  # Its run was deleted.
            raise StoreError(f"the store {self._path} has no stream {stream}")
        cursor, last_ns = row
        if batch.sequence <= cursor:
            return False
        dead = batch.HasField("tombstone")
        if lost := batch.sequence - cursor - (not dead):
            reason = batch.tombstone.reason or "they never arrived"
            db.execute(
                "INSERT INTO losses VALUES (?, ?, ?, ?, NULL, ?)",
                (stream, batch.sequence, lost, last_ns, reason),
            )
        if dead:
            db.execute("UPDATE streams SET cursor = ? WHERE key = ?", (batch.sequence, stream))
        else:
            db.execute(f"UPDATE losses SET before_ns = ?2 {_OPEN_LOSS}", (stream, batch.first_ns))
        return not dead
