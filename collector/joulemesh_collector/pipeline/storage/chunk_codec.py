"""The lossless packing of one source's readings over many batches.

A chunk is one zstd frame. For each row (the stamps, then each channel) it holds the common factor
that was divided out, as 8 bytes, and then a byte for how many times the row is differenced. A bit for
each value follows, set where it is missing, and then the zigzagged differences as 8 byte planes. A
missing value repeats the one before it, so that it costs nothing. Differences wrap at 64 bits.
"""

from collections.abc import Sequence

import numpy as np
import zstandard
from numpy.typing import NDArray

from joulemesh_proto.codec import MISSING, CodecError

Table = NDArray[np.int64]
"""A block's integers: a row of stamps, then a row for each channel."""

_LEVEL = 1
_SAMPLE = 7
"""Every so many ticks decide how a row is differenced. A prime, to miss the load's own rhythm."""


def encode(table: Table) -> bytes:
    missing = table == MISSING
    values = _filled(table, missing) if missing.any() else table.copy()
    factors, steps = _divide(values), np.empty(table.shape, np.int64)
    # All rows as one, which is several times faster than each by itself.
    np.subtract(values.ravel()[1:], values.ravel()[:-1], out=steps.ravel()[1:])
    steps[:, 0] = values[:, 0]
    # Stamps and counters rise steadily, so the change of their rise is the smaller number.
    once = steps[:, 2::_SAMPLE].astype(np.float64)
    steady = np.abs(once - steps[:, 1:-1:_SAMPLE]).sum(axis=1) < np.abs(once).sum(axis=1)
    for row in np.flatnonzero(steady):
        steps[row, 1:] -= steps[row, :-1].copy()
    zigzag = ((steps << 1) ^ (steps >> 63)).astype("<i8", copy=False).view("<u8")
    planes = np.zeros((8, *table.shape), np.uint8)
    for number in range((int(zigzag.max()).bit_length() + 7) // 8):
        planes[number] = zigzag.view(np.uint8)[:, number::8]
    head = factors.astype("<i8").tobytes() + (steady + 1).astype(np.uint8).tobytes()
    head += np.packbits(missing).tobytes()
    # Told the size, zstd sets up far smaller tables.
    compressor = zstandard.ZstdCompressor(_LEVEL, write_checksum=True, write_content_size=False)
    packer = compressor.compressobj(len(head) + planes.size)
    pieces: list[bytes] = []
    for piece in (head, *(part.data for each in planes[:2] for part in (each[0], each[1:]))):
        # Each block gets its own entropy code. Planes differ widely, and stamps from channels.
        pieces += packer.compress(piece), packer.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    return b"".join([*pieces, packer.compress(planes[2:].data), packer.flush()])


def _filled(table: Table, missing: NDArray[np.bool_]) -> Table:
    held = np.maximum.accumulate(np.where(missing, 0, np.arange(table.shape[1])), axis=1)
    return np.take_along_axis(np.where(missing, 0, table), held, axis=1)


def _divide(table: Table) -> Table:
    """Divide each row by its common factor, in place: stamps are whole microseconds, and many
    sensors give whole watts. A few values rule a factor out for most rows that have none."""
    factors: Table = np.gcd.reduce(table[:, :16], axis=1)
    for row in np.flatnonzero(factors != 1):
        values, factor = table[row], int(factors[row])
        if not factor or not np.array_equal((quotients := values // factor) * factor, values):
            factors[row] = factor = max(1, int(np.gcd.reduce(values)))
            quotients = values // factor
        table[row] = quotients
    return factors


def joined(planes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The bytes of 8 planes, integer by integer. Plane by plane is faster than a transposed copy."""
    cells = np.empty_like(planes)
    for number, plane in enumerate(planes.reshape(8, -1)):
        cells[number::8] = plane
    return cells


def decode(chunk: bytes, rows: int, ticks: int, only: Sequence[int] | None = None) -> Table:
    """All of its rows, or only those."""
    count = rows * ticks
    head = 9 * rows + (count + 7) // 8
    try:
        raw = zstandard.ZstdDecompressor().decompress(chunk, max_output_size=head + 8 * count)
    except zstandard.ZstdError as error:
        raise CodecError(f"its chunk does not inflate: {error}") from None
    if len(raw) != head + 8 * count:
        raise CodecError(f"its chunk does not hold the {count} values that it announces")
    data = np.frombuffer(raw, np.uint8)
    chosen = slice(None) if only is None else np.array(only)
    planes = data[head:].reshape(8, rows, ticks)[:, chosen].ravel()
    zigzag = joined(planes).view("<u8").reshape(-1, ticks)
    signs = -(zigzag & 1).view(np.int64)
    zigzag >>= 1
    table: Table = zigzag.view(np.int64)
    table ^= signs
    table.cumsum(axis=1, out=table)
    steady, factors = data[8 * rows : 9 * rows][chosen] == 2, data[: 8 * rows].view("<i8")[chosen]
    for row in np.flatnonzero(steady).tolist():
        table[row].cumsum(out=table[row])
    for row in np.flatnonzero(factors != 1).tolist():
        table[row] *= factors[row]
    if (missing := data[9 * rows : head]).any():
        table[np.unpackbits(missing, count=count).reshape(rows, ticks)[chosen] == 1] = MISSING
    return table
