"""Turns a stream's chunks into their means by the minute, and reads those back.

Packed, they are one zstd frame of MessagePack: for each channel its `Means` or nil, with its arrays
as bytes and its knots as their differences.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import msgspec
import numpy as np
import zstandard

from joulemesh_collector.analysis.integrate import thinned
from joulemesh_collector.analysis.integrate.series import series_of
from joulemesh_collector.model.trace import Means
from joulemesh_collector.pipeline.storage import chunk_codec, columns
from joulemesh_proto import layouts
from joulemesh_proto.channels import THROTTLE
from joulemesh_proto.codec import CodecError
from joulemesh_proto.v1 import ingest_pb2, readings_pb2

_SLOWEST_S = 15.0
"""The readings of a slower source take no more room than their means would, and stay."""
_VALUES_AT_ONCE = 2_000_000
_TYPES = "<i8", "<f4", "<f4", "u1"


def thin(
    known: Mapping[int, readings_pb2.Layout], batches: Sequence[ingest_pb2.Batch]
) -> list[ingest_pb2.Batch]:
    """What stands for those batches, which are in order."""
    made: list[ingest_pb2.Batch] = []
    waiting, values = defaultdict[int, list[columns.Piece]](list), Counter[int]()
    # A damaged one stays, so that reports go on naming the damage.
    for batch, block, table in columns.pieces(batches, known, lambda batch, _: made.append(batch)):
        waiting[key := block.layout_id].append((batch, block, table))
        values[key] += table.size
        if values[key] > _VALUES_AT_ONCE:
            made.append(_thinned(known[key], waiting.pop(key)))
            del values[key]
    for key, pieces in waiting.items():
        if known[key].channels or any(block.problem for _, block, _ in pieces):
            made.append(_thinned(known[key], pieces))
    for each in made:
        each.thinned = True
    return made


def _thinned(layout: readings_pb2.Layout, pieces: Sequence[columns.Piece]) -> ingest_pb2.Batch:
    made, table = columns.spanning(pieces)
    problem = next((block.problem for _, block, _ in reversed(pieces) if block.problem), "")
    block = made.blocks.add(layout_id=layout.id, problem=problem)
    if layout.channels and 0 < layout.interval_s <= _SLOWEST_S and table.shape[1] > 2:
        packed = msgspec.msgpack.encode(list(_packed(layout, table)))
        made.means = zstandard.ZstdCompressor(write_checksum=True).compress(packed)
    elif table.size:
        block.ticks, made.chunk = table.shape[1], chunk_codec.encode(table)
    return made


def _packed(layout: readings_pb2.Layout, table: columns.Table) -> Iterator[object]:
    origin_ns = int(table[0].min())
    traces = columns.traces(layout, layouts.channels_of(layout), table[0], table[1:])
    for series in series_of(traces, origin_ns):
        # A mean of bits says nothing.
        if series.channel.quantity == THROTTLE or not (
            means := thinned.means_of(series, origin_ns)
        ):
            yield None
            continue
        rates, strays = (each.clip(-3e38, 3e38) for each in means[1:3])
        arrays = np.diff(means.knots_ns, prepend=0), rates, strays, means.flags
        body = [each.astype(kind).tobytes() for each, kind in zip(arrays, _TYPES, strict=True)]
        stalls = np.array(means.stalls, float).tolist()
        yield *body, *map(float, means[4:6]), means.readings, *map(float, means[7:9]), stalls


def means_in(batch: ingest_pb2.Batch) -> list[Means | None]:
    """For each channel of its layout, on its stream's clock."""
    try:
        rows = msgspec.msgpack.decode(zstandard.ZstdDecompressor().decompress(batch.means))
    except (zstandard.ZstdError, msgspec.DecodeError) as error:
        raise CodecError(f"its means do not inflate: {error}") from None
    found: list[Means | None] = []
    for row in rows:
        if row is not None:
            steps, rates, strays, flags = map(np.frombuffer, row[:4], _TYPES)
            row = Means(steps.cumsum(), rates.astype(float), strays.astype(float), flags, *row[4:])
        found.append(row)
    return found
