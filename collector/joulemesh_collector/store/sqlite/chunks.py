"""The embedded store's part in compaction: finding batches, and replacing them by chunks.

A chunk is in `rolled_chunks` if it has a rollup, and else in `chunks`.
"""

import json
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate

from joulemesh_collector.model.run import Window
from joulemesh_collector.store.batches import parsed, without_rollup
from joulemesh_collector.store.interface import Compaction, Loose, Renewal
from joulemesh_collector.store.sqlite.base import SqliteBase
from joulemesh_proto.v1 import ingest_pb2

_CHUNKS_PER_COMMIT = 32


class SqliteChunks(SqliteBase):
    def compactable(self, ticks: int) -> list[int]:
        # Batches that arrived together share pages, which are then rewritten once for all of them.
        rows = self.rows(
            """SELECT stream FROM (
                   SELECT stream, count(*) AS loose, sum(ticks) AS ticks, max(rowid) AS arrival
                   FROM batches GROUP BY stream
               ) JOIN streams AS s ON key = stream
               WHERE loose > 1 AND (ticks > ? OR final OR run_id = '' AND EXISTS (
                   SELECT 1 FROM streams
                   WHERE run_id = '' AND agent = s.agent AND key > s.key AND cursor > 0))
               ORDER BY arrival""",
            ticks,
        )
        return [row[0] for row in rows]

    def loose_batches(self, streams: list[int], ticks: int) -> Iterable[Loose]:
        oldest = "FROM batches WHERE stream = ? ORDER BY sequence LIMIT ?"
        for stream in streams:
            sizes = [size for (size,) in self.rows(f"SELECT ticks {oldest}", stream, ticks + 1)]
            count = bisect_left([0, *accumulate(sizes)], ticks) + 1
            rows = self.rows(f"SELECT batch {oldest}", stream, count)
            yield stream, [parsed(body) for (body,) in rows[:-1]]

    def replace_batches(self, compactions: Sequence[Compaction]) -> int:
        replaced = 0
        with self._writing() as db:
            for stream, sequences, chunks in compactions:
                those = "batches WHERE stream = ? AND sequence IN (SELECT value FROM json_each(?))"
                chosen = stream, json.dumps(sequences)
                if self.rows(f"SELECT count(*) FROM {those}", *chosen) == [(len(sequences),)]:
                    replaced += db.execute(f"DELETE FROM {those}", chosen).rowcount
                    for chunk in chunks:
                        self._add_chunk(stream, chunk)
        return replaced

    def renew_rollups(self, stream: int, span: Window, renew: Renewal) -> int:
        where, renewed = "WHERE stream = ?1 AND last_ns BETWEEN ?2 AND ?3", []
        for table, row, rollup, body in self.rows(
            f"SELECT 'rolled_chunks', rowid, rollup, batch FROM rolled_chunks {where}"
            f" UNION ALL SELECT 'chunks', rowid, NULL, batch FROM chunks {where}",
            *(stream, *span),
        ):
            if renew(chunk := parsed(body, rollup)):
                renewed.append((table, row, body, chunk))
        # Ingest waits for each commit, so they are kept short.
        for first in range(0, len(renewed), _CHUNKS_PER_COMMIT):
            with self._writing() as db:
                for table, row, body, chunk in renewed[first : first + _CHUNKS_PER_COMMIT]:
                    # It may have been pruned meanwhile, and its row given to another.
                    same = f"{table} WHERE rowid = ? AND stream = ? AND batch = ?"
                    if db.execute(f"DELETE FROM {same}", (row, stream, body)).rowcount:
                        self._add_chunk(stream, chunk)
        return len(renewed)

    def _add_chunk(self, stream: int, chunk: ingest_pb2.Batch) -> None:
        place, body = (stream, chunk.first_ns, chunk.last_ns), without_rollup(chunk)
        if chunk.rollup:
            rolled = *place, chunk.blocks[0].layout_id, chunk.rollup, body
            self._db.execute("INSERT INTO rolled_chunks VALUES (?, ?, ?, ?, ?, ?)", rolled)
        else:
            self._db.execute("INSERT INTO chunks VALUES (?, ?, ?, ?)", (*place, body))
