"""The ClickHouse store's pages of the ledger, and its notes, all on the first shard."""

from collections.abc import Iterator

from joulemesh_collector.model.run import Window
from joulemesh_collector.store.clickhouse.base import ClickHouseBase
from joulemesh_collector.store.clickhouse.records import Kind, Record, bounded, digest
from joulemesh_collector.store.interface import PAGE_NS

_PAGES_AT_ONCE = 48


def page_records(window: Window, summary: bytes, detail: bytes | None, order: int) -> list[Record]:
    row = Record(Kind.PAGE, 0, window[0], 0, order, 0, 0, window[1].to_bytes(8) + summary)
    return [row] if detail is None else [row, row._replace(owner=1, body=detail)]


def note_record(key: str, text: str, order: int) -> Record:
    return Record(Kind.NOTE, digest(key), version=order, body=text.encode())


class ClickHouseLedger(ClickHouseBase):
    def put_page(self, window: Window, summary: bytes, detail: bytes | None) -> None:
        order = self._order_after(Kind.PAGE, f"owner = 0 AND at = {window[0]:d}")
        self._write(self._first, page_records(window, summary, detail, order))

    def pages(self, window: Window) -> Iterator[tuple[Window, bytes]]:
        within = f"owner = 0 AND at > {bounded(window[0] - PAGE_NS)} AND at < {bounded(window[1])}"
        starts = [row.at for row in self._first.select(Kind.PAGE, within, bare=True)]
        for first in range(0, len(starts), _PAGES_AT_ONCE):
            some = starts[first : first + _PAGES_AT_ONCE]
            where = f"owner = 0 AND at >= {some[0]} AND at <= {some[-1]}"
            for row in self._first.select(Kind.PAGE, where):
                if (end_ns := int.from_bytes(row.body[:8])) > window[0]:
                    yield (row.at, end_ns), row.body[8:]

    def page_detail(self, start_ns: int) -> bytes:
        rows = self._first.select(Kind.PAGE, f"owner = 1 AND at = {start_ns:d}")
        return b"".join(row.body for row in rows)

    def set_note(self, key: str, text: str) -> None:
        order = self._order_after(Kind.NOTE, f"owner = {digest(key)}")
        self._write(self._first, [note_record(key, text, order)])

    def note(self, key: str) -> str:
        rows = self._first.select(Kind.NOTE, f"owner = {digest(key)}")
        return "".join(row.body.decode() for row in rows)
