"""One shard: writes that a majority of its replicas hold, and reads from one that is current."""

import random
import struct
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from joulemesh_collector.store.clickhouse import records, schema
from joulemesh_collector.store.clickhouse.connection import Connection, ServerError, literal
from joulemesh_collector.store.clickhouse.records import Kinds, Record, of_kinds
from joulemesh_collector.store.interface import StoreError
from joulemesh_collector.store.location import Servers

T = TypeVar("T")

_PATIENCE_S = 20.0
_CATCH_UP_S = 2.0
_QUORUM_MS = 10_000
_BLOCKS = {"max_block_size": 1024, "preferred_block_size_bytes": 32 << 20}
_DELETE_BYTES = 320_000
"""ZooKeeper drops a replica that gives it 1 MB, and ClickHouse refuses 50,000 terms."""
_SLOW_S = 2.0
_MOST_SHUNNED_S = 30.0
"""After a slow failure a shard fails at once for a while, or it would hold up the others."""
_EARLIER_QUORUM = 286
_NOT_IN_QUORUM = 289
_PASSING = (_EARLIER_QUORUM, _NOT_IN_QUORUM, 202, 242, 252, 319)
"""Also too many queries, no ZooKeeper, too many parts, and an insert whose fate is unknown."""


class _Replica:
    def __init__(self, connection: Connection, database: str, place: schema.Identity) -> None:
        self._connection, self._database, self._place = connection, database, place

    def write(self, block: bytes) -> None:
        settings: dict[str, int | str] = {}
        if self._place.replicas > 1:
            # ClickHouse's own deduplication would confirm a repeated insert that has no quorum yet.
            settings = {"insert_quorum": self._place.replicas // 2 + 1, "insert_deduplicate": 0}
            settings["insert_quorum_timeout"] = _QUORUM_MS
            if self._place.major >= 21:
                settings["insert_quorum_parallel"] = 0
        if self._place.major >= 22:
            settings["async_insert"] = 0
        if (self._place.major, self._place.minor) >= (26, 2):
            settings["deduplicate_insert"] = "disable"  # It overrides `insert_deduplicate`.
        self._connection.ask(schema.insert(self._database), block, **settings)

    def alter(self, sql: str) -> None:
        self._connection.ask(sql, max_query_size=len(sql) + 1024)

    def read(self, sql: str, confirmed: bool) -> bytes:
        if self._place.replicas > 1:
            self._catch_up()
        answer = self._connection.ask(sql, **_BLOCKS, max_query_size=len(sql) + 1024)
        if confirmed and answer and self._place.replicas > 1:
            settings = {"insert_quorum_parallel": 0} if self._place.major >= 21 else {}
            if self._connection.ask(sql, select_sequential_consistency=1, **settings) != answer:
                raise ServerError(f"{self._connection.host}: no quorum yet", _EARLIER_QUORUM)
        return answer

    def _catch_up(self) -> None:
        """Wait until it holds all that was written before now.

        `select_sequential_consistency` looks only for the newest part, and parts come in any order.
        """
        deadline, newest = time.monotonic() + _CATCH_UP_S, None
        while True:
            logged, pulled, path = self._status()
            newest = logged if newest is None else newest
            if pulled > newest:
                break
            self._pause(deadline)
        missing = self._fetches(path)
        while missing:
            self._pause(deadline)
            missing &= self._fetches(path)

    def _status(self) -> tuple[int, int, str]:
        rows = self._connection.words(
            "SELECT log_max_index, log_pointer, replica_path FROM system.replicas WHERE database ="
            f" {literal(self._database)} AND table = 'records'"
            " AND NOT is_readonly AND NOT is_session_expired"
        )
        if not rows:
            raise ServerError(f"{self._connection.host}: it is out of touch with ZooKeeper", 242)
        return int(rows[0][0]), int(rows[0][1]), rows[0][2]

    def _fetches(self, path: str) -> set[str]:
        sql = f"SELECT name, value FROM system.zookeeper WHERE path = {literal(f'{path}/queue')}"
        return {name for name, entry in self._connection.words(sql) if "\\nget\\n" in entry}

    def _pause(self, deadline: float) -> None:
        if time.monotonic() > deadline:
            raise ServerError(f"{self._connection.host}: it lacks recent writes", _NOT_IN_QUORUM)
        time.sleep(0.003)


class Shard:
    def __init__(self, servers: Servers, number: int, store_id: str) -> None:
        self.table = f"`{servers.database}`.records"
        self._servers, self._number, self._store_id = servers, number, store_id
        self._connections = [Connection(servers, host) for host in servers.shards[number]]
        self._checked: dict[Connection, _Replica] = {}
        self._shunned: dict[str, tuple[float, str]] = {}
        self.refuses_writes = False

    def close(self) -> None:
        for connection in self._connections:
            connection.close()

    def write(self, rows: Sequence[Record]) -> None:
        """All or nothing."""
        if rows:
            block = records.to_native(rows)
            self.refuses_writes = True
            self._on_any("write to", lambda replica: replica.write(block))
            self.refuses_writes = False

    def delete(self, conditions: Iterable[str]) -> None:
        """Has ClickHouse rewrite its parts without such rows. That goes on in the background."""
        statements: list[str] = []
        for where in conditions:
            if statements and len(statements[-1]) + len(where) < _DELETE_BYTES:
                statements[-1] += f" OR {where}"
            else:
                statements.append(f"ALTER TABLE {self.table} DELETE WHERE {where}")
        for sql in statements:
            self._on_any("write to", partial(_Replica.alter, sql=sql))

    def select(
        self, kinds: Kinds, where: str = "1", *, confirmed: bool = False, **how: bool
    ) -> list[Record]:
        """In the order of their keys. With `confirmed`, none that may still miss its quorum."""
        sql = self.query(f"{of_kinds(kinds)} AND ({where})", **how)
        return self.rows(f"{sql} ORDER BY {records.KEY}", confirmed=confirmed)

    def among(self, kinds: Kinds, column: str, numbers: Iterable[int], **how: bool) -> list[Record]:
        """Those with one of these numbers in that column."""
        wheres = records.among(column, numbers)
        return [row for where in wheres for row in self.select(kinds, where, **how)]

    def query(self, where: str, *, bare: bool = False, removed: bool = False) -> str:
        """`where` must not tell the versions of a row apart. `bare` rows come with no body."""
        columns = ", ".join([*Record._fields[:-1], "''" if bare else "body"])
        alive = "" if removed else f" WHERE version < {records.LARGEST}"
        return f"SELECT {columns} FROM {self.table} FINAL PREWHERE {where}{alive}"

    def numbers(self, columns: str, kinds: Kinds, where: str = "1", then: str = "") -> list[int]:
        """Whole numbers about the rows that are not removed, one row's after another's."""
        rows = f"{self.table} FINAL PREWHERE {of_kinds(kinds)} AND ({where})"
        answer = self.read(f"SELECT {columns} FROM {rows} WHERE version < {records.LARGEST} {then}")
        return [number for (number,) in struct.iter_unpack("<q", answer)]

    def rows(self, sql: str, *, confirmed: bool = False) -> list[Record]:
        return records.from_row_binary(self.read(sql, confirmed=confirmed))

    def read(self, sql: str, *, confirmed: bool = False) -> bytes:
        return self._on_any(
            "read", lambda replica: replica.read(f"{sql} FORMAT RowBinary", confirmed)
        )

    def _on_any(self, verb: str, action: Callable[[_Replica], T]) -> T:
        began_s, pause_s = time.monotonic(), 0.01
        until, cause = self._shunned.get(verb, (0.0, ""))
        while time.monotonic() >= until:
            errors = []
            for connection in list(self._connections):
                try:
                    return action(self._replica(connection))
                except ServerError as error:
                    errors.append(error)
                    if error.code == _EARLIER_QUORUM:
                        break  # Writers take turns, whichever replica they ask.
                    self._checked.pop(connection, None)
                    self._connections.sort(key=lambda each: each is connection)
            cause = "; ".join(map(str, errors))
            spent_s = time.monotonic() - began_s
            if spent_s > _PATIENCE_S or not any(error.code in _PASSING for error in errors):
                if spent_s > _SLOW_S:
                    shunned_s = min(3 * spent_s, _MOST_SHUNNED_S)
                    self._shunned[verb] = time.monotonic() + shunned_s, cause
                break
            time.sleep(random.uniform(0, pause_s))
            pause_s = min(1.5 * pause_s, 0.1)
        raise StoreError(f"cannot {verb} shard {self._number + 1} of {self._servers}: {cause}")

    def _replica(self, connection: Connection) -> _Replica:
        if connection not in self._checked:
            database, shards = self._servers.database, len(self._servers.shards)
            found = schema.identity(connection, database)
            if found is None or found.id != self._store_id:
                raise ServerError(f"{connection.host}: it holds no part of this store", 0)
            if (found.shard, found.shards) != (self._number, shards):
                raise ServerError(
                    f"{connection.host}: it holds shard {found.shard + 1} of {found.shards}, and the"
                    f" URL makes it {self._number + 1} of {shards}; name all shards, in their order",
                    0,
                )
            self._checked[connection] = _Replica(connection, database, found)
        return self._checked[connection]
