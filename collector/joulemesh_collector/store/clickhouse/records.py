"""The rows of the store's one table, and their binary forms.

ClickHouse has no transactions, but one insert into one table is atomic. So everything is a row of
that table, with a key that follows from its content: a row that is written twice is there once. Of
the rows with one key, the highest version counts.
"""

import hashlib
import struct
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from joulemesh_collector.store.interface import StoreError

LARGEST = (1 << 63) - 1
_NUMBERS = struct.Struct("<7q")
_PER_QUERY = 4000


class Kind(IntEnum):
    """Each is followed by what its `owner`, `at` and `number` are."""

    STREAM = 1  # stream, its spool's digest
    LAYOUT = 2  # stream, the layout's id
    BATCH = 3  # stream, last stamp, sequence
    CHUNK = 4  # stream, last stamp, a digest of its place in its compaction
    CLAIM = 5  # stream, the last sequence claimed for compaction, a digest of the chunks
    FRONTIER = 6  # stream
    LOSS = 7  # stream, sequence, 1 for the batch that ends a loss
    EXCHANGE = 8  # stream, when it was sent
    WALL_PAIR = 9  # stream or a collector's epoch negated, the steady clock
    DEVICE = 10  # its name's digest, its agent's
    PRUNED = 11  # stream, first stamp, last stamp
    FORGOTTEN = 12  # the agent's digest, first time, last time
    EPOCH = 13  # its id
    RUN = 14  # the run's digest, its order, 1 if a scheduler opened it
    MARK = 15  # the run's digest, stream or 0, a number unique there
    RUN_EDGE = 16  # the run's digest, 1 for an end, its mark's order
    SYSTEM = 17
    MOVE = 18
    FOUNDED = 19
    SUMMARY = 20  # as its chunk; from before rollups, and only ever removed
    REFUSAL = 21  # stream, 1 for the latest
    NAMING = 25  # as a mark: a change to the run's name or labels
    RESULT = 30  # the run's digest, its order, a digest of its basis
    RESULT_REPORT = 31  # as its result
    ROLLUP = 22  # as its chunk
    THINNED = 40  # as a chunk
    PAGE = 41  # 1 for its detail, its start
    NOTE = 42  # its key's digest


Kinds = Kind | Iterable[Kind]


class Record(NamedTuple):
    kind: int
    owner: int = 0
    at: int = 0
    number: int = 0
    version: int = 0
    first_ns: int = 0
    tag: int = 0
    """What else it is found by. This and `first_ns` are equal in all versions of a row."""
    body: bytes = b""

    def removal(self) -> "Record":
        """Takes its place, and keeps out a late copy of it."""
        return self._replace(version=LARGEST, body=b"")


TYPES = dict.fromkeys(Record._fields, "Int64") | {"version": "UInt64", "body": "String"}
KEY = "kind, owner, at, number"


def digest(*parts: str | int | bytes) -> int:
    """Names are looked up by digest, so that no user's text is ever part of a query."""
    hashed = hashlib.blake2b(digest_size=8)
    for part in parts:
        data = part if isinstance(part, bytes) else str(part).encode(errors="surrogatepass")
        hashed.update(_sized(data))
    return int.from_bytes(hashed.digest()) >> 2


def bounded(number: int) -> int:
    """A span with margins, or placed by a wild clock, may reach past ClickHouse's integers."""
    return max(-LARGEST, min(int(number), LARGEST))


def among(column: str, numbers: Iterable[int]) -> Iterator[str]:
    """Conditions that together cover `numbers`, each short enough for a query."""
    ordered = sorted(set(numbers))
    for first in range(0, len(ordered), _PER_QUERY):
        yield f"{column} IN ({','.join(f'{n:d}' for n in ordered[first : first + _PER_QUERY])})"


def of_kinds(kinds: Kinds) -> str:
    return next(among("kind", [kinds] if isinstance(kinds, Kind) else kinds))


def first_stamp(kinds: tuple[Kind, ...]) -> str:
    """The column in which such rows begin. They end in `at`."""
    return "at" if kinds == (Kind.EXCHANGE,) else "first_ns"


def to_native(records: Sequence[Record]) -> bytes:
    """One block of columns. Cut short it is refused whole, where RowBinary may be taken in part."""
    parts = [_varint(len(TYPES)), _varint(len(records))]
    for (name, type_name), column in zip(TYPES.items(), zip(*records, strict=True), strict=True):
        parts += _sized(name.encode()), _sized(type_name.encode())
        parts += (
            map(_sized, column) if name == "body" else [struct.pack(f"<{len(column)}q", *column)]
        )
    return b"".join(parts)


def from_row_binary(data: bytes) -> list[Record]:
    records, at = [], 0
    try:
        while at < len(data):
            numbers = _NUMBERS.unpack_from(data, at)
            at += _NUMBERS.size
            size = shift = 0
            while data[at] & 0x80:
                size |= (data[at] & 0x7F) << shift
                at, shift = at + 1, shift + 7
            size |= data[at] << shift
            at += 1 + size
            records.append(Record._make((*numbers, data[at - size : at])))
    except (struct.error, IndexError):
        at = -1
    if at != len(data):
        raise StoreError("an answer of ClickHouse ends in the midst of a row")
    return records


def _sized(data: bytes) -> bytes:
    return _varint(len(data)) + data


def _varint(number: int) -> bytes:
    low = bytearray()
    while number > 0x7F:
        low.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*low, number])
