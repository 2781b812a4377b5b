"""The embedded store's clock data: epochs, wall pairs and exchanges."""

from collections.abc import Sequence
from dataclasses import astuple

from joulemesh_collector.store.interface import EXCHANGES_AROUND, ClockExchange, Epoch, Meeting
from joulemesh_collector.store.sqlite.base import SqliteBase
from joulemesh_proto.v1 import ingest_pb2

_ADD_WALL_PAIR = "INSERT OR IGNORE INTO wall_pairs VALUES (?, ?, ?)"
_OWN = f"SELECT {', '.join(ClockExchange._fields)} FROM exchanges WHERE stream = ?1"
_NTH = f"LIMIT 1 OFFSET {EXCHANGES_AROUND - 1}"
_SENT = "SELECT sent_ns FROM exchanges WHERE stream = ?1"
_AROUND = f"""{_OWN} AND sent_ns
    BETWEEN coalesce(({_SENT} AND sent_ns < ?2 ORDER BY sent_ns DESC {_NTH}), -1e19)
    AND coalesce(({_SENT} AND sent_ns > ?3 ORDER BY sent_ns {_NTH}), 1e19) ORDER BY sent_ns"""
# Two steps from the newest exchange, since drift adds up over a long stream.
_STAMP = "SELECT sent_ns + (?2 - received_ns) AS stamp FROM exchanges WHERE stream = ?1"
_STAMP_NEAR = f"""SELECT coalesce(
    ({_STAMP} AND sent_ns >= rough.stamp ORDER BY sent_ns LIMIT 1), rough.stamp)
    FROM ({_STAMP} ORDER BY sent_ns DESC LIMIT 1) AS rough"""


class SqliteClocks(SqliteBase):
    def claim_epoch(self, candidate: Epoch) -> Epoch:
        with self._writing() as db:
            if stored := candidate.same_boot_in(self.epochs()):
                return stored
            db.execute("INSERT INTO epochs VALUES (?, ?, ?, ?, ?)", astuple(candidate))
        return candidate

    def extend_epoch(self, epoch: int, line_ns: int) -> None:
        with self._writing() as db:
            db.execute("UPDATE epochs SET last_ns = max(last_ns, ?) WHERE id = ?", (line_ns, epoch))

    def meetings(self, epoch: int) -> list[Meeting]:
        query = (
            "SELECT stream, agent, m.first_ns, m.last_ns FROM meetings AS m"
            " JOIN streams ON key = stream WHERE epoch = ? ORDER BY stream"
        )
        return [Meeting(*row) for row in self.rows(query, epoch)]

    def add_wall_pairs(self, pairs: Sequence[tuple[int, int]], epoch: int = 0) -> None:
        with self._writing() as db:
            db.executemany(_ADD_WALL_PAIR, [(-epoch, *pair) for pair in pairs])

    def epochs(self) -> list[Epoch]:
        return [Epoch(*row) for row in self.rows("SELECT * FROM epochs ORDER BY start_ns")]

    def wall_pairs(self, stream: int) -> list[tuple[int, int]]:
        query = "SELECT clock_ns, wall_ns FROM wall_pairs WHERE stream = ? ORDER BY clock_ns"
        return self.rows(query, stream)

    def exchanges(self, stream: int, start_ns: int, end_ns: int) -> list[ClockExchange]:
        return list(map(ClockExchange._make, self.rows(_AROUND, stream, start_ns, end_ns)))

    def stamp_near(self, stream: int, line_ns: int) -> int | None:
        rows = self.rows(_STAMP_NEAR, stream, line_ns)
        return int(rows[0][0]) if rows else None

    def _add_clock_data(self, stream: int, batch: ingest_pb2.Batch) -> None:
        db = self._db
        for pair in batch.wall_pairs[:]:
            db.execute(_ADD_WALL_PAIR, (stream, pair.clock_ns, pair.wall_ns))
        for exchange in batch.exchanges[:]:
            fields = ClockExchange.of(exchange)
            db.execute("INSERT OR IGNORE INTO exchanges VALUES (?,?,?,?,?,?)", (stream, *fields))
            db.execute(
                "INSERT INTO meetings VALUES (?1, ?2, ?3, ?3) ON CONFLICT (epoch, stream) DO UPDATE"
                " SET first_ns = min(first_ns, ?3), last_ns = max(last_ns, ?3)",
                (exchange.epoch, stream, exchange.sent_ns),
            )
