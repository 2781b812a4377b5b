"""The embedded store's connection: how its parts read and write."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from joulemesh_collector.store.interface import StoreError
from joulemesh_collector.store.sqlite import database

_LARGEST = (1 << 63) - 1


class SqliteBase:
    shared = False

    def __init__(self, folder: Path | None) -> None:
        """With no folder, it is a new one in memory."""
        self._path = folder / database.FILE_NAME if folder else Path(":memory:")
        self._db = database.connect(folder) if folder else database.in_memory()
        self.id: str = self.rows("SELECT value FROM meta WHERE key = 'id'")[0][0]

    def close(self) -> None:
        self._db.close()

    def rows(self, query: str, *parameters: object) -> list[Any]:
        # A span with margins, or placed by a wild clock, may reach past SQLite's integers.
        bounded = [
            max(-_LARGEST, min(p, _LARGEST)) if isinstance(p, int) else p for p in parameters
        ]
        try:
            return self._db.execute(query, bounded).fetchall()
        except sqlite3.Error as error:
            raise StoreError(f"cannot read the store {self._path}: {error}") from None

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        try:
            self._db.execute("BEGIN IMMEDIATE")
            with self._db:
                # A newer joulemesh may have migrated it since it was opened.
                (version,) = self._db.execute("PRAGMA user_version").fetchone()
                database.refuse_newer(version, self._path)
                yield self._db
        except sqlite3.Error as error:
            raise StoreError(f"cannot write to the store {self._path}: {error}") from None
