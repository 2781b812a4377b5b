"""A page of the ledger: whose energy each piece of up to an hour was, as columns of numbers.

It holds no label and no price, so that those apply as they are when someone asks.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import count
from typing import Any, Final

import msgspec
import numpy as np
import zstandard
from msgspec.structs import replace
from numpy.typing import NDArray

from joulemesh_collector.analysis.attribution.split import Part
from joulemesh_collector.analysis.report.facility import Drawn
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.system import System

Array = NDArray[Any]

UNALLOCATED: Final = -1
OTHERS: Final = -2
"""In place of a run's number: what runs hold that were not asked about."""

ENERGY: Final = "energy"
ESTIMATED: Final = "estimated"
DECLARED: Final = "declared"
TO_WALL: Final = "to wall"
"""What the supplies lose, where a DC reading's conversion is stated."""
OVERHEAD: Final = "overhead"
ALL_IN: Final = "all in"
"""These two are as in `facility.charges`."""
MIXED: Final = "mixed"
"""Unallocated behind a facility meter, where nothing tells IT energy from the rest."""


class Names:
    """A list that stays packed until a name is needed. Most questions need only their `keys`."""

    def __init__(self, packed: bytes, keys: Array) -> None:
        self.packed, self.keys = packed, keys

    @classmethod
    def of(cls, names: Iterable[str]) -> "Names":
        listed = list(names)
        return cls(msgspec.msgpack.encode(listed), keys_of(listed))

    @cached_property
    def listed(self) -> list[str]:
        return msgspec.msgpack.decode(self.packed, type=list[str])

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[str]:
        return iter(self.listed)

    def __getitem__(self, number: int) -> str:
        return self.listed[number]


def keys_of(names: Iterable[str]) -> Array:
    digests = [hashlib.blake2s(name.encode()).digest() for name in names]
    return np.frombuffer(b"".join(digests), "<i8")[::4].copy()


class Numbers(dict[str, int]):
    """Gives each name the next number when it is first asked for."""

    def __init__(self, known: Sequence[str] = ()) -> None:
        super().__init__(zip(known, count()))
        self.names = list(known)
        self._last = b"", np.empty(0, np.int64)

    def __missing__(self, name: str) -> int:
        self[name] = len(self.names)
        self.names.append(name)
        return self[name]

    def of(self, names: Names) -> Array:
        """Most pages have the same devices as the one before."""
        if self._last[0] != names.packed:
            self._last = names.packed, np.array([self[name] for name in names], np.int64)
        return self._last[1]


class Note(msgspec.Struct, frozen=True, array_like=True):
    """What is to be said of some devices."""

    code: str
    piece: int | None
    """None for all."""
    devices: tuple[str, ...]
    seconds: float = 0.0
    runs: tuple[str, ...] = ()
    """Those that were there."""
    finding: Finding | None = None


class Table(msgspec.Struct, kw_only=True):
    """A row for each run and device, or in a summary for each run. Columns of zeros are left out."""

    edges_ns: list[int]
    """Of its pieces, in Unix time."""
    runs: Names
    devices: Names
    run: Array
    device: Array
    counting: Array
    """The device whose meter counts for a row. All three are numbers in those lists."""
    joules: dict[str, Array]
    """Pieces by rows."""
    doubts: dict[str, Array]
    """The same for each term and group of a `Budget`. A summary has the sum of all pieces."""
    work: list[tuple[int, int, str, float | None]]
    """The piece, run, unit and amount of what counters saw. None where it is not the run's alone."""
    systems: list[System]
    system: Array
    """For each run, the factors that it was opened with. The first are those of what no run holds."""

    def by_run(self) -> "Table":
        runs, rows = np.unique(self.run, return_inverse=True)
        none = np.empty(0, np.int32)
        return replace(
            self,
            run=runs,
            device=none,
            counting=none,
            joules={name: summed(rows, each, len(runs)) for name, each in self.joules.items()},
            doubts={
                name: summed(rows, each.sum(axis=0)[None], len(runs)).astype("<f4")
                for name, each in self.doubts.items()
            },
        )

    def drawn(self, pieces: slice = slice(None), rows: Array | slice = slice(None)) -> Array:
        """Two rows: what each device's meters showed, and what of that is estimated."""
        energy, declared, estimated = (
            self.joules[name][pieces, rows].sum(axis=0)
            if name in self.joules
            else 0 * self.run[rows]
            for name in (ENERGY, DECLARED, ESTIMATED)
        )
        return summed(
            self.device[rows], np.array([energy - declared, estimated]), len(self.devices)
        )


