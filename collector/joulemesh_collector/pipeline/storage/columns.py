"""Batches to traces, and traces to batches."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
from zlib_ng import zlib_ng

from joulemesh_collector.model.trace import Floats, Stamps, Trace
from joulemesh_collector.pipeline.storage import chunk_codec
from joulemesh_proto import codec, layouts, limits
from joulemesh_proto.channels import Channel
from joulemesh_proto.codec import CodecError
from joulemesh_proto.v1 import ingest_pb2, readings_pb2

Table = chunk_codec.Table
Piece = tuple[ingest_pb2.Batch, readings_pb2.Block, Table]


def unpack(columns: bytes, count: int) -> Table:
    """The `count` integers of a batch's columns. Never inflates to more than that."""
    inflater = zlib_ng.decompressobj()
    try:
        planes = inflater.decompress(columns, 8 * count + 1)
    except zlib_ng.error as error:  # type: ignore[misc]  # Its stub calls the class a value.
        raise CodecError(f"its columns do not inflate: {error}") from None
    if len(planes) != 8 * count or not inflater.eof:
        raise CodecError(f"its columns do not hold the {count} values that its blocks announce")
    return chunk_codec.joined(np.frombuffer(planes, np.uint8)).view("<i8")


def tables(
    batch: ingest_pb2.Batch, widths: Mapping[int, int]
) -> Iterator[tuple[readings_pb2.Block, Table]]:
    count = layouts.count_values(batch, widths)
    if batch.chunk and count:
        ticks = batch.blocks[0].ticks
        integers = chunk_codec.decode(batch.chunk, count // ticks, ticks).ravel()
    else:
        integers = unpack(batch.columns, count) if count else np.empty(0, np.int64)
    position, first_ns, last_ns = 0, batch.first_ns, batch.last_ns
    for block in batch.blocks[:]:
        rows, ticks = 1 + widths[block.layout_id], block.ticks
        size = rows * ticks
        table = integers[position : position + size].reshape(rows, ticks)
        stamps = table[0]
        # On short rows these take a fifth of the time of `min` and `max`.
        if ticks and not first_ns <= stamps[stamps.argmin()] <= stamps[stamps.argmax()] <= last_ns:
            raise CodecError("its stamps lie outside the span that it announces")
        yield block, table
        position += size


def pieces(
    batches: Iterable[ingest_pb2.Batch],
    known: Mapping[int, readings_pb2.Layout],
    damaged: Callable[[ingest_pb2.Batch, CodecError], object],
) -> Iterator[Piece]:
    """Each block of each batch. One that cannot be read whole goes to `damaged` instead."""
    widths = {key: len(layout.channels) for key, layout in known.items()}
    for batch in batches:
        try:
            yield from [(batch, block, table) for block, table in tables(batch, widths)]
        except CodecError as error:
            damaged(batch, error)


def spanning(pieces: Sequence[Piece]) -> tuple[ingest_pb2.Batch, Table]:
    """Of one layout: an empty batch that has the time of them all, and their readings."""
    first_ns, last_ns = min(b.first_ns for b, _, _ in pieces), max(b.last_ns for b, _, _ in pieces)
    table = np.concatenate([table for _, _, table in pieces], axis=1)
    return ingest_pb2.Batch(first_ns=first_ns, last_ns=last_ns), table


def traces(
    layout: readings_pb2.Layout, channels: Sequence[Channel], stamps_ns: Stamps, integers: Table
) -> list[Trace]:
    """One for each channel and row. Those that were read at the same ticks share their stamps."""
    resolutions = np.array([channel.resolution for channel in channels])
    values, present = integers * resolutions[:, None], integers != codec.MISSING
    if (tiny := resolutions < limits.SMALLEST).any():
        values[resolutions == 0] = integers[resolutions == 0].view(np.float64)
        values[tiny] *= ~(np.abs(values[tiny]) < limits.SMALLEST)
    if tiny.any() or resolutions.max(initial=0) * 2.0**63 > limits.LARGEST:
        present &= np.abs(values) <= limits.LARGEST
    about, found = (layout.source, layout.interval_s, layout.simulated), []
    ticks: dict[bytes, tuple[Stamps, Stamps | slice]] = {}
    for row, read in enumerate(np.packbits(present, axis=1)):
        if (key := read.tobytes()) not in ticks:
            kept = slice(None) if present[row].all() else np.flatnonzero(present[row])
            ticks[key] = stamps_ns[kept], kept
        stamps, kept = ticks[key]
        found.append(Trace(channels[row], stamps, values[row][kept], *about))
    return found


def integers_of(values: Floats, resolution: float) -> tuple[float, Stamps]:
    """Steps of `resolution` if they read back to the last bit; else 0, and the floats' own bits."""
    if resolution and np.abs(values).max(initial=0) < resolution * 2.0**62:
        steps = np.rint(values / resolution).astype(np.int64)
        if np.array_equal(steps * resolution, values):
            return resolution, steps
    return 0, (values + 0.0).view(np.int64)


def packed(stamps_ns: Stamps, integers: Stamps) -> bytes:
    """The columns of one block of one channel."""
    return codec.pack(array("q", np.r_[stamps_ns, integers].tobytes()))
