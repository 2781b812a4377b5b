"""The embedded store's pages of the ledger, and its notes."""

from collections.abc import Iterator

from joulemesh_collector.model.run import Window
from joulemesh_collector.store.interface import PAGE_NS
from joulemesh_collector.store.sqlite.base import SqliteBase


class SqliteLedger(SqliteBase):
    def put_page(self, window: Window, summary: bytes, detail: bytes | None) -> None:
        with self._writing() as db:
            db.execute("INSERT OR REPLACE INTO pages VALUES (?, ?, ?)", (*window, summary))
            if detail is not None:
                db.execute("INSERT OR REPLACE INTO page_details VALUES (?, ?)", (window[0], detail))

    def pages(self, window: Window) -> Iterator[tuple[Window, bytes]]:
        after_ns = window[0] - PAGE_NS
        query = "SELECT * FROM pages WHERE start_ns > ? AND start_ns < ? AND end_ns > ?"
        while rows := self.rows(f"{query} ORDER BY 1 LIMIT 1", after_ns, window[1], window[0]):
            [(after_ns, end_ns, summary)] = rows
            yield (after_ns, end_ns), summary

    def page_detail(self, start_ns: int) -> bytes:
        rows = self.rows("SELECT detail FROM page_details WHERE start_ns = ?", start_ns)
        return b"".join(row[0] for row in rows)

    def set_note(self, key: str, text: str) -> None:
        with self._writing() as db:
            db.execute("INSERT OR REPLACE INTO meta VALUES ('note ' || ?, ?)", (key, text))

    def note(self, key: str) -> str:
        rows = self.rows("SELECT value FROM meta WHERE key = 'note ' || ?", key)
        return "".join(row[0] for row in rows)