class Page(msgspec.Struct, kw_only=True):
    table: Table
    """By run alone if the page is from the store, which has its detail apart."""
    payer: Array
    """For each run, that of which it is a part or else itself; -1 if it had no part in the page."""
    noted: list[int]
    """The runs that state work, or whose end nobody saw."""
    notes: list[Note]
    drawn: Array


def summed(groups: Array, rows: Array, size: int) -> Array:
    return np.array([np.bincount(groups, row, size) for row in rows], float)


class Sheet:
    """A table that is being written."""

    def __init__(self, edges_ns: Sequence[int], runs: Iterable[str]) -> None:
        self._edges_ns = list(edges_ns)
        self.runs = {run_id: number for number, run_id in enumerate(runs)}
        self.work: list[tuple[int, int, str, float | None]] = []
        self._devices = Numbers()
        self._rows: dict[tuple[int, int, int], int] = {}
        self._cells: dict[tuple[bool, str], list[tuple[int, int, float]]] = defaultdict(list)

    def add(self, piece: int, run: int, part: Part, share: float = 1.0) -> None:
        counting, drawn = part.counting or part.account, Drawn.of([part])
        key = run, self._devices[part.account.device.name], self._devices[counting.device.name]
        row = self._rows.setdefault(key, len(self._rows))
        joules = {ENERGY: part.energy_j, TO_WALL: drawn.wall_j - part.energy_j}
        joules[ESTIMATED if part.account.counted else DECLARED] = part.energy_j - part.measured_j
        joules[OVERHEAD] = drawn.cooling_j
        if counting.device.spec.facility and counting.counted:
            own_j = part.energy_j if part.run and part.account is counting else 0.0
            joules[OVERHEAD] += own_j
            joules[ALL_IN] = drawn.wall_j - drawn.cooling_j - own_j
            joules[MIXED] = 0.0 if part.run else part.energy_j
        for name, amount in joules.items():
            if abs(amount) > 1e-12 * part.energy_j:
                self._cells[False, name].append((piece, row, share * amount))
        for (term, group), amount in part.budget.groups.items():
            if amount:
                self._cells[True, f"{term} {group}"].append((piece, row, share * amount))

    def table(self, systems: Sequence[System]) -> Table:
        """With the description of what no run holds, and then that of each run."""
        shape = len(self._edges_ns) - 1, len(self._rows)
        columns: tuple[dict[str, Array], ...] = {ENERGY: np.zeros(shape)}, {}
        for (doubt, name), cells in self._cells.items():
            pieces, rows, amounts = zip(*cells, strict=True)
            columns[doubt][name] = column = np.zeros(shape, "<f4" if doubt else "<f8")
            np.add.at(column, (list(pieces), list(rows)), amounts)
        known: dict[System, int] = {}
        bare = (replace(each, device=(), ssds=None) for each in systems)
        system = [known.setdefault(each, len(known)) for each in bare][1:]
        run, device, counting = np.array(list(self._rows), np.int32).reshape(-1, 3).T
        return Table(
            edges_ns=self._edges_ns,
            runs=Names.of(self.runs),
            devices=Names.of(self._devices),
            run=run,
            device=device,
            counting=counting,
            joules=columns[0],
            doubts=columns[1],
            work=self.work,
            systems=list(known),
            system=np.array(system, np.int32),
        )


def _packed(each: Array | Names) -> object:
    if isinstance(each, Names):
        return each.packed, each.keys.tobytes()
    return each.dtype.str, each.shape, each.tobytes()


def unpacked(kind: type, packed: Any) -> Array | Names:
    if kind is Names:
        return Names(packed[0], np.frombuffer(packed[1], "<i8"))
    return np.frombuffer(packed[2], packed[0]).reshape(packed[1])


encode = msgspec.msgpack.Encoder(enc_hook=_packed).encode
_table_in = msgspec.msgpack.Decoder(Table, dec_hook=unpacked).decode


def pack_detail(table: Table) -> bytes:
    return zstandard.ZstdCompressor(write_checksum=True).compress(encode(table))


def unpack_detail(packed: bytes) -> Table | None:
    """None if it is damaged."""
    try:
        return _table_in(zstandard.ZstdDecompressor().decompress(packed))
    except (zstandard.ZstdError, msgspec.DecodeError):
        return None
